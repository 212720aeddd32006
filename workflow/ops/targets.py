"""Mask R-CNN's mask targets, from bitmaps or from spans."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Array, Call
from workflow.ops.dispatch import begin

MaskSize = int | Sequence[int]


def mask_targets(
    rois: Array,
    gt_masks: Array,
    matches: Array,
    *,
    mask_size: MaskSize = (28, 28),
    sample_ratio: int = 2,
    aligned: bool = False,
) -> Array:
    """ROIAlign of each RoI's matched mask, without a class axis.

    rois: (..., N, 4), corners in pixels. gt_masks: (..., M, H, W), of any numbers.
    matches: (..., N), indices into `gt_masks`; a negative one gives zeros.
    sample_ratio: samples to a bin along each axis; 0 or less for about one a pixel.
    Returns (..., N, h, w), not thresholded: the masks' dtype if that is a float, else float32.
    """
    with begin("mask_targets", rois, gt_masks, matches) as call:
        sampling = _sampling(call, mask_size, sample_ratio, aligned)
        return call.result(_from_bitmaps(call, rois, gt_masks, matches, sampling), gt_masks)


def mrcnn_mask_target(
    rois: Array,
    gt_masks: Array,
    matches: Array,
    cls_targets: Array,
    *,
    num_rois: int,
    num_classes: int,
    mask_size: MaskSize,
    sample_ratio: int = 2,
    aligned: bool = False,
    copy: bool = False,
) -> tuple[Array, Array]:
    """MXNet's operator: `mask_targets` repeated for every class, and the weights that pick one.

    cls_targets: (..., N). Class 0 is not special: give background a value outside 0..C - 1.
    Returns the targets and the weights, both (..., N, C, h, w). They are broadcast views unless
    `copy` is set.
    """
    with begin("mrcnn_mask_target", rois, gt_masks, matches, cls_targets) as call:
        sampling = _sampling(call, mask_size, sample_ratio, aligned)
        shape = call.boxes("rois", rois).shape[:-1]
        if shape[-1] != num_rois:
            raise call.error(f"num_rois is {num_rois!r}, but rois has {shape[-1]} an image.")
        classes = call.whole("cls_targets", call.shaped("cls_targets", cls_targets, shape))
        count = call.integer("num_classes", num_classes, 1, limits.MAX_LABEL + 1)
        targets = _from_bitmaps(call, rois, gt_masks, matches, sampling)
        return with_class_axis(call, targets, classes, count, copy, gt_masks)


def with_class_axis(
    call: Call, targets: NDArray, classes: NDArray, count: int, copy: bool, like: Array = None
) -> tuple[Array, Array]:
    """Broadcast `targets` (..., N, h, w) over `count` classes, and make MXNet's class weights.

    classes: (..., N). Both results are (..., N, count, h, w).
    """
    shape = (*classes.shape, count, *targets.shape[-2:])
    weights = (classes[..., None] == call.xp.arange(count)).astype(targets.dtype)
    return (
        call.broadcast(call.result(targets[..., None, :, :], like), shape, copy),
        call.broadcast(call.result(weights[..., None, None], like), shape, copy),
    )


def targets_from_spans(
    spans: Spans,
    size: tuple[int, int],
    rois: Array,
    matches: Array,
    mask_size: MaskSize,
    sample_ratio: int,
    aligned: bool,
) -> Array:
    """`mask_targets` for the objects of one image of `size`, height and width."""
    with begin("Sample.mask_targets", rois, matches) as call:
        boxes, indices = _rois_and_matches(call, rois, matches, len(spans))
        targets = call.backend.span_targets(
            spans,
            np.full(len(spans), size[0]),
            np.full(len(spans), size[1]),
            boxes.reshape(-1, 4),
            indices.ravel(),
            **_sampling(call, mask_size, sample_ratio, aligned),
        )
        return call.result(targets.reshape(*indices.shape, *targets.shape[1:]))


def _sampling(call: Call, mask_size: Any, sample_ratio: int, aligned: bool) -> dict[str, Any]:
    mask_size = mask_size.tolist() if hasattr(mask_size, "tolist") else mask_size
    sides = mask_size if hasattr(mask_size, "__len__") else (mask_size, mask_size)
    if len(sides) != 2:
        raise call.error(f"mask_size must be a height and a width, not {mask_size!r}.")
    return {
        "mask_size": [call.integer("mask_size", side, 1, limits.MAX_MASK_SIZE) for side in sides],
        "sample_ratio": max(
            call.integer("sample_ratio", sample_ratio, -math.inf, limits.MAX_SAMPLE_RATIO), 0
        ),
        "aligned": bool(aligned),
    }


def _rois_and_matches(
    call: Call, rois: Array, matches: Array, objects: int
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    boxes = call.finite("rois", call.boxes("rois", rois), limits.MAX_COORDINATE)
    indices = call.whole("matches", call.shaped("matches", matches, boxes.shape[:-1]), objects)
    return boxes.astype(np.float32, copy=False), indices


def _from_bitmaps(
    call: Call, rois: Array, gt_masks: Array, matches: Array, sampling: dict[str, Any]
) -> NDArray:
    masks = call.array("gt_masks", gt_masks)
    if masks.ndim < 3 or (masks.shape[-3] and 0 in masks.shape[-2:]):
        raise call.error(f"gt_masks must have the shape (..., M, H, W), not {masks.shape}.")
    boxes, indices = _rois_and_matches(call, rois, matches, masks.shape[-3])
    if masks.shape[:-3] != boxes.shape[:-2]:
        raise call.error(
            f"rois has the shape {boxes.shape} and gt_masks {masks.shape}. Give (..., N, 4) and "
            "(..., M, H, W) with the same leading axes."
        )
    dtype = np.float64 if masks.dtype == np.float64 else np.float32
    targets = call.xp.empty((*indices.shape, *sampling["mask_size"]), dtype)
    call.backend.bitmap_targets(
        masks, boxes, indices, sampling["sample_ratio"], sampling["aligned"], targets
    )
    return targets
