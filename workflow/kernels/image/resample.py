"""Resize images along one axis, with OpenCV's filters, from a window with fractional edges."""

import math
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f32, i32, kernel, scalar, u64

Interpolation = Literal["linear", "cubic", "lanczos", "area", "antialiased", "nearest"]
_LINEAR, _CUBIC, _LANCZOS, _AREA, _ANTIALIASED = range(5)
_NUMBERS = {name: number for number, name in enumerate(get_args(Interpolation))}
_TAPS = {"linear": 2, "cubic": 4, "lanczos": 8}
_CUBIC_SHARPNESS = -0.75
_Pair = tuple[int, int, float, float]  # where two rows start, and their weights


def resample_rows(
    pixels: NDArray[np.uint8], first: float, step: float, count: int, interpolation: Interpolation
) -> NDArray[np.uint8]:
    """Resample to (count, W, 3). Row k is centred `first + k * step` below the top edge.

    pixels: (H, W, 3), with contiguous rows. Its first and last rows repeat beyond it.
    interpolation: any but "nearest", for which there is `pick_pixels`.
    """
    height, width, channels = pixels.shape
    rows, weights = filter_taps(height, first, step, count, interpolation)
    length, pitch = width * channels, pixels.strides[0]
    result = np.empty((count, length), np.uint8)
    _blend(flat_view(pixels), pitch, rows, weights, np.empty(length, np.float32), result)
    return result.reshape(count, width, channels)


def filter_taps(
    size: int, first: float, step: float, count: int, interpolation: Interpolation
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For each new row of `resample_rows`, which of `size` old ones it sums, and their weights."""
    taps = _TAPS.get(interpolation) or _area_taps(abs(step), 1 + (interpolation == "antialiased"))
    rows, weights = np.empty((count, taps), np.int64), np.empty((count, taps), np.float32)
    _place_taps(first, step, size, _NUMBERS[interpolation], rows, weights)
    return rows, weights


def _area_taps(step: float, widths: int) -> int:
    """Count the rows that a new row can touch, rounded up to 2 or a multiple of 4 for `_blend`.

    widths: of the filter, in new rows.
    """
    return 2 if step <= 1 else (math.ceil(widths * step) + 5 - widths) // 4 * 4


def pixels_under(first: float, step: float, count: int, start: int, stop: int) -> NDArray[np.int64]:
    """Find the pixel in start..stop nearest to each position `first + k * step`: (count,)."""
    pixels = np.empty(max(count, 0), np.int64)
    _place_nearest(first, step, start, stop, pixels)
    return pixels


@kernel
def _place_nearest(first: float, step: float, start: int, stop: int, pixels: NDArray) -> None:
    for index in range(len(pixels)):
        pixels[index] = min(max(int(first + index * step), start), stop - 1)


def pick_pixels(
    pixels: NDArray[np.uint8], rows: NDArray[np.int64], columns: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """pixels[rows][:, columns], several times quicker.

    pixels: (H, W, 3), with contiguous rows. rows: (h,), in [0, H). columns: (w,), in [0, W).
    """
    result = np.empty((len(rows), len(columns), 3), np.uint8)
    _pick(flat_view(pixels), rows * pixels.strides[0], 3 * columns, result.reshape(len(rows), -1))
    return result


@kernel
def _pick(flat: NDArray, row_starts: NDArray, column_starts: NDArray, result: NDArray) -> None:
    for row in range(len(row_starts)):
        line, source = result[row], flat[row_starts[row] :]
        for x in range(len(column_starts)):
            at = u64(column_starts[x])
            red, green, blue = source[at], source[at + u64(1)], source[at + u64(2)]
            line[3 * x], line[3 * x + 1], line[3 * x + 2] = red, green, blue


def flat_view(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """View a crop and the gaps between its rows as 1-D: only contiguous arrays vectorise."""
    if pixels.flags.c_contiguous:
        flat = pixels.reshape(-1)
    else:
        size = (len(pixels) - 1) * pixels.strides[0] + pixels[0].size
        flat = np.lib.stride_tricks.as_strided(pixels, (size,), (1,))
    flat.flags.writeable = False  # Otherwise Numba compiles again for read-only input.
    return flat


@scalar
def _weight(distance: float, width: float, method: int) -> float:
    """The weight of a pixel whose centre is `distance` from that of a new one, `width` wide."""
    if method == _AREA:
        return max(min(distance + 0.5, width / 2) - max(distance - 0.5, -width / 2), 0.0)
    if method == _LINEAR:
        return 1 - distance
    if method == _ANTIALIASED:
        return max(1 - distance / max(width, 1.0), 0.0)
    if method == _LANCZOS:
        # The factor sin(angle) differs between taps only in sign, and their sum is made 1.
        angle = math.pi * max(distance, 1e-9)
        return (1 - 2 * (int(distance) & 1)) * math.sin(angle / 4) / (angle * angle)
    if distance < 1:
        return ((_CUBIC_SHARPNESS + 2) * distance - _CUBIC_SHARPNESS - 3) * distance**2 + 1
    return _CUBIC_SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)


@kernel
def _place_taps(
    first: float, step: float, size: int, method: int, rows: NDArray, weights: NDArray
) -> None:
    count, taps = rows.shape
    for index in range(count):
        centre = first + index * step
        top = math.floor(centre - 0.5) - taps // 2 + 1
        if method == _AREA:
            top = math.floor(centre - abs(step) / 2)
        total = 0.0
        for tap in range(taps):
            rows[index, tap] = min(max(top + tap, 0), size - 1)
            weights[index, tap] = _weight(abs(top + tap + 0.5 - centre), abs(step), method)
            if method == _ANTIALIASED and rows[index, tap] != top + tap and abs(step) > 1:
                weights[index, tap] = 0  # Pillow's filter ends at the edge.
            total += weights[index, tap]
        for tap in range(taps):
            weights[index, tap] /= total


@scalar
def _pair(rows: NDArray, weights: NDArray, index: int, tap: int, pitch: int) -> _Pair:
    one, other = u64(rows[index, tap] * pitch), u64(rows[index, tap + 1] * pitch)
    return one, other, weights[index, tap], weights[index, tap + 1]


@scalar
def _weighted(flat: NDArray, pair: _Pair, place: int) -> float:
    one, other, weight, other_weight = pair
    return weight * f32(flat[one + u64(place)]) + other_weight * f32(flat[other + u64(place)])


@scalar
def _to_byte(value: float) -> int:
    value = (value if value > f32(0) else f32(0)) + f32(0.5)
    return i32(value if value < f32(255) else f32(255))


@kernel
def _blend(
    flat: NDArray, pitch: int, rows: NDArray, weights: NDArray, sums: NDArray, result: NDArray
) -> None:
    """Each pass along a row adds four taps, unless there are only two. sums: scratch."""
    count, taps = rows.shape
    for index in range(count):
        line = result[index]
        if taps == 2:
            pair = _pair(rows, weights, index, 0, pitch)
            for place in range(len(line)):
                line[place] = _to_byte(_weighted(flat, pair, place))
            continue
        for tap in range(0, taps, 4):
            one = _pair(rows, weights, index, tap, pitch)
            other = _pair(rows, weights, index, tap + 2, pitch)
            for place in range(len(line)):
                total = _weighted(flat, one, place) + _weighted(flat, other, place)
                if tap > 0:
                    total += sums[place]
                if tap + 4 < taps:
                    sums[place] = total
                else:
                    line[place] = _to_byte(total)
