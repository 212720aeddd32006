"""Mask R-CNN's mask targets, from bitmaps or from spans."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from workflow import limits
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import FLOAT32, FLOAT64, Array, Call
from workflow.ops.dispatch import begin
from workflow.ops.mask_runs import MaskRuns
from workflow.ops.repeated_calls import replayed

MaskSize = int | Sequence[int]
_MASK_SIZE = (28, 28)
_Sampling = tuple[tuple[int, int], int, bool]  # mask_size, sample_ratio and aligned


@replayed
def mask_targets(
    rois: Array,
    gt_masks: Array,
    matches: Array,
    *,
    mask_size: MaskSize = _MASK_SIZE,
    sample_ratio: int = 2,
    aligned: bool = False,
) -> Array:
    """ROIAlign of each RoI's matched mask, without a class axis.

    rois: (..., N, 4), corners in pixels. gt_masks: (..., M, H, W), of any numbers, or `MaskRuns`.
    matches: (..., N), indices into `gt_masks`; a negative one gives zeros.
    sample_ratio: samples to a bin along each axis; 0 or less for about one a pixel.
    Returns (..., N, h, w), not thresholded: the masks' dtype if that is a float, else float32.
    """
    with begin("mask_targets", rois, _array_of(gt_masks), matches) as call:
        sampling = _sampling(call, mask_size, sample_ratio, aligned)
        targets = _targets(call, call.boxes("rois", rois), gt_masks, matches, sampling)
        return call.result(targets, gt_masks)


@replayed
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
    with begin("mrcnn_mask_target", rois, _array_of(gt_masks), matches, cls_targets) as call:
        sampling = _sampling(call, mask_size, sample_ratio, aligned)
        boxes = call.boxes("rois", rois)
        shape = boxes.shape[:-1]
        if shape[-1] != num_rois:
            raise call.error(f"num_rois is {num_rois!r}, but rois has {shape[-1]} an image.")
        classes = call.whole("cls_targets", call.shaped("cls_targets", cls_targets, shape))
        count = call.integer("num_classes", num_classes, 1, limits.MAX_LABEL + 1)
        targets = _targets(call, boxes, gt_masks, matches, sampling)
        return with_class_axis(call, targets, classes, count, copy, gt_masks)


def with_class_axis(
    call: Call, targets: NDArray, classes: NDArray, count: int, copy: bool, like: Array = None
) -> tuple[Array, Array]:
    """Broadcast `targets` (..., N, h, w) over `count` classes, and make MXNet's class weights.

    classes: (..., N). Both results are (..., N, count, h, w).
    """
    size, weights = targets.shape[-2:], call.backend.one_hot(classes, count, targets.dtype)
    shape = (*weights.shape, *size)
    return (
        call.broadcast(call.result(targets.reshape(*classes.shape, 1, *size), like), shape, copy),
        call.broadcast(call.result(weights.reshape(*weights.shape, 1, 1), like), shape, copy),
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
        sampling = _sampling(call, mask_size, sample_ratio, aligned)
        boxes = call.boxes("rois", rois)
        indices = call.shaped("matches", matches, boxes.shape[:-1])
        arrays = call.rois_and_matches(boxes, indices, len(spans))
        shape = (1, len(spans), *size)
        return call.result(call.backend.batch_targets(spans, shape, *arrays, *sampling))


def _array_of(gt_masks: Array) -> Array:
    return gt_masks.words if type(gt_masks) is MaskRuns else gt_masks


def _sampling(call: Call, mask_size: Any, sample_ratio: int, aligned: bool) -> _Sampling:
    if mask_size is _MASK_SIZE and type(sample_ratio) is int and sample_ratio == 2:
        return mask_size, 2, bool(aligned)
    mask_size = mask_size.tolist() if hasattr(mask_size, "tolist") else mask_size
    sides = mask_size if hasattr(mask_size, "__len__") else (mask_size, mask_size)
    if len(sides) != 2:
        raise call.error(f"mask_size must be a height and a width, not {mask_size!r}.")
    height = call.integer("mask_size", sides[0], 1, limits.MAX_MASK_SIZE)
    width = call.integer("mask_size", sides[1], 1, limits.MAX_MASK_SIZE)
    ratio = call.integer("sample_ratio", sample_ratio, -math.inf, limits.MAX_SAMPLE_RATIO)
    return (height, width), max(ratio, 0), bool(aligned)


def _targets(
    call: Call, boxes: NDArray, gt_masks: Array, matches: Array, sampling: _Sampling
) -> NDArray:
    are_runs = type(gt_masks) is MaskRuns
    masks = call.array("gt_masks", gt_masks.words if are_runs else gt_masks)
    shape = gt_masks.shape if are_runs else masks.shape
    if len(shape) < 3 or (shape[-3] and 0 in shape[-2:]):
        raise call.error(f"gt_masks must have the shape (..., M, H, W), not {shape}.")
    indices = call.shaped("matches", matches, boxes.shape[:-1])
    boxes, indices = call.rois_and_matches(boxes, indices, shape[-3])
    if shape[:-3] != boxes.shape[:-2]:
        raise call.error(
            f"rois has the shape {boxes.shape} and gt_masks {shape}. Give (..., N, 4) and "
            "(..., M, H, W) with the same leading axes."
        )
    if are_runs:
        spans = gt_masks.spans(masks, call.address(masks))
        return call.backend.batch_targets(spans, shape, boxes, indices, *sampling)
    mask_size, sample_ratio, aligned = sampling
    dtype = FLOAT64 if masks.dtype == FLOAT64 else FLOAT32
    targets = call.xp.empty((*indices.shape, *mask_size), dtype)
    call.backend.bitmap_targets(masks, boxes, indices, sample_ratio, aligned, targets)
    return targets
