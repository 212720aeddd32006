"""A new format is one module and one registry entry, and a new column one declaration."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_array_equal
from oracles import object_mask

import workflow
from workflow import schema
from workflow.annotations.table import Annotations
from workflow.formats import registry
from workflow.formats.values import read_column
from workflow.schema import Column, Level

PACKAGE = Path(workflow.__file__).parent
PAGE = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
FORMAT, COLUMNS = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def outlines():
    exec(FORMAT, namespace := {"__name__": __name__})
    registry.FORMATS.insert(0, namespace["Outlines"]())
    yield
    del registry.FORMATS[0]


@pytest.mark.usefixtures("outlines")
def test_the_manuals_format_runs_alone_and_beside_coco(tmp_path, save):
    polygons = {"a": [2, 2, 30, 4, 9, 40], "b": [10.5, 3, 60, 20, 5, 44]}
    for name, polygon in polygons.items():
        line = f"{name}.png;leaf;{' '.join(map(str, polygon))}"
        (tmp_path / f"{name}.outlines").write_text(f"# outlines\n{line}\n")
    coco = save(document(((48, 64), [rectangle(1, 1, 9, 9)])))
    due = [*polygons.values(), rectangle(1, 1, 9, 9)["segmentation"][0]]
    for count, inputs in enumerate([[tmp_path / "a.outlines"], [tmp_path]], 1):
        workflow.run(inputs, tmp_path / f".{count}.zarr")
        masks = {s.file_name: s.masks[0] for s in workflow.open(tmp_path / f".{count}.zarr")}
        assert len(masks) == (1 if count == 1 else 3)
        for name, polygon in zip(["a.png", "b.png", "1.png"], due, strict=True):
            if name in masks:
                assert_array_equal(masks[name], object_mask([polygon], 48, 64))
    (tmp_path / "a.outlines").write_text("# outlines\na.png;leaf;1 2 x\n")
    [error] = workflow.check([tmp_path / "a.outlines", coco]).errors
    assert re.search(r"a\.outlines: annotations\[0\]: could not convert", error)


@pytest.mark.slow
def test_the_manuals_columns_go_from_a_file_to_samples_and_back(tmp_path, save, build):
    shutil.copytree(PACKAGE, tmp_path / "workflow")
    path = tmp_path / "workflow" / "schema.py"
    declarations = COLUMNS.partition("    ...")[0].replace("nan),", 'nan, coco="gps"),')
    path.write_text(path.read_text().replace("_COLUMNS = (\n", declarations))
    source = document(((9, 9), [rectangle(0, 0, 4, 4), rectangle(5, 5, 8, 8, distance=2.5)]))
    second = source | {"annotations": [], "images": [source["images"][0] | {"gps": [1, 2]}]}
    older = build(source).path
    script = f"""
import json, workflow
workflow.run({[str(save(source)), str(save(second))]!r}, "new.zarr")
ds, older = workflow.open("new.zarr"), workflow.open({str(older)!r})
values = ds[0].distance, ds[0].crop(5, 5, 4, 4).distance, ds[0].location, older[0].distance
print(json.dumps([[each.tolist() for each in values], ds.to_coco()]))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    values, exported = json.loads(printed)
    np.testing.assert_equal(values, [[np.nan, 2.5], [2.5], [1, 2], [np.nan, np.nan]])
    assert [each.get("distance") for each in exported["annotations"]] == [None, 2.5]
    assert exported["images"][0]["gps"] == [1, 2]
    assert workflow.verify(tmp_path / "new.zarr") == []  # This process lacks the columns.
    assert workflow.open(tmp_path / "new.zarr")[0].labels.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["position", "index", "labels", "height"])
def test_a_column_cannot_take_a_name_that_is_in_use(name):
    with pytest.raises(ValueError, match="a name that nothing else has"):
        schema.check_names(
            [*schema.COLUMNS.values(), Column(Level.OBJECT, name, "int8", missing=0)]
        )


def test_the_reserved_names_cover_the_tables_own():
    own = {each.name for each in fields(Annotations)[1:-1]}
    assert own - {"boxes", "keypoints", "attributes"} <= schema.RESERVED_NAMES


def test_values_that_do_not_fit_a_column_are_named():
    rows, wrong = read_column(
        Column(Level.IMAGE, "floor", "int8", missing=-1), [3, None, "x", 2.5, 300]
    )
    assert (rows.tolist(), list(wrong)) == ([3, -1, -1, -1, -1], [2, 3, 4])
    pairs = Column(Level.IMAGE, "spot", "float32", {"axis": 2}, missing=np.nan)
    rows, wrong = read_column(pairs, [[1, None], None, [1, 2, 3]])
    assert_array_equal(rows, [[1, np.nan], [np.nan] * 2, [np.nan] * 2])
    assert wrong == {2: "its spot [1, 2, 3] is not 2 numbers"}
