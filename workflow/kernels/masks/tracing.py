"""Trace masks into polygons that rasterise back to the same pixels.

pycocotools fills a ring by the even-odd rule, and an edge that is walked in both directions
changes nothing. So such an edge, a seam, can join a hole or another part to a ring.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, scalar
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.spans import Spans

_NEIGHBOURS = 32  # earlier rings that one may be joined to, so that specks take linear time
_VISITED = -1


def trace(spans: Spans) -> Polygons:
    """Outline each mask along its pixels' edges: a ring for each 8-connected part, with its holes.

    An empty mask gets no ring.
    """
    counts = spans.stop - spans.start
    vertices = np.empty((4 * counts.sum(), 2), np.int32)
    vertex_offsets = np.zeros(counts.sum() + 1, np.int64)
    ring_offsets = np.zeros(len(spans) + 1, np.int64)
    after, before = np.empty((2, 2 * counts.max(initial=0)), np.int64)
    _trace(
        spans.table, spans.start, spans.stop, after, before, vertices, vertex_offsets, ring_offsets
    )
    vertex_offsets = vertex_offsets[: ring_offsets[-1] + 1].copy()
    return Polygons(vertices[: vertex_offsets[-1]].astype(np.float64), vertex_offsets, ring_offsets)


def join_rings(polygons: Polygons) -> Polygons:
    """Join each object's rings into one, by short seams. Where rings overlap, they cancel."""
    rings, total = np.diff(polygons.ring_offsets), len(polygons.vertices)
    seams = np.maximum(rings - 1, 0)
    after, source, order = np.empty((3, total + 2 * seams.sum()), np.int64)
    boxes = np.empty((rings.sum(), 4))
    _join(
        polygons.vertices, polygons.vertex_offsets, polygons.ring_offsets, boxes, after, source,
        order,
    )  # fmt: skip
    ends = polygons.vertex_offsets[polygons.ring_offsets[1:]] + 2 * seams.cumsum()
    return Polygons(
        polygons.vertices[order], np.append(0, ends[rings > 0]), np.append(0, (rings > 0).cumsum())
    )


# Span k has two edges, each a pixel long: 2k is its top and runs right, and 2k + 1 is its bottom
# and runs left. The outline goes vertically from the end of an edge to the start of the next.


@scalar
def _row(spans: NDArray, edge: int) -> int:
    return i64(spans[edge >> 1, 1 + (edge & 1)])


@scalar
def _link_columns(
    spans: NDArray, left: int, middle: int, right: int, after: NDArray, before: NDArray
) -> None:
    """Link the edges that meet between two columns: left..middle, and middle..right."""
    one, other, arriving, leaving = left, middle, 0, 0
    for count in range(right - left):
        # At a corner between two pixels the top goes first, which keeps them in one part.
        is_left = other == right or (
            one < middle and 2 * _row(spans, one) + (one & 1) < 2 * _row(spans, other) + (other & 1)
        )
        edge = one if is_left else other
        one, other = one + int(is_left), other + int(not is_left)
        if is_left == (edge & 1 == 0):
            arriving = edge
        else:
            leaving = edge
        if count & 1:
            after[arriving], before[leaving] = leaving, arriving


@scalar
def _link_edges(spans: NDArray, after: NDArray, before: NDArray) -> None:
    left = middle = 0
    while middle < len(spans):
        right = middle + 1
        while right < len(spans) and spans[right, 0] == spans[middle, 0]:
            right += 1
        if middle and i64(spans[middle - 1, 0]) + 1 < i64(spans[middle, 0]):
            _link_columns(spans, 2 * left, 2 * middle, 2 * middle, after, before)
            left = middle
        _link_columns(spans, 2 * left, 2 * middle, 2 * right, after, before)
        left, middle = middle, right
    _link_columns(spans, 2 * left, 2 * middle, 2 * middle, after, before)


@scalar
def _join_holes(edges: int, after: NDArray, before: NDArray) -> None:
    """A ring whose first edge is a span's bottom is a hole. Its seam goes up to that span's top."""
    for first in range(edges):
        if before[first] < 0:
            continue
        edge = first
        while before[edge] >= 0:
            before[edge], edge = ~before[edge], after[edge]  # The complement marks it as seen.
        if first & 1:
            arriving, leaving = ~before[first - 1], after[first]
            after[arriving], before[leaving] = leaving, ~arriving
            after[first], before[first - 1] = first - 1, ~first


@kernel
def _trace(
    table: NDArray, start: NDArray, stop: NDArray, after: NDArray, before: NDArray,
    vertices: NDArray, vertex_offsets: NDArray, ring_offsets: NDArray,
) -> None:  # fmt: skip
    end = rings = 0
    for index in range(len(start)):
        spans = table[start[index] : stop[index]]
        _link_edges(spans, after, before)
        _join_holes(2 * len(spans), after, before)
        for first in range(0, 2 * len(spans), 2):
            if after[first] == _VISITED:
                continue
            edge = first
            while after[edge] != _VISITED:
                following, after[edge] = after[edge], _VISITED
                if _row(spans, edge) != _row(spans, following) or (edge ^ following) & 1:
                    vertices[end, 0] = vertices[end + 1, 0] = spans[edge >> 1, 0] + 1 - (edge & 1)
                    vertices[end, 1] = _row(spans, edge)
                    vertices[end + 1, 1] = _row(spans, following)
                    end += 2
                edge = following
            rings += 1
            vertex_offsets[rings] = end
        ring_offsets[index + 1] = rings


@scalar
def _nearest_vertex(vertices: NDArray, start: int, stop: int, x: float, y: float) -> int:
    nearest, least = start, np.inf
    for vertex in range(start, stop):
        distance = (vertices[vertex, 0] - x) ** 2 + (vertices[vertex, 1] - y) ** 2
        if distance < least:
            nearest, least = vertex, distance
    return nearest


@scalar
def _nearest_ring(boxes: NDArray, first: int, ring: int) -> int:
    """Of the rings from `first` up to `ring`, the one whose box is nearest to its box."""
    nearest, least = first, np.inf
    for other in range(first, ring):
        across = max(boxes[other, 0] - boxes[ring, 2], boxes[ring, 0] - boxes[other, 2], 0.0)
        down = max(boxes[other, 1] - boxes[ring, 3], boxes[ring, 1] - boxes[other, 3], 0.0)
        if across**2 + down**2 < least:
            nearest, least = other, across**2 + down**2
    return nearest


@kernel
def _join(
    vertices: NDArray, offsets: NDArray, ring_offsets: NDArray, boxes: NDArray, after: NDArray,
    source: NDArray, order: NDArray,
) -> None:  # fmt: skip
    """List the vertices in `order`. after, source: a linked list of them, and of seams' ends."""
    spare, end = len(vertices), 0
    for index in range(len(ring_offsets) - 1):
        first, last = ring_offsets[index], ring_offsets[index + 1]
        for ring in range(first, last):
            left = top = np.inf
            right = bottom = -np.inf
            for vertex in range(offsets[ring], offsets[ring + 1]):
                after[vertex], source[vertex] = vertex + 1, vertex
                x, y = vertices[vertex, 0], vertices[vertex, 1]
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
            after[offsets[ring + 1] - 1] = offsets[ring]
            boxes[ring, 0], boxes[ring, 1], boxes[ring, 2], boxes[ring, 3] = (
                left,
                top,
                right,
                bottom,
            )
            if ring == first:
                continue
            other = _nearest_ring(boxes, max(first, ring - _NEIGHBOURS), ring)
            x, y, there, here = (left + right) / 2, (top + bottom) / 2, 0, 0
            for _ in range(2):
                there = _nearest_vertex(vertices, offsets[other], offsets[other + 1], x, y)
                x, y = vertices[there, 0], vertices[there, 1]
                here = _nearest_vertex(vertices, offsets[ring], offsets[ring + 1], x, y)
                x, y = vertices[here, 0], vertices[here, 1]
            source[spare], after[spare] = here, after[here]
            source[spare + 1], after[spare + 1] = there, after[there]
            after[there], after[here] = spare, spare + 1
            spare += 2
        vertex = offsets[first]
        for _ in range(offsets[last] - offsets[first] + 2 * max(last - first - 1, 0)):
            order[end], vertex = source[vertex], after[vertex]
            end += 1
