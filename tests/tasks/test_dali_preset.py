import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import GOLDEN, golden, merged, scenes

from workflow.config import load_config

DEFECTS = {
    "rle_and_polygon_same_label",
    "two_rles_same_label",
    "overlap_on_last_pixel",
    "lowest_label_has_no_segmentation",
}
OPTIONS = {
    "default": [],
    "avoid_class_remapping": ["masks.labels=id"],
    "no_crowd": ["objects.crowd=drop"],
    "no_crowd_skip_empty": ["objects.crowd=drop", "images.skip_empty=true"],
    "size_threshold_3": ["objects.min_box_size=3"],
}


@pytest.fixture
def source():
    """The golden document, with vertices rounded as DALI holds them."""
    document = json.loads((GOLDEN / "coco.json").read_bytes())
    for entry in document["annotations"]:
        if isinstance(entry["segmentation"], list):
            entry["segmentation"] = [np.float32(ring).tolist() for ring in entry["segmentation"]]
    return document


@pytest.mark.parametrize("option", OPTIONS)
def test_dali_outputs(build, save, source, option):
    expected = golden("dali_coco")
    dataset = build(save(source), load_config("dali", OPTIONS[option]))
    assert dataset.image_ids == expected[f"{option}/image_ids"].tolist()
    for image, entries, masks in scenes(source):
        key = f"{option}/{image['id']}"
        if f"{key}/mask" not in expected:
            continue
        sample = dataset.by_id(image["id"])
        assert_array_equal(sample.labels, expected[f"{key}/labels"])
        assert_allclose(sample.boxes_as("xywh"), expected[f"{key}/boxes"], atol=1e-5)
        if image["case"] in DEFECTS:
            kept = [entry["id"] in sample.annotation_ids for entry in entries]
            right, _ = merged(masks[kept], expected[f"{key}/labels"], None, "highest-label")
            assert_array_equal(sample.semantic, right)
            assert option != "default" or not np.array_equal(right, expected[f"{key}/mask"])
        else:
            assert_array_equal(sample.semantic, expected[f"{key}/mask"])


def test_normalised_boxes_and_polygons(build, save, source):
    expected = golden("dali_coco")
    for sample in build(save(source), "dali"):
        boxes = expected[f"ratio_ltrb/{sample.image_id}/boxes"]
        assert_allclose(sample.boxes_as(normalised=True), boxes, atol=1e-6)
        for option, polygons in {
            "polygon": sample.polygons,
            "polygon_ratio": sample.polygons_as(normalised=True),
        }.items():
            key = f"{option}/{sample.image_id}"
            rings = [(index, ring) for index, rings in enumerate(polygons) for ring in rings]
            for (index, ring), (owner, start, stop) in zip(
                rings, expected[f"{key}/polygons"], strict=True
            ):
                assert index == owner
                assert_allclose(ring, expected[f"{key}/vertices"][start:stop], atol=1e-6)


def test_dali_reference_pictures(build, real_data):
    folder = real_data / "formats" / "dali_coco_pixelwise"
    dataset = build(folder / "instances.json", "dali")
    assert len(dataset) == 6
    for sample in dataset:
        picture = cv2.imread(str(folder / "pixelwise_masks" / f"{sample.file_name[:-4]}.png"))
        assert_array_equal(sample.semantic[..., 0], (picture > 127) @ [3, 2, 1])
