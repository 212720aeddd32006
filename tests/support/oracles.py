"""Slow, plain versions of what the product computes. They share no code with it."""

import math
from pathlib import Path

import numpy as np
import zarr
from pycocotools import mask as coco_mask

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = Path(__file__).parents[1] / "cases"


def golden(name):
    return np.load(GOLDEN / f"{name}.npz")


def object_rle(segmentation, height, width):
    if isinstance(segmentation, list):
        return coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    if isinstance(segmentation["counts"], list):
        return coco_mask.frPyObjects(segmentation, height, width)
    return segmentation


def object_mask(segmentation, height, width):
    if not segmentation:
        return np.zeros((height, width), bool)
    return coco_mask.decode(object_rle(segmentation, height, width)).astype(bool)


def scenes(document):
    """Each image with its annotations and their masks."""
    for image in document["images"]:
        size = image["height"], image["width"]
        entries = [entry for entry in document["annotations"] if entry["image_id"] == image["id"]]
        masks = [object_mask(entry["segmentation"], *size) for entry in entries]
        yield image, entries, np.array(masks, bool).reshape(-1, *size)


def merged(masks, labels, crowds, overlap="smallest", unlabelled=0, ignore=255):
    """The semantic and instance masks, as int64; -1 in the latter where overlaps are ignored."""
    order = list(range(len(masks)))
    if overlap == "smallest":
        order.sort(key=lambda index: (not crowds[index], -int(masks[index].sum())))
    elif overlap == "highest-label":
        order.sort(key=lambda index: labels[index])
    semantic = np.full(masks.shape[1:], unlabelled, np.int64)
    instance = np.zeros(masks.shape[1:], np.int64)
    for index in order:
        semantic[masks[index]] = labels[index]
        instance[masks[index]] = index + 1
    if overlap == "ignore":
        semantic[masks.sum(axis=0) > 1] = ignore
        instance[masks.sum(axis=0) > 1] = -1
    return semantic[..., None], instance[..., None]


def roi_align(mask, roi, size=(28, 28), ratio=2, aligned=False):
    def weights(low, high, bins, pixels):
        start = float(low) - 0.5 * aligned
        length = float(high) - float(low)
        length = length if aligned else max(length, 1)
        samples = ratio if ratio > 0 else math.ceil(np.float32(length) / np.float32(bins))
        matrix = np.zeros((bins, pixels + 1))
        for index in range(bins):
            for sample in range(samples):
                position = start + (index + (sample + 0.5) / samples) * length / bins
                if -1 <= position <= pixels:
                    pixel, beyond = divmod(min(max(position, 0), pixels - 1), 1)
                    matrix[index, int(pixel)] += (1 - beyond) / samples
                    matrix[index, int(pixel) + 1] += beyond / samples
        return matrix[:, :-1]

    down = weights(roi[1], roi[3], size[0], mask.shape[0])
    across = weights(roi[0], roi[2], size[1], mask.shape[1])
    return down @ mask.astype(float) @ across.T


def iou(boxes, others):
    boxes, others = boxes[:, None], others[None]
    sides = (np.minimum(boxes, others)[..., 2:] - np.maximum(boxes, others)[..., :2]).clip(0)
    shared = sides.prod(axis=-1)
    areas = [(box[..., 2:] - box[..., :2]).prod(axis=-1) for box in (boxes, others)]
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(shared > 0, shared / (areas[0] + areas[1] - shared), 0)


def match(boxes, candidates, low, high, low_quality=False):
    if not len(boxes):
        return np.full(len(candidates), -1)
    ious = iou(boxes, candidates)
    best = ious.max(axis=0)
    kept = best >= high
    if low_quality:
        kept |= ((ious == ious.max(axis=1, keepdims=True, initial=0)) & (ious > 0)).any(axis=0)
    return np.where(kept, ious.argmax(axis=0), np.where(best < low, -1, -2))


def caffe_match(boxes, priors, threshold=0.5):
    matches = match(boxes, priors, threshold, threshold)
    remaining = iou(boxes, priors).T
    while remaining.max(initial=0) > 1e-6:
        prior, box = np.unravel_index(remaining.argmax(), remaining.shape)
        matches[prior] = box
        remaining[prior] = remaining[:, box] = 0
    return matches


def encode(rois, boxes, means=0, stds=(0.1, 0.1, 0.2, 0.2)):
    rois, boxes = rois.astype(float), boxes.astype(float)
    roi_sizes, sizes = rois[:, 2:] - rois[:, :2], boxes[:, 2:] - boxes[:, :2]
    shifts = (boxes[:, :2] + sizes / 2 - rois[:, :2] - roi_sizes / 2) / roi_sizes
    return (np.hstack([shifts, np.log(sizes / roi_sizes)]) - means) / stds


def assert_same_values(store, other, but=()):
    """Every array of two stores, as stock Zarr reads it, bit for bit."""
    arrays = dict(zarr.open_group(store, mode="r").members(max_depth=None))
    others = dict(zarr.open_group(other, mode="r").members(max_depth=None))
    assert arrays.keys() == others.keys()
    for path, array in arrays.items():
        if isinstance(array, zarr.Array) and path not in but:
            assert np.array_equal(array[...], others[path][...]), path
