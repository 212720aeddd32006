"""Matching with a thread for each candidate, and sampling with one for each image."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import (
    ArrayType,
    IndexPlanes,
    IndexRows,
    Indices,
    RealRows,
    Rois,
    cuda_kernel,
)
from workflow.gpu.device import Device
from workflow.kernels.boxes import matching
from workflow.kernels.boxes.matching import BACKGROUND, IGNORED, LAST_BEST, LOW_QUALITY, THRESHOLD
from workflow.kernels.boxes.sampling import sample_image

_Pool = Annotated[NDArray, ArrayType(1, "int32")]
_Samples = Annotated[NDArray, ArrayType(1, "int8")]
_Seeds = Annotated[NDArray, ArrayType(1, "uint64")]

# The rows of `images`, (4, B + 1): where each image's boxes and candidates start in their arrays,
# and the running totals of both.
_BOX_STARTS, _CANDIDATE_STARTS, _BOX_TOTALS, _CANDIDATE_TOTALS = range(4)


def match_boxes(
    gpu: Device,
    boxes: NDArray,
    box_ranges: NDArray[np.int64],
    candidates: NDArray,
    candidate_ranges: NDArray[np.int64],
    low: float,
    high: float,
    rule: matching.Rule,
) -> NDArray[np.int64]:
    """`Backend.match_boxes`. A box's best IoU is found in parts, since threads share nothing."""
    ranges = np.stack([box_ranges, candidate_ranges])
    counts = ranges[..., 1] - ranges[..., 0]
    table = np.zeros((4, counts.shape[1] + 1), np.int64)
    table[:2, :-1], table[2:, 1:] = ranges[..., 0], counts.cumsum(axis=1)
    box_count, total = table[2:, -1].tolist()
    inputs = (gpu.contiguous(boxes), gpu.contiguous(candidates), gpu.upload(table))
    number, real = matching.RULE_NUMBERS[rule], candidates.dtype.type
    parts = int(counts[1].max(initial=0) ** 0.5) + 1 if number != THRESHOLD else 0
    max_ious, argmax = (gpu.empty((parts, box_count), real), gpu.empty((parts, box_count, 2)))
    if parts:
        gpu.launch(_find_best, box_count * parts, *inputs, max_ious, argmax)
        gpu.launch(_join_best, box_count, max_ious, argmax)
    matches = gpu.empty(total)
    gpu.launch(_match_candidates, total, *inputs, real(low), real(high), number, max_ious, matches)
    if number > LOW_QUALITY:
        gpu.launch(_force_matches, counts.shape[1], *inputs, number, max_ious, argmax, matches)
    return matches


def ignore_false_background(
    gpu: Device,
    crowds: NDArray[np.float32],
    crowd_offsets: NDArray[np.int64],
    candidates: NDArray[np.float32],
    offsets: NDArray[np.int64],
    matches: NDArray[np.int64],
) -> None:
    gpu.launch(
        _ignore_candidates, len(matches), crowds, crowd_offsets, candidates, offsets, matches
    )


def fill_ious(gpu: Device, boxes: NDArray, others: NDArray, ious: NDArray) -> None:
    gpu.launch(_fill_ious, ious.size, gpu.contiguous(boxes), others, ious)


def pair_in_order(
    gpu: Device, order: NDArray, most: int, column_of_row: NDArray, row_of_column: NDArray
) -> None:
    gpu.launch(_pair_in_order, 1, order, most, column_of_row, row_of_column)


def sample_matches(
    gpu: Device,
    matches: NDArray[np.int64],
    offsets: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    count: int,
    positive_fraction: float,
) -> NDArray[np.int8]:
    samples = gpu.xp.zeros(len(matches), np.int8)
    gpu.launch(
        _sample_images, len(seeds), matches, offsets, seeds, count, int(count * positive_fraction),
        gpu.empty(len(matches) + len(seeds), np.int32), samples,
    )  # fmt: skip
    return samples


def _image_of(offsets: NDArray, index: int) -> int:
    """Find the image that element `index` belongs to. offsets: (B + 1,)."""
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if offsets[middle] <= index:
            low = middle
        else:
            high = middle
    return low


def _of_image(values: NDArray, images: NDArray, starts: int, totals: int, image: int) -> NDArray:
    count = images[totals, image + 1] - images[totals, image]
    return values[images[starts, image] : images[starts, image] + count]


def _update_best(
    iou: float, first: int, last: int, max_iou: float, best_first: int, best_last: int
) -> tuple[float, int, int]:
    if iou > max_iou:
        return iou, first, last
    if iou == max_iou:
        return max_iou, min(best_first, first), max(best_last, last)
    return max_iou, best_first, best_last


@cuda_kernel
def _find_best(
    thread: int, boxes: RealRows, candidates: RealRows, images: IndexRows, max_ious: RealRows,
    argmax: IndexPlanes,
) -> None:  # fmt: skip
    index, part = thread // len(max_ious), thread % len(max_ious)
    image = _image_of(images[_BOX_TOTALS], index)
    box = matching.corners_of(
        boxes, images[_BOX_STARTS, image] + index - images[_BOX_TOTALS, image]
    )
    others = _of_image(candidates, images, _CANDIDATE_STARTS, _CANDIDATE_TOTALS, image)
    max_iou, first, last = max_ious.dtype.type(0), 0, 0
    for other in range(part, len(others), len(max_ious)):
        iou = matching.iou_of(box, matching.corners_of(others, other))
        max_iou, first, last = _update_best(iou, other, other, max_iou, first, last)
    max_ious[part, index], argmax[part, index, 0], argmax[part, index, 1] = (max_iou, first, last)


@cuda_kernel
def _join_best(index: int, max_ious: RealRows, argmax: IndexPlanes) -> None:
    """Leave a box's best IoU over all parts, and its first and last best candidate, in part 0."""
    max_iou, first, last = max_ious.dtype.type(0), 0, 0
    for part in range(len(max_ious)):
        one, other = argmax[part, index, 0], argmax[part, index, 1]
        max_iou, first, last = _update_best(max_ious[part, index], one, other, max_iou, first, last)
    max_ious[0, index], argmax[0, index, 0], argmax[0, index, 1] = (max_iou, first, last)


@cuda_kernel
def _match_candidates(
    index: int, boxes: RealRows, candidates: RealRows, images: IndexRows, low: float, high: float,
    rule: int, max_ious: RealRows, matches: Indices,
) -> None:  # fmt: skip
    image = _image_of(images[_CANDIDATE_TOTALS], index)
    place = images[_CANDIDATE_STARTS, image] + index - images[_CANDIDATE_TOTALS, image]
    candidate = matching.corners_of(candidates, place)
    own = _of_image(boxes, images, _BOX_STARTS, _BOX_TOTALS, image)
    best, nearest, is_a_best = boxes.dtype.type(-1), BACKGROUND, False
    for box in range(len(own)):
        iou = matching.iou_of(matching.corners_of(own, box), candidate)
        if matching.is_better(iou, best, rule == LAST_BEST):
            best, nearest = iou, box
        if rule == LOW_QUALITY and iou > 0:
            is_a_best |= iou == max_ious[0, images[_BOX_TOTALS, image] + box]
    matches[index] = nearest if is_a_best else matching.threshold_match(best, nearest, low, high)


@cuda_kernel
def _force_matches(
    image: int, boxes: RealRows, candidates: RealRows, images: IndexRows, rule: int,
    max_ious: RealRows, argmax: IndexPlanes, matches: Indices,
) -> None:  # fmt: skip
    own = _of_image(boxes, images, _BOX_STARTS, _BOX_TOTALS, image)
    if len(own) > 0:
        matching.force_matches(
            own,
            _of_image(candidates, images, _CANDIDATE_STARTS, _CANDIDATE_TOTALS, image),
            rule,
            _of_image(max_ious[0], images, _BOX_TOTALS, _BOX_TOTALS, image),
            _of_image(argmax[0], images, _BOX_TOTALS, _BOX_TOTALS, image),
            _of_image(matches, images, _CANDIDATE_TOTALS, _CANDIDATE_TOTALS, image),
        )


@cuda_kernel
def _ignore_candidates(
    index: int, crowds: Rois, crowd_offsets: Indices, candidates: Rois, offsets: Indices,
    matches: Indices,
) -> None:  # fmt: skip
    image = _image_of(offsets, index)
    own = crowds[crowd_offsets[image] : crowd_offsets[image + 1]]
    if matching.is_false_background(matching.corners_of(candidates, index), matches[index], own):
        matches[index] = IGNORED


@cuda_kernel
def _fill_ious(thread: int, boxes: RealRows, others: RealRows, ious: RealRows) -> None:
    index, other = thread // others.shape[1], thread % others.shape[1]
    corners = (others[0, other], others[1, other], others[2, other], others[3, other])
    ious[index, other] = matching.iou_of(matching.corners_of(boxes, index), corners)


@cuda_kernel
def _pair_in_order(
    thread: int, order: Indices, most: int, column_of_row: Indices, row_of_column: Indices
) -> None:
    matching.pair_matrix(order, most, column_of_row, row_of_column)


@cuda_kernel
def _sample_images(
    image: int, matches: Indices, offsets: Indices, seeds: _Seeds, count: int, positives: int,
    pool: _Pool, samples: _Samples,
) -> None:  # fmt: skip
    start, stop = offsets[image], offsets[image + 1]
    own = pool[start + image : stop + image + 1]
    sample_image(matches, start, stop, seeds[image], count, positives, own, samples)
