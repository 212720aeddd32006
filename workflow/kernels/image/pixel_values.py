"""Change pixels' values in one pass: photometric distortions, and normalisation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f32, i32, kernel, scalar, u64
from workflow.kernels.image.resample import flat_view

_HUES_PER_SECTOR = f32(30)  # OpenCV's hues run from 0 to 179.
_FULL, _NO_DATA = f32(255), f32(1e30)


def distort(
    pixels: NDArray[np.uint8],
    brightness: float,
    first_contrast: float,
    saturation: float,
    hue: float,
    last_contrast: float,
) -> NDArray[np.uint8]:
    """Apply Caffe's photometric distortions, in the arguments' order, to a copy of `pixels`.

    pixels: (H, W, 3), RGB.
    Every value is rounded where Caffe stores it in a byte, hue and saturation included.
    """
    values, result = flat_view(np.ascontiguousarray(pixels)), np.empty(pixels.shape, np.uint8)
    levels = f32(round(brightness)), f32(first_contrast), f32(last_contrast)
    if saturation != 1 or hue != 0:
        _change_all(values, *levels, f32(saturation), f32(hue), result.reshape(-1))
    else:
        _change_levels(values, *levels, result.reshape(-1))
    return result


def shift_hsv(
    pixels: NDArray[np.uint8], hue: float, saturation: float, value: float
) -> NDArray[np.uint8]:
    """Change a copy of RGB `pixels` (H, W, 3), and round only once.

    hue: added, in turns of the colour wheel. saturation, value: factors.
    """
    result = np.empty(pixels.shape, np.uint8)
    _shift_hsv(
        flat_view(np.ascontiguousarray(pixels)),
        f32(6 * (hue % 1)),
        f32(saturation),
        f32(value),
        result.reshape(-1),
    )
    return result


@scalar
def _min(one: float, other: float) -> float:
    return one if one < other else other  # min() would spend instructions on NaN.


@scalar
def _max(one: float, other: float) -> float:
    return one if one > other else other


@scalar
def _level(value: float) -> float:
    return np.rint(_min(_max(value, f32(0)), _FULL))


@scalar
def _brightened(byte: int, brightness: float, contrast: float) -> float:
    """Add `brightness`, a whole number, and then apply `contrast`."""
    return _contrasted(_min(_max(f32(byte) + brightness, f32(0)), _FULL), contrast)


@scalar
def _contrasted(level: float, contrast: float) -> float:
    return np.rint(_min(level * contrast, _FULL))


@kernel
def _change_levels(
    values: NDArray, brightness: float, first: float, last: float, result: NDArray
) -> None:
    for index in range(len(values)):
        result[index] = i32(_contrasted(_brightened(values[index], brightness, first), last))


@scalar
def _channel(distance: float, value: float, chroma: float) -> float:
    """Convert HSV to one of R, G and B. distance: from its own hue, in sectors, within ±6."""
    distance = _min(abs(distance), f32(6) - abs(distance))
    return np.floor(value - chroma * _min(_max(distance - f32(1), f32(0)), f32(1)) + f32(0.5))


@scalar
def _hue_by_chroma(red: float, green: float, blue: float, value: float, chroma: float) -> float:
    """A colour's hue in sectors, from -1 to 5, times its chroma."""
    sectors = blue - red + f32(2) * chroma if value == green else red - green + f32(4) * chroma
    return green - blue if value == red else sectors


@kernel
def _shift_hsv(values: NDArray, shift: float, factor: float, gain: float, result: NDArray) -> None:
    """shift: hue's, in sectors from 0 to 6. factor: saturation's. gain: value's."""
    for index in range(len(values) // 3):
        red, green = f32(values[3 * index]), f32(values[3 * index + 1])
        blue = f32(values[3 * index + 2])
        value = _max(_max(red, green), blue)
        chroma = value - _min(_min(red, green), blue)
        hue = _hue_by_chroma(red, green, blue, value, chroma) / _max(chroma, f32(1)) + shift
        hue = hue - f32(6) if hue >= f32(5) else hue
        saturation = _min(chroma * factor / _max(value, f32(1)), f32(1))
        value = _min(value * gain, _FULL)
        chroma = value * saturation
        result[3 * index] = i32(_channel(hue, value, chroma))
        result[3 * index + 1] = i32(_channel(hue - f32(2), value, chroma))
        result[3 * index + 2] = i32(_channel(hue - f32(4), value, chroma))


@kernel
def _change_all(
    values: NDArray, brightness: float, first: float, last: float, factor: float, shift: float,
    result: NDArray,
) -> None:  # fmt: skip
    """Distort through HSV. first, last: the contrasts. factor: saturation's. shift: hue's."""
    turn = f32(6) * _HUES_PER_SECTOR
    for index in range(len(values) // 3):
        red = _brightened(values[3 * index], brightness, first)
        green = _brightened(values[3 * index + 1], brightness, first)
        blue = _brightened(values[3 * index + 2], brightness, first)
        value = _max(_max(red, green), blue)
        chroma = value - _min(_min(red, green), blue)
        sectors = _hue_by_chroma(red, green, blue, value, chroma)
        hue = np.floor(sectors * _HUES_PER_SECTOR / _max(chroma, f32(1)) + f32(0.5))
        # As in Caffe, a hue is clipped at 0 but wraps at the top.
        hue = _level((hue + turn if hue < f32(0) else hue) + shift)
        hue = (hue - turn if hue >= turn else hue) * (f32(1) / _HUES_PER_SECTOR)
        saturation = _level(np.floor(chroma * _FULL / _max(value, f32(1)) + f32(0.5)) * factor)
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


def write_bands(
    pixels: NDArray, bands: Sequence[int], mean: NDArray, scale: NDArray,
    bounds: tuple[float, float] | None, planes: NDArray,
) -> None:  # fmt: skip
    """As `write_planes`, for these bands of `pixels` (H, W, any) of any dtype.

    bounds: that values are first clipped to. NaN takes the first. Without them, NaN, infinity
        and no-data values near float32's ends take the mean.
    """
    values = np.ascontiguousarray(pixels, np.float32 if pixels.dtype == np.float16 else None).view()
    values.flags.writeable = False  # Otherwise Numba compiles again for read-only input.
    low, high = map(f32, bounds or (0, 0))
    for k, band in enumerate(bands):
        _write_band(values, band, bool(bounds), low, high, f32(mean[k]), f32(scale[k]), planes[k])


@kernel
def _write_band(
    pixels: NDArray, band: int, clips: bool, low: float, high: float, mean: float, scale: float,
    plane: NDArray,
) -> None:  # fmt: skip
    for row in range(u64(len(pixels))):
        for x in range(u64(pixels.shape[1])):
            value = f32(pixels[row, x, u64(band)])
            known = value if abs(value) < _NO_DATA else mean
            plane[row, x] = ((_min(_max(value, low), high) if clips else known) - mean) * scale
