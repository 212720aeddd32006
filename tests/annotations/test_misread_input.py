"""Input that would give a useless or wrong store, if it were read in the usual way."""

import numpy as np
import pytest
from documents import clean, document, rectangle
from numpy.testing import assert_allclose

import workflow

GOOD, BAD = rectangle(1, 1, 5, 5), {"bbox": [20, 20, -3, -3]}


def outcome(build, save, entries, config=None):
    """The message with which the run stops, or None. `check` must agree."""
    path, message = save(document(((30, 40), entries))), None
    try:
        build(path, config)
    except workflow.InputError as error:
        message = str(error)
    assert workflow.check(path, config=config).errors == [message] * bool(message)
    return message


@pytest.mark.parametrize(
    ("entries", "config", "lost"),
    [
        ([BAD], None, "all objects (1 of 1)"),
        ([BAD] * 3 + [GOOD] * 2, None, "most objects (3 of 5)"),
        ([BAD] * 3 + [GOOD], {"images.skip_empty": True}, "most objects (3 of 4)"),
        ([BAD] * 3 + [GOOD] * 3, None, None),
        ([BAD] * 3, {"objects.unusual": "allow"}, None),
        ([BAD | {"category_id": 2}] * 3 + [GOOD], {"masks.labels": ["class 1"]}, None),
        ([GOOD] * 3, {"objects.min_box_size": 9}, None),
        ([GOOD] * 9 + [BAD] * 3, {"objects.min_box_size": 9}, None),
        ([GOOD | {"category_id": 9}] * 3, {"objects.invalid": "skip"}, None),
    ],
)
def test_a_run_that_loses_most_objects_stops(build, save, entries, config, lost):
    message = outcome(build, save, entries, config)
    assert (lost in message and "usable box" in message) if lost else message is None


@pytest.mark.parametrize(
    ("boxes", "stops"),
    [
        ([[22, 14, 30, 22]] * 3, True),
        ([[22, 14, 30, 22]] * 3 + [[1, 1, 8, 8]] * 7, True),
        ([[22, 14, 30, 22]] * 3 + [[9, 9, 4, 4]] * 7, False),
        ([[30, 20, 15, 15]] * 5, False),
        ([[1, 1, 39, 29]] * 5, False),
    ],
)
def test_boxes_that_are_corners(build, save, boxes, stops):
    message = outcome(build, save, [{"bbox": box} for box in boxes])
    assert "would fit as corners" in message if stops else message is None


@pytest.mark.parametrize(
    "box",
    [
        {"x": 2, "y": 3, "w": "10", "h": 5},
        {"Left": 2, "Top": 3, "Width": 10, "Height": 5},
        {"x_min": 2, "y_min": 3, "x_max": 12, "y_max": 8},
    ],
)
def test_a_box_as_an_object(build, box):
    assert build(document(((30, 40), [{"bbox": box}])))[0].boxes.tolist() == [[2, 3, 12, 8]]
    with pytest.raises(workflow.InputError, match="names neither"):
        build(document(((30, 40), [{"bbox": {"cx": 2, "cy": 3, "w": 1, "h": 1}}])))


def test_lists_keyed_by_id(build):
    members = ("images", "annotations", "categories")
    keyed = {name: {each["id"]: each for each in clean()[name]} for name in members}
    assert build(keyed).to_coco() == build(clean()).to_coco()


def test_an_ignored_object_is_a_crowd(build):
    flags = [{"ignore": each} for each in (1, True, "yes", 0, 10, [1], None)]
    flags += [{"attributes": {"ignore": True}}, {"other": {"ignore": 1}}]
    sample = build(document(((30, 40), [GOOD | each for each in flags])))[0]
    assert np.flatnonzero(sample.is_crowd).tolist() == [0, 1, 2, 7]
    assert len(sample.rois) == 5


def test_a_rotated_box_turns_once(build):
    turned = {"bbox": [10, 10, 8, 4], "segmentation": [], "attributes": {"rotation": 30}}
    entries = [turned, turned | {"attributes": {"rotation": 0.0}}, turned | GOOD]
    dataset = build(document(((30, 40), entries)))
    cos, sin = np.cos(np.pi / 6), 0.5
    corners = np.array([[-4, -2], [4, -2], [4, 2], [-4, 2]]) @ [[cos, sin], [-sin, cos]] + [14, 12]
    assert_allclose(dataset[0].polygons[0][0], corners, rtol=1e-6)
    assert dataset[0].has_mask.tolist() == [False, False, True]
    for sample in dataset[0], build(dataset.to_coco())[0]:
        due = [[*corners.min(0), *corners.max(0)], [10, 10, 18, 14], [1, 1, 5, 5]]
        assert_allclose(sample.boxes, due, rtol=1e-6)
        assert sample.attributes[0] == {"rotation": 30}
