"""Rasterise polygons to spans, with exactly the pixels of pycocotools.

pycocotools walks every edge on a grid five times finer than the pixels, and notes where the walk
passes the middle of a pixel column. Those crossings are computed directly here, with the same
float64 expressions, so an edge costs one step for each column that it crosses inside the image.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.kernels.compiler import allocating_kernel, kernel, scalar, u64
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, owners_of, take_lists

_SHORT_SORT = 16


@dataclass(slots=True)
class Polygons:
    """The polygons of M objects. An object is the union of its rings, and may have none.

    vertices: float64 (V, 2), x and y in pixels.
    vertex_offsets: int64 (R + 1,), each ring's rows in `vertices`; at least three.
    ring_offsets: int64 (M + 1,), each object's rings.
    """

    vertices: NDArray[np.float64]
    vertex_offsets: NDArray[np.int64]
    ring_offsets: NDArray[np.int64]

    def joined(self, other: Self) -> Self:
        """Add to each object the rings that it has in `other`, after its own."""
        if not len(other.vertices):
            return self
        owners = np.append(owners_of(self.ring_offsets), owners_of(other.ring_offsets))
        vertices, vertex_offsets = take_lists(
            np.concatenate([self.vertices, other.vertices]),
            np.append(self.vertex_offsets[:-1], len(self.vertices) + other.vertex_offsets),
            np.argsort(owners, kind="stable"),
        )
        return type(self)(vertices, vertex_offsets, self.ring_offsets + other.ring_offsets)

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Keep only the objects that `keep` (M,) marks."""
        rings = keep[owners_of(self.ring_offsets)]
        ring_offsets = offsets_of(np.diff(self.ring_offsets)[keep])
        if rings.all():
            return type(self)(self.vertices, self.vertex_offsets, ring_offsets)
        return type(self)(
            *take_lists(self.vertices, self.vertex_offsets, np.flatnonzero(rings)), ring_offsets
        )

    def measure(self, widths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The most spans that each object can have (M,) and its vertices' extent (M, 4).

        widths: (M,), of each object's image. The extent is NaN for an object without rings.
        """
        capacity = np.zeros(len(widths), np.int64)
        extents = np.full((len(widths), 4), np.nan)
        _measure(self.vertices, self.vertex_offsets, self.ring_offsets, widths, capacity, extents)
        return capacity, extents

    def rasterise(
        self, heights: NDArray[np.int64], widths: NDArray[np.int64], into: Spans, capacity: NDArray
    ) -> None:
        """Fill `into`, which was reserved with at least `capacity` (M,), from `measure`.

        heights, widths: (M,), of each object's image. Objects with a capacity of 0 are skipped.
        """
        cursors = np.empty(widths.max(initial=0) + 2, np.int64)
        crossings = np.empty(2 * capacity.max(initial=0), np.int64)
        _rasterise(
            self.vertices, self.vertex_offsets, self.ring_offsets, heights, widths, capacity,
            cursors, crossings, into.table, into.start, into.stop,
        )  # fmt: skip

    def on_one_image(self, height: int, width: int) -> Spans | None:
        """`measure` and `rasterise` in one call. None if a polygon is past a limit."""
        is_done, table, start, stop = _rasterise_on_one_image(
            self.vertices, self.vertex_offsets, self.ring_offsets, height, width,
            limits.MAX_COORDINATE, limits.MAX_SPANS_PER_OBJECT,
        )  # fmt: skip
        return Spans(table, start, stop) if is_done else None


@scalar
def _fine(coordinate: float) -> int:
    """Round a coordinate to pycocotools' fine grid."""
    return int(5.0 * coordinate + 0.5)


@scalar
def _pixel(fine: int, size: int) -> int:
    """The first pixel whose middle is not before a fine position, within 0..size."""
    return min(max(fine + 2, 0) * 0xCCCCCCCD >> 34, size)  # an exact division by five


@scalar
def _along(origin: int, slope: float, step: int) -> int:
    return int(origin + slope * step + 0.5)


@scalar
def _add_crossing(column: int, key: int, cursors: NDArray, crossings: NDArray) -> None:
    slot = cursors[u64(column)]
    crossings[u64(slot)] = key
    cursors[u64(column)] = slot + 1


@scalar
def _cross_edge(
    x0: int, y0: int, x1: int, y1: int, height: int, width: int, ring_key: int,
    cursors: NDArray, crossings: NDArray,
) -> None:  # fmt: skip
    """Add `ring_key + row` to the bucket of each column that an edge of the fine grid crosses."""
    first = _pixel(min(x0, x1), width)
    last = _pixel(max(x0, x1), width)
    if first == last:
        return
    shallow = max(x1 - x0, x0 - x1) >= max(y1 - y0, y0 - y1)
    if (shallow and x0 > x1) or (not shallow and y0 > y1):
        x0, y0, x1, y1 = x1, y1, x0, y0
    if shallow:
        slope = (y1 - y0) / (x1 - x0)
        # The crossing takes the higher of the two points on either side of the column's middle.
        shift = 2 - x0 + int(slope < 0)
        for column in range(first, last):
            y = _along(y0, slope, 5 * column + shift)
            _add_crossing(column, ring_key + _pixel(y, height), cursors, crossings)
        return
    slope = (x1 - x0) / (y1 - y0)
    steps_per_x = (y1 - y0) / (x1 - x0)
    rightwards = x1 > x0
    for column in range(first, last):
        middle = 5 * column + 2
        step = int((middle + 0.5 - x0) * steps_per_x)
        # Rounding can leave that estimate of the last step before the middle off by one.
        while (_along(x0, slope, step) > middle) == rightwards:
            step -= 1
        while (_along(x0, slope, step + 1) > middle) != rightwards:
            step += 1
        _add_crossing(column, ring_key + _pixel(y0 + step, height), cursors, crossings)


@scalar
def _sort(values: NDArray, start: int, stop: int) -> None:
    """Sort a short range without branching on its values, and a long one by Shell sort."""
    if stop - start <= _SHORT_SORT:
        for index in range(u64(start + 1), u64(stop)):
            value = values[index]
            for slot in range(u64(start), index):
                values[slot], value = min(values[slot], value), max(values[slot], value)
            values[index] = value
        return
    gap = 1
    while 9 * gap < stop - start:
        gap = 3 * gap + 1
    while gap > 0:
        for index in range(start + gap, stop):
            value = values[index]
            slot = index
            while slot >= start + gap and values[slot - gap] > value:
                values[slot] = values[slot - gap]
                slot -= gap
            values[slot] = value
        gap //= 3


@scalar
def _add_span(table: NDArray, end: int, column: int, top: int, bottom: int) -> int:
    table[u64(end), 0] = column
    table[u64(end), 1] = top
    table[u64(end), 2] = bottom
    return end + int(bottom > top)


@scalar
def _fill_column(
    column: int, crossings: NDArray, start: int, stop: int, table: NDArray, end: int
) -> int:
    """Pair each ring's crossings of one column, and append the union of those spans."""
    if stop - start == 2:
        one = crossings[u64(start)] & 0xFFFF
        other = crossings[u64(start + 1)] & 0xFFFF
        return _add_span(table, end, column, min(one, other), max(one, other))
    if stop == start:
        return end
    _sort(crossings, start, stop)
    if crossings[u64(start)] >> 16 == crossings[u64(stop - 1)] >> 16:  # one ring
        for pair in range(start, stop, 2):
            top = crossings[u64(pair)] & 0xFFFF
            end = _add_span(table, end, column, top, crossings[u64(pair + 1)] & 0xFFFF)
        return end
    pairs = (stop - start) >> 1
    for pair in range(pairs):
        top = crossings[start + 2 * pair] & 0xFFFF
        crossings[start + pair] = top << 16 | crossings[start + 2 * pair + 1] & 0xFFFF
    _sort(crossings, start, start + pairs)
    top = bottom = 0
    for pair in range(start, start + pairs):
        if crossings[pair] >> 16 > bottom:
            end = _add_span(table, end, column, top, bottom)
            top = crossings[pair] >> 16
        bottom = max(bottom, crossings[pair] & 0xFFFF)
    return _add_span(table, end, column, top, bottom)


@scalar
def rasterise_rings(
    vertices: NDArray, vertex_offsets: NDArray, first_ring: int, last_ring: int, height: int,
    width: int, cursors: NDArray, crossings: NDArray, table: NDArray, end: int,
) -> int:  # fmt: skip
    """Append one object's spans at row `end` of `table`, and return the new end."""
    left = width
    right = 0
    for vertex in range(u64(vertex_offsets[first_ring]), u64(vertex_offsets[last_ring])):
        column = _pixel(_fine(vertices[vertex, 0]), width)
        left = min(left, column)
        right = max(right, column)
    for column in range(u64(left), u64(right + 1)):
        cursors[column] = 0

    # Size one bucket for each column: mark where edges begin and end, then sum twice.
    for ring in range(first_ring, last_ring):
        before = _pixel(_fine(vertices[vertex_offsets[ring + 1] - 1, 0]), width)
        for vertex in range(u64(vertex_offsets[ring]), u64(vertex_offsets[ring + 1])):
            column = _pixel(_fine(vertices[vertex, 0]), width)
            cursors[u64(min(before, column))] += 1
            cursors[u64(max(before, column))] -= 1
            before = column
    edges = total = 0
    for column in range(u64(left), u64(right)):
        edges += cursors[column]
        cursors[column] = total
        total += edges

    for ring in range(first_ring, last_ring):
        x0 = _fine(vertices[vertex_offsets[ring + 1] - 1, 0])
        y0 = _fine(vertices[vertex_offsets[ring + 1] - 1, 1])
        for vertex in range(u64(vertex_offsets[ring]), u64(vertex_offsets[ring + 1])):
            x1 = _fine(vertices[vertex, 0])
            y1 = _fine(vertices[vertex, 1])
            _cross_edge(x0, y0, x1, y1, height, width, ring << 16, cursors, crossings)
            x0, y0 = x1, y1

    start = 0
    for column in range(left, right):
        stop = cursors[u64(column)]
        end = _fill_column(column, crossings, start, stop, table, end)
        start = stop
    return end


@kernel
def _rasterise(
    vertices: NDArray, vertex_offsets: NDArray, ring_offsets: NDArray, heights: NDArray,
    widths: NDArray, capacity: NDArray, cursors: NDArray, crossings: NDArray, table: NDArray,
    start: NDArray, stop: NDArray,
) -> None:  # fmt: skip
    for index in range(len(capacity)):
        if capacity[index] > 0:
            stop[index] = rasterise_rings(
                vertices, vertex_offsets, ring_offsets[index], ring_offsets[index + 1],
                heights[index], widths[index], cursors, crossings, table, start[index],
            )  # fmt: skip


@kernel
def _measure(
    vertices: NDArray, vertex_offsets: NDArray, ring_offsets: NDArray, widths: NDArray,
    capacity: NDArray, extents: NDArray,
) -> None:  # fmt: skip
    for index in range(len(widths)):
        if ring_offsets[index] == ring_offsets[index + 1]:
            continue
        crossings = 0
        left = top = np.inf
        right = bottom = -np.inf
        for ring in range(ring_offsets[index], ring_offsets[index + 1]):
            before = _pixel(_fine(vertices[vertex_offsets[ring + 1] - 1, 0]), widths[index])
            for vertex in range(u64(vertex_offsets[ring]), u64(vertex_offsets[ring + 1])):
                x = vertices[vertex, 0]
                y = vertices[vertex, 1]
                column = _pixel(_fine(x), widths[index])
                crossings += max(column - before, before - column)
                before = column
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
        capacity[index] = crossings >> 1
        extents[index, 0] = left
        extents[index, 1] = top
        extents[index, 2] = right
        extents[index, 3] = bottom


@allocating_kernel
def _rasterise_on_one_image(
    vertices: NDArray, vertex_offsets: NDArray, ring_offsets: NDArray, height: int, width: int,
    farthest: int, most_spans: int,
) -> tuple[bool, NDArray, NDArray, NDArray]:  # fmt: skip
    """Returns whether the polygons are within the limits, and the fields of `Spans`."""
    count, outside = len(ring_offsets) - 1, 0
    for coordinate in vertices.ravel():
        outside += int(not abs(coordinate) <= farthest)
    capacity, widths = np.zeros(count, np.int64), np.full(count, width)
    if not outside:
        _measure(vertices, vertex_offsets, ring_offsets, widths, capacity, np.empty((count, 4)))
    starts, most = np.zeros(count + 1, np.int64), 0
    for index in range(count):
        starts[index + 1], most = starts[index] + capacity[index], max(most, capacity[index])
    if outside or most > most_spans:
        return False, np.empty((0, 3), np.uint16), capacity, capacity
    table, stop = np.empty((starts[count], 3), np.uint16), starts[:count].copy()
    _rasterise(
        vertices, vertex_offsets, ring_offsets, np.full(count, height), widths, capacity,
        np.empty(width + 2, np.int64), np.empty(2 * most, np.int64), table, starts, stop,
    )  # fmt: skip
    return True, table, starts[:count], stop
