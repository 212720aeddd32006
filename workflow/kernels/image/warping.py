"""Resample and copy pixels into the part of a frame that shows them.

limits: int64 (H, 2), for each row the first column to fill, and the one after the last.
inverse: the terms of the affine map from a new pixel's column and row to old coordinates.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import (
    allocating_kernel,
    f32,
    i32,
    i64,
    kernel,
    scalar,
    u32,
    u64,
    word_at,
)
from workflow.kernels.image.resample import flat_view

_TWO_BYTES = 0x00FF00FF  # Two levels are blended at once, in the halves of a word.


def warp_nearest(
    pixels: NDArray, inverse: Sequence[float], limits: NDArray[np.int64], frame: NDArray
) -> None:
    """Give each pixel of `frame` (H, W, C) the one of `pixels` (h, w, C) that it lies on."""
    pixels = np.ascontiguousarray(pixels).view()
    pixels.flags.writeable = False  # Otherwise Numba compiles again for read-only input.
    _warp_nearest(pixels, np.reshape(inverse, (2, 3)), limits, frame)


def warp_linear(
    pixels: NDArray[np.uint8],
    inverse: Sequence[float],
    limits: NDArray[np.int64],
    frame: NDArray[np.uint8],
) -> None:
    """Fill `frame` (H, W, 3) by linear interpolation, to 1/256 of a pixel.

    pixels: (h, w, 3), at least 2 x 2, with contiguous rows. Its edges repeat beyond it.
    """
    (height, width, _), lines = pixels.shape, frame.reshape(len(frame), -1)
    flat, pitch = flat_view(pixels), pixels.strides[0]
    _warp_linear(flat, pitch, height, width, np.array(inverse), limits, lines)


@scalar
def _cell(place: float, last: int) -> tuple[int, int]:
    """Split a place in 256ths into a pixel before the `last`, and the weight of the next one."""
    place, most = place if place > f32(0) else f32(0), f32(256 * last)
    whole = u32(i32(place if place < most else most))
    pixel = min(u32(whole >> 8), u32(last - 1))
    return pixel, u32(whole - u32(pixel << 8))


@scalar
def _mix(one: int, other: int, weight: int) -> int:
    """Blend two words' _TWO_BYTES. The casts let the loop use 32-bit lanes."""
    one, other = u32(one & _TWO_BYTES), u32(other & _TWO_BYTES)
    return u32(u32(u32(one << 8) + u32(weight * u32(other - one)) + 0x00800080) >> 8)


@allocating_kernel
def _warp_linear(
    flat: NDArray, pitch: int, height: int, width: int, inverse: NDArray, limits: NDArray,
    lines: NDArray,
) -> None:  # fmt: skip
    """Each row takes four passes, of which all but the one that fetches pixels are vectorised."""
    length = lines.shape[1] // 3
    starts, weights, colours = np.empty((3, length), np.uint32)
    above, below = np.empty(length, np.int64), np.empty(length, np.int64)
    upper, lower, levels = above.view(np.uint32), below.view(np.uint32), colours.view(np.uint8)
    across, down = f32(256 * inverse[0]), f32(256 * inverse[3])
    for row in range(len(lines)):
        left, count = limits[row, 0], limits[row, 1] - limits[row, 0]
        x = f32(256 * (inverse[0] * left + inverse[1] * row + inverse[2]) - 127.5)
        y = f32(256 * (inverse[3] * left + inverse[4] * row + inverse[5]) - 127.5)
        for k in range(count):
            old_column, sideways = _cell(x + across * f32(i32(k)), width - 1)
            old_row, downwards = _cell(y + down * f32(i32(k)), height - 1)
            starts[k] = u32(old_row * u32(pitch)) + u32(old_column * u32(3))
            weights[k] = sideways | u32(downwards << 16)
        for k in range(count):  # Two pixels each. The lower word ends with them, within the array.
            above[k] = word_at(flat, starts[k])
            below[k] = word_at(flat, starts[k] + pitch - 2) >> 16
        for k in range(count):
            sideways, downwards = u32(weights[k] & 0xFFFF), u32(weights[k] >> 16)
            a, b, c, d = upper[2 * k], upper[2 * k + 1], lower[2 * k], lower[2 * k + 1]
            # The six bytes are R G B R' in one word, and G' B' in the next.
            red_blue, green_red = _mix(a, c, downwards), _mix(a >> 8, c >> 8, downwards)
            green_blue = _mix(b & 255 | b << 8 & 0xFF0000, d & 255 | d << 8 & 0xFF0000, downwards)
            red_blue = _mix(red_blue, green_red >> 16 | green_blue & 0xFF0000, sideways)
            green = _mix(green_red & 255, green_blue & 255, sideways)
            colours[k] = red_blue & _TWO_BYTES | u32((green & 255) << 8)
        line = lines[row, 3 * left :]
        for k in range(count):
            line[3 * k], line[3 * k + 1] = levels[4 * k], levels[4 * k + 1]
            line[3 * k + 2] = levels[4 * k + 2]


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
