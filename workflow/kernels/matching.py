"""Overlaps between boxes, and matching candidates to ground truth without an IoU matrix.

IoUs are computed in the boxes' own dtype and in torchvision's order, so that ties fall as there.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f32, i64, kernel, scalar, u64

BACKGROUND = -1
IGNORED = -2

# What is done, after thresholding, for each ground truth that overlaps some candidate:
Rule = Literal[
    "threshold",  # nothing
    "low-quality",  # every candidate that ties for its best IoU gets its own best match back
    "first-best",  # it takes its best candidate
    "last-best",  # the same, but with every tie going to the last index
    "bipartite",  # pairs are taken greedily, best first, each candidate once
]
_LOW_QUALITY, _FIRST_BEST, _LAST_BEST, _BIPARTITE = 1, 2, 3, 4
_RULES = {"threshold": 0, "low-quality": 1, "first-best": 2, "last-best": 3, "bipartite": 4}
_SMALLEST_BIPARTITE_IOU = 1e-6

# Candidates are taken a block at a time, one coordinate after another, so that loops vectorise.
_BLOCK = 256
_X1, _Y1, _X2, _Y2, _IOU, _BEST, _NEAREST = range(0, 7 * _BLOCK, _BLOCK)


def match_boxes(
    boxes: NDArray,
    box_ranges: NDArray[np.int64],
    candidates: NDArray,
    candidate_ranges: NDArray[np.int64],
    low: float,
    high: float,
    rule: Rule,
) -> NDArray[np.int64]:
    """Match each of B images' candidates to its boxes.

    boxes: float (M, 4). candidates: (N, 4), of the same dtype. Both are finite.
    box_ranges, candidate_ranges: (B, 2), each image's start and stop. Images may share candidates.
    Returns, image after image, each candidate's box within its image if their IoU is at least
    `high`, BACKGROUND if it is under `low`, and IGNORED between.
    """
    matches = np.empty(_total(candidate_ranges), np.int64)
    real = candidates.dtype.type
    _match_images(
        boxes, box_ranges, candidates, candidate_ranges, real(low), real(high), _RULES[rule],
        np.empty(7 * _BLOCK, real), np.empty(len(boxes), real), np.empty((len(boxes), 2), np.int64),
        matches,
    )  # fmt: skip
    return matches


@kernel
def _total(ranges: NDArray) -> int:
    total = 0
    for index in range(len(ranges)):
        total += ranges[index, 1] - ranges[index, 0]
    return total


@scalar
def _corners(boxes: NDArray, index: int) -> tuple[float, float, float, float]:
    return boxes[u64(index), 0], boxes[u64(index), 1], boxes[u64(index), 2], boxes[u64(index), 3]


@scalar
def _area(box: tuple) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


@scalar
def _shared(one: tuple, other: tuple) -> float:
    # min() and max() would spend instructions on NaN.
    width = (one[2] if one[2] < other[2] else other[2]) - (
        one[0] if one[0] > other[0] else other[0]
    )
    height = (one[3] if one[3] < other[3] else other[3]) - (
        one[1] if one[1] > other[1] else other[1]
    )
    return width * height if (width > f32(0)) & (height > f32(0)) else f32(0)


@scalar
def _iou(one: tuple, other: tuple) -> float:
    shared = _shared(one, other)
    iou = shared / (_area(one) + _area(other) - shared)
    return iou if shared > f32(0) else f32(0)


@scalar
def _compare_block(
    box: tuple, number: float, record: float, last_wins: bool, block: NDArray, size: int
) -> int:
    """Update a block's best boxes with one more. Returns how many IoUs reach its `record`."""
    reached = 0
    for lane in range(size):
        iou = _iou(
            box, (block[_X1 + lane], block[_Y1 + lane], block[_X2 + lane], block[_Y2 + lane])
        )
        best = block[_BEST + lane]
        better = (iou > best) | (last_wins & (iou == best))
        block[_IOU + lane] = iou
        block[_BEST + lane] = iou if better else best
        block[_NEAREST + lane] = number if better else block[_NEAREST + lane]
        reached |= (iou >= record) & (iou > f32(0))
    return reached


@scalar
def _threshold(
    boxes: NDArray, candidates: NDArray, low: float, high: float, last_wins: bool, block: NDArray,
    records: NDArray, holders: NDArray, matches: NDArray,
) -> None:  # fmt: skip
    """Also note each box's best IoU in `records`, and its first and last holder in `holders`."""
    records[:] = 0
    flat = candidates.reshape(-1)
    for start in range(0, len(candidates), _BLOCK):
        size = min(len(candidates) - start, _BLOCK)
        corners = flat[4 * start :]
        for lane in range(size):
            block[_X1 + lane] = corners[4 * lane]
            block[_Y1 + lane] = corners[4 * lane + 1]
            block[_X2 + lane] = corners[4 * lane + 2]
            block[_Y2 + lane] = corners[4 * lane + 3]
            block[_BEST + lane] = -1
        for index in range(len(boxes)):
            record = records[index]
            if _compare_block(_corners(boxes, index), f32(index), record, last_wins, block, size):
                for lane in range(size):
                    if block[_IOU + lane] >= record:
                        if block[_IOU + lane] > record:
                            record = block[_IOU + lane]
                            holders[index, 0] = start + lane
                        holders[index, 1] = start + lane
                records[index] = record
        results = matches[start:]
        for lane in range(size):
            unmatched = BACKGROUND if block[_BEST + lane] < low else IGNORED
            results[lane] = (
                i64(block[_NEAREST + lane]) if block[_BEST + lane] >= high else unmatched
            )


@scalar
def _nearest_box(boxes: NDArray, candidate: tuple) -> int:
    nearest = 0
    for index in range(1, len(boxes)):
        if _iou(_corners(boxes, index), candidate) > _iou(_corners(boxes, nearest), candidate):
            nearest = index
    return nearest


@scalar
def _restore_ties(
    boxes: NDArray, candidates: NDArray, records: NDArray, holders: NDArray, matches: NDArray
) -> None:
    for index in range(len(boxes)):
        if records[index] > 0:
            box = _corners(boxes, index)
            for other in range(u64(holders[index, 0]), u64(holders[index, 1] + 1)):
                candidate = _corners(candidates, other)
                if _iou(box, candidate) == records[index] and matches[other] < 0:
                    matches[other] = _nearest_box(boxes, candidate)


@scalar
def _pair_greedily(
    boxes: NDArray, candidates: NDArray, records: NDArray, holders: NDArray, matches: NDArray
) -> None:
    """Ties go to the lowest candidate, then the lowest box. A taken match is below IGNORED."""
    while True:
        best = 0
        for index in range(1, len(boxes)):
            if records[index] > records[best] or (
                records[index] == records[best] and holders[index, 0] < holders[best, 0]
            ):
                best = index
        if records[best] <= _SMALLEST_BIPARTITE_IOU:
            break
        records[best] = 0
        if matches[holders[best, 0]] >= IGNORED:
            matches[holders[best, 0]] = IGNORED - 1 - best
            continue
        box = _corners(boxes, best)
        for other in range(len(candidates)):
            iou = _iou(box, _corners(candidates, other))
            if iou > records[best] and matches[other] >= IGNORED:
                records[best] = iou
                holders[best, 0] = other
    for other in range(len(matches)):
        matches[other] = (
            IGNORED - 1 - matches[other] if matches[other] < IGNORED else matches[other]
        )


@kernel
def _match_images(
    all_boxes: NDArray, box_ranges: NDArray, all_candidates: NDArray, candidate_ranges: NDArray,
    low: float, high: float, rule: int, block: NDArray, all_records: NDArray, holders: NDArray,
    all_matches: NDArray,
) -> None:  # fmt: skip
    done = 0
    for image in range(len(box_ranges)):
        boxes = all_boxes[box_ranges[image, 0] : box_ranges[image, 1]]
        candidates = all_candidates[candidate_ranges[image, 0] : candidate_ranges[image, 1]]
        matches = all_matches[done : done + len(candidates)]
        records = all_records[: len(boxes)]
        done += len(candidates)
        if len(boxes) == 0:
            matches[:] = BACKGROUND
            continue
        last_wins = rule == _LAST_BEST
        _threshold(boxes, candidates, low, high, last_wins, block, records, holders, matches)
        if rule == _LOW_QUALITY:
            _restore_ties(boxes, candidates, records, holders, matches)
        elif rule == _BIPARTITE:
            _pair_greedily(boxes, candidates, records, holders, matches)
        elif rule == _FIRST_BEST or last_wins:
            for index in range(len(boxes)):
                if records[index] > 0:
                    matches[holders[index, int(last_wins)]] = index


@kernel
def fill_ious(boxes: NDArray, others: NDArray, ious: NDArray) -> None:
    """boxes: (M, 4). others: (4, N), one coordinate after another. ious: (M, N)."""
    for index in range(len(boxes)):
        box = _corners(boxes, index)
        for other in range(others.shape[1]):
            corners = (others[0, other], others[1, other], others[2, other], others[3, other])
            ious[index, other] = _iou(box, corners)


@kernel
def ignore_false_background(
    crowds: NDArray, crowd_offsets: NDArray, candidates: NDArray, offsets: NDArray, matches: NDArray
) -> None:
    """Mark as IGNORED each candidate that has no area, or is background but mostly on a crowd.

    crowds: (C, 4). candidates: (N, 4). matches: (N,). Both offsets are (B + 1,), by image.
    """
    for image in range(len(offsets) - 1):
        for index in range(u64(offsets[image]), u64(offsets[image + 1])):
            candidate = _corners(candidates, index)
            if not (candidate[2] > candidate[0] and candidate[3] > candidate[1]):
                matches[index] = IGNORED
            for crowd in range(crowd_offsets[image], crowd_offsets[image + 1]):
                mostly = 2 * _shared(candidate, _corners(crowds, crowd)) > _area(candidate)
                if mostly and matches[index] == BACKGROUND:
                    matches[index] = IGNORED


@kernel
def pair_in_order(
    order: NDArray, most: int, column_of_row: NDArray, row_of_column: NDArray
) -> None:
    """Accept up to `most` of a matrix's flat indices, in `order`, whose row and column are free."""
    for flat in order:
        if most == 0:
            break
        row, column = divmod(flat, len(row_of_column))
        if column_of_row[row] < 0 and row_of_column[column] < 0:
            column_of_row[row] = column
            row_of_column[column] = row
            most -= 1
