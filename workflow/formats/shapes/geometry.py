"""Every kind of shape that has an area. Coordinates are in pixels, and angles clockwise."""

import io
import math
import reprlib
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import msgspec
import numpy as np

from workflow import limits
from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.rasterisers import (
    Vertices,
    draw_polygon,
    opencv_ellipse,
    pillow_ellipse,
)
from workflow.formats.shapes.run_bounds import Bounds
from workflow.formats.values import OUT_OF_RANGE, Invalid, read_number, rotated_corners
from workflow.io.image_folder import DAMAGED_HEADER, open_picture
from workflow.kernels.codecs.brush_streams import alpha_runs

Extent = tuple[float, float, float, float]  # x1 y1 x2 y2

_PAIRS = list[tuple[float, float]]
_MOST_SAG = 0.02  # in pixels, between an ellipse and the polygon that stands for it
_QUARTER_VERTICES = 4, 256  # the fewest and the most


class Shape(msgspec.Struct, tag=True, array_like=True, gc=False):
    """Its methods raise `Invalid`. rasteriser: a value of `masks.rasteriser`."""

    def vertices(self, rasteriser: str) -> Vertices | None:
        """Of the polygon that it is drawn as, if it is drawn as one."""
        return None

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        vertices = self.vertices(rasteriser)
        assert vertices is not None
        return draw_polygon(rasteriser, vertices, height, width)


class Polygon(Shape):
    """numbers: x, y, x, y, ... as float64, of at least three points."""

    numbers: bytes

    @classmethod
    def of(cls, numbers: Sequence[float]) -> Self:
        return cls(struct.pack(f"{len(numbers)}d", *numbers))

    @classmethod
    def rectangle(cls, box: Extent, degrees: float = 0, pivot: complex | None = None) -> Self:
        """A box's corners, turned about its centre or about the point x + yj."""
        if degrees:
            return cls.of(rotated_corners(*as_box(box), degrees, pivot))
        left, top, right, bottom = box
        return cls.of([left, top, right, top, right, bottom, left, bottom])

    @classmethod
    def ellipse(cls, x: float, y: float, across: float, down: float, degrees: float = 0) -> Self:
        """x, y: its centre. across, down: its radii, before it is turned."""
        quarter = math.ceil(math.pi / 4 * math.sqrt(max(abs(across), abs(down)) / 2 / _MOST_SAG))
        count = 4 * min(max(quarter, _QUARTER_VERTICES[0]), _QUARTER_VERTICES[1])
        angles, (cos, sin) = np.arange(count) * (2 * math.pi / count), _cos_sin(degrees)
        a, b = across * np.cos(angles), down * np.sin(angles)
        return cls(np.stack([x + a * cos - b * sin, y + a * sin + b * cos], axis=1).tobytes())

    def vertices(self, rasteriser: str = "") -> Vertices:
        vertices = np.frombuffer(self.numbers).reshape(-1, 2)
        if not np.abs(vertices).max() <= limits.MAX_COORDINATE:
            raise Invalid(f"its polygon has {OUT_OF_RANGE}")
        return vertices

    def extent(self) -> Extent:
        return extent_of(memoryview(self.numbers).cast("d"))

    def area(self) -> float:
        x, y = self.vertices().T
        return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


class Circle(Shape):
    """LabelMe's, which with Pillow is drawn as LabelMe draws it."""

    x: float
    y: float
    radius: float

    def vertices(self, rasteriser: str) -> Vertices | None:
        if rasteriser == "pillow":
            return None
        return Polygon.ellipse(self.x, self.y, self.radius, self.radius).vertices()

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        if rasteriser != "pillow":
            return super().draw(rasteriser, height, width)
        if self.radius > limits.MAX_SIDE:  # Pillow walks all of the rim.
            raise Invalid(f"its radius is over {limits.MAX_SIDE:,} pixels, the limit with Pillow")
        return pillow_ellipse(np.reshape(self.extent(), (2, 2)), height, width)

    def extent(self) -> Extent:
        x, y, radius = self.x, self.y, self.radius
        return x - radius, y - radius, x + radius, y + radius


class Ellipse(Shape):
    """CVAT's, which it draws with OpenCV in whole pixels. across, down: its radii."""

    x: float
    y: float
    across: float
    down: float
    degrees: float

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        centre, radii = (round(self.x), round(self.y)), (round(self.across), round(self.down))
        return opencv_ellipse(centre, radii, self.degrees, height, width)

    def extent(self) -> Extent:
        cos, sin = _cos_sin(self.degrees)
        across = math.hypot(self.across * cos, self.down * sin)
        down = math.hypot(self.across * sin, self.down * cos)
        return self.x - across, self.y - down, self.x + across, self.y + down

    def area(self) -> float:
        return math.pi * self.across * self.down


class RowRuns(Shape):
    """CVAT's mask. lengths: with commas between, row-major within its box, zeros first."""

    lengths: str
    left: int
    top: int
    width: int
    height: int

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        bounds, stride = self._bounds()
        return run_bounds.from_rows(bounds, stride, self.left, self.top, height, width)

    def extent(self) -> Extent:
        return self.left, self.top, self.left + self.width, self.top + self.height

    def area(self) -> float:
        bounds, _ = self._bounds()
        return float(bounds[1::2].sum() - bounds[::2].sum())

    def _bounds(self) -> tuple[Bounds, int]:
        """Its runs' row-major bounds, and the length of a row."""
        mask = f"its mask at left {self.left}, top {self.top}"
        try:
            lengths = msgspec.json.decode(f"[{self.lengths}]", type=list[int], strict=False)
        except msgspec.DecodeError:
            lengths = []
        if not lengths or min(lengths) < 0:
            raise Invalid(f"{mask} has {reprlib.repr(self.lengths)} where run lengths belong")
        covered = sum(lengths)
        for extra in (0, 1):  # Some exports leave the last row and column out of the box's size.
            if covered == (self.width + extra) * (self.height + extra) and covered:
                bounds = np.array(lengths[: len(lengths) & -2], np.int64).cumsum()
                return bounds, self.width + extra
        raise Invalid(
            f"{mask} has runs of {covered:,} pixels, which do not add up to its box of "
            f"{self.height} x {self.width}"
        )


class Png(Shape):
    """A bitmap whose pixels count if they are neither transparent nor black.

    corner: where its top left is; None if it has the image's size. is_black: black counts too.
    """

    content: bytes
    corner: tuple[int, int] | None = None
    is_black: bool = False

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        try:
            bitmap = self._bitmap(height, width)
        except Invalid:
            raise
        except DAMAGED_HEADER:
            raise Invalid("its mask is not a whole PNG") from None
        rows = np.flatnonzero(bitmap.any(axis=1))
        if not len(rows):
            return run_bounds.EMPTY
        (left, top), first = self.corner or (0, 0), rows.item(0)
        return run_bounds.from_bitmap(
            bitmap[first : rows[-1] + 1], left, top + first, height, width
        )

    def _bitmap(self, height: int, width: int) -> Any:
        """Returns bool (h, w)."""
        with open_picture(io.BytesIO(self.content), ["PNG"]) as picture:
            is_large = picture.height > 2 * height or picture.width > 2 * width
            if is_large or (self.corner is None and picture.size != (width, height)):
                raise Invalid(
                    f"its mask is {picture.height} x {picture.width}, but its image is "
                    f"{height} x {width}"
                )
            if not picture.has_transparency_data:
                if self.is_black:
                    raise Invalid("its bitmask has no transparency, which is what marks the object")
                pixels = np.asarray(picture)
                return pixels != 0 if pixels.ndim == 2 else pixels.any(axis=2)
            pixels = np.asarray(picture.convert("RGBA")).view("<u4")[..., 0]
        is_opaque = pixels >= 1 << 24
        return is_opaque if self.is_black else is_opaque & (pixels << 8 != 0)


class Brush(Shape):
    """Label Studio's. stream: see `kernels.codecs.brush_streams`."""

    stream: bytes

    def draw(self, rasteriser: str, height: int, width: int) -> Bounds:
        if (values := int.from_bytes(self.stream[:4])) != 4 * height * width:
            raise Invalid(
                f"its brush has {values // 4:,} pixels, but its {height} x {width} image has "
                f"{height * width:,}"
            )
        is_whole, bounds = alpha_runs(np.frombuffer(self.stream, np.uint8))
        if not is_whole:
            raise Invalid("its brush's rle ends early")
        return run_bounds.from_rows(bounds, width, 0, 0, height, width)


AnyShape = Polygon | Circle | Ellipse | RowRuns | Png | Brush


def read_points(points: Any) -> list[float]:
    """Read a list of pairs as x, y, x, y, ..."""
    try:
        return list(chain.from_iterable(msgspec.convert(points, _PAIRS, strict=False)))
    except (msgspec.ValidationError, OverflowError):
        shown = reprlib.repr(points)
        raise Invalid(f"its points {shown} are not pairs of finite numbers") from None


def read_coordinates(fields: Any, *names: str) -> list[float]:
    """Read the numbers of these names, each within the limit. fields: has a dict's `get`."""
    numbers = []
    for name in names:
        if (value := fields.get(name)) is None:
            raise Invalid(f"it has no {name}")
        numbers.append(read_number(value, name))
    return within_range(numbers)


def within_range(numbers: list[float]) -> list[float]:
    if not all(abs(number) <= limits.MAX_COORDINATE for number in numbers):
        raise Invalid(f"it has {OUT_OF_RANGE}")
    return numbers


def extent_of(numbers: Any) -> Extent:
    """numbers: x, y, x, y, ..."""
    xs, ys = numbers[::2], numbers[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def as_box(extent: Extent) -> tuple[float, float, float, float]:
    """x, y, width and height."""
    left, top, right, bottom = extent
    return left, top, right - left, bottom - top


def _cos_sin(degrees: float) -> tuple[float, float]:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
