"""What a format says through `Document`, beyond boxes and outlines, reaches the store."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import object_mask

import workflow
from workflow.fields import encode_fields
from workflow.formats import registry
from workflow.formats.documents import Category, Document
from workflow.formats.protocol import Format
from workflow.problems import Kind

SMALL, LARGE = [4, 4, 8, 4, 8, 8, 4, 8], [0, 0, 12, 0, 12, 12, 0, 12]
DIAMOND = [10, 2, 18, 10, 10, 18, 2, 10]


class Calls(Format):
    """A line "calls", then JSON: the image's metadata and each annotation's keywords."""

    name = title = "calls"
    suffixes = (".calls",)

    def recognises(self, source):
        return source.head.startswith(b"calls")

    def cut(self, source):
        metadata, annotations = json.loads(source.text().partition("\n")[2])
        document = Document()
        document.add_image(source.file.base_name, "a.png", 20, 20, metadata=metadata)
        for each in annotations:
            piece = json.dumps([each.pop("polygon")]).encode() if "polygon" in each else b""
            each |= {key: Kind(each[key]) for key in ("left_out", "noted") if key in each}
            name = each.pop("name", "cat")
            document.add_annotation(source.file.base_name, name, piece=piece, **each)
        fields = encode_fields({"supercategory": "animal"})
        document.categories = [Category(None, "cat", fields=fields), Category(None, "dog")]
        return document

    def read(self, piece, height, width):
        return json.loads(piece)


@pytest.fixture
def run(tmp_path):
    def run(annotations, config=None, metadata=None):
        (tmp_path / "a.calls").write_text("calls\n" + json.dumps([metadata, annotations]))
        workflow.run(tmp_path / "a.calls", tmp_path / "s.zarr", config=config, overwrite=True)
        return workflow.open(tmp_path / "s.zarr")

    registry.FORMATS.insert(0, Calls())
    yield run
    del registry.FORMATS[0]


def test_fields_reach_the_samples(run):
    first = {"polygon": SMALL, "score": 0.5, "keypoints": [[1, 2, 2]], "attributes": {"id": "x"}}
    dataset = run([first, {"polygon": LARGE, "keypoints": [3, 4, 1, 5, 6, 2]}], metadata={"a": 1})
    sample = dataset[0]
    assert_array_equal(sample.scores, [0.5, np.nan])
    assert sample.keypoints.tolist() == [[[1, 2, 2], [0, 0, 0]], [[3, 4, 1], [5, 6, 2]]]
    assert (sample.attributes, sample.metadata) == ([{"id": "x"}, {}], {"a": 1})
    assert dataset.categories == [{}, {"supercategory": "animal"}, {}]
    assert run([], metadata={"a": [1]})[0].metadata == {"a": [1]}


@pytest.mark.parametrize(
    ("orders", "config", "on_top"),
    [
        ((0, 1), None, 2),
        ((-1, None), None, 2),
        ((1, 1), None, 1),
        ((0, 1), {"masks.overlap": "smallest"}, 1),
        ((1, 0), {"masks.overlap": "last"}, 2),
        ((1, 0), {"masks.overlap": "last", "masks.z_order": True}, 1),
    ],
)
def test_a_formats_order_decides_unless_a_rule_is_set(run, orders, config, on_top):
    shapes = [
        {"polygon": each, "z_order": z} for each, z in zip((SMALL, LARGE), orders, strict=True)
    ]
    assert run(shapes, config)[0].instance[5, 5, 0] == on_top


def test_a_rotated_box_is_no_mask(run):
    box = {"polygon": DIAMOND, "is_box": True}
    assert not run([box]).has_masks
    sample = run([box, {"polygon": SMALL}])[0]
    assert sample.boxes[0].tolist() == [2, 2, 18, 18]
    assert sample.polygons[0][0].ravel().tolist() == DIAMOND
    assert sample.has_mask.tolist() == [False, True] and not sample.masks[0].any()
    assert np.count_nonzero(sample.semantic) == 16
    assert len(run([box, {"polygon": SMALL}], {"objects.missing_mask": "drop"})[0].labels) == 1
    filled = run([box], {"objects.missing_mask": "box"})[0]
    assert_array_equal(filled.masks[0], object_mask([DIAMOND], 20, 20))


def test_a_format_leaves_out_notes_and_refuses(run):
    shapes = [{"left_out": Kind.REPLACED, "name": None}, {"polygon": SMALL, "noted": Kind.CROWD}]
    dataset = run(shapes)
    assert [each.kind for each in dataset.problems] == [Kind.REPLACED, Kind.CROWD]
    assert len(dataset[0].labels) == 1
    with pytest.raises(workflow.InputError, match="it is bent"):
        run([{"polygon": SMALL, "invalid": "it is bent"}])


def test_shapes_without_an_area_count_as_lost_unless_a_setting_leaves_them_out(run):
    shapes = [{"left_out": Kind.NO_AREA, "name": "dog"}] * 3 + [{"polygon": SMALL}]
    with pytest.raises(workflow.InputError, match=r"most objects \(3 of 4\).*lines"):
        run(shapes)
    assert len(run(shapes, {"masks.labels": ["cat"]})[0].labels) == 1
    assert len(run([{"left_out": Kind.SUPERSEDED}] * 3 + shapes[3:])[0].labels) == 1
