"""A transformed sample's pixels: planned step by step, and computed once.

Crops, pads, resizes and mirrors fuse into one resampling of the pixels that the result shows.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from workflow.dataset.geometry import TIE, Axis, Geometry
from workflow.dataset.photographs import Photograph
from workflow.errors import InputError
from workflow.kernels.resample import Interpolation, pick_pixels, resample_rows

Pixels = NDArray[np.uint8]
Padding = tuple[int, ...] | Literal["reflect", "replicate"]

# OpenCV's other filters are several times slower than ours, or differ from the labels' `nearest`.
_OPENCV_FILTERS = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
_WIDEST_FILTER = 5  # pixels to each side
_BORDERS = {"reflect": cv2.BORDER_REFLECT_101, "replicate": cv2.BORDER_REPLICATE}


class Resampling(NamedTuple):
    """support: the source's rows and columns that were left when it was resized."""

    support: tuple[slice, slice]
    interpolation: Interpolation
    may_decode_reduced: bool


class Picture(NamedTuple):
    """`source`, recoloured and placed by `geometry`. A step that cannot fuse starts a new one.

    recolourings: functions of each pixel alone, which leave their argument as it is.
    """

    source: "Photograph | Picture | Pixels"
    geometry: Geometry
    recolourings: tuple[Callable[[Pixels], Pixels], ...] = ()
    resampling: Resampling | None = None
    padding: Padding | None = None

    def recoloured(self, recolouring: Callable[[Pixels], Pixels]) -> "Picture":
        picture = self._settled() if self.padding else self
        return picture._replace(recolourings=(*picture.recolourings, recolouring))

    def moved(self, step: Geometry, padding: Padding | None = None) -> "Picture":
        """step: keeps the scale. padding: of the pixels that it adds, if it adds any."""
        clashes = isinstance(self.padding, str) or (padding and self.padding not in (None, padding))
        picture = self._settled() if clashes else self
        return picture._replace(
            geometry=picture.geometry.then(step), padding=padding or picture.padding
        )

    def resized(
        self, step: Geometry, interpolation: Interpolation, may_decode_reduced: bool
    ) -> "Picture":
        picture = self._settled() if self.resampling or isinstance(self.padding, str) else self
        resampling = Resampling(picture.geometry.shown, interpolation, may_decode_reduced)
        return picture._replace(geometry=picture.geometry.then(step), resampling=resampling)

    def render(self) -> Pixels:
        """A new array (height, width, 3)."""
        (height, width), (rows, columns) = self.geometry.size, self.geometry.covered
        if self.geometry.is_blank:
            return np.full((height, width, 3), self.padding or 0, np.uint8)
        pixels = self._render_covered()
        if pixels.shape[:2] == (height, width):
            return pixels
        margins = rows.start, height - rows.stop, columns.start, width - columns.stop
        if isinstance(self.padding, str):
            return _bytes(cv2.copyMakeBorder(pixels, *margins, _BORDERS[self.padding]))
        colour = self.padding or (0, 0, 0)
        return _bytes(cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=colour))

    def _settled(self) -> "Picture":
        return Picture(self, Geometry.whole(*self.geometry.size))

    def _render_covered(self) -> Pixels:
        whole, reduction = self._load()
        support = self.resampling.support if self.resampling else self.geometry.shown
        rows, down = _Samples.place(self.geometry.y, support[0], reduction)
        columns, across = _Samples.place(self.geometry.x, support[1], reduction)
        pixels = whole[rows, columns]
        # Colours are changed wherever there are fewer pixels.
        is_shrunk = down.length * across.length < pixels.shape[0] * pixels.shape[1]
        for recolour in () if is_shrunk else self.recolourings:
            pixels = _recoloured(pixels, recolour)
        interpolation = self.resampling.interpolation if self.resampling else "nearest"
        pixels = _resample(pixels, down, across, interpolation)
        for recolour in self.recolourings if is_shrunk else ():
            pixels = _recoloured(pixels, recolour)
        return (
            pixels.copy() if whole is self.source and np.may_share_memory(pixels, whole) else pixels
        )

    def _load(self) -> tuple[Pixels, int]:
        """The source's pixels, and by what factor they were shrunk in decoding."""
        if isinstance(self.source, np.ndarray):
            return self.source, 1
        if isinstance(self.source, Picture):
            return self.source.render(), 1
        if not (self.resampling and self.resampling.may_decode_reduced):
            return self.source.decode(), 1
        return self.source.decode_reduced(1 / max(abs(axis.scale) for axis in self.geometry))


def _recoloured(pixels: Pixels, recolour: Callable[[Pixels], Pixels]) -> Pixels:
    """The kernels take rows of bytes on trust, which a view such as `pixels[..., ::-1]` is not."""
    result = np.ascontiguousarray(recolour(pixels))
    if result.shape != pixels.shape or result.dtype != np.uint8:
        raise InputError(
            f"A recolouring turned uint8 {pixels.shape} into {result.dtype} {result.shape}. Make "
            "it return the shape and dtype that it takes."
        )
    return result


class _Samples(NamedTuple):
    """Along one axis, `length` new pixels are centred on `first`, `first + step` and so on."""

    first: float
    step: float
    length: int

    @classmethod
    def place(cls, axis: Axis, support: slice, reduction: int) -> tuple[slice, "_Samples"]:
        """The old pixels that are needed, and the new ones' places among them."""
        covered, shown, step = axis.covered, axis.shown, 1 / axis.scale
        reach = _WIDEST_FILTER * reduction + int(abs(step))
        start = max(support.start, shown.start - reach) // reduction
        stop = -(-min(support.stop, shown.stop + reach) // reduction)
        first = axis.source(covered.start + 0.5) / reduction - start
        return slice(start, stop), cls(first, step / reduction, covered.stop - covered.start)

    def nearest(self, size: int) -> NDArray[np.int64]:
        """The old pixel, of `size`, under each."""
        centres = np.arange(self.length) * self.step + (self.first + TIE)
        return np.minimum(np.maximum(centres.astype(np.int64), 0), size - 1)

    def span(self, size: int) -> bool:
        """Whether they tile exactly `size` old pixels."""
        middle = self.first + self.step * (self.length - 1) / 2
        return abs(middle - size / 2) < TIE and abs(abs(self.step) * self.length - size) < TIE


def _resample(
    pixels: Pixels, down: _Samples, across: _Samples, interpolation: Interpolation
) -> Pixels:
    height, width, _ = pixels.shape
    size = across.length, down.length
    keeps_size = size == (width, height)
    if (
        down.span(height)
        and across.span(width)
        and (keeps_size or interpolation in _OPENCV_FILTERS)
    ):
        if not keeps_size:
            pixels = _bytes(cv2.resize(pixels, size, interpolation=_OPENCV_FILTERS[interpolation]))
        return _bytes(cv2.flip(pixels, 1)) if across.step < 0 else np.ascontiguousarray(pixels)
    if interpolation == "nearest":
        return pick_pixels(pixels, down.nearest(height), across.nearest(width))
    # Columns are resampled as rows, between two transpositions of as few pixels as can be.
    if down.step > 1:
        return _resample_columns(resample_rows(pixels, *down, interpolation), across, interpolation)
    return resample_rows(_resample_columns(pixels, across, interpolation), *down, interpolation)


def _resample_columns(pixels: Pixels, across: _Samples, interpolation: Interpolation) -> Pixels:
    columns = resample_rows(_bytes(cv2.transpose(pixels)), *across, interpolation)
    return _bytes(cv2.transpose(columns))


def _bytes(result: NDArray) -> Pixels:
    """OpenCV's annotations lose the dtype."""
    return result
