"""Paint masks from their spans, on the CPU or a GPU."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.kernels.compiler import i64, kernel, scalar, u64

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def paint_bitmaps(
    table: NDArray, start: NDArray, stop: NDArray, size: tuple[int, int], dtype: DTypeLike,
    zeros: Callable[..., NDArray] = np.zeros,
) -> NDArray:  # fmt: skip
    """Paint the M masks of a `Spans` as zeros and ones: (M, *size). They must lie within that."""
    bitmaps = zeros((len(start), *size), dtype)
    _paint_bitmaps(table, start, stop, bits_of_one(bitmaps.dtype), as_bits(bitmaps))
    return bitmaps


def as_bits(values: NDArray) -> NDArray:
    """View numbers as unsigned integers, so that one kernel serves all dtypes of a size."""
    return values.view(_UNSIGNED[values.dtype.itemsize])


def bits_of_one(dtype: np.dtype) -> int:
    return as_bits(np.ones(1, dtype)).item() if dtype.kind == "f" else 1


@scalar
def paint_mask(spans: NDArray, one: int, height: int, width: int, pixels: NDArray) -> None:
    """Paint a mask's spans (S, 3), or some columns'. pixels: (height * width,), zeros there."""
    if len(spans) == 0:
        return
    highest = height
    lowest = 0
    for span in range(len(spans)):
        column, top, bottom = i64(spans[span, 0]), i64(spans[span, 1]), i64(spans[span, 2])
        pixels[u64(top * width + column)] ^= pixels.dtype.type(one)
        if bottom < height:
            pixels[u64(bottom * width + column)] ^= pixels.dtype.type(one)
        highest = min(highest, top)
        lowest = max(lowest, bottom)
    # A running XOR down the rows fills between the marks, a whole row at a time.
    left, right = i64(spans[0, 0]), i64(spans[len(spans) - 1, 0]) + 1
    for row in range(highest + 1, min(lowest + 1, height)):
        above = pixels[(row - 1) * width + left : (row - 1) * width + right]
        here = pixels[row * width + left : row * width + right]
        for place in range(len(here)):
            here[place] ^= above[place]


@kernel
def _paint_bitmaps(
    table: NDArray, start: NDArray, stop: NDArray, one: int, bitmaps: NDArray
) -> None:
    _, height, width = bitmaps.shape
    for index in range(len(start)):
        pixels = bitmaps[index].reshape(-1)
        paint_mask(table[start[index] : stop[index]], one, height, width, pixels)
