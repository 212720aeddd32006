"""Object masks as vertical spans, the form that every other kernel reads or writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, u64
from workflow.kernels.masks.bitmaps import paint_bitmaps
from workflow.kernels.ragged import offsets_of


@dataclass(slots=True)
class Spans:
    """The masks of M objects.

    table: uint16 (S, 3), rows of column, top, bottom (exclusive). An object's spans are sorted by
        column and then top, and never empty or overlapping.
    start, stop: int64 (M,), each object's rows in `table`. There may be unused rows between them.
    """

    table: NDArray[np.uint16]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]

    @classmethod
    def reserve(cls, capacity: NDArray[np.int64]) -> Self:
        """Allocate empty masks that can hold `capacity` (M,) spans each."""
        edges = offsets_of(capacity)
        return cls(np.empty((edges.item(-1), 3), np.uint16), edges[:-1], edges[:-1].copy())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The masks of one or more parts, in order."""
        if len(parts) == 1:
            return parts[0]
        firsts = offsets_of([len(part.table) for part in parts]).tolist()
        return cls(
            np.concatenate([part.table for part in parts]),
            np.concatenate(
                [part.start + first for part, first in zip(parts, firsts, strict=False)]
            ),
            np.concatenate([part.stop + first for part, first in zip(parts, firsts, strict=False)]),
        )

    def __len__(self) -> int:
        return len(self.start)

    def select(self, objects: NDArray) -> Self:
        """Some of the masks, without copying spans. objects: bool (M,) or int (K,)."""
        return type(self)(self.table, self.start[objects], self.stop[objects])

    def window(self, first: int, last: int) -> Self:
        """Cut the table down to the spans of objects first..last, to send it to a GPU. M stays."""
        if first >= last:
            return type(self)(self.table[:0], self.start, self.stop)
        begins, ends = self.start[first:last].min(), self.stop[first:last].max()
        return type(self)(self.table[begins:ends], self.start - begins, self.stop - begins)

    def measure(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Pixel counts (M,) and tight boxes (M, 4), far edges exclusive, zeros if empty."""
        pixels = np.zeros(len(self), np.int64)
        boxes = np.zeros((len(self), 4), np.int64)
        _measure(self.table, self.start, self.stop, pixels, boxes)
        return pixels, boxes

    def to_bitmaps(self, height: int, width: int) -> NDArray[np.bool_]:
        """Paint the masks: bool (M, height, width). Every span must lie within that size."""
        return paint_bitmaps(self.table, self.start, self.stop, (height, width), np.bool_)


@kernel
def _measure(
    table: NDArray, start: NDArray, stop: NDArray, pixels: NDArray, boxes: NDArray
) -> None:
    for index in range(len(start)):
        if start[index] == stop[index]:
            continue
        total = 0
        highest = i64(table[start[index], 1])
        lowest = 0
        for span in range(u64(start[index]), u64(stop[index])):
            top = i64(table[span, 1])
            bottom = i64(table[span, 2])
            total += bottom - top
            highest = min(highest, top)
            lowest = max(lowest, bottom)
        pixels[index] = total
        boxes[index, 0] = table[start[index], 0]
        boxes[index, 1] = highest
        boxes[index, 2] = table[stop[index] - 1, 0] + 1
        boxes[index, 3] = lowest
