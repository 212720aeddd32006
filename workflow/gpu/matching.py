"""Matching with a thread for each candidate, and sampling with one for each image."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import (
    ArrayType,
    IndexPlanes,
    IndexRows,
    Indices,
    RealRows,
    Reals,
    Rois,
    cuda_kernel,
)
from workflow.gpu.device import Device
from workflow.gpu.pointers import nothing
from workflow.kernels.boxes import matching
from workflow.kernels.boxes.matching import BACKGROUND, IGNORED, LAST_BEST, LOW_QUALITY, THRESHOLD
from workflow.kernels.boxes.sampling import sample_image
from workflow.kernels.compiler import f32

_Pool = Annotated[NDArray, ArrayType(1, "int32")]
_Samples = Annotated[NDArray, ArrayType(1, "int8")]
_Seeds = Annotated[NDArray, ArrayType(1, "uint64")]

# Where each image's boxes or candidates are. Either a table (2, B + 1) of where they start in their
# array and of their running total; or, without rows, how many each has and how far apart they are.
_Lists = tuple[NDArray, int, int]
_STARTS, _TOTALS = range(2)
_NO_TABLE, _NO_ARGMAX = nothing(2), nothing(3)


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
    """`Backend.match_boxes`."""
    ranges = np.stack([box_ranges, candidate_ranges])
    counts = ranges[..., 1] - ranges[..., 0]
    tables = np.zeros((2, 2, counts.shape[1] + 1), np.int64)
    tables[:, _STARTS, :-1], tables[:, _TOTALS, 1:] = ranges[..., 0], counts.cumsum(axis=1)
    box_count, total = tables[:, _TOTALS, -1].tolist()
    inputs = gpu.uploaded((boxes, tables[0], 0, candidates, tables[1], 0, 0))
    matches, most = gpu.empty(total), int(counts[1].max(initial=0))
    _match(gpu, inputs, counts.shape[1], box_count, most, low, high, rule, matches)
    return matches


def match_batch(
    gpu: Device, boxes: NDArray, candidates: NDArray, shape: tuple[int, ...], low: float,
    high: float, rule: matching.Rule,
) -> NDArray[np.int64]:  # fmt: skip
    """`Backend.match_batch`, which needs no table, and so no upload."""
    images, each, count = math.prod(shape[:-1]), boxes.shape[-2], shape[-1]
    inputs = (
        boxes,
        _NO_TABLE,
        each,
        candidates,
        _NO_TABLE,
        count,
        count * (candidates.size > 4 * count),
    )
    matches = gpu.empty(shape)
    _match(gpu, inputs, images, images * each, count, low, high, rule, matches)
    return matches


def _match(
    gpu: Device, inputs: Sequence, images: int, box_count: int, most: int, low: float, high: float,
    rule: matching.Rule, matches: NDArray,
) -> None:  # fmt: skip
    """A box's best IoU is found in parts, since threads share nothing. most: of candidates."""
    number, real = matching.RULE_NUMBERS[rule], inputs[0].dtype
    if number == THRESHOLD:
        max_ious, argmax = inputs[0], _NO_ARGMAX  # Neither is read.
    else:
        parts = int(most**0.5) + 1
        max_ious, argmax = gpu.empty((parts, box_count), real), gpu.empty((parts, box_count, 2))
        gpu.launch(_find_best, box_count * parts, *inputs, max_ious, argmax)
        gpu.launch(_join_best, box_count, max_ious, argmax)
    gpu.launch(_match_candidates, matches.size, *inputs, low, high, number, max_ious, matches)
    if number > LOW_QUALITY:
        gpu.launch(_force_matches, images, *inputs, number, max_ious, argmax, matches)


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


def box_ious(gpu: Device, one: NDArray, other: NDArray, centred: bool) -> NDArray:
    ious = gpu.empty(one.shape[:-1] + other.shape[:-1], one.dtype)
    gpu.launch(_fill_ious, ious.size, one, other, centred, ious)
    return ious


def pair_by_keys(gpu: Device, keys: NDArray, bound: float, most: int) -> tuple[NDArray, NDArray]:
    """`Backend.pair_by_keys`. All keys are sorted, since counting some would mean waiting."""
    *batch, rows, columns = keys.shape
    matrices = math.prod(batch)
    flat = gpu.contiguous(keys).reshape(matrices, rows * columns)
    order = flat.argsort(kind="stable") if flat.size else gpu.empty(flat.shape)
    pairs = gpu.empty((*batch, rows)), gpu.empty((*batch, columns))
    gpu.launch(_pair_in_order, matrices, flat, order, bound, most, *pairs)
    return pairs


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


def _list_of(lists: _Lists, index: int) -> int:
    """Find the image of the box or candidate that is `index` in the running total."""
    table, count = lists[0], lists[1]
    return _image_of(table[_TOTALS], index) if len(table) > 0 else index // count


def _total_before(lists: _Lists, image: int) -> int:
    table, count = lists[0], lists[1]
    return table[_TOTALS, image] if len(table) > 0 else image * count


def _of_image(values: NDArray, lists: _Lists, image: int) -> NDArray:
    """An image's part of the boxes or of the candidates."""
    table, step = lists[0], lists[2]
    start = table[_STARTS, image] if len(table) > 0 else image * step
    return values[start : start + _total_before(lists, image + 1) - _total_before(lists, image)]


def _results_of(values: NDArray, lists: _Lists, image: int) -> NDArray:
    """An image's part of an array that follows the running total."""
    return values[_total_before(lists, image) : _total_before(lists, image + 1)]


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
    thread: int, boxes: RealRows, box_table: IndexRows, each: int, candidates: RealRows,
    table: IndexRows, count: int, step: int, max_ious: RealRows, argmax: IndexPlanes,
) -> None:  # fmt: skip
    box_lists, lists = (box_table, each, each), (table, count, step)
    index, part = thread // len(max_ious), thread % len(max_ious)
    image = _list_of(box_lists, index)
    own, others = _of_image(boxes, box_lists, image), _of_image(candidates, lists, image)
    box = matching.corners_of(own, index - _total_before(box_lists, image))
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
    index: int, boxes: RealRows, box_table: IndexRows, each: int, candidates: RealRows,
    table: IndexRows, count: int, step: int, low: float, high: float, rule: int, max_ious: RealRows,
    matches: Indices,
) -> None:  # fmt: skip
    box_lists, lists = (box_table, each, each), (table, count, step)
    image = _list_of(lists, index)
    own, others = _of_image(boxes, box_lists, image), _of_image(candidates, lists, image)
    candidate = matching.corners_of(others, index - _total_before(lists, image))
    best, nearest, is_a_best = boxes.dtype.type(-1), BACKGROUND, False
    for box in range(len(own)):
        iou = matching.iou_of(matching.corners_of(own, box), candidate)
        if matching.is_better(iou, best, rule == LAST_BEST):
            best, nearest = iou, box
        if rule == LOW_QUALITY and iou > 0:
            is_a_best |= iou == max_ious[0, _total_before(box_lists, image) + box]
    match = matching.threshold_match(best, nearest, boxes.dtype.type(low), boxes.dtype.type(high))
    matches[index] = nearest if is_a_best else match


@cuda_kernel
def _force_matches(
    image: int, boxes: RealRows, box_table: IndexRows, each: int, candidates: RealRows,
    table: IndexRows, count: int, step: int, rule: int, max_ious: RealRows, argmax: IndexPlanes,
    matches: Indices,
) -> None:  # fmt: skip
    box_lists, lists = (box_table, each, each), (table, count, step)
    own = _of_image(boxes, box_lists, image)
    if len(own) > 0:
        matching.force_matches(
            own,
            _of_image(candidates, lists, image),
            rule,
            _results_of(max_ious[0], box_lists, image),
            _results_of(argmax[0], box_lists, image),
            _results_of(matches, lists, image),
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


def _corners(boxes: NDArray, index: int, centred: bool) -> tuple[float, float, float, float]:
    x, y, width, height = matching.corners_of(boxes, index)
    if not centred:
        return x, y, width, height
    return x - width / f32(2), y - height / f32(2), x + width / f32(2), y + height / f32(2)


@cuda_kernel
def _fill_ious(thread: int, boxes: RealRows, others: RealRows, centred: bool, ious: Reals) -> None:
    index, other = thread // len(others), thread % len(others)
    one = _corners(boxes, index, centred)
    ious[thread] = matching.iou_of(one, _corners(others, other, centred))


@cuda_kernel
def _pair_in_order(
    matrix: int, keys: RealRows, order: IndexRows, bound: float, most: int,
    column_of_row: IndexRows, row_of_column: IndexRows,
) -> None:  # fmt: skip
    column_of_row[matrix][:] = row_of_column[matrix][:] = -1
    eligible, end = 0, keys.shape[1]
    while eligible < end:
        middle = (eligible + end) >> 1
        if keys[matrix, order[matrix, middle]] < keys.dtype.type(bound):
            eligible = middle + 1
        else:
            end = middle
    pairs = column_of_row[matrix], row_of_column[matrix]
    matching.pair_matrix(order[matrix][:eligible], most, *pairs)


@cuda_kernel
def _sample_images(
    image: int, matches: Indices, offsets: Indices, seeds: _Seeds, count: int, positives: int,
    pool: _Pool, samples: _Samples,
) -> None:  # fmt: skip
    start, stop = offsets[image], offsets[image + 1]
    own = pool[start + image : stop + image + 1]
    sample_image(matches, start, stop, seeds[image], count, positives, own, samples)
