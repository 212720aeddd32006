"""Crop, pad, resize and mirror object masks by nearest neighbour, without painting them."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel, u64
from workflow.kernels.spans import Spans


def move_spans(
    spans: Spans,
    size: tuple[int, int],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    corner: tuple[int, int],
) -> Spans:
    """Masks whose pixel (top + i, left + j) is the pixel (rows[i], columns[j]) of the given ones.

    size: the given masks' height and width. corner: top and left.
    rows: (h,), never falling. columns: (w,), in any order.
    """
    new_edges = np.searchsorted(rows, np.arange(size[0] + 1)) + corner[0]
    copies = np.bincount(columns, minlength=size[1])
    capacity = np.zeros(len(spans), np.int64)
    _count(spans.table, spans.start, spans.stop, copies, capacity)
    moved = Spans.reserve(capacity)
    _move(
        spans.table, spans.start, spans.stop, new_edges, columns, corner[1],
        np.empty((size[1], 2), np.int64), moved.table, moved.stop,
    )  # fmt: skip
    return moved


def spans_of_bitmaps(masks: NDArray[np.bool_]) -> Spans:
    """The inverse of `Spans.to_bitmaps`. masks: (M, H, W), with M above 0."""
    tables = []
    for mask in masks:
        columns = np.flatnonzero(mask.any(axis=0))
        edges = np.diff(mask[:, columns].T, axis=1, prepend=False, append=False)
        places, rows = np.nonzero(edges)
        tables.append(np.stack([columns[places[::2]], rows[::2], rows[1::2]], axis=1))
    counts = np.array([len(table) for table in tables])
    stop = np.cumsum(counts)
    return Spans(np.concatenate(tables).astype(np.uint16), stop - counts, stop)


@kernel
def _count(
    table: NDArray, start: NDArray, stop: NDArray, copies: NDArray, capacity: NDArray
) -> None:
    for index in range(len(start)):
        for span in range(u64(start[index]), u64(stop[index])):
            capacity[index] += copies[table[span, 0]]


@kernel
def _move(
    table: NDArray, start: NDArray, stop: NDArray, new_edges: NDArray, columns: NDArray, left: int,
    spans_of_column: NDArray, moved: NDArray, ends: NDArray,
) -> None:  # fmt: skip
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
