import json

import numpy as np
import pytest
from documents import document, random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import GOLDEN, golden, merged, object_rle, scenes


@pytest.mark.parametrize("seed", range(3))
def test_random_geometry_gives_pycocotools_pixels(build, seed):
    source = random_document(seed, images=400)
    for sample, (_, entries, masks) in zip(build(source), scenes(source), strict=True):
        assert sample.annotation_ids == [entry["id"] for entry in entries]
        assert sample.masks.dtype == bool
        assert_array_equal(sample.masks, masks)


def test_real_coco_gives_pycocotools_pixels(build, real_data):
    path = real_data / "coco" / "instances.json"
    source = json.loads(path.read_bytes())
    labels = {
        id_: label for label, id_ in enumerate(sorted(c["id"] for c in source["categories"]), 1)
    }
    dataset = build(path)
    for sample, (image, entries, masks) in zip(dataset, scenes(source), strict=True):
        assert (sample.image_id, sample.file_name) == (image["id"], image["file_name"])
        assert sample.annotation_ids == [entry["id"] for entry in entries]
        assert np.array_equal(sample.masks, masks)
        wanted = [labels[entry["category_id"]] for entry in entries]
        semantic, instance = merged(masks, wanted, [entry["iscrowd"] for entry in entries])
        assert np.array_equal(sample.semantic, semantic)
        assert np.array_equal(sample.instance, instance)
    assert dataset.summary.problems == {"crowd": 43}


def test_golden_masks(build):
    expected = golden("pycocotools")
    compared = 0
    for sample in build(GOLDEN / "coco.json"):
        for number, mask in zip(sample.annotation_ids, sample.masks, strict=True):
            if f"ann{number}" in expected:
                assert_array_equal(mask, expected[f"ann{number}"])
                compared += 1
    assert compared >= 50


def test_stored_rle_is_the_text_that_pycocotools_writes(build):
    source = random_document(5)
    for sample, (_, entries, _) in zip(build(source), scenes(source), strict=True):
        for rle, entry in zip(sample.rles, entries, strict=True):
            expected = object_rle(entry["segmentation"], sample.height, sample.width)["counts"]
            assert rle["counts"] == (expected if isinstance(expected, str) else expected.decode())


def test_far_vertices_and_thousands_of_crossings(build):
    random = np.random.default_rng(0)
    far = [{"segmentation": [random.uniform(-2e5, 2e5, 10).tolist()]} for _ in range(5)]
    tangled = {"segmentation": [(random.random(6000) * 60).tolist()] * 2}
    source = document(((70, 50), [*far, tangled]))
    assert_array_equal(build(source)[0].masks, next(scenes(source))[2])


@pytest.mark.parametrize("size", [(65_535, 3), (3, 65_535)])
def test_the_longest_side(build, size):
    height, width = size
    source = document((size, [rectangle(1, 1, width, height), rectangle(0, 0, 2, 2)]))
    sample = build(source)[0]
    masks = next(scenes(source))[2]
    assert_array_equal(sample.masks, masks)
    assert_array_equal(sample.instance, merged(masks, [1, 1], [0, 0])[1])
