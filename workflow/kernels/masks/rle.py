"""COCO's run-length encoding, to and from spans.

Runs go down the columns and alternate between background and object, background first. In the text
form a run is written five bits to a character; from the fourth on, as its difference from the run
two before.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, kernel, scalar, u64
from workflow.kernels.masks.spans import Spans

_MAX_CHARACTERS = 7  # of one run: 35 bits hold any difference within 2**30 pixels
MALFORMED = -1


@dataclass(frozen=True)
class Runs:
    """The run lengths of M objects, of which some may have none.

    lengths: int64 (L,). start, stop: int64 (M,), each object's part of `lengths`.
    """

    lengths: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]

    @classmethod
    def from_text(cls, text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> Self:
        """Decode compressed RLEs; an invalid one gives a negative run. offsets: (M + 1,)."""
        runs = cls(np.empty(len(text), np.int64), offsets[:-1].copy(), offsets[1:].copy())
        _read_texts(text, runs.lengths, runs.start, runs.stop)
        return runs

    def measure(self, heights: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The most spans that each object can have (M,), and the pixels that its runs cover (M,).

        heights: (M,), of each object's image. A negative run makes the coverage MALFORMED.
        """
        capacity = np.zeros(len(heights), np.int64)
        covered = np.zeros(len(heights), np.int64)
        _measure(self.lengths, self.start, self.stop, heights, capacity, covered)
        return capacity, covered

    def rasterise(
        self, heights: NDArray[np.int64], into: Spans, capacity: NDArray[np.int64]
    ) -> None:
        """Fill `into`, which was reserved with at least `capacity` (M,), from `measure`.

        Objects with a capacity of 0 are skipped. The others' runs must cover their image exactly.
        """
        _rasterise(
            self.lengths,
            self.start,
            self.stop,
            heights,
            capacity,
            into.table,
            into.start,
            into.stop,
        )


def spans_from_text(
    text: NDArray[np.uint8], offsets: NDArray[np.int64], height: int, width: int
) -> Spans | None:
    """Decode one image's RLEs, undoing `spans_to_text`. None unless each fits the image.

    text: (T,). offsets: (M + 1,), rising from 0 to T.
    """
    table, start, stop = _rasterise_texts(text, offsets, height, width)
    return Spans(table, start, stop) if len(stop) == len(offsets) - 1 else None


def spans_to_text(
    spans: Spans, heights: NDArray[np.int64], widths: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Encode each mask as pycocotools would. Returns the text (T,) and its offsets (M + 1,)."""
    most_runs = 2 * (spans.stop - spans.start) + 1
    text = np.empty(_MAX_CHARACTERS * most_runs.sum(), np.uint8)
    offsets = np.zeros(len(spans) + 1, np.int64)
    lengths = np.empty(most_runs.max(initial=0), np.int64)
    _write_texts(spans.table, spans.start, spans.stop, heights, widths, lengths, text, offsets)
    return text[: offsets[-1]], offsets


@scalar
def _read_text(text: NDArray, start: int, stop: int, lengths: NDArray) -> int:
    """Write the runs from `lengths[start]` on, and return where they end, or MALFORMED."""
    end = start
    value = shift = 0
    for position in range(start, stop):
        code = i64(text[u64(position)]) - 48
        if code < 0 or code > 63 or shift == 5 * _MAX_CHARACTERS:
            return MALFORMED
        value |= (code & 31) << shift
        shift += 5
        if code < 32:
            value -= (code >> 4) << shift
            if end - start > 2:
                value += lengths[u64(end - 2)]
            lengths[u64(end)] = value
            end += 1
            value = shift = 0
    if shift > 0:
        return MALFORMED
    return end


@kernel
def _read_texts(text: NDArray, lengths: NDArray, start: NDArray, stop: NDArray) -> None:
    for index in range(len(start)):
        stop[index] = _read_text(text, start[index], stop[index], lengths)
        if stop[index] == MALFORMED:
            lengths[start[index]] = MALFORMED
            stop[index] = start[index] + 1


@kernel
def _measure(
    lengths: NDArray, start: NDArray, stop: NDArray, heights: NDArray, capacity: NDArray,
    covered: NDArray,
) -> None:  # fmt: skip
    for index in range(len(start)):
        total = own = spans = 0
        for run in range(start[index], stop[index]):
            length = lengths[u64(run)]
            if length < 0 or length > 2**32:
                total = MALFORMED
                break
            total += length
            own += length * (run - start[index] & 1)
        if total > 0:
            # Each run of the object is one span, and one more for each column's end within it.
            runs = (stop[index] - start[index]) // 2
            spans = runs + min(total // heights[index], runs + own // heights[index])
        capacity[index] = spans
        covered[index] = total


@scalar
def rasterise_runs(
    lengths: NDArray, start: int, stop: int, height: int, table: NDArray, end: int
) -> int:
    """Append one object's spans at row `end` of `table`, and return the new end."""
    column = row = 0
    for run in range(start, stop - 1, 2):
        row += lengths[u64(run)]
        if row >= 2 * height:
            column += row // height
            row %= height
        remaining = lengths[u64(run + 1)]
        while remaining > 0:
            if row >= height:
                column += 1
                row -= height
            bottom = min(row + remaining, height)
            table[u64(end), 0] = column
            table[u64(end), 1] = row
            table[u64(end), 2] = bottom
            end += 1
            remaining -= bottom - row
            row = bottom
    return end


@kernel
def _rasterise(
    lengths: NDArray, first: NDArray, last: NDArray, heights: NDArray, capacity: NDArray,
    table: NDArray, start: NDArray, stop: NDArray,
) -> None:  # fmt: skip
    for index in range(len(capacity)):
        if capacity[index] > 0:
            stop[index] = rasterise_runs(
                lengths, first[index], last[index], heights[index], table, start[index]
            )


@allocating_kernel
def _rasterise_texts(
    text: NDArray, offsets: NDArray, height: int, width: int
) -> tuple[NDArray, ...]:
    """Returns the fields of `Spans`; of no object if a text is not an RLE of this image."""
    count = len(offsets) - 1
    lengths, first, last = np.empty(len(text), np.int64), offsets[:-1], offsets[1:].copy()
    for index in range(count):
        if not 0 <= first[index] < last[index] <= len(text):
            return np.empty((0, 3), np.uint16), last[:0], last[:0]
    _read_texts(text, lengths, first, last)
    heights, capacity, covered = (
        np.full(count, height),
        np.empty(count, np.int64),
        np.empty_like(last),
    )
    _measure(lengths, first, last, heights, capacity, covered)
    for index in range(count):
        if covered[index] != height * width:
            return np.empty((0, 3), np.uint16), last[:0], last[:0]
    starts = np.zeros(count + 1, np.int64)
    for index in range(count):
        starts[index + 1] = starts[index] + capacity[index]
    table, stop = np.empty((starts[count], 3), np.uint16), starts[:count].copy()
    _rasterise(lengths, first, last, heights, capacity, table, starts, stop)
    return table, starts[:count], stop


@scalar
def _runs_of_object(
    table: NDArray, start: int, stop: int, height: int, width: int, lengths: NDArray
) -> int:
    """Write one object's runs from `lengths[0]` on, and return their number."""
    count = reached = 0
    for span in range(u64(start), u64(stop)):
        begins = i64(table[span, 0]) * height + i64(table[span, 1])
        length = i64(table[span, 2]) - i64(table[span, 1])
        if begins == reached and count > 0:
            lengths[count - 1] += length
        else:
            lengths[u64(count)] = begins - reached
            lengths[u64(count + 1)] = length
            count += 2
        reached = begins + length
    if reached < height * width:
        lengths[count] = height * width - reached
        count += 1
    return count


@scalar
def _write_text(lengths: NDArray, count: int, text: NDArray, end: int) -> int:
    for run in range(count):
        value = lengths[run]
        if run > 2:
            value -= lengths[u64(run - 2)]
        while value < -16 or value > 15:
            text[u64(end)] = 48 + 32 + (value & 31)
            end += 1
            value >>= 5
        text[u64(end)] = 48 + (value & 31)
        end += 1
    return end


@kernel
def _write_texts(
    table: NDArray, start: NDArray, stop: NDArray, heights: NDArray, widths: NDArray,
    lengths: NDArray, text: NDArray, offsets: NDArray,
) -> None:  # fmt: skip
    for index in range(len(start)):
        count = _runs_of_object(
            table, start[index], stop[index], heights[index], widths[index], lengths
        )
        offsets[index + 1] = _write_text(lengths, count, text, offsets[index])
