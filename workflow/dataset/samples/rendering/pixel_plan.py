"""One image's pixels in a frame: planned step by step, and resampled once, where they show."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from workflow.dataset.samples.affine_maps import AxisAligned, GeneralAffine, Geometry
from workflow.dataset.samples.rendering.resampling import (
    WIDEST_FILTER,
    Centres,
    Rgb,
    mirrored,
    resample,
    warp,
)
from workflow.errors import InputError
from workflow.kernels.image.resample import Interpolation
from workflow.kernels.image.warping import copy_within

Recolouring = Callable[[Rgb], Rgb]


class PixelPlan(Struct, frozen=True):
    """How to make one layer's pixels: recolour `source`, and place it by `geometry`.

    source: an `ImageFile`, or anything with its `reduction` and `rgb`.
    recolourings: functions of each pixel alone, which leave their argument as it is.
    interpolation: None while pixels have only moved by whole steps.
    support: the geometry before the last resampling, which reads no pixel cropped away by then.
    reduction: the most by which decoding may shrink the source.
    """

    source: Any
    geometry: Geometry
    support: AxisAligned
    recolourings: tuple[Recolouring, ...] = ()
    interpolation: Interpolation | None = None
    reduction: float = 1

    @classmethod
    def of(cls, source: Any, whole: AxisAligned) -> "PixelPlan":
        return cls(source, whole, whole)

    def recoloured(self, recolouring: Recolouring) -> "PixelPlan":
        return replace(self, recolourings=(*self.recolourings, recolouring))

    def moved(self, step: Geometry) -> "PixelPlan":
        """step: moves pixels by whole steps."""
        return replace(self, geometry=self.geometry.then(step))

    def resampled(
        self, step: Geometry, interpolation: Interpolation | None, may_reduce: bool
    ) -> "PixelPlan":
        """interpolation: None keeps that of an earlier step, or else is linear."""
        before, geometry, reduction = self.geometry, self.geometry.then(step), self.reduction
        if may_reduce:
            reduction = max(reduction, 1 / geometry.greatest_scale)
        support = before if isinstance(before, AxisAligned) else self.support
        interpolation = interpolation or self.interpolation or "linear"
        return PixelPlan(
            self.source, geometry, support, self.recolourings, interpolation, reduction
        )

    def converted(self, source: Callable[[Any], Any], colour: Any) -> "PixelPlan":
        """With a function of its source in place of that."""
        return replace(
            self,
            source=self.source.converted(source, colour)
            if hasattr(self.source, "converted")
            else source(self.source),
        )

    def paint(self, frame: Rgb) -> None:
        """Write the pixels into the part of `frame` that shows them."""
        if isinstance(self.geometry, GeneralAffine):
            self._warp(self.geometry, frame)
        elif not self.geometry.is_blank:
            frame[self.geometry.covered] = self.render_covered(self.geometry)

    def render_covered(self, geometry: AxisAligned) -> Rgb:
        """A new array: the part of the frame that shows the image."""
        y, x = geometry
        reduction = self.source.reduction(self.reduction)
        if self.interpolation is None:
            old = self.source.rgb(geometry.shown, 1)
            pixels = mirrored(self._recolour(old), y.scale < 0, x.scale < 0)
        else:
            rows, down = Centres.place(y, self.support.y.shown, reduction)
            columns, across = Centres.place(x, self.support.x.shown, reduction)
            old = self.source.rgb((rows, columns), reduction)
            pixels = self._recoloured_where_fewer(
                old, down.length * across.length, resample, down, across
            )
        return pixels if pixels.flags.writeable else pixels.copy()

    def _warp(self, geometry: GeneralAffine, frame: Rgb) -> None:
        (a, b, x, c, d, y), limits = geometry.by_rows()
        [rows] = limits[:, 1].nonzero()
        if not len(rows):
            return
        top, bottom, left = rows.item(0), rows.item(-1) + 1, int(limits[rows, 0].min())
        limits, size = limits[top:bottom], (bottom - top, int(limits.max()) - left)
        x, y = x + a * left + b * top, y + c * left + d * top
        reduction = self.source.reduction(self.reduction)
        support = self.support.shown
        down = _read_along(y, c * size[1], d * size[0], support[0], reduction)
        across = _read_along(x, a * size[1], b * size[0], support[1], reduction)
        inverse = a, b, x - across.start * reduction, c, d, y - down.start * reduction
        where = tuple([term / reduction for term in inverse]), np.maximum(limits - left, 0)
        old = self.source.rgb((down, across), reduction)
        pixels = self._recoloured_where_fewer(old, size[0] * size[1], warp, *where)
        copy_within(pixels, left, limits, frame[top:bottom])

    def _recoloured_where_fewer(
        self, pixels: Rgb, count: int, move: Callable[..., Rgb], *where: Any
    ) -> Rgb:
        """Resample to `count` pixels by `move`, and recolour before or after that."""
        if count < pixels.shape[0] * pixels.shape[1]:
            return self._recolour(move(pixels, *where, self.interpolation))
        return move(self._recolour(pixels), *where, self.interpolation)

    def _recolour(self, pixels: Rgb) -> Rgb:
        for recolouring in self.recolourings:
            pixels = recolour(pixels, recolouring)
        return pixels


def recolour(pixels: Rgb, recolouring: Recolouring) -> Rgb:
    # The kernels need contiguous rows, which a view such as [..., ::-1] lacks.
    result = np.ascontiguousarray(recolouring(pixels))
    if result.shape != pixels.shape or result.dtype != np.uint8:
        raise InputError(
            f"A recolouring turned uint8 {pixels.shape} into {result.dtype} "
            f"{result.shape}. Make it return the shape and dtype that it takes."
        )
    return result


def _read_along(first: float, across: float, down: float, allowed: slice, reduction: int) -> slice:
    """The old pixels along one axis that a warp reads, of those `allowed`.

    first: where the new rectangle's corner is. across, down: how far its sides go from there.
    """
    reach = WIDEST_FILTER * reduction
    start = max(math.floor(first + min(across, 0) + min(down, 0)) - reach, allowed.start)
    stop = min(math.ceil(first + max(across, 0) + max(down, 0)) + reach, allowed.stop)
    return slice(start // reduction, -(-stop // reduction))
