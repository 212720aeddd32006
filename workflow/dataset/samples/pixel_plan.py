"""A transformed sample's pixels: planned step by step, and computed once.

Crops, pads, resizes and mirrors fuse into one resampling of the pixels that the result shows.
"""

from collections.abc import Callable
from typing import Any, Literal, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from workflow.dataset.images.image_files import ImageFile
from workflow.dataset.samples.affine_maps import AxisAligned, GeneralAffine, Geometry
from workflow.dataset.samples.resampling import (
    Centres,
    Rgb,
    mirrored_if,
    resample,
    typed,
)
from workflow.errors import InputError
from workflow.kernels.image.opencv import cv2
from workflow.kernels.image.resample import Interpolation

Padding = tuple[int, ...] | Literal["reflect", "replicate"]
Recolouring = Callable[[Rgb], Rgb]

_BORDERS = {"reflect": cv2.BORDER_REFLECT_101, "replicate": cv2.BORDER_REPLICATE}
_WARP_FILTERS = {
    "linear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA, "nearest": cv2.INTER_NEAREST,
    "cubic": cv2.INTER_CUBIC, "lanczos": cv2.INTER_LANCZOS4,
}  # fmt: skip


def checked_padding(padding: Any) -> Padding:
    """Check a padding. OpenCV would take a single number for red, and 0 for green and blue."""
    if isinstance(padding, str) and padding in _BORDERS:
        return cast(Padding, padding)
    if isinstance(padding, tuple | list | np.ndarray) and len(padding) == 3:
        return tuple(map(int, padding))
    raise InputError(
        f'Padding cannot be {padding!r}. Give red, green and blue, "reflect" or "replicate".'
    )


class Resizing(Struct, frozen=True):
    """A resize. earlier: the geometry before it; its filter reads no pixel cropped away by then."""

    earlier: Geometry
    interpolation: Interpolation
    may_decode_reduced: bool


class PixelPlan(Struct, frozen=True):
    """How to make one layer's pixels: recolour `source`, and place it by `geometry`.

    A step that cannot be fused starts a new plan, whose source is this one.

    recolourings: functions of each pixel alone, which leave their argument as it is.
    padding: None if no step has added pixels.
    """

    source: "ImageFile | PixelPlan | Rgb"
    geometry: Geometry
    recolourings: tuple[Recolouring, ...] = ()
    resizing: Resizing | None = None
    padding: Padding | None = None

    @property
    def overall_geometry(self) -> Geometry:
        """From the innermost plan's source to the frame."""
        if isinstance(self.source, PixelPlan):
            return self.source.overall_geometry.then(self.geometry)
        return self.geometry

    def recoloured(self, recolouring: Recolouring) -> "PixelPlan":
        plan = self._as_source() if self.padding else self
        return replace(plan, recolourings=(*plan.recolourings, recolouring))

    def moved(self, step: Geometry, padding: Padding | None = None) -> "PixelPlan":
        """step: not a resize. padding: of the pixels that it adds, if it adds any."""
        clashes = isinstance(self.padding, str) or (padding and self.padding not in (None, padding))
        if isinstance(padding, str) and isinstance(self.geometry, GeneralAffine):
            clashes = True  # Only a rectangle's border can be continued.
        plan = self._as_source() if clashes else self
        geometry = plan.geometry.then(step)
        return replace(plan, geometry=geometry, padding=padding or plan.padding)

    def resized(
        self, step: Geometry, interpolation: Interpolation, may_decode_reduced: bool
    ) -> "PixelPlan":
        plan = self._as_source() if self.resizing or isinstance(self.padding, str) else self
        resizing = Resizing(plan.geometry, interpolation, may_decode_reduced)
        return replace(plan, geometry=plan.geometry.then(step), resizing=resizing)

    def render(self) -> Rgb:
        """A new array (height, width, 3)."""
        if isinstance(geometry := self.geometry, GeneralAffine):
            return self._warp(geometry)
        if self.padding is None:
            return self._render_covered(geometry)
        (height, width), (rows, columns) = geometry.size, geometry.covered
        if geometry.is_blank:
            row = np.full((1, width, 3), self.padding, np.uint8)
            return row.repeat(height, axis=0)  # Broadcasting three values at a time is slow.
        pixels = self._render_covered(geometry)
        margins = rows.start, height - rows.stop, columns.start, width - columns.stop
        if not any(margins):
            return pixels
        if isinstance(self.padding, str):
            return typed(cv2.copyMakeBorder(pixels, *margins, _BORDERS[self.padding]))
        return typed(cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=self.padding))

    def _as_source(self) -> "PixelPlan":
        return PixelPlan(self, AxisAligned.whole(*self.geometry.size))

    def _warp(self, geometry: GeneralAffine) -> Rgb:
        matrix = geometry.matrix.copy()
        matrix[:, 2] += matrix[:, :2] @ (0.5, 0.5) - 0.5  # OpenCV's centres are at whole numbers.
        flags = _WARP_FILTERS[self.resizing.interpolation if self.resizing else "linear"]
        source, size = self._recolour(self._load(1)[0]), geometry.size[::-1]
        pixels = cv2.warpAffine(source, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        pixels[~geometry.coverage()] = self.padding or 0
        return typed(pixels)

    def _render_covered(self, geometry: AxisAligned) -> Rgb:
        """A new array: the part of the frame that is not padding."""
        (y, x), resizing = geometry, self.resizing
        may_reduce = resizing and resizing.may_decode_reduced
        whole, reduction = self._load(1 / max(y.scale, abs(x.scale)) if may_reduce else 1)
        if resizing:
            pixels = self._resize(whole, reduction, geometry, resizing)
        else:
            pixels = mirrored_if(x.scale < 0, self._recolour(whole[geometry.shown]))
        is_borrowed = whole is self.source and np.may_share_memory(pixels, whole)
        return pixels.copy() if is_borrowed else pixels

    def _load(self, most: float) -> tuple[Rgb, int]:
        """The source's pixels, and the factor, up to `most`, by which decoding shrank them."""
        if isinstance(self.source, np.ndarray):
            return self.source, 1
        if isinstance(self.source, PixelPlan):
            return self.source.render(), 1
        return self.source.decode_reduced(most)

    def _resize(self, whole: Rgb, reduction: int, geometry: AxisAligned, resizing: Resizing) -> Rgb:
        earlier = cast(AxisAligned, resizing.earlier)  # A general map stays general.
        rows, down = Centres.place(geometry.y, earlier.y.shown, reduction)
        columns, across = Centres.place(geometry.x, earlier.x.shown, reduction)
        pixels = whole[rows, columns]
        # Colours are changed wherever there are fewer pixels.
        if down.length * across.length < pixels.shape[0] * pixels.shape[1]:
            return self._recolour(resample(pixels, down, across, resizing.interpolation))
        return resample(self._recolour(pixels), down, across, resizing.interpolation)

    def _recolour(self, pixels: Rgb) -> Rgb:
        for recolouring in self.recolourings:
            # The kernels need contiguous rows, which a view such as [..., ::-1] lacks.
            result = np.ascontiguousarray(recolouring(pixels))
            if result.shape != pixels.shape or result.dtype != np.uint8:
                raise InputError(
                    f"A recolouring turned uint8 {pixels.shape} into {result.dtype} "
                    f"{result.shape}. Make it return the shape and dtype that it takes."
                )
            pixels = result
        return pixels
