"""Find each value's runs in a PNG's filtered rows, without undoing the filter for every pixel.

Nearly every pixel of a mask equals the one above it. The filtered bytes show that eight at a time,
so only the pixels along the outlines are worked out.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, scalar, trailing_zeros, u64, word_at
from workflow.kernels.masks.spans import Spans

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_MARGIN = 8  # zeros on both sides of the row, for words that reach past it
_PLACE_BITS = 32
_MALFORMED = -1


def runs_by_value(
    lines: NDArray[np.uint8], height: int, width: int, values: list[int]
) -> tuple[list[NDArray[np.int64]], list[int]]:
    """Returns COCO's run lengths for each of the distinct `values`, and a sorted list of values.

    That list has `values` and every other value in the image.
    lines: read-only (height * (1 + width * size),), each row after its filter's number. A pixel
    has a size of one to four bytes, of which the first three are its little-endian value.
    Raises ValueError on an unknown filter.
    """
    firsts = np.array(values, np.int64) << _PLACE_BITS
    edges = np.concatenate([_edges(lines, height, width), firsts, firsts + height * width])
    edges.sort()
    starts, stops = edges.searchsorted([firsts, firsts + (1 << _PLACE_BITS)]).tolist()
    steps = edges[1:] - edges[:-1]
    runs = [steps[start : stop - 1] for start, stop in zip(starts, stops, strict=True)]
    return runs, (edges[np.append(True, steps > height * width)] >> _PLACE_BITS).tolist()


def spans_by_value(
    lines: NDArray[np.uint8], height: int, width: int
) -> tuple[NDArray[np.int64], Spans]:
    """Returns the V values that occur, rising, and the mask of each. lines: as above."""
    edges = _edges(lines, height, width)
    edges.sort()
    table = np.empty((len(edges) // 2, 3), np.uint16)
    values, offsets = np.empty((2, len(table) + 1), np.int64)
    count = _split_edges(edges, height, table, values, offsets)
    return values[:count], Spans(table, offsets[:count], offsets[1 : count + 1])


def _edges(lines: NDArray[np.uint8], height: int, width: int) -> NDArray[np.int64]:
    """List both ends of each vertical run, as value << _PLACE_BITS | column-major index."""
    size, room = (len(lines) // height - 1) // width, 32 * (height + width)
    while True:
        row, tops = np.zeros(width * size + 2 * _MARGIN, np.uint8), np.zeros(width, np.int64)
        edges = np.empty(room, np.int64)
        room = _find_edges(lines, height, size, row, tops, edges)
        if room == _MALFORMED:
            raise ValueError("a row has an unknown filter")
        if room <= len(edges):
            return edges[:room]


@scalar
def _predicted(kind: int, left: int, above: int, corner: int) -> int:
    if kind == _PAETH:
        from_left, from_above = abs(above - corner), abs(left - corner)
        from_corner = abs(left + above - 2 * corner)
        if from_left <= min(from_above, from_corner):
            return left
        return above if from_above <= from_corner else corner
    if kind == _AVERAGE:
        return (left + above) >> 1
    return left * i64(kind == _SUB) + above * i64(kind == _UP)


@scalar
def _past_unchanged(lines: NDArray, line: int, kind: int, size: int, row: NDArray, at: int) -> int:
    """The first byte from `at` on that may differ from the one above, or any past the row's end.

    Where the left and the upper neighbour are equal, each filter predicts just that value.
    """
    last = min(len(row) - 2 * _MARGIN, len(lines) - line - 7)
    while at < last:
        above, unequal = word_at(row, _MARGIN + at), word_at(lines, line + at)
        if kind == _NONE:
            unequal ^= above
        else:
            unequal |= above ^ word_at(row, _MARGIN + at - size)
        if unequal:
            return at + (i64(trailing_zeros(unequal)) >> 3)
        at += 8
    return at


@scalar
def _add_run(pixel: int, size: int, start: int, stop: int, edges: NDArray, count: int) -> int:
    value = pixel & (1 << 8 * min(size, 3)) - 1
    if count + 2 <= len(edges):
        edges[u64(count)] = value << _PLACE_BITS | start
        edges[u64(count + 1)] = value << _PLACE_BITS | stop
    return count + 2 * i64(stop > start)


@kernel
def _find_edges(
    lines: NDArray, height: int, size: int, row: NDArray, tops: NDArray, edges: NDArray
) -> int:
    """Fill `edges` as far as it goes, and return the length that it needs.

    row: the row above, overwritten from the left. tops: where each column's last run starts.
    """
    width, count = len(tops), 0
    for y in range(height):
        line = y * (1 + width * size) + 1
        kind = i64(lines[line - 1])
        if kind > _PAETH:
            return _MALFORMED
        column = corner = 0
        while True:
            changing = _past_unchanged(lines, line, kind, size, row, column * size) // size
            if changing >= width:
                break
            left = word_at(row, _MARGIN + (changing - 1) * size)
            corner = left if changing > column else corner
            at = changing * size
            above, changed = word_at(row, _MARGIN + at), 0
            for byte in range(size):
                neighbours = (left >> 8 * byte & 0xFF, above >> 8 * byte & 0xFF)
                value = i64(lines[u64(line + at + byte)])
                value += _predicted(kind, *neighbours, corner >> 8 * byte & 0xFF)
                row[u64(_MARGIN + at + byte)] = value & 0xFF
                changed |= (value ^ neighbours[1]) & 0xFF
            if changed:
                first = changing * height
                count = _add_run(above, size, first + tops[changing], first + y, edges, count)
                tops[changing] = y
            column, corner = changing + 1, above
    for column in range(width):
        pixel, first = word_at(row, _MARGIN + column * size), column * height
        count = _add_run(pixel, size, first + tops[column], first + height, edges, count)
    return count


@kernel
def _split_edges(
    edges: NDArray, height: int, table: NDArray, values: NDArray, offsets: NDArray
) -> int:
    """Fill the fields of `Spans` from the sorted edges, and return the number of values."""
    count = 0
    for span in range(len(table)):
        start = edges[2 * span]
        if count == 0 or values[count - 1] != start >> _PLACE_BITS:
            values[count], offsets[count] = start >> _PLACE_BITS, span
            count += 1
        column, top = divmod(np.uint32(start), np.uint32(height))
        table[span, 0], table[span, 1] = column, top
        table[span, 2] = top + edges[2 * span + 1] - start
    offsets[count] = len(table)
    return count
