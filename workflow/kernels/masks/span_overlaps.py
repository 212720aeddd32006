"""Measure what masks have in common with windows and with each other, without painting them."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel
from workflow.kernels.masks.spans import Spans


def measure_within(spans: Spans, windows: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """As `Spans.measure`, for the part of each mask in its window. windows: int (M, 4), corners."""
    pixels, boxes = np.zeros(len(spans), np.int64), np.zeros((len(spans), 4), np.int64)
    windows = np.ascontiguousarray(windows, np.int64)
    _measure_within(spans.table, spans.start, spans.stop, windows, pixels, boxes)
    return pixels, boxes


def shared_pixels(spans: Spans, first: NDArray, second: NDArray) -> NDArray[np.int64]:
    """Count the pixels that both masks of each pair have. first, second: (P,), their indices."""
    pixels, one, other = np.zeros(len(first), np.int64), spans.select(first), spans.select(second)
    _count_shared(spans.table, one.start, one.stop, other.start, other.stop, pixels)
    return pixels


@kernel
def _measure_within(
    table: NDArray, start: NDArray, stop: NDArray, windows: NDArray, pixels: NDArray, boxes: NDArray
) -> None:
    for index in range(len(start)):
        first, last = start[index], stop[index]
        while first < last:  # Bisect for the window's first column, as a mask may be far wider.
            middle = (first + last) // 2
            if table[middle, 0] < windows[index, 0]:
                first = middle + 1
            else:
                last = middle
        for span in range(first, stop[index]):
            column = i64(table[span, 0])
            if column >= windows[index, 2]:
                break
            top = max(i64(table[span, 1]), windows[index, 1])
            bottom = min(i64(table[span, 2]), windows[index, 3])
            if top < bottom:
                if pixels[index] == 0:
                    boxes[index, 0], boxes[index, 1] = column, top
                pixels[index] += bottom - top
                boxes[index, 1] = min(boxes[index, 1], top)
                boxes[index, 2] = column + 1
                boxes[index, 3] = max(boxes[index, 3], bottom)


@kernel
def _count_shared(
    table: NDArray, start: NDArray, stop: NDArray, other_start: NDArray, other_stop: NDArray,
    pixels: NDArray,
) -> None:  # fmt: skip
    for index in range(len(start)):
        one, other = start[index], other_start[index]
        while one < stop[index] and other < other_stop[index]:
            base, other_base = i64(table[one, 0]) << 16, i64(table[other, 0]) << 16
            end, other_end = base + table[one, 2], other_base + table[other, 2]
            top = max(base + table[one, 1], other_base + table[other, 1])
            pixels[index] += max(min(end, other_end) - top, 0)
            if end < other_end:
                one += 1
            else:
                other += 1
