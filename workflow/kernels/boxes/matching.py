"""Overlaps between boxes, and matching candidates to ground truth without an IoU matrix.

IoUs are computed in the boxes' own dtype and in torchvision's order, so that ties fall as there.
"""

from typing import Literal, get_args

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
THRESHOLD, LOW_QUALITY, FIRST_BEST, LAST_BEST, BIPARTITE = range(5)
RULE_NUMBERS = {rule: number for number, rule in enumerate(get_args(Rule))}
_SMALLEST_BIPARTITE_IOU = 1e-6

# Candidates are taken a block at a time, one coordinate after another, so that loops vectorise.
_BLOCK = 256
_FOLD = 32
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
        boxes, box_ranges, candidates, candidate_ranges, real(low), real(high), RULE_NUMBERS[rule],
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
def corners_of(boxes: NDArray, index: int) -> tuple[float, float, float, float]:
    return boxes[u64(index), 0], boxes[u64(index), 1], boxes[u64(index), 2], boxes[u64(index), 3]


@scalar
def _area(box: tuple) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


@scalar
def _intersection(one: tuple, other: tuple) -> float:
    # min() and max() would spend instructions on NaN.
    width = (one[2] if one[2] < other[2] else other[2]) - (
        one[0] if one[0] > other[0] else other[0]
    )
    height = (one[3] if one[3] < other[3] else other[3]) - (
        one[1] if one[1] > other[1] else other[1]
    )
    return width * height if (width > f32(0)) & (height > f32(0)) else f32(0)


@scalar
def iou_of(one: tuple, other: tuple) -> float:
    shared = _intersection(one, other)
    iou = shared / (_area(one) + _area(other) - shared)
    return iou if shared > f32(0) else f32(0)


@scalar
def is_better(iou: float, best: float, last_wins: bool) -> bool:
    return (iou > best) | (last_wins & (iou == best))


@scalar
def threshold_match(best: float, nearest: int, low: float, high: float) -> int:
    """The match of a candidate whose `best` IoU is with the box `nearest`."""
    unmatched = BACKGROUND if best < low else IGNORED
    return nearest if best >= high else unmatched


@scalar
def _extent_of_block(block: NDArray, size: int) -> tuple[float, float, float, float]:
    return (
        -_largest(block, _X1, size, f32(-1)),
        -_largest(block, _Y1, size, f32(-1)),
        _largest(block, _X2, size, f32(1)),
        _largest(block, _Y2, size, f32(1)),
    )


@scalar
def _largest(block: NDArray, start: int, size: int, sign: float) -> float:
    """Find the maximum of sign * one coordinate. Folding vectorises; a running one would not."""
    if size < _BLOCK:
        return f32(np.inf)
    largest = f32(-np.inf)
    for lane in range(_FOLD):
        folded = sign * block[start + lane]
        for part in range(_FOLD, _BLOCK, _FOLD):
            value = sign * block[start + part + lane]
            folded = value if value > folded else folded
        block[_IOU + lane] = folded
    for lane in range(_FOLD):
        largest = block[_IOU + lane] if block[_IOU + lane] > largest else largest
    return largest


@scalar
def _compare_block(
    box: tuple, number: float, max_iou: float, last_wins: bool, block: NDArray, size: int
) -> bool:
    """Compare a block of candidates with one box. Returns whether any IoU reaches `max_iou`."""
    reached = False
    for lane in range(size):
        iou = iou_of(
            box, (block[_X1 + lane], block[_Y1 + lane], block[_X2 + lane], block[_Y2 + lane])
        )
        best, nearest = block[_BEST + lane], block[_NEAREST + lane]
        block[_IOU + lane] = iou
        # As arithmetic: a choice would become a masked store, which is slow on many processors.
        block[_NEAREST + lane] = nearest + (number - nearest) * f32(is_better(iou, best, last_wins))
        block[_BEST + lane] = (iou if iou > best else best) + f32(0)
        reached |= (iou >= max_iou) & (iou > f32(0))
    return reached


@scalar
def _threshold(
    boxes: NDArray, candidates: NDArray, low: float, high: float, last_wins: bool, block: NDArray,
    max_ious: NDArray, argmax: NDArray, matches: NDArray,
) -> None:  # fmt: skip
    """Match each candidate to its best box, by the thresholds.

    Also fills max_ious (M,), each box's best IoU, and argmax (M, 2), the first and the
    last candidate with that IoU.
    """
    max_ious[:] = 0
    flat = candidates.reshape(-1)
    for start in range(0, len(candidates), _BLOCK):
        size = min(len(candidates) - start, _BLOCK)
        corners = flat[4 * start :]
        for lane in range(size):
            block[_X1 + lane] = corners[4 * lane]
            block[_Y1 + lane] = corners[4 * lane + 1]
            block[_X2 + lane] = corners[4 * lane + 2]
            block[_Y2 + lane] = corners[4 * lane + 3]
            block[_BEST + lane] = block[_NEAREST + lane] = 0
        extent = _extent_of_block(block, size)
        for index in range(len(boxes)):
            if _intersection(corners_of(boxes, index), extent) == 0:  # the usual case, with anchors
                continue
            max_iou = max_ious[index]
            if _compare_block(
                corners_of(boxes, index), f32(index), max_iou, last_wins, block, size
            ):
                for lane in range(size):
                    if block[_IOU + lane] >= max_iou:
                        if block[_IOU + lane] > max_iou:
                            max_iou = block[_IOU + lane]
                            argmax[index, 0] = start + lane
                        argmax[index, 1] = start + lane
                max_ious[index] = max_iou
        results = matches[start:]
        for lane in range(size):
            results[lane] = threshold_match(
                block[_BEST + lane], i64(block[_NEAREST + lane]), low, high
            )


@scalar
def _nearest_box(boxes: NDArray, candidate: tuple) -> int:
    nearest = 0
    for index in range(1, len(boxes)):
        if iou_of(corners_of(boxes, index), candidate) > iou_of(
            corners_of(boxes, nearest), candidate
        ):
            nearest = index
    return nearest


@scalar
def _restore_ties(
    boxes: NDArray, candidates: NDArray, max_ious: NDArray, argmax: NDArray, matches: NDArray
) -> None:
    """Give each candidate that ties for some box's best IoU its own best box."""
    for index in range(len(boxes)):
        if max_ious[index] > 0:
            box = corners_of(boxes, index)
            for other in range(u64(argmax[index, 0]), u64(argmax[index, 1] + 1)):
                candidate = corners_of(candidates, other)
                if iou_of(box, candidate) == max_ious[index] and matches[other] < 0:
                    matches[other] = _nearest_box(boxes, candidate)


@scalar
def _pair_greedily(
    boxes: NDArray, candidates: NDArray, max_ious: NDArray, argmax: NDArray, matches: NDArray
) -> None:
    """Match boxes and candidates one to one, best IoU first.

    Ties go to the lowest candidate, then the lowest box. Meanwhile a taken match is below IGNORED.
    """
    while True:
        best = 0
        for index in range(1, len(boxes)):
            if max_ious[index] > max_ious[best] or (
                max_ious[index] == max_ious[best] and argmax[index, 0] < argmax[best, 0]
            ):
                best = index
        if max_ious[best] <= _SMALLEST_BIPARTITE_IOU:
            break
        max_ious[best] = 0
        if matches[argmax[best, 0]] >= IGNORED:
            matches[argmax[best, 0]] = IGNORED - 1 - best
            continue
        box = corners_of(boxes, best)
        for other in range(len(candidates)):
            iou = iou_of(box, corners_of(candidates, other))
            if iou > max_ious[best] and matches[other] >= IGNORED:
                max_ious[best] = iou
                argmax[best, 0] = other
    for other in range(len(matches)):
        matches[other] = (
            IGNORED - 1 - matches[other] if matches[other] < IGNORED else matches[other]
        )


@scalar
def force_matches(
    boxes: NDArray, candidates: NDArray, rule: int, max_ious: NDArray, argmax: NDArray,
    matches: NDArray,
) -> None:  # fmt: skip
    """Give each box a candidate, by one of the last three rules. Call `_threshold` first."""
    if rule == BIPARTITE:
        _pair_greedily(boxes, candidates, max_ious, argmax, matches)
        return
    for index in range(len(boxes)):
        if max_ious[index] > 0:
            matches[argmax[index, int(rule == LAST_BEST)]] = index


@kernel
def _match_images(
    all_boxes: NDArray, box_ranges: NDArray, all_candidates: NDArray, candidate_ranges: NDArray,
    low: float, high: float, rule: int, block: NDArray, all_max_ious: NDArray,
    argmax: NDArray, all_matches: NDArray,
) -> None:  # fmt: skip
    done = 0
    for image in range(len(box_ranges)):
        boxes = all_boxes[box_ranges[image, 0] : box_ranges[image, 1]]
        candidates = all_candidates[candidate_ranges[image, 0] : candidate_ranges[image, 1]]
        matches = all_matches[done : done + len(candidates)]
        max_ious = all_max_ious[: len(boxes)]
        done += len(candidates)
        if len(boxes) == 0:
            matches[:] = BACKGROUND
            continue
        _threshold(
            boxes, candidates, low, high, rule == LAST_BEST, block, max_ious, argmax, matches
        )
        if rule == LOW_QUALITY:
            _restore_ties(boxes, candidates, max_ious, argmax, matches)
        elif rule != THRESHOLD:
            force_matches(boxes, candidates, rule, max_ious, argmax, matches)


@kernel
def fill_ious(boxes: NDArray, others: NDArray, ious: NDArray) -> None:
    """Compute all IoUs (M, N) of `boxes` (M, 4) and the transposed `others` (4, N)."""
    for index in range(len(boxes)):
        box = corners_of(boxes, index)
        for other in range(others.shape[1]):
            corners = (others[0, other], others[1, other], others[2, other], others[3, other])
            ious[index, other] = iou_of(box, corners)


@scalar
def is_false_background(candidate: tuple, match: int, crowds: NDArray) -> bool:
    """Whether a candidate has no area, or is background but mostly on one of `crowds` (C, 4)."""
    if not (candidate[2] > candidate[0] and candidate[3] > candidate[1]):
        return True
    for crowd in range(len(crowds)):
        if 2 * _intersection(candidate, corners_of(crowds, crowd)) > _area(candidate):
            return match == BACKGROUND
    return False


@kernel
def ignore_false_background(
    crowds: NDArray, crowd_offsets: NDArray, candidates: NDArray, offsets: NDArray, matches: NDArray
) -> None:
    """Mark as IGNORED each candidate that `is_false_background`.

    crowds: (C, 4). candidates: (N, 4). matches: (N,). Both offsets are (B + 1,), by image.
    """
    for image in range(len(offsets) - 1):
        own = crowds[crowd_offsets[image] : crowd_offsets[image + 1]]
        for index in range(u64(offsets[image]), u64(offsets[image + 1])):
            if is_false_background(corners_of(candidates, index), matches[index], own):
                matches[index] = IGNORED


@scalar
def pair_matrix(order: NDArray, most: int, column_of_row: NDArray, row_of_column: NDArray) -> None:
    """Accept up to `most` of a matrix's flat indices, in `order`, whose row and column are free."""
    for place in range(len(order)):
        if most == 0:
            break
        row, column = order[place] // len(row_of_column), order[place] % len(row_of_column)
        if column_of_row[row] < 0 and row_of_column[column] < 0:
            column_of_row[row] = column
            row_of_column[column] = row
            most -= 1


@kernel
def pair_in_order(
    order: NDArray, most: int, column_of_row: NDArray, row_of_column: NDArray
) -> None:
    pair_matrix(order, most, column_of_row, row_of_column)
