"""Read the geometry of one of Label Studio's regions, which is in per cent of its image."""

import base64
import reprlib
from contextlib import suppress
from itertools import pairwise
from typing import Any

from workflow.formats.shapes.geometry import (
    AnyShape,
    Brush,
    Extent,
    Png,
    Polygon,
    extent_of,
    read_coordinates,
    read_points,
)
from workflow.formats.values import Invalid

Value = dict[str, Any]  # of a result

# The key that tells each kind of region, in the order in which to look for them.
KINDS = ("points", "rle", "imageDataURL", "radiusX", "height", "vertices", "sequence", "x")


def kind_of(value: Value) -> str | None:
    """None if it is no region of an image."""
    for key in KINDS:
        if key in value:
            return key
    return None


def has_area(kind: str, value: Value) -> bool:
    if kind == "vertices" and not value.get("closed"):
        return False
    if kind in ("points", "vertices"):
        return not isinstance(value[kind], list) or len(value[kind]) >= 3
    return kind != "x"


def read_rectangle(value: Value, height: float, width: float) -> Extent:
    """Before its rotation, in pixels."""
    x, y, across, down = read_coordinates(value, "x", "y", "width", "height")
    corners = [x * width, y * height, (x + across) * width, (y + down) * height]
    return extent_of([number / 100 for number in corners])


def read_shape(value: Value, height: float, width: float) -> AnyShape:
    """value: of a region that has an area. A rectangle gives its corners. Raises Invalid."""
    kind = kind_of(value)
    if kind in ("points", "vertices"):
        numbers = read_points(value["points"]) if kind == "points" else _read_vertices(value[kind])
        numbers[::2] = [x * width / 100 for x in numbers[::2]]
        numbers[1::2] = [y * height / 100 for y in numbers[1::2]]
        return Polygon.of(numbers)
    if kind == "rle":
        with suppress(TypeError, ValueError):
            if isinstance(value["rle"], list):
                return Brush(bytes(value["rle"]))
        raise Invalid(f"its rle {reprlib.repr(value['rle'])} is not a list of bytes")
    if kind == "imageDataURL":
        with suppress(ValueError):
            return Png(base64.b64decode(str(value[kind]).rpartition(",")[2]), is_black=True)
        raise Invalid("its imageDataURL is not a PNG in base64")
    if kind == "sequence":
        raise Invalid("it is a track in a video, and only images are read")
    x, y = read_coordinates(value, "x", "y")
    x, y = x * width / 100, y * height / 100
    [degrees] = read_coordinates(value, "rotation") if value.get("rotation") else [0]
    if kind == "height":
        return Polygon.rectangle(read_rectangle(value, height, width), degrees, complex(x, y))
    across, down = read_coordinates(value, "radiusX", "radiusY")
    return Polygon.ellipse(x, y, across * width / 100, down * height / 100, degrees)


def _read_vertices(vertices: Any) -> list[float]:
    """Of a closed vector."""
    if not isinstance(vertices, list) or not all(isinstance(each, dict) for each in vertices):
        raise Invalid(f"its vertices {reprlib.repr(vertices)} are not points")
    if any(each.get("isBezier") for each in vertices):
        raise Invalid("its vector has Bezier curves, which are not read")
    for before, each in pairwise(vertices):
        if each.get("prevPointId") not in (None, before.get("id")):
            raise Invalid("its vector's points are not listed along one path")
    return [number for each in vertices for number in read_coordinates(each, "x", "y")]
