"""Caffe's photometric distortion, in one pass over the pixels.

Every value is rounded where Caffe stores it in a byte, hue and saturation included.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f32, i32, kernel, scalar

_HUES_A_SECTOR = f32(30)  # OpenCV's hues run from 0 to 179.
_FULL = f32(255)


def distort(
    pixels: NDArray[np.uint8],
    brightness: float,
    first_contrast: float,
    saturation: float,
    hue: float,
    last_contrast: float,
) -> NDArray[np.uint8]:
    """Returns a new array. pixels: (H, W, 3), RGB. The changes are made in the order given."""
    result = np.array(pixels, order="C")
    values = result.reshape(-1)
    if brightness != 0 or first_contrast != 1:
        _change_levels(values, f32(brightness), f32(first_contrast))
    if saturation != 1 or hue != 0:
        _change_hsv(values, f32(saturation), f32(hue))
    if last_contrast != 1:
        _change_levels(values, f32(0), f32(last_contrast))
    return result


@scalar
def _least(one: float, other: float) -> float:
    return one if one < other else other  # min() would spend instructions on NaN.


@scalar
def _most(one: float, other: float) -> float:
    return one if one > other else other


@scalar
def _level(value: float) -> float:
    return np.rint(_least(_most(value, f32(0)), _FULL))


@kernel
def _change_levels(values: NDArray, shift: float, factor: float) -> None:
    for index in range(len(values)):
        values[index] = i32(_level(_level(f32(values[index]) + shift) * factor))


@scalar
def _channel(distance: float, value: float, chroma: float) -> int:
    """distance: from the channel's own hue, in sectors, within ±6."""
    distance = _least(abs(distance), f32(6) - abs(distance))
    return i32(value - chroma * _least(_most(distance - f32(1), f32(0)), f32(1)) + f32(0.5))


@kernel
def _change_hsv(values: NDArray, factor: float, shift: float) -> None:
    turn = f32(6) * _HUES_A_SECTOR
    for index in range(len(values) // 3):
        red, green = f32(values[3 * index]), f32(values[3 * index + 1])
        blue = f32(values[3 * index + 2])
        value = _most(_most(red, green), blue)
        chroma = value - _least(_least(red, green), blue)
        sectors = blue - red + f32(2) * chroma if value == green else red - green + f32(4) * chroma
        sectors = green - blue if value == red else sectors
        hue = np.floor(sectors * _HUES_A_SECTOR / _most(chroma, f32(1)) + f32(0.5))
        # As in Caffe, a hue stops at 0 but goes round at the top.
        hue = _level((hue + turn if hue < f32(0) else hue) + shift)
        hue = (hue - turn if hue >= turn else hue) * (f32(1) / _HUES_A_SECTOR)
        saturation = _level(np.floor(chroma * _FULL / _most(value, f32(1)) + f32(0.5)) * factor)
        chroma = value * saturation * (f32(1) / _FULL)
        values[3 * index] = _channel(hue, value, chroma)
        values[3 * index + 1] = _channel(hue - f32(2), value, chroma)
        values[3 * index + 2] = _channel(hue - f32(4), value, chroma)
