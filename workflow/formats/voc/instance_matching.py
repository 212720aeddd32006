"""Find which listed object each instance of a mask depicts, by their boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CLOSE = 0.2  # IoUs that differ by less leave doubt.
_EXACT = 0.9
_WORTH_A_CHANGE = 0.1  # in IoU, for each instance that leaves the object of its own number


def match_instances(
    extents: NDArray[np.int64],
    in_order: NDArray[np.int64],
    boxes: NDArray[np.float64],
    classes: Sequence[Any],
    is_allowed: Any = True,
) -> tuple[list[int | None], bool]:
    """Returns each of K instances' row among M objects, or None; and whether there is no doubt.

    extents: (K, 4), x1 y1 x2 y2. in_order: (K,), the row that each one's number stands for, which
    it keeps unless the boxes say otherwise. boxes: (M, 4), x y width height, NaN if there is none.
    classes: (M,). is_allowed: bool (K, M).
    """
    count, rows = len(extents), np.arange(len(extents))
    if not count or not len(boxes):
        return [None] * count, not count
    with np.errstate(all="ignore"):
        # A pixel is added all round, as tools differ by one in where a box starts and ends.
        near, far = extents[:, None, :2] - 1, extents[:, None, 2:] + 1
        low, high = boxes[:, :2] - 1, boxes[:, :2] + boxes[:, 2:] + 1
        shared = (np.minimum(far, high) - np.maximum(near, low)).clip(0).prod(axis=2)
        areas = (far - near).prod(axis=2)
        ious = np.nan_to_num(shared / (areas + (high - low).prod(axis=1) - shared), posinf=0)
    is_own = in_order[:, None] == np.arange(len(boxes))
    has_box = (boxes[:, 2:] >= 0).all(axis=1)
    # What shows of a hidden object may be a small part of its box.
    is_inside = (2 * shared >= areas) | ~has_box
    fits = (is_own & is_inside | (ious >= np.where(is_inside, 0.25, 0.5))) & is_allowed
    ious = np.where(fits, ious, -1)

    matches = in_order
    is_complete = (fits & is_own).any(axis=1).all()
    if not is_complete or (ious.max(axis=1) > ious[rows, in_order]).any():
        matches = _best_first(ious + 1e-9 * is_own)
        if is_complete:
            moved = np.flatnonzero(matches != in_order)
            after = np.where(matches < 0, 0, ious[rows, matches])[moved]
            gain = (after - ious[moved, in_order[moved]]).sum()
            is_better = gain > (0 if (after >= _EXACT).all() else _WORTH_A_CHANGE * len(moved))
            matches = matches if is_better else in_order
    chosen, names = ious[rows, matches], np.array(classes, object)
    is_rival = (ious > chosen[:, None] - _CLOSE) & (names != names[matches, None])
    is_sure = bool(matches.min() >= 0 and chosen.min() >= 0.5 and not is_rival.any())
    return [None if match < 0 else match for match in matches.tolist()], is_sure


def _best_first(ious: NDArray[np.float64]) -> NDArray[np.int64]:
    """Pair rows and columns by falling IoU. ious: (K, M), negative where ruled out."""
    matches, taken = np.full(len(ious), -1), set()
    rows, columns = np.nonzero(ious >= 0)
    order = np.argsort(-ious[rows, columns], kind="stable")
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if matches[row] < 0 and column not in taken:
            matches[row] = column
            taken.add(column)
    return matches
