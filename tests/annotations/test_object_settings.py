import numpy as np
import pytest
from documents import compressed_rle, document, rectangle
from numpy.testing import assert_allclose, assert_array_equal

from workflow import InputError

SIZE = (12, 20)


@pytest.mark.parametrize(
    ("crowd", "flags", "painted", "matches"),
    [
        ("keep", [False, True], [1, 2], [0]),
        ("object", [False, False], [2, 2], [0, 1]),
        ("ignore", [False, True], [1, 255], [0]),
        ("drop", [False], [1, 0], [0]),
    ],
)
def test_crowds(build, crowd, flags, painted, matches):
    entries = [rectangle(0, 0, 10, 10), rectangle(8, 0, 12, 4, iscrowd=1, category_id=2)]
    sample = build(document((SIZE, entries)), {"objects.crowd": crowd})[0]
    assert sample.is_crowd.tolist() == flags
    assert sample.semantic[1, [9, 11], 0].tolist() == painted
    assert sample.rois.matches.tolist() == matches


def test_boxes_come_from_the_file_the_geometry_or_the_mask(build):
    mask = np.zeros(SIZE, bool)
    mask[2:5, 7:19] = True
    entries = [
        rectangle(1.2, 2, 5.8, 7) | {"bbox": [1, 2, 5.5, 5]},
        rectangle(-3.25, 2, 5.8, 7) | {"bbox": None},
        {"segmentation": compressed_rle(mask), "bbox": [0, 0, 0, 0]},
    ]
    source = document((SIZE, entries))
    dataset = build(source)
    assert_allclose(dataset[0].boxes, [[1, 2, 6.5, 7], [-3.25, 2, 5.8, 7], [7, 2, 19, 5]])
    assert dataset.summary.problems == {"box_from_geometry": 2}
    from_masks = build(source, {"objects.boxes": "mask"})[0]
    assert from_masks.boxes.tolist() == [[1, 2, 6, 7], [0, 2, 6, 7], [7, 2, 19, 5]]


@pytest.mark.parametrize("absent", [[], None, [[]], "", {}])
def test_an_object_without_a_mask_keeps_its_box_and_has_no_mask_target(build, absent):
    entries = [{"bbox": [1, 2, 3, 4], "segmentation": absent}, rectangle(5, 5, 9, 9)]
    dataset = build(document((SIZE, entries)))
    sample = dataset[0]
    assert sample.has_mask.tolist() == [False, True]
    assert sample.masks.sum(axis=(1, 2)).tolist() == [0, 16]
    assert sample.rois.matches.tolist() == [1, 0]
    assert sample.rois.has_mask.tolist() == [True, False]
    assert sample.rois.mask_targets.shape == (1, 28, 28)
    assert dataset.summary.problems == {"no_mask": 1}


def test_a_missing_mask_is_filled_from_the_box_or_dropped(build):
    source = document((SIZE, [{"bbox": [1, 2, 3, 4]}, rectangle(5, 5, 9, 9), {}]))
    filled = build(source, {"objects.missing_mask": "box"})
    assert_array_equal(np.argwhere(filled[0].masks[0])[[0, -1]], [[2, 1], [5, 3]])
    assert len(filled[0].rois.mask_targets) == 2
    assert filled.summary.problems == {"mask_from_box": 1, "no_box_or_mask": 1}
    dropped = build(source, {"objects.missing_mask": "drop"})[0]
    assert dropped.annotation_ids == [2]
    assert set(np.unique(dropped.instance)) == {0, 1}


def test_small_boxes_and_then_empty_images_are_left_out(build):
    exactly = rectangle(0.7, 0, 3.7, 9) | {"bbox": [0.7, 0, 3, 9]}
    source = document(
        (SIZE, [rectangle(0, 0, 2, 9)]), (SIZE, []), (SIZE, [rectangle(0, 0, 9, 2), exactly])
    )
    dataset = build(source, {"objects.min_box_size": 3, "images.skip_empty": True})
    assert dataset.image_ids == [3]
    assert dataset[0].annotation_ids == [3]
    assert_allclose(dataset[0].polygons[0][0].ravel(), exactly["segmentation"][0])
    assert [(problem.kind, problem.annotation_id) for problem in dataset.problems] == [
        ("too_small", 1),
        ("too_small", 2),
    ]
    assert "Left out: 2 images without objects" in str(dataset.summary)
    with pytest.raises(InputError, match="no image has an object left"):
        build(source, {"objects.min_box_size": 30, "images.skip_empty": True})


def test_a_flat_box_is_kept_without_a_roi(build):
    dataset = build(document((SIZE, [rectangle(2, 3, 9, 3), rectangle(1, 1, 5, 5)])))
    assert len(dataset[0].boxes) == 2
    assert dataset[0].rois.matches.tolist() == [1]
    assert dataset.summary.problems == {"empty_mask": 1, "flat_box": 1}


def test_areas_and_difficult_flags(build):
    entries = [rectangle(0, 0, 2, 3, area=5.5, difficult=1), rectangle(0, 0, 2, 3)]
    sample = build(document((SIZE, entries)))[0]
    assert sample.areas.tolist() == [5.5, 6]
    assert sample.is_difficult.tolist() == [True, False]
