"""A COCO dict and Detectron2's dataset dicts, against the same annotations in a file."""

import enum
import tracemalloc

import numpy as np
import pytest
from documents import random_document
from numpy.testing import assert_allclose, assert_array_equal
from oracles import assert_same_values
from PIL import Image
from pycocotools import mask as coco_mask

import workflow
from workflow import InputError
from workflow.tasks.given_records import as_files

BoxMode = enum.IntEnum("BoxMode", "XYXY_ABS XYWH_ABS XYXY_REL XYWH_REL XYWHA_ABS", start=0)
SQUARE = np.zeros((20, 40), bool)
SQUARE[5:15, 10:30] = True


def record(*annotations, **fields):
    return {"file_name": "a.jpg", "height": 20, "width": 40, "annotations": annotations} | fields


def test_a_coco_dict_is_its_file(build, client, tmp_path):
    document = random_document(3, images=5, sides=(17, 30))
    expected = build(document)
    images = [each | {"height": np.int64(each["height"])} for each in document["images"]]
    for _ in range(2):  # The second run finds the store finished.
        given = document | {"images": images, "annotations": iter(document["annotations"])}
        workflow.run(given, tmp_path / "out", config={"objects.unusual": "allow"}, client=client)
    assert_same_values(tmp_path / "out", expected.path)
    report = workflow.check(document, config={"objects.unusual": "allow"})
    assert (report.images, report.objects) == (5, expected.summary.objects)


@pytest.mark.parametrize(
    ("mode", "box", "segmentation"),
    [
        (BoxMode.XYXY_ABS, np.float32([10, 5, 30, 15]), [np.array([10, 5, 30, 5, 30, 15, 10, 15])]),
        (BoxMode.XYWH_ABS, (10, 5, np.float64(20), 10), SQUARE),
        (2, [0.25, 0.25, 0.75, 0.75], coco_mask.encode(np.asfortranarray(SQUARE, np.uint8))),
        ("XYWH_REL", [0.25, 0.25, 0.5, 0.5], SQUARE.astype(np.uint8)),
    ],
)
def test_records(build, mode, box, segmentation):
    annotation = {"bbox": box, "bbox_mode": mode, "segmentation": segmentation}
    annotation |= {"category_id": np.int64(2), "keypoints": np.float32([11, 6, 2]), "tag": "x"}
    dataset = build(record(annotation, image_id=f"n{k}", day=k) for k in range(3))
    assert (dataset.image_ids, dataset.classes[1:]) == (["n0", "n1", "n2"], ["0", "1", "2"])
    sample = dataset[2]
    assert_array_equal(sample.masks, [SQUARE])
    assert (sample.boxes.tolist(), sample.labels.tolist()) == ([[10, 5, 30, 15]], [3])
    assert (sample.attributes, sample.metadata) == ([{"tag": "x"}], {"day": 2})
    assert sample.keypoints.tolist() == [[[11, 6, 2]]]


def test_rotated_boxes_turn_against_the_clock(build):
    box = {"bbox": [20, 10, 10, 0.002, 30], "bbox_mode": BoxMode.XYWHA_ABS, "category_id": "cat"}
    [sample] = build([record(box)])
    corners = np.reshape(sample.polygons[0][0], (4, 2))
    assert_allclose(corners[corners[:, 0].argmax()], [20 + 5 * 0.75**0.5, 7.5], atol=0.01)
    assert (sample.class_names, sample.has_mask.tolist()) == (["cat"], [False])


def test_records_lead_to_their_images(build, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (40, 20), (ord(name),) * 3).save(tmp_path / name / "1.png")
    monkeypatch.chdir(tmp_path)
    for names in [tmp_path / "a/1.png", tmp_path / "b/1.png"], ["a/1.png", "b/1.png"]:
        dataset = build([{"file_name": name} for name in names])
        assert [sample.image[19, 39, 0] for sample in dataset] == [97, 98]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([record(), record({"category_id": 0, "bbox": [1, 1, 2, 2]})], r"records\[1\].*bbox_mode"),
        ([record({"bbox_mode": 0})], r"\['annotations'\]\[0\]: it needs a category_id"),
        ([record({"category_id": 0, "bbox": 3, "bbox_mode": 0})], r"records\[0\]"),
        ([{"image_id": 1, "bbox": [1, 1, 2, 2]}], "not one of Detectron2's dataset dicts"),
        ([{"file_name": "a.jpg", "sem_seg_file_name": "a.png"}], "semantic-masks"),
        ({"annotations": []}, "the dict: its list of images is missing"),
        (iter([]), "No annotation"),
        (7, "cannot be a int"),
    ],
    ids=range(8),
)
def test_refusals(tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        workflow.run(given, tmp_path / "out")


def test_a_generators_records_are_not_held():
    annotation = {"category_id": 0, "segmentation": [np.arange(200.0)]}
    tracemalloc.start()
    try:
        with as_files(record(annotation) for _ in range(5000)) as ([file], _):
            assert file.measured().size > 5_000_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert not file.exists()


@pytest.mark.parametrize(
    "mask", [SQUARE.tolist(), (SQUARE * 1.0).tolist(), list(SQUARE * 1), SQUARE * np.uint8(255)]
)
def test_other_forms_of_a_bitmap(build, mask):
    assert_array_equal(build([record({"category_id": 0, "segmentation": mask})])[0].masks, [SQUARE])


def test_equally_long_polygons_are_no_bitmap(build):
    parts = [[x, 5, x + 5, 5, x + 5, 15, x, 15] for x in range(10, 30, 5)]
    given = [{"category_id": 0, "segmentation": each} for each in (parts, np.float32(parts))]
    assert_array_equal(build([record(*given)])[0].masks, [SQUARE] * 2)


@pytest.mark.parametrize(
    "mask",
    [
        SQUARE * np.float32(0.9),
        (SQUARE * 0.9).tolist(),
        (SQUARE * 255).tolist(),
        SQUARE[:18] * 9.0 - 4,
        SQUARE * np.arange(40, dtype=np.uint8),
    ],
)
def test_a_mask_that_needs_a_threshold_is_refused(build, mask):
    with pytest.raises(InputError, match=r"\[0\]\['annotations'\]\[0\]: .* x 40 .*mask > 0\.5"):
        build([record({"category_id": 0, "segmentation": mask})])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("objects", [{"label": "cat"}]),
        ("boxes", np.ones((1, 4))),
        ("found", [{"category_id": 0}]),
        ("found", {"bbox": [[1, 1, 9, 9]]}),
    ],
)
def test_objects_under_another_name_are_refused(build, key, value):
    image = {"file_name": "a.jpg", "height": 20, "width": 40, "captions": [{"text": "a cat"}]}
    with pytest.raises(InputError, match=rf"\[1\]: it has '{key}'.*under 'annotations'"):
        build([image, image | {key: value}])


def test_numbered_classes_can_be_named(build):
    given = [record({"category_id": 0, "segmentation": SQUARE})]
    assert build(given, {"masks.rename": {"0": "leaf"}})[0].class_names == ["leaf"]
