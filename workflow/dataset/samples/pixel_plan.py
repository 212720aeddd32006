"""One image's pixels in a frame: planned step by step, and resampled once, where they show."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset.samples.affine_maps import AxisAligned, GeneralAffine, Geometry
from workflow.dataset.samples.resampling import (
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
Window = tuple[slice, slice]


class PixelPlan(Struct, frozen=True):
    """How to make one layer's pixels: recolour `source`, and place it by `geometry`.

    source: an array, or anything with `ImageFile.decode_reduced`.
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

    def paint(self, frame: Rgb) -> None:
        """Write the pixels into the part of `frame` that shows them."""
        if isinstance(self.geometry, GeneralAffine):
            self._warp(self.geometry, frame)
        elif not self.geometry.is_blank:
            frame[self.geometry.covered] = self.render_covered(self.geometry)

    def render_covered(self, geometry: AxisAligned) -> Rgb:
        """A new array: the part of the frame that shows the image."""
        y, x = geometry
        whole, reduction = self._load()
        if self.interpolation is None:
            pixels = mirrored(self._recolour(whole[geometry.shown]), y.scale < 0, x.scale < 0)
        else:
            rows, down = Centres.place(y, self.support.y.shown, reduction)
            columns, across = Centres.place(x, self.support.x.shown, reduction)
            pixels = self._recoloured_where_fewer(
                whole[rows, columns], down.length * across.length, resample, down, across
            )
        is_borrowed = not whole.flags.writeable or whole is self.source
        return pixels.copy() if is_borrowed and np.may_share_memory(pixels, whole) else pixels

    def _load(self) -> tuple[Rgb, int]:
        """The source's pixels, and the factor by which decoding shrank them."""
        if isinstance(self.source, np.ndarray):
            return self.source, 1
        return self.source.decode_reduced(self.reduction)

    def _warp(self, geometry: GeneralAffine, frame: Rgb) -> None:
        inverse, limits = geometry.by_rows()
        [rows] = limits[:, 1].nonzero()
        if not len(rows):
            return
        top, bottom = rows.item(0), rows.item(-1) + 1
        limits, frame = limits[top:bottom], frame[top:bottom]
        left, right = int(limits[rows - top, 0].min()), int(limits[:, 1].max())
        whole, reduction = self._load()
        inverse[:, 2] += inverse[:, :2] @ (left, top)
        size = bottom - top, right - left
        window = _read_by(inverse, size, self.support.shown, reduction)
        inverse /= reduction
        inverse[:, 2] -= window[1].start, window[0].start
        pixels = self._recoloured_where_fewer(whole[window], size[0] * size[1], warp, inverse, size)
        copy_within(pixels, left, limits, frame)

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


def _read_by(inverse: NDArray, size: tuple[int, int], support: Window, reduction: int) -> Window:
    """The old pixels that `warp` reads to make `size` new ones, of those in `support`."""
    reach, window = WIDEST_FILTER * reduction, []
    for (across, down, first), allowed in zip(inverse.tolist()[::-1], support, strict=True):
        across, down = across * size[1], down * size[0]
        start = math.floor(first + min(across, 0) + min(down, 0)) - reach
        stop = math.ceil(first + max(across, 0) + max(down, 0)) + reach
        start, stop = max(start, allowed.start), min(stop, allowed.stop)
        window.append(slice(start // reduction, -(-stop // reduction)))
    return window[0], window[1]
