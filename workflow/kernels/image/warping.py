"""Copy pixels into the part of a frame that shows them.

limits: int64 (H, 2), for each row the first column to fill, and the one after the last.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, u64


def warp_nearest(
    pixels: NDArray, inverse: NDArray[np.float64], limits: NDArray[np.int64], frame: NDArray
) -> None:
    """Give each pixel of `frame` (H, W, C) the one of `pixels` (h, w, C) that it lies on.

    inverse: (2, 3), from a new pixel's column, row, 1 to old coordinates.
    """
    pixels = np.ascontiguousarray(pixels).view()
    pixels.flags.writeable = False  # Otherwise Numba compiles again for read-only input.
    _warp_nearest(pixels, inverse, limits, frame)


@kernel
def _warp_nearest(pixels: NDArray, inverse: NDArray, limits: NDArray, frame: NDArray) -> None:
    height, width, bands = pixels.shape
    across, down = inverse[0, 0], inverse[1, 0]
    for band in range(u64(bands)):
        for row in range(len(frame)):
            x, y = inverse[0, 1] * row + inverse[0, 2], inverse[1, 1] * row + inverse[1, 2]
            for column in range(limits[row, 0], limits[row, 1]):
                old_row = min(max(i64(y + down * column), 0), height - 1)
                old_column = min(max(i64(x + across * column), 0), width - 1)
                frame[u64(row), u64(column), band] = pixels[u64(old_row), u64(old_column), band]


def copy_within(pixels: NDArray, left: int, limits: NDArray[np.int64], frame: NDArray) -> None:
    """Copy C-contiguous `pixels` (H, w, C), which start at column `left`, to `frame` (H, W, C)."""
    source, target = (each.reshape(len(each), -1).view(np.uint8) for each in (pixels, frame))
    _copy_within(source, target, frame.strides[1], left, limits)


@kernel
def _copy_within(pixels: NDArray, frame: NDArray, size: int, left: int, limits: NDArray) -> None:
    for row in range(len(frame)):
        source = pixels[row, max(limits[row, 0] - left, 0) * size :]
        target = frame[row, limits[row, 0] * size : limits[row, 1] * size]
        for byte in range(len(target)):
            target[byte] = source[byte]
