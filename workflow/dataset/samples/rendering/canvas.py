"""A transformed sample's pixels: its layers' plans, over the colour of its padding."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from msgspec import Struct

from workflow.dataset.samples.affine_maps import Axis, AxisAligned, Geometry
from workflow.dataset.samples.mask_layers import Cutout, moved
from workflow.dataset.samples.rendering.pixel_plan import PixelPlan, Recolouring, recolour
from workflow.dataset.samples.rendering.resampling import Rgb, typed
from workflow.errors import InputError
from workflow.kernels.image.opencv import cv2
from workflow.kernels.image.resample import Interpolation
from workflow.kernels.image.warping import copy_within
from workflow.kernels.masks.span_regions import region_window
from workflow.windows import Window

Colour = tuple[int, ...]  # RGB; in a converted canvas, an array of a value for each band
Padding = Colour | Literal["reflect", "replicate"]

_BORDERS: dict[str, Any] = {"reflect": "reflect", "replicate": "edge"}


def checked_padding(padding: Any) -> Padding:
    if isinstance(padding, str) and padding in _BORDERS:
        return cast(Padding, padding)
    return checked_colour(padding, ', "reflect" or "replicate"')


def checked_colour(colour: Any, others: str = "") -> Colour:
    """Check a fill. OpenCV would take a single number for red, and 0 for green and blue."""
    if isinstance(colour, tuple | list | np.ndarray) and len(colour) == 3:
        return tuple([min(max(int(level), 0), 255) for level in colour])
    raise InputError(f"Padding cannot be {colour!r}. Give red, green and blue{others}.")


class Canvas(Struct, frozen=True):
    """plans: from the bottom up, each with the methods of a `PixelPlan`.

    fill: the colour where none of them shows; None if no step has added pixels.
    """

    size: tuple[int, int]
    plans: tuple[Any, ...]
    fill: Colour | None = None

    @classmethod
    def of(cls, source: Any, whole: AxisAligned) -> "Canvas":
        return cls(whole.size, (PixelPlan.of(source, whole),))

    def recoloured(self, recolouring: Recolouring) -> "Canvas":
        plans = tuple([plan.recoloured(recolouring) for plan in self.plans])
        return Canvas(self.size, plans, self.fill and _recoloured(self.fill, recolouring))

    def moved(self, step: Geometry, padding: Padding | None = None) -> "Canvas":
        """step: moves pixels by whole steps. padding: of the pixels that it adds, if any."""
        if isinstance(padding, str):
            bordered = _Bordered(self, cast(AxisAligned, step), padding)
            return Canvas.of(bordered, AxisAligned.whole(*step.size))
        return Canvas(step.size, moved(self._on(padding), step), padding or self.fill)

    def resampled(
        self,
        step: Geometry,
        interpolation: Interpolation | None,
        may_reduce: bool,
        fill: Colour | None = None,
    ) -> "Canvas":
        plans = [plan.resampled(step, interpolation, may_reduce) for plan in self._on(fill)]
        return Canvas(step.size, tuple(plans), fill or self.fill)

    def beside(self, other: "Canvas") -> "Canvas":
        """With the plans of another, of the same size."""
        return Canvas(self.size, self.plans + other._on(self.fill), self.fill or other.fill)

    def beneath(self, other: "Canvas", cutout: Cutout) -> "Canvas":
        return Canvas(self.size, (*self.plans, _Pasted(other, cutout)), self.fill)

    def sources(self) -> list[Any]:
        """The images that it shows."""
        return [plan.source for plan in self._own_plans()]

    @property
    def is_recoloured(self) -> bool:
        return any(plan.recolourings for plan in self._own_plans(True))

    def converted(self, source: Callable[[Any], Any], colour: Callable[[Colour], Any]) -> "Canvas":
        """With functions of its sources and colours, to render other bands or another dtype."""
        plans = tuple([plan.converted(source, colour) for plan in self.plans])
        return Canvas(self.size, plans, colour(self.fill or (0, 0, 0)))

    def render(self) -> Rgb:
        """A new array (height, width, 3)."""
        plan, *others = self.plans
        geometry, fill = plan.geometry, (0, 0, 0) if self.fill is None else self.fill
        if not others and isinstance(geometry, AxisAligned) and not geometry.is_blank:
            pixels = plan.render_covered(geometry)
            return _with_border(pixels, geometry, fill)
        frame = _filled(self.size, fill)
        for plan in self.plans:
            plan.paint(frame)
        return frame

    def _own_plans(self, with_borders: bool = False) -> Iterator[PixelPlan]:
        """Those of images, at any depth. with_borders: and those of canvases that are continued."""
        for plan in self.plans:
            if isinstance(plan, _Pasted):
                yield from plan.canvas._own_plans(with_borders)
            elif isinstance(plan, PixelPlan):
                if is_bordered := isinstance(plan.source, _Bordered):
                    yield from plan.source.canvas._own_plans(with_borders)
                if with_borders or not is_bordered:
                    yield plan

    def _on(self, fill: Colour | None) -> tuple[Any, ...]:
        """Its plans for a canvas of `fill`, with one for its own padding if that differs."""
        if fill is None or self.fill in (None, fill):
            return self.plans
        return _Flat(cast(Colour, self.fill), AxisAligned.whole(*self.size)), *self.plans


class _Flat(NamedTuple):
    """A plan for an area of one colour."""

    colour: Colour
    geometry: Geometry

    def recoloured(self, recolouring: Recolouring) -> "_Flat":
        return _Flat(_recoloured(self.colour, recolouring), self.geometry)

    def moved(self, step: Geometry) -> "_Flat":
        return _Flat(self.colour, self.geometry.then(step))

    def resampled(self, step: Geometry, *_: Any) -> "_Flat":
        return self.moved(step)

    def converted(self, source: Any, colour: Callable[[Colour], Any]) -> "_Flat":
        return _Flat(colour(self.colour), self.geometry)

    def paint(self, frame: Rgb) -> None:
        limits = self.geometry.general().by_rows()[1]
        copy_within(_filled(self.geometry.size, self.colour), 0, limits, frame)


class _Pasted(NamedTuple):
    """A plan for the pixels of a canvas that a cutout shows."""

    canvas: Canvas
    cutout: Cutout

    def recoloured(self, recolouring: Recolouring) -> "_Pasted":
        return _Pasted(self.canvas.recoloured(recolouring), self.cutout)

    def moved(self, step: Geometry) -> "_Pasted":
        return _Pasted(self.canvas.moved(step), self.cutout.moved(step))

    def resampled(self, step: Geometry, *how: Any) -> "_Pasted":
        return _Pasted(self.canvas.resampled(step, *how), self.cutout.moved(step))

    def converted(self, *functions: Any) -> "_Pasted":
        return _Pasted(self.canvas.converted(*functions), self.cutout)

    def paint(self, frame: Rgb) -> None:
        if len(region := self.cutout.region()):
            window, is_shown = region_window(region)
            crop = AxisAligned(*(Axis.window(part.start, part.stop) for part in window))
            pasted = (each.view(np.uint8) for each in (self.canvas.moved(crop).render(), frame))
            cv2.copyTo(next(pasted), is_shown.view(np.uint8), next(pasted)[window])


class _Bordered(NamedTuple):
    """A source of pixels: a canvas, continued past its edges. step: places it in the frame."""

    canvas: Canvas
    step: AxisAligned
    padding: Padding

    def converted(self, *functions: Any) -> "_Bordered":
        return self._replace(canvas=self.canvas.converted(*functions))

    def reduction(self, most: float) -> int:
        return 1

    def rgb(self, window: Window, factor: int) -> Rgb:
        return _with_border(self.canvas.render(), self.step, self.padding)[window]


def _with_border(pixels: Rgb, geometry: AxisAligned, padding: Padding) -> Rgb:
    """Pad the pixels that `geometry` covers to its whole frame."""
    (height, width), (rows, columns) = geometry.size, geometry.covered
    margins = rows.start, height - rows.stop, columns.start, width - columns.stop
    if not any(margins):
        return pixels
    if isinstance(padding, str):
        return np.pad(pixels, (margins[:2], margins[2:], (0, 0)), _BORDERS[padding])
    if isinstance(padding, tuple):
        return typed(cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=padding))
    frame = _filled(geometry.size, padding)
    frame[rows, columns] = pixels
    return frame


def _filled(size: tuple[int, int], colour: Colour) -> Rgb:
    row = np.tile(np.array(colour, getattr(colour, "dtype", np.uint8)), (1, size[1], 1))
    return row.repeat(size[0], axis=0)  # Broadcasting three values at a time is slow.


def _recoloured(colour: Colour, recolouring: Recolouring) -> Colour:
    return tuple(recolour(np.array([[colour]], np.uint8), recolouring).ravel().tolist())
