"""Crop, pad, resize and mirror object masks without painting them, and scale their areas."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f64, kernel, u64
from workflow.kernels.masks.spans import Spans


def move_spans(
    spans: Spans,
    size: tuple[int, int],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    corner: tuple[int, int],
) -> Spans:
    """Resample masks: the new pixel (top + i, left + j) is the old pixel (rows[i], columns[j]).

    size: the given masks' height and width. corner: top and left.
    rows: (h,), in ascending order. columns: (w,), in any order.
    """
    height, width = size
    capacity = np.zeros(len(spans), np.int64)
    _count(spans.table, spans.start, spans.stop, columns, np.zeros(width, np.int64), capacity)
    moved = Spans.reserve(capacity)
    _move(
        spans.table, spans.start, spans.stop, rows, columns, *corner,
        np.empty(height + 1, np.int64), np.empty((width, 2), np.int64), moved.table, moved.stop,
    )  # fmt: skip
    return moved


def scale_areas(
    areas: NDArray[np.float32],
    objects: NDArray[np.int64],
    before: tuple[Spans, NDArray[np.float32]],
    after: tuple[Spans, NDArray[np.float32]],
) -> NDArray[np.float32]:
    """Scale each area as its object's mask was scaled, or its box if it has no mask. Returns (K,).

    areas: (M,). objects: (K,), each in [0, M).
    before: the masks and boxes (M, 4) that the areas go with. after: those of the K objects now.
    """
    (old, old_boxes), (new, new_boxes) = before, after
    scaled = np.empty(len(objects), np.float32)
    _scale_areas(areas, objects, old.measure()[0], old_boxes, new.measure()[0], new_boxes, scaled)
    return scaled


@kernel
def _scale_areas(
    areas: NDArray, objects: NDArray, old_pixels: NDArray, old_boxes: NDArray, pixels: NDArray,
    boxes: NDArray, scaled: NDArray,
) -> None:  # fmt: skip
    for index, old in enumerate(objects):
        before, after = f64(old_pixels[old]), f64(pixels[index])
        if not before:
            before = (old_boxes[old, 2] - old_boxes[old, 0]) * (
                old_boxes[old, 3] - old_boxes[old, 1]
            )
            after = (boxes[index, 2] - boxes[index, 0]) * (boxes[index, 3] - boxes[index, 1])
        scaled[index] = areas[old] * (after / before if before > 0 else 1)


def spans_of_bitmaps(masks: NDArray[np.bool_]) -> Spans:
    """The inverse of `Spans.to_bitmaps`. masks: (M, H, W)."""
    tables = [np.empty((0, 3), np.int64)]
    for mask in masks:
        rows = np.flatnonzero(mask.any(axis=1))
        top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
        columns = np.flatnonzero(mask[top:bottom].any(axis=0))
        edges = np.diff(mask[top:bottom, columns].T, axis=1, prepend=False, append=False)
        places, rows = np.nonzero(edges)
        tables.append(np.stack([columns[places[::2]], top + rows[::2], top + rows[1::2]], axis=1))
    offsets = np.cumsum([len(table) for table in tables])
    return Spans(np.concatenate(tables).astype(np.uint16), offsets[:-1], offsets[1:])


@kernel
def _count(
    table: NDArray, start: NDArray, stop: NDArray, columns: NDArray, copies: NDArray,
    capacity: NDArray,
) -> None:  # fmt: skip
    """Count the spans that each moved mask can have. copies: zeros, one for each old column."""
    for column in columns:
        copies[column] += 1
    for index in range(len(start)):
        for span in range(u64(start[index]), u64(stop[index])):
            capacity[index] += copies[table[span, 0]]


@kernel
def _move(
    table: NDArray, start: NDArray, stop: NDArray, rows: NDArray, columns: NDArray, first_row: int,
    left: int, new_edges: NDArray, spans_of_column: NDArray, moved: NDArray, ends: NDArray,
) -> None:  # fmt: skip
    """new_edges, spans_of_column: scratch, for each edge of an old row and for each old column."""
    above = 0
    for edge in range(len(new_edges)):
        while above < len(rows) and rows[above] < edge:
            above += 1
        new_edges[edge] = first_row + above
    for index in range(len(start)):
        if start[index] == stop[index]:
            continue
        first, last = table[start[index], 0], table[stop[index] - 1, 0]
        spans_of_column[first : last + 1] = 0
        for span in range(start[index], stop[index]):
            column = table[span, 0]
            if spans_of_column[column, 1] == 0:
                spans_of_column[column, 0] = span
            spans_of_column[column, 1] = span + 1
        end = ends[index]
        for place in range(len(columns)):
            column = columns[place]
            if column < first or column > last:
                continue
            for span in range(u64(spans_of_column[column, 0]), u64(spans_of_column[column, 1])):
                top, bottom = new_edges[table[span, 1]], new_edges[table[span, 2]]
                if top < bottom:
                    moved[u64(end), 0] = left + place
                    moved[u64(end), 1] = top
                    moved[u64(end), 2] = bottom
                    end += 1
        ends[index] = end
