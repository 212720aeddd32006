"""A transformed sample's pixels: planned step by step, and computed once.

Crops, pads, resizes and mirrors fuse into one resampling of the pixels that the result shows.
"""

from collections.abc import Callable
from typing import Any, Literal, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from workflow.dataset.geometry import Geometry
from workflow.dataset.images.image_files import ImageFile
from workflow.errors import InputError
from workflow.kernels.image.opencv import cv2
from workflow.kernels.image.resample import Interpolation
from workflow.training.transforms.resampling import (
    Centres,
    Pixels,
    as_pixels,
    mirrored_if,
    resample,
)

Padding = tuple[int, ...] | Literal["reflect", "replicate"]
Recolouring = Callable[[Pixels], Pixels]

_BORDERS = {"reflect": cv2.BORDER_REFLECT_101, "replicate": cv2.BORDER_REPLICATE}


def checked_padding(padding: Any) -> Padding:
    """OpenCV would take a single number for red, and fill the other channels with 0."""
    if isinstance(padding, str) and padding in _BORDERS:
        return cast(Padding, padding)
    if isinstance(padding, tuple | list | np.ndarray) and len(padding) == 3:
        return tuple(map(int, padding))
    raise InputError(
        f'Padding cannot be {padding!r}. Give red, green and blue, "reflect" or "replicate".'
    )


class Resizing(Struct, frozen=True):
    """earlier: the geometry before it. Its filter reads no pixel that was cropped away by then."""

    earlier: Geometry
    interpolation: Interpolation
    may_decode_reduced: bool


class Picture(Struct, frozen=True):
    """`source`, recoloured and placed by `geometry`. A step that cannot fuse starts a new one.

    recolourings: functions of each pixel alone, which leave their argument as it is.
    padding: None if no step has added pixels.
    """

    source: "ImageFile | Picture | Pixels"
    geometry: Geometry
    recolourings: tuple[Recolouring, ...] = ()
    resizing: Resizing | None = None
    padding: Padding | None = None

    def recoloured(self, recolouring: Recolouring) -> "Picture":
        picture = self._settled() if self.padding else self
        return replace(picture, recolourings=(*picture.recolourings, recolouring))

    def moved(self, step: Geometry, padding: Padding | None = None) -> "Picture":
        """step: keeps the scale. padding: of the pixels that it adds, if it adds any."""
        clashes = isinstance(self.padding, str) or (padding and self.padding not in (None, padding))
        picture = self._settled() if clashes else self
        geometry = picture.geometry.then(step)
        return replace(picture, geometry=geometry, padding=padding or picture.padding)

    def resized(
        self, step: Geometry, interpolation: Interpolation, may_decode_reduced: bool
    ) -> "Picture":
        picture = self._settled() if self.resizing or isinstance(self.padding, str) else self
        resizing = Resizing(picture.geometry, interpolation, may_decode_reduced)
        return replace(picture, geometry=picture.geometry.then(step), resizing=resizing)

    def render(self) -> Pixels:
        """A new array (height, width, 3)."""
        if self.padding is None:
            return self._render_covered()
        (height, width), (rows, columns) = self.geometry.size, self.geometry.covered
        if self.geometry.is_blank:
            row = np.full((1, width, 3), self.padding, np.uint8)
            return row.repeat(height, axis=0)  # Broadcasting three values at a time is slow.
        pixels = self._render_covered()
        margins = rows.start, height - rows.stop, columns.start, width - columns.stop
        if not any(margins):
            return pixels
        if isinstance(self.padding, str):
            return as_pixels(cv2.copyMakeBorder(pixels, *margins, _BORDERS[self.padding]))
        return as_pixels(
            cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=self.padding)
        )

    def _settled(self) -> "Picture":
        return Picture(self, Geometry.whole(*self.geometry.size))

    def _render_covered(self) -> Pixels:
        """A new array: the part of the frame that is not padding."""
        whole, reduction = self._load()
        if self.resizing:
            pixels = self._resize(whole, reduction, self.resizing)
        else:
            shown = self._recolour(whole[self.geometry.shown])
            pixels = mirrored_if(self.geometry.x.scale < 0, shown)
        is_borrowed = whole is self.source and np.may_share_memory(pixels, whole)
        return pixels.copy() if is_borrowed else pixels

    def _load(self) -> tuple[Pixels, int]:
        """The source's pixels, and by what factor they were shrunk in decoding."""
        if isinstance(self.source, np.ndarray):
            return self.source, 1
        if isinstance(self.source, Picture):
            return self.source.render(), 1
        if not (self.resizing and self.resizing.may_decode_reduced):
            return self.source.decode(), 1
        y, x = self.geometry
        return self.source.decode_reduced(1 / max(y.scale, abs(x.scale)))

    def _resize(self, whole: Pixels, reduction: int, resizing: Resizing) -> Pixels:
        rows, down = Centres.place(self.geometry.y, resizing.earlier.y.shown, reduction)
        columns, across = Centres.place(self.geometry.x, resizing.earlier.x.shown, reduction)
        pixels = whole[rows, columns]
        # Colours are changed wherever there are fewer pixels.
        if down.length * across.length < pixels.shape[0] * pixels.shape[1]:
            return self._recolour(resample(pixels, down, across, resizing.interpolation))
        return resample(self._recolour(pixels), down, across, resizing.interpolation)

    def _recolour(self, pixels: Pixels) -> Pixels:
        for recolouring in self.recolourings:
            # The kernels take rows of bytes on trust, which a view such as [..., ::-1] is not.
            result = np.ascontiguousarray(recolouring(pixels))
            if result.shape != pixels.shape or result.dtype != np.uint8:
                raise InputError(
                    f"A recolouring turned uint8 {pixels.shape} into {result.dtype} "
                    f"{result.shape}. Make it return the shape and dtype that it takes."
                )
            pixels = result
        return pixels
