"""Masks as polygons, against pycocotools' pixels."""

from itertools import pairwise

import cv2
import numpy as np
import pytest
from documents import compressed_rle, document, random_document
from numpy.testing import assert_array_equal
from oracles import object_mask

from workflow.exporters.contours import mask_polygons


def polygon_lists(dataset, as_one):
    """For each object, its rings as COCO has them."""
    lists = []
    for _, part in dataset._view.in_order():
        found = mask_polygons(part, as_one)
        rings = [found.vertices[a:b].ravel().tolist() for a, b in pairwise(found.vertex_offsets)]
        lists += [rings[a:b] for a, b in pairwise(found.ring_offsets)]
    return lists


@pytest.mark.parametrize("as_one", [False, True])
def test_polygons_give_the_same_pixels(build, as_one):
    dataset = build(random_document(3, images=150), {"store.partition_size": 7})
    masks = [mask for sample in dataset for mask in sample.masks]
    for mask, rings in zip(masks, polygon_lists(dataset, as_one), strict=True):
        assert_array_equal(object_mask(rings, *mask.shape), mask)
        assert bool(rings) == mask.any()
        assert len(rings) <= 1 or not as_one
        for ring in rings:
            points = np.reshape(ring, (-1, 2))
            assert len(points) >= 3 and (points >= 0).all() and (points <= mask.shape[::-1]).all()


def test_each_part_is_one_polygon_with_its_holes(build):
    random = np.random.default_rng(0)
    masks = [random.random((30, 40)) < share for share in np.linspace(0.05, 0.95, 30)]
    entries = [{"segmentation": compressed_rle(mask)} for mask in masks]
    lists = polygon_lists(build(document(((30, 40), entries))), False)
    for mask, rings in zip(masks, lists, strict=True):
        count, parts = cv2.connectedComponents(mask.view(np.uint8), connectivity=8)
        expected = sorted((parts == part).tobytes() for part in range(1, count))
        assert sorted(object_mask([ring], 30, 40).tobytes() for ring in rings) == expected


def test_annotated_polygons_are_kept(build):
    triangles = [[1.2, 1, 20, 3.4, 5, 18], [25, 2, 38, 2, 22, 4]]
    dataset = build(document(((30, 40), [{"segmentation": triangles}])))
    assert polygon_lists(dataset, False) == [triangles]
    seam = [20, 3.4, 22, 4, *triangles[1], 20, 3.4]
    assert polygon_lists(dataset, True) == [[[1.2, 1, *seam, 5, 18]]]
