"""Move object masks by any affine map, without painting them.

A mask's outline is a polygon with its corners on the pixel grid. The polygon is moved and filled
again, so a new pixel is set exactly if its centre lies on a set old pixel.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, kernel, scalar, u64
from workflow.kernels.masks.spans import Spans

_FAR = 1 << 20  # past any row or column


def warp_spans(spans: Spans, terms: Sequence[float], limits: NDArray[np.int64]) -> Spans:
    """Move masks into a frame.

    terms: of the affine map to coordinates in which new pixel k has its centre at k, row by row.
    limits: (W, 2), for each new column the first row to keep, and the one after the last.
    """
    a, b, x, c, d, y = terms
    # The slopes of the old rows and columns. One that stays upright crosses no new column.
    across, down = c / a if a else 0.0, d / b if b else 0.0
    lines = [across, d - across * b, y - across * x], [down, c - down * a, y - down * x]
    table, edges = _warp(
        spans.table, spans.start, spans.stop, np.array([terms[:3], *lines]), limits
    )
    return Spans(table, edges[:-1], edges[1:])


def convex_limits(
    crops: Sequence[Sequence[float]], terms: Sequence[float], lines: int, length: int
) -> NDArray[np.int64]:
    """Find where each line of pixels enters and leaves all the crops: (lines, 2), or 0, 0.

    terms: of the affine map from a line's number and a place along it to the image.
    crops: each the terms of a map from the image, and the left, right, top and bottom after it.
    """
    limits = np.empty((lines, 2), np.int64)
    _find_limits(np.array(crops, np.float64), np.array(terms), length, limits)
    return limits


@scalar
def _first_from(position: float, most: int) -> int:
    """The first centre that is not before `position`, within 0..most."""
    position = position if position > 0.0 else 0.0
    return i64(np.ceil(position if position < most else most))


@kernel
def _find_limits(crops: NDArray, terms: NDArray, length: int, limits: NDArray) -> None:
    limits[:, 0], limits[:, 1] = 0, length
    for side in range(2 * len(crops)):
        crop, axis = crops[side >> 1], side & 1
        of_x, of_y = crop[3 * axis], crop[3 * axis + 1]
        across, along = of_x * terms[0] + of_y * terms[3], of_x * terms[1] + of_y * terms[4]
        first = of_x * terms[2] + of_y * terms[5] + crop[3 * axis + 2]
        low, high = crop[6 + 2 * axis] - first, crop[7 + 2 * axis] - first
        if along < 0:
            low, high = high, low
        factor = 1 / along if along else 1e200  # A parallel line is wholly inside, or outside.
        for line in range(len(limits)):
            enters, leaves = (low - across * line) * factor, (high - across * line) * factor
            limits[line, 0] = max(limits[line, 0], _first_from(enters, length))
            limits[line, 1] = min(limits[line, 1], _first_from(leaves, length))
    for line in range(len(limits)):
        if limits[line, 0] >= limits[line, 1]:
            limits[line, 0] = limits[line, 1] = 0


@scalar
def _column_at(terms: NDArray, x: int, y: int, width: int) -> int:
    """The first new column right of an old corner. All edges that meet there agree on it."""
    return _first_from(terms[0] * x + terms[2] + terms[1] * y, width)


@scalar
def _add_edge(edges: NDArray, count: int, one: int, other: int, line: int, is_upright: int) -> int:
    """List an edge that lies on an old row's or column's border, if it crosses a new column."""
    at = u64(count)
    edges[at, 0], edges[at, 1] = min(one, other), max(one, other)
    edges[at, 2], edges[at, 3] = line, is_upright
    return count + (one != other)


@scalar
def _trace(
    table: NDArray, start: int, stop: int, terms: NDArray, width: int, ends: NDArray,
    edges: NDArray, count: int,
) -> int:  # fmt: skip
    """List one mask's edges. ends: scratch, for each span's two ends on its column's right."""
    before, span = start, start  # The spans from `before` to `span` are left of the border x.
    x = i64(table[start, 0])
    while before < stop:
        after = span
        while after < stop and table[u64(after), 0] == x:
            after += 1
        # The border is an edge wherever the columns on its two sides differ.
        left, right, opened = 2 * before, 2 * span, -1
        while left < 2 * span or right < 2 * after:
            one = i64(table[u64(left >> 1), u64(1 + (left & 1))]) if left < 2 * span else _FAR
            other = i64(table[u64(right >> 1), u64(1 + (right & 1))]) if right < 2 * after else _FAR
            y = min(one, other)
            column = _column_at(terms, x, y, width)
            if one <= other:
                count = _add_edge(edges, count, ends[u64(left - 2 * start)], column, y, 0)
                left += 1
            else:
                ends[u64(right - 2 * start)] = column
                right += 1
            if opened >= 0:
                count = _add_edge(edges, count, opened, column, x, 1)
            opened = column if opened < 0 else -1
        x = x + 1 if after > span or after == stop else i64(table[u64(after), 0])
        before, span = span, after
    return count


@scalar
def _fill(
    edges: NDArray, lines: NDArray, limits: NDArray, cursors: NDArray, rows: NDArray,
    table: NDArray, end: int,
) -> int:  # fmt: skip
    """Append the spans inside one mask's edges to `table`. cursors: zeros, which it leaves so.

    lines: (2, 3). An edge crosses new column c at `lines[is_upright] @ (c, line, 1)`.
    """
    first, last = _FAR, 0
    for edge in range(len(edges)):
        cursors[u64(edges[edge, 0])] += 1
        cursors[u64(edges[edge, 1])] -= 1
        first, last = min(first, edges[edge, 0]), max(last, edges[edge, 1])
    crossings = total = 0
    for column in range(u64(first), u64(last)):
        crossings += cursors[column]
        cursors[column] = total
        total += crossings
    cursors[last] = 0
    for edge in range(len(edges)):
        kind = u64(edges[edge, 3])
        slope, base = lines[kind, 0], lines[kind, 1] * edges[edge, 2] + lines[kind, 2]
        for column in range(i64(edges[edge, 0]), i64(edges[edge, 1])):
            rows[u64(cursors[u64(column)])] = _first_from(slope * column + base, _FAR)
            cursors[u64(column)] += 1
    begin = 0
    for column in range(u64(first), u64(last)):
        stop, cursors[column] = cursors[column], 0
        _sort(rows, begin, stop)
        low, high, reached = limits[column, 0], limits[column, 1], -1
        for at in range(begin, stop, 2):
            top, bottom = max(rows[u64(at)], low), min(rows[u64(at + 1)], high)
            if top < bottom:
                if top != reached:
                    table[u64(end), 0], table[u64(end), 1] = column, top
                    end += 1
                table[u64(end - 1), 2] = reached = bottom
        begin = stop
    return end


@scalar
def _sort(rows: NDArray, begin: int, stop: int) -> None:
    """Shell's sort, which for a column's usual few crossings is an insertion sort."""
    gap = 1
    while gap < (stop - begin) >> 3:
        gap = 3 * gap + 1
    while gap:
        for index in range(begin + gap, stop):
            row, at = rows[u64(index)], index
            while at - gap >= begin and rows[u64(at - gap)] > row:
                rows[u64(at)] = rows[u64(at - gap)]
                at -= gap
            rows[u64(at)] = row
        gap //= 3


@allocating_kernel
def _warp(
    table: NDArray, start: NDArray, stop: NDArray, rules: NDArray, limits: NDArray
) -> tuple[NDArray, NDArray]:
    """rules: (3, 3), the terms of the new x, and then `_fill`'s lines."""
    width, terms, lines, spans = len(limits), rules[0], rules[1:], 0
    for index in range(len(start)):
        spans += stop[index] - start[index]
    edges, ends = np.empty((4 * spans + 1, 4), np.int32), np.empty(2 * spans, np.int64)
    firsts = np.zeros(len(start) + 1, np.int64)
    total = most = 0
    for index in range(len(start)):
        count = firsts[index]
        if stop[index] > start[index]:
            count = _trace(table, start[index], stop[index], terms, width, ends, edges, count)
        firsts[index + 1], crossings = count, 0
        for edge in range(u64(firsts[index]), u64(count)):
            crossings += edges[edge, 1] - edges[edge, 0]
        total, most = total + crossings, max(most, crossings)

    cursors, rows = np.zeros(width + 1, np.int64), np.empty(most, np.int64)
    moved, offsets = np.empty((total // 2, 3), np.uint16), np.zeros(len(start) + 1, np.int64)
    for index in range(len(start)):
        own = edges[firsts[index] : firsts[index + 1]]
        offsets[index + 1] = _fill(own, lines, limits, cursors, rows, moved, offsets[index])
    return moved, offsets
