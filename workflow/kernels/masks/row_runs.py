"""Turn a mask's runs along the rows into runs down the columns, without painting it.

Runs are given by their bounds: where each starts and stops, as one rising list of pixel indices.
A column's runs start and stop where a row differs from the one above. Those pixels are between
the bounds that come from merging the list with itself, moved down a row.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, scalar


@scalar
def _clip(
    bounds: NDArray, stride: int, left: int, top: int, columns: int, rows: int, clipped: NDArray
) -> int:
    """Write the bounds within a window of the box, and return their number."""
    count = 0
    for run in range(0, len(bounds) - 1, 2):
        start, stop = bounds[run], bounds[run + 1]
        for row in range(max(start // stride, top), min((stop - 1) // stride + 1, top + rows)):
            first = max(start - row * stride - left, 0)
            last = min(stop - row * stride - left, columns)
            if first < last:
                clipped[count] = (row - top) * columns + first
                clipped[count + 1] = (row - top) * columns + last
                count += 2
    return count


@allocating_kernel
def transpose_runs(
    bounds: NDArray, stride: int, left: int, top: int, height: int, width: int, most: int
) -> tuple[bool, NDArray]:
    """Place a box's runs on an image, which they may leave.

    bounds: int64 (2 R,), row-major in a box `stride` pixels wide, whose corner is at left, top.
    Returns whether there are at most `most` vertical runs, and if so their bounds, int64 (2 S,),
    column-major in the image.
    """
    x, y = max(left, 0), max(top, 0)
    columns, rows = max(min(left + stride, width) - x, 0), max(height - y, 0)
    clipped = np.empty(len(bounds) + 2 * rows, np.int64)
    count = _clip(bounds, stride, x - left, y - top, columns, rows, clipped)
    merged = np.empty(2 * count, np.int64)
    above = total = 0
    for index in range(2 * count):
        own = index - above
        if own < count and clipped[own] <= clipped[above] + columns:
            merged[index] = clipped[own]
        else:
            merged[index] = clipped[above] + columns
            above += 1
        total += merged[index] if index & 1 else -merged[index]
    if total > 2 * most:
        return False, merged[:0]

    cursors, result = np.zeros(columns + 1, np.int64), np.empty(total, np.int64)
    for is_writing in range(2):  # Count each column's bounds, and then write them.
        for pair in range(0, len(merged), 2):
            row = merged[pair] // columns
            column = merged[pair] - row * columns
            for _ in range(merged[pair + 1] - merged[pair]):
                if is_writing:
                    result[cursors[column]] = (x + column) * height + y + row
                cursors[column + 1 - is_writing] += 1
                column += 1
                if column == columns:
                    row, column = row + 1, 0
        for column in range(columns):
            cursors[column + 1] += cursors[column]
    return True, result
