"""Find the boxes that overlap through a grid, without comparing every box with every other."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel
from workflow.kernels.ragged import offsets_of, owners_of

_LEAST_CELL = 16  # pixels a side. So a cell's column and row each fit 16 bits.


def overlapping_pairs(
    boxes: NDArray, groups: NDArray, others: NDArray, other_groups: NDArray
) -> NDArray[np.int64]:
    """Pair each box with those of `others` that it overlaps and that are in its group.

    boxes, others: (M, 4) and (N, 4), x1 y1 x2 y2, clipped to an image. groups: (M,), from 0.
    Returns (2, P), their indices. The first row rises.
    """
    boxes, others = (np.ascontiguousarray(each, np.float64) for each in (boxes, others))
    both = np.concatenate([boxes, others])
    sides = np.maximum(both[:, 2] - both[:, 0], both[:, 3] - both[:, 1])
    # With cells of this side, a box touches only a few on average.
    side = max(float(sides @ sides / max(len(sides), 1)) ** 0.5, _LEAST_CELL)
    cells, owners = _cells(boxes, groups, side)
    other_cells, other_owners = _cells(others, other_groups, side)
    order = other_cells.argsort()
    starts, stops = (other_cells[order].searchsorted(cells, end) for end in ("left", "right"))
    return _pairs(boxes, others, side, cells, owners, starts, stops, other_owners[order])


def _cells(boxes: NDArray, groups: NDArray, side: float) -> tuple[NDArray, NDArray]:
    """Each cell that a box touches (C,), as group << 32 | row << 16 | column; and that box (C,)."""
    left, top, right, bottom = (boxes / side).astype(np.int64).T
    across = (right - left + 1).clip(1)
    offsets = offsets_of(across * (bottom - top + 1).clip(1))
    owners = owners_of(offsets)
    down, along = np.divmod(np.arange(len(owners)) - offsets[owners], across[owners])
    return (groups.astype(np.int64) << 32 | top << 16 | left)[owners] + (down << 16) + along, owners


@allocating_kernel
def _pairs(
    boxes: NDArray, others: NDArray, side: float, cells: NDArray, owners: NDArray, starts: NDArray,
    stops: NDArray, other_owners: NDArray,
) -> NDArray:  # fmt: skip
    pairs, count = np.empty((2, 0), np.int64), 0
    for is_writing in range(2):  # Count the pairs, and then write them.
        pairs, count = np.empty((2, count), np.int64), 0
        for entry in range(len(cells)):
            one = owners[entry]
            for place in range(starts[entry], stops[entry]):
                other = other_owners[place]
                left = max(boxes[one, 0], others[other, 0])
                top = max(boxes[one, 1], others[other, 1])
                if (
                    left < min(boxes[one, 2], others[other, 2])
                    and top < min(boxes[one, 3], others[other, 3])
                    # Of the cells that both touch, only the first reports them.
                    and int(top / side) << 16 | int(left / side) == cells[entry] & 0xFFFFFFFF
                ):
                    if is_writing:
                        pairs[0, count], pairs[1, count] = one, other
                    count += 1
    return pairs
