"""Resample a window of pixels, through OpenCV or our own kernels, whichever is quicker."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.affine_maps import TIE, Axis, Terms
from workflow.kernels.image.opencv import cv2
from workflow.kernels.image.resample import (
    Interpolation,
    filter_taps,
    pick_pixels,
    pixels_under,
    resample_rows,
)
from workflow.kernels.image.warping import warp_linear, warp_nearest

Rgb = NDArray[np.uint8]  # (H, W, 3). Geometry also takes any other bands and dtype.

# OpenCV's other filters are several times slower than ours, or differ from the labels' `nearest`.
_OPENCV_FILTERS = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
_WARP_FILTERS: dict[str | None, int] = {"cubic": cv2.INTER_CUBIC, "lanczos": cv2.INTER_LANCZOS4}
_SMOOTHING = ("area", "antialiased")
_OPENCV_DTYPES = ("uint8", "uint16", "int16", "float32", "float64")
_OPENCV_SIDE = 2**15 - 1  # Its warps keep coordinates in 16 bits.
WIDEST_FILTER = 5  # pixels to each side


class Centres(NamedTuple):
    """Along one axis, `length` new pixels are centred on `first`, `first + step` and so on."""

    first: float
    step: float
    length: int

    @classmethod
    def place(cls, axis: Axis, support: slice, reduction: int) -> tuple[slice, "Centres"]:
        """Returns the slice of old pixels to read, and the new pixels' centres within it.

        support: the image's pixels that a filter may read. reduction: its factor in decoding.
        """
        covered, shown, step = axis.covered, axis.shown, 1 / axis.scale
        reach = WIDEST_FILTER * reduction + int(abs(step))
        start = max(support.start, shown.start - reach) // reduction
        stop = -(-min(support.stop, shown.stop + reach) // reduction)
        first = axis.source(covered.start + 0.5) / reduction - start
        return slice(start, stop), cls(first, step / reduction, covered.stop - covered.start)

    def nearest(self, size: int) -> NDArray[np.int64]:
        """The old pixel under each centre. size: how many old pixels there are."""
        return pixels_under(self.first + TIE, self.step, self.length, 0, size)

    def spans_all(self, size: int) -> bool:
        """Whether the new pixels cover exactly `size` old pixels."""
        middle = self.first + self.step * (self.length - 1) / 2
        return abs(middle - size / 2) < TIE and abs(abs(self.step) * self.length - size) < TIE


def resample(pixels: Rgb, down: Centres, across: Centres, interpolation: Interpolation) -> Rgb:
    """Returns C-contiguous (down.length, across.length, 3), which may be `pixels` itself."""
    height, width, _ = pixels.shape
    size = across.length, down.length
    inverse = across.step, 0, across.first, 0, down.step, down.first
    if not _is_rgb(pixels):
        if interpolation in _SMOOTHING and max(abs(down.step), abs(across.step)) > 1:
            return _smoothed(pixels, down, across, interpolation)
        return warp(pixels, inverse, np.tile((0, size[0]), (size[1], 1)), interpolation)
    if down.spans_all(height) and across.spans_all(width):
        if size == (width, height):
            return mirrored(pixels, down.step < 0, across.step < 0)
        if interpolation in _OPENCV_FILTERS:
            resized = cv2.resize(pixels, size, interpolation=_OPENCV_FILTERS[interpolation])
            return mirrored(typed(resized), down.step < 0, across.step < 0)
    if interpolation == "nearest":
        return pick_pixels(pixels, down.nearest(height), across.nearest(width))
    if interpolation == "linear" and max(height, width) < _OPENCV_SIDE:
        return _warp_with_opencv(pixels, inverse, size[::-1], interpolation)
    # Columns are resampled as rows, between two transpositions of as few pixels as can be.
    if abs(down.step) > 1:
        return _resample_columns(resample_rows(pixels, *down, interpolation), across, interpolation)
    return resample_rows(_resample_columns(pixels, across, interpolation), *down, interpolation)


def warp(
    pixels: Rgb, inverse: Terms, limits: NDArray[np.int64], interpolation: Interpolation | None
) -> Rgb:
    """Resample by an affine map, from a new pixel's column and row to its old place.

    limits: (H, 2), each row's first column and the one after its last. Others may get any value.
    """
    size = len(limits), int(limits.max())
    is_ours = interpolation in (None, "nearest")  # OpenCV's nearest would differ from the masks.
    is_linear = interpolation not in _WARP_FILTERS and min(pixels.shape[:2]) > 1
    if is_ours or (is_linear and _is_rgb(pixels)):
        frame = np.empty((*size, pixels.shape[2]), pixels.dtype)
        (warp_nearest if is_ours else warp_linear)(pixels, inverse, limits, frame)
        return frame
    return _warp_with_opencv(pixels, inverse, size, interpolation)


def _warp_with_opencv(
    pixels: Rgb, inverse: Terms, size: tuple[int, int], interpolation: str | None
) -> Rgb:
    a, b, x, c, d, y = inverse
    matrix = np.array([[a, b, x - 0.5], [c, d, y - 0.5]])  # Its centres are at whole numbers.
    flags = _WARP_FILTERS.get(interpolation, cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP
    how = matrix, size[::-1], None, flags, cv2.BORDER_REPLICATE
    if _is_rgb(pixels):
        return typed(cv2.warpAffine(pixels, *how))
    exact = pixels if pixels.dtype.name in _OPENCV_DTYPES else pixels.astype(np.float64)
    parts = [exact[..., band : band + 4] for band in range(0, pixels.shape[2], 4)]
    return _as(pixels.dtype, np.dstack([cv2.warpAffine(part, *how) for part in parts]))


def _smoothed(pixels: NDArray, down: Centres, across: Centres, how: Interpolation) -> NDArray:
    """`resample` for any bands and dtype, by a filter that OpenCV's warps lack."""
    values = pixels
    for centres in (down, across):
        rows, weights = filter_taps(len(values), *centres, how)
        taps = zip(rows.T, weights.T, strict=True)
        terms = (values[row] * weight[:, None, None] for row, weight in taps)
        values = reduce(np.add, terms).swapaxes(0, 1)
    return _as(pixels.dtype, values)


def _as(dtype: np.dtype, values: NDArray) -> NDArray:
    if values.dtype != dtype and dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)


def _is_rgb(pixels: NDArray) -> bool:
    return pixels.shape[2] == 3 and pixels.dtype == np.uint8


def mirrored(pixels: Rgb, vertically: bool, horizontally: bool) -> Rgb:
    """The result is C-contiguous, and may be `pixels` itself."""
    if (vertically or horizontally) and _is_rgb(pixels):
        return typed(cv2.flip(pixels, horizontally - 2 * (vertically and horizontally)))
    return np.ascontiguousarray(pixels[:: 1 - 2 * vertically, :: 1 - 2 * horizontally])


def _resample_columns(pixels: Rgb, across: Centres, interpolation: Interpolation) -> Rgb:
    columns = resample_rows(typed(cv2.transpose(pixels)), *across, interpolation)
    return typed(cv2.transpose(columns))


def typed(result: NDArray) -> Rgb:
    """Cast a result of OpenCV for type checkers, as its annotations lack the dtype."""
    return result
