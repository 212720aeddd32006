"""Read one shape's element, and join the shapes of a group into one object."""

import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec

from workflow.formats.shapes.drawings import Drawing, piece_of
from workflow.formats.shapes.geometry import (
    Ellipse,
    Extent,
    Polygon,
    RowRuns,
    as_box,
    extent_of,
    read_coordinates,
)
from workflow.formats.values import Invalid, read_number
from workflow.formats.xml_trees import Element

_WITHOUT_AREA = {"polyline", "points", "skeleton", "cuboid"}
_decode_numbers = msgspec.json.Decoder(list[float]).decode


class Box(msgspec.Struct, gc=False):
    corners: Extent
    degrees: float

    def polygon(self) -> Polygon:
        return Polygon.rectangle(self.corners, self.degrees)

    def extent(self) -> Extent:
        return self.polygon().extent()

    def area(self) -> float:
        _, _, width, height = as_box(self.corners)
        return width * height


Area = Box | Polygon | Ellipse | RowRuns


def read_shape(element: Element) -> Area | None:
    """None if it has no area. Raises Invalid."""
    tag = element.tag
    if tag == "polygon":
        numbers = _read_points(element)
        return Polygon.of(numbers) if len(numbers) >= 6 else None
    if tag == "box":
        corners = extent_of(read_coordinates(element, "xtl", "ytl", "xbr", "ybr"))
        return Box(corners, _degrees(element))
    if tag == "mask":
        left, top, width, height = map(
            int, read_coordinates(element, "left", "top", "width", "height")
        )
        return RowRuns(element.get("rle", ""), left, top, max(width, 0), max(height, 0))
    if tag == "ellipse":
        x, y, across, down = read_coordinates(element, "cx", "cy", "rx", "ry")
        return Ellipse(x, y, abs(across), abs(down), _degrees(element))
    if tag not in _WITHOUT_AREA:
        raise Invalid("it is not one of CVAT's shapes")
    return None


def read_keypoints(skeleton: Element, names: Sequence[str]) -> list[float]:
    """x, y and visibility for each of its points, in the order of `names` if there are any."""
    points = {}
    for point in skeleton.iterchildren("points"):
        visibility = 0 if point.get("outside") == "1" else 1 if point.get("occluded") == "1" else 2
        x, y, *_ = _read_points(point) or (0, 0)
        points[point.get("label")] = x, y, visibility
    return [number for name in names or points for number in points.get(name, (0, 0, 0))]


def geometry_of(shapes: Sequence[Area], z_orders: Sequence[float] = ()) -> dict[str, Any]:
    """The arguments of `add_annotation` for one object. Its boxes are no part of its mask."""
    if len(shapes) == 1:
        if not isinstance(only := shapes[0], Box):
            return {"piece": piece_of(only)}
        if only.degrees:
            return {"piece": piece_of(only.polygon()), "is_box": True}
        return {"box": as_box(only.corners)}
    pairs = zip(z_orders, shapes, strict=True)
    masks = sorted(
        ((z, each) for z, each in pairs if not isinstance(each, Box)), key=lambda p: p[0]
    )
    geometry: dict[str, Any] = {}
    if len(masks) < len(shapes):
        geometry["box"] = as_box(extent_of([n for each in shapes for n in each.extent()]))
    if masks:
        own = [z for z, _ in masks] if masks[0][0] < masks[-1][0] else []
        geometry["piece"] = Drawing([each for _, each in masks], z_orders=own).piece()
        geometry["z_order"] = masks[-1][0]
    return geometry


def _degrees(element: Element) -> float:
    return read_coordinates(element, "rotation")[0] % 360 if element.get("rotation") else 0


def _read_points(element: Element) -> list[float]:
    """Read `x,y;x,y` as x, y, x, y."""
    text = element.get("points", "").strip("; ")
    listed = text.replace(";", ",")
    try:
        numbers = _decode_numbers(f"[{listed}]")
    except msgspec.DecodeError:  # JSON has fewer ways to write a number.
        numbers = [read_number(number, "polygon") for number in listed.split(",")]
    if text and len(numbers) != 2 * text.count(";") + 2:
        raise Invalid(f"its points {reprlib.repr(text)} are not x,y;x,y")
    return numbers
