"""Find which listed object each instance of a mask depicts, by their boxes and classes."""

from collections.abc import Container, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, scalar
from workflow.kernels.masks.spans import Spans

_CLOSE = 0.2  # IoUs that differ by less leave doubt.
_EXACT = 0.9
_WORTH_A_CHANGE = 0.1  # in IoU, for each instance that leaves the object of its own number
_SAMPLES = 15
_NONE = -1


def match_instances(
    extents: NDArray[np.int64],
    numbers: list[int],
    boxes: list[Sequence[float]],
    names: list[str | None],
    classes: Sequence[str | None] = (),
    known: Container[str | None] = (),
) -> tuple[list[int], bool]:
    """Returns each of K instances' row among M objects, or -1; and whether there is no doubt.

    Instance k is object k - 1 unless the boxes or the classes say otherwise.
    extents: (K, 4), x1 y1 x2 y2. boxes: x, y, width and height; NaN if there is none.
    classes: the instances', if they have any. known: the names that those could have been.
    """
    codes = {name: code for code, name in enumerate(chain(names, classes))}
    instances = [
        numbers,
        [codes[name] if name else _NONE for name in classes or [None] * len(numbers)],
    ]
    objects = [[codes[name] for name in names], [name in known for name in names]]
    matches, is_sure = _match(
        extents,
        np.array(instances, np.int64),
        np.fromiter(chain.from_iterable(boxes), np.float64).reshape(-1, 4),
        np.array(objects, np.int64),
    )
    return matches.tolist(), is_sure


def most_under(masks: Spans, parts: Spans) -> list[int]:
    """The part that has most of each mask, by a sample of its spans. The parts cover the image."""
    return _most_under(
        masks.table, masks.start, masks.stop, parts.table, parts.start, parts.stop
    ).tolist()


@scalar
def _fit(extents: NDArray, instance: int, boxes: NDArray, row: int, is_own: bool) -> float:
    """The IoU of an instance's extent and a box, or _NONE if they cannot be one object's."""
    if not (boxes[row, 2] >= 0 and boxes[row, 3] >= 0):
        return 0.0 if is_own else _NONE
    shared = area = box_area = 1.0
    for axis in range(2):  # A pixel is added all round, as tools differ by one in their boxes.
        near, far = extents[instance, axis] - 1, extents[instance, axis + 2] + 1
        low, high = boxes[row, axis] - 1, boxes[row, axis] + boxes[row, axis + 2] + 1
        shared *= max(min(far, high) - max(near, low), 0.0)
        area, box_area = area * (far - near), box_area * (high - low)
    iou = shared / (area + box_area - shared)
    # What shows of a hidden object may be a small part of its box.
    least = 0.5 if 2 * shared < area else 0.0 if is_own else 0.25
    return iou if iou >= least else _NONE


@scalar
def _pair_best_first(ious: NDArray, numbers: NDArray, matches: NDArray, is_taken: NDArray) -> None:
    for _ in range(len(matches)):
        best, chosen, chosen_row = 0.0, _NONE, _NONE
        for instance in range(len(matches)):
            for row in range(len(is_taken) if matches[instance] == _NONE else 0):
                iou = ious[instance, row] + 1e-9 * (row == numbers[instance] - 1)
                if iou > best and not is_taken[row]:
                    best, chosen, chosen_row = iou, instance, row
        if chosen == _NONE:
            return
        matches[chosen], is_taken[chosen_row] = chosen_row, True


@scalar
def _is_better(ious: NDArray, numbers: NDArray, matches: NDArray) -> bool:
    """Whether the matches fit so much better than the instances' numbers that those are wrong."""
    gain, moved, worst = 0.0, 0, 1.0
    for instance in range(len(matches)):
        row = matches[instance]
        if row != numbers[instance] - 1:
            iou = 0.0 if row == _NONE else ious[instance, row]
            gain += iou - ious[instance, numbers[instance] - 1]
            moved, worst = moved + 1, min(worst, iou)
    return gain > (0 if worst >= _EXACT else _WORTH_A_CHANGE * moved)


@allocating_kernel
def _match(
    extents: NDArray, instances: NDArray, boxes: NDArray, objects: NDArray
) -> tuple[NDArray, bool]:
    """instances: (2, K), numbers and classes. objects: (2, M), classes and which are known."""
    numbers, count = instances[0], len(boxes)
    ious, matches = np.empty((len(extents), count)), np.empty(len(extents), np.int64)
    all_fit = all_are_best = True
    for instance in range(len(extents)):
        own, best, name = numbers[instance] - 1, -1.0, instances[1, instance]
        for row in range(count):
            is_other = name != _NONE and objects[1, row] and name != objects[0, row]
            iou = _NONE if is_other else _fit(extents, instance, boxes, row, row == own)
            ious[instance, row], best = iou, max(best, iou)
        all_fit = all_fit and own < count and ious[instance, own] >= 0
        all_are_best = all_are_best and all_fit and ious[instance, own] == best
        matches[instance] = _NONE
    if not all_are_best:
        _pair_best_first(ious, numbers, matches, np.zeros(count, np.bool_))
    is_in_order = all_fit and (all_are_best or not _is_better(ious, numbers, matches))
    is_sure = True
    for instance in range(len(extents)):
        match = matches[instance] = numbers[instance] - 1 if is_in_order else matches[instance]
        is_sure = is_sure and match != _NONE and ious[instance, match] >= 0.5
        for row in range(count if is_sure else 0):
            is_close = ious[instance, row] > ious[instance, match] - _CLOSE
            is_sure = is_sure and not (is_close and objects[0, row] != objects[0, match])
    return matches, is_sure


@scalar
def _covers(table: NDArray, start: int, stop: int, column: int, row: int) -> bool:
    low, high = start, stop
    while low < high:
        middle = (low + high) >> 1
        if i64(table[middle, 0]) << 16 | i64(table[middle, 2]) <= column << 16 | row:
            low = middle + 1
        else:
            high = middle
    return low < stop and table[low, 0] == column and table[low, 1] <= row


@allocating_kernel
def _most_under(
    table: NDArray, start: NDArray, stop: NDArray, parts: NDArray, firsts: NDArray, lasts: NDArray
) -> NDArray:
    found, votes = np.zeros(len(start), np.int64), np.empty(len(firsts), np.int64)
    for mask in range(len(start)):
        votes[:] = 0
        for sample in range(_SAMPLES):
            span = start[mask] + (stop[mask] - start[mask]) * (2 * sample + 1) // (2 * _SAMPLES)
            top, bottom = i64(table[span, 1]), i64(table[span, 2])
            for part in range(len(firsts)):
                if _covers(
                    parts, firsts[part], lasts[part], i64(table[span, 0]), (top + bottom) >> 1
                ):
                    votes[part] += bottom - top
                    found[mask] = part if votes[part] > votes[found[mask]] else found[mask]
                    break
    return found
