"""Change pixels' values in one pass: Caffe's photometric distortion, and normalisation."""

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
    """Returns a new array. pixels: (H, W, 3), RGB. The changes are made in the order given.

    Every value is rounded where Caffe stores it in a byte, hue and saturation included.
    """
    values, result = np.ascontiguousarray(pixels).reshape(-1), np.empty(pixels.shape, np.uint8)
    values.flags.writeable = False  # One compiled form then serves every caller.
    levels = f32(round(brightness)), f32(first_contrast), f32(last_contrast)
    if saturation != 1 or hue != 0:
        _change_all(values, *levels, f32(saturation), f32(hue), result.reshape(-1))
    else:
        _change_levels(values, *levels, result.reshape(-1))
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


@scalar
def _brightened(byte: int, brightness: float, contrast: float) -> float:
    """brightness: a whole number."""
    return _contrasted(_least(_most(f32(byte) + brightness, f32(0)), _FULL), contrast)


@scalar
def _contrasted(level: float, contrast: float) -> float:
    return np.rint(_least(level * contrast, _FULL))


@kernel
def _change_levels(
    values: NDArray, brightness: float, first: float, last: float, result: NDArray
) -> None:
    for index in range(len(values)):
        result[index] = i32(_contrasted(_brightened(values[index], brightness, first), last))


@scalar
def _channel(distance: float, value: float, chroma: float) -> float:
    """distance: from the channel's own hue, in sectors, within ±6."""
    distance = _least(abs(distance), f32(6) - abs(distance))
    return np.floor(value - chroma * _least(_most(distance - f32(1), f32(0)), f32(1)) + f32(0.5))


@kernel
def _change_all(
    values: NDArray, brightness: float, first: float, last: float, factor: float, shift: float,
    result: NDArray,
) -> None:  # fmt: skip
    """first, last: the contrasts. factor: of the saturation. shift: of the hue."""
    turn = f32(6) * _HUES_A_SECTOR
    for index in range(len(values) // 3):
        red = _brightened(values[3 * index], brightness, first)
        green = _brightened(values[3 * index + 1], brightness, first)
        blue = _brightened(values[3 * index + 2], brightness, first)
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
        result[3 * index] = i32(_contrasted(_channel(hue, value, chroma), last))
        result[3 * index + 1] = i32(_contrasted(_channel(hue - f32(2), value, chroma), last))
        result[3 * index + 2] = i32(_contrasted(_channel(hue - f32(4), value, chroma), last))


def write_planes(
    pixels: NDArray[np.uint8], mean: NDArray, scale: NDArray, is_reversed: bool, planes: NDArray
) -> None:
    """Fill float32 `planes` (3, at least H, at least W) with (pixel - mean) * scale.

    pixels: (H, W, 3). mean, scale: float32 (3,), in the planes' order. is_reversed: RGB to BGR.
    """
    lines = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    _write_planes(lines, mean, scale, 2 * is_reversed, planes)


@kernel
def _write_planes(lines: NDArray, mean: NDArray, scale: NDArray, red: int, planes: NDArray) -> None:
    blue = 2 - red
    red_mean, green_mean, blue_mean = mean[red], mean[1], mean[blue]
    red_scale, green_scale, blue_scale = scale[red], scale[1], scale[blue]
    for row in range(len(lines)):
        line, reds, greens, blues = lines[row], planes[red, row], planes[1, row], planes[blue, row]
        for x in range(len(line) // 3):
            reds[x] = (f32(line[3 * x]) - red_mean) * red_scale
            greens[x] = (f32(line[3 * x + 1]) - green_mean) * green_scale
            blues[x] = (f32(line[3 * x + 2]) - blue_mean) * blue_scale
