"""One declaration in the schema is all that reading, transforms and export need for a column.

The schema is read on import, so the checks run in a process of their own.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workflow
from workflow import schema
from workflow.schema import Column, Level

NAN = np.nan
VALUES = {
    "objects/depth": [1.1, NAN, 3],
    "objects/pose": [[[1, 2], [3, NAN]], [[NAN] * 2] * 2, [[5, 6], [7, 8]]],
    "objects/track": [-1, 4, -1],
    "images/altitude": [120.5, NAN],
    "images/gps": [[NAN, NAN], [51.5, 7]],
    "rois/weight": [10, 20, 30],
}
NEW = (
    Column(Level.OBJECT, "depth", "float32", missing=NAN, coco="depth"),
    Column(Level.OBJECT, "pose", "float32", {"point": 2, "xy": 2}, missing=NAN, coco="2d-pose"),
    Column(Level.OBJECT, "track", "int32", missing=-1, coco="track_id", read_as="int64"),
    Column(Level.IMAGE, "altitude", "float32", missing=NAN, coco="altitude"),
    Column(Level.IMAGE, "gps", "float64", {"axis": 2}, missing=NAN, coco="gps"),
    Column(Level.ROI, "weight", "float32", missing=NAN),
)


def test_declared_columns_are_read_transformed_and_exported(build):
    from documents import document, rectangle  # The other process cannot import it.

    objects = [rectangle(1, 1, 9, 9), rectangle(11, 1, 19, 9), rectangle(21, 1, 29, 9)]
    dataset = build(document(((10, 30), objects), ((10, 30), [])))
    subprocess.run([sys.executable, __file__, dataset.path], check=True)


def check_a_store_without_them(dataset):
    assert np.isnan(dataset[0].mirror().depth).all() and np.isnan(dataset[1].altitude)
    assert dataset[1].pose.shape == (0, 2, 2)
    text = json.dumps(dataset.to_coco())
    assert not any(f'"{column.coco}"' in text for column in NEW)


def check_samples(dataset):
    stored = dataset[0]
    sample = stored.crop(10, 0, 20, 10).select([1, 0]).mirror()
    assert_array_equal(sample.depth, [3, NAN])
    assert_array_equal(sample.pose, np.array(VALUES["objects/pose"])[[2, 1]])
    assert (sample.track.tolist(), sample.track.dtype) == ([-1, 4], np.int64)
    assert (stored.rois.weight.tolist(), sample.rois.weight.tolist()) == ([10, 20, 30], [20, 30])
    assert sample.altitude == 120.5 and dataset[1].mirror().gps.tolist() == [51.5, 7]

    stored.depth, stored.altitude = [NAN, 0.1, 6], 3
    stored.pose[1], stored.gps[0] = 0, 1
    chosen = stored.select([1])
    stored.pose[1], stored.gps[0] = 9, 9  # too late
    assert chosen.depth == np.float32(0.1) and not chosen.pose.any()
    assert (chosen.altitude, chosen.gps[0]) == (3, 1)
    for name, value in [("depth", [1, 2]), ("track", [0.5]), ("gps", 1), ("altitude", np.inf)]:
        with pytest.raises(workflow.InputError, match=name):
            setattr(chosen, name, value)
    [loaded, _] = next(iter(workflow.Loader(dataset, 2, False, load=["pose"], threads=0)))
    assert {"pose", "depth", "altitude"} <= vars(loaded).keys()


def check_export(dataset):
    def new_fields(entries):
        return [{c.coco: entry[c.coco] for c in NEW if c.coco in entry} for entry in entries]

    coco = dataset.to_coco()
    assert new_fields(coco["images"]) == [{"altitude": 120.5}, {"gps": [51.5, 7]}]
    assert new_fields(coco["annotations"]) == [
        {"depth": 1.1, "2d-pose": [1, 2, 3, None]},
        {"track_id": 4},
        {"depth": 3, "2d-pose": [5, 6, 7, 8]},
    ]
    output = f"{dataset.location}.json"
    workflow.export(dataset.location, output, "coco", progress=False)
    with open(output) as file:
        assert json.load(file) == coco


if __name__ == "__main__":
    schema._COLUMNS += NEW
    schema.COLUMNS |= {column.path: column for column in NEW}
    opened = workflow.open(sys.argv[1])
    check_a_store_without_them(opened)

    stored = type(opened.reader).rows

    def rows(reader, path, partition, start, stop):
        if path not in VALUES:
            return stored(reader, path, partition, start, stop)
        return np.array(VALUES[path], schema.COLUMNS[path].dtype)[start:stop]

    type(opened.reader).rows = rows
    check_samples(opened)
    check_export(opened)
