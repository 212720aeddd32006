"""Read the <object>s of a VOC file, with what tools add: polygons, rotation and attributes."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from workflow.formats.shapes.geometry import Polygon, as_box, read_coordinates
from workflow.formats.values import Invalid, read_number
from workflow.formats.xml_trees import Element
from workflow.problems import Kind

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {"difficult": "is_difficult", "iscrowd": "is_crowd", "score": "score"}
_SHAPES = ("polygon", "segmentation")
_OWN = {"name", "bndbox", "robndbox", "attributes", *_SHAPES, *_COLUMNS}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d{1,17})?", re.ASCII)
_BETWEEN_NUMBERS = re.compile(r"[\s,;()\[\]]+")


@dataclass(slots=True)
class VocObject:
    """The arguments of `Document.add_annotation`. box: x, y, width and height."""

    name: str | None
    box: list[float] | None = None
    piece: bytes = b""
    columns: dict[str, Any] = field(default_factory=dict)


def read_objects(root: Element) -> list[VocObject]:
    """VOC counts pixels from 1 and includes the last, but a file with a 0 counts from 0."""
    objects = list(map(_read_object, root.iterchildren("object")))
    # Only CVAT and Datumaro write a rotation, and they count from 0.
    is_from_zero = any("rotation" in each.columns["attributes"] for each in objects)
    boxes = [(each.box, each.columns) for each in objects if each.box]
    boxes = [(box, columns) for box, columns in boxes if not columns.get("is_box")]
    for box, columns in boxes:
        if (0 <= box[0] < 1 or 0 <= box[1] < 1) and any(box):
            columns["noted"], is_from_zero = Kind.ZERO_BASED, True
    for box, _ in [] if is_from_zero else boxes:
        box[:] = box[0] - 1, box[1] - 1, box[2] + 1, box[3] + 1
    return objects


def text_of(element: Element | None) -> str | None:
    return None if element is None else (element.text or "").strip() or None


def other_fields(element: Element, known: Container[str] = ()) -> dict[str, Any]:
    """The children that are not `known`, by tag. Those that share one make a list."""
    fields: dict[str, Any] = {}
    for child in element:
        if (tag := child.tag) in known:
            continue
        value = other_fields(child) if len(child) else _as_value(child.text or "")
        if tag not in fields:
            fields[tag] = value
        elif type(fields[tag]) is list:
            fields[tag].append(value)
        else:
            fields[tag] = [fields[tag], value]
    return fields


@lru_cache(1024)
def _as_value(text: str) -> Any:
    """A number or a truth value, if the text is one as Python would write it."""
    if number := _NUMBER.fullmatch(text := text.strip()):
        return float(text) if number[2] else int(text)
    return {"True": True, "true": True, "False": False, "false": False}.get(text, text)


def _read_object(element: Element) -> VocObject:
    parts = {child.tag: child for child in element.iterchildren(reversed=True)}
    attributes = other_fields(element, _OWN)
    for pair in parts.get("attributes", ()):
        if name := pair.findtext("name"):
            attributes[name] = _as_value(pair.findtext("value") or "")
        else:
            attributes[pair.tag] = other_fields(pair) if len(pair) else _as_value(pair.text or "")
    columns: dict[str, Any] = {"attributes": attributes}
    columns |= {name: text_of(parts[tag]) for tag, name in _COLUMNS.items() if tag in parts}
    read = VocObject(text_of(parts.get("name")), columns=columns)
    try:
        if "bndbox" in parts:
            read.box = _read_box(parts["bndbox"])
        if (rotated := _rotated_box(parts.get("robndbox"), read)) is not None:
            read.box, read.piece = as_box(rotated.extent()), _as_piece([rotated.vertices().ravel()])
            columns["is_box"] = True
        if not parts.keys().isdisjoint(_SHAPES):
            polygons = [_read_polygon(each) for each in element.iterchildren(*_SHAPES)]
            if any(polygons):
                read.piece, columns["is_box"] = _as_piece(polygons), False
    except Invalid as error:
        columns["invalid"] = str(error)
    return read


def _as_piece(polygons: list[Any]) -> bytes:
    return msgspec.json.encode(polygons, enc_hook=lambda array: array.tolist())


def _read_box(element: Element) -> list[float]:
    """Returns xmin, ymin, and the distances from those to xmax and ymax."""
    texts = {child.tag: child.text for child in element}
    left, top, right, bottom = [
        read_number(texts.get(corner) or f"no {corner}", "bbox") for corner in _CORNERS
    ]
    return [left, top, right - left, bottom - top]


def _rotated_box(robndbox: Element | None, read: VocObject) -> Polygon | None:
    """roLabelImg's angle is in radians, and CVAT's rotation in degrees. Both turn clockwise."""
    if robndbox is not None:
        texts = {child.tag: child.text for child in robndbox}
        if "cx" not in texts and len(corners := _read_polygon(robndbox)) == 8:
            return Polygon.of(corners)
        x, y, width, height, angle = read_coordinates(texts, "cx", "cy", "w", "h", "angle")
        degrees = math.degrees(angle)
    elif read.box and (rotation := read.columns["attributes"].get("rotation")):
        [degrees], (left, top, width, height) = (
            read_coordinates({"rotation": rotation}, "rotation"),
            read.box,
        )
        x, y = left + width / 2, top + height / 2
    else:
        return None
    extent = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Polygon.rectangle(extent, degrees, (x, y))


def _read_polygon(element: Element) -> list[float]:
    """Read x, y, x, y, ... from tags that begin with x and y, at any depth; or else from text."""
    axes: dict[str, list[str | None]] = {"x": [], "y": []}
    for each in element.iterdescendants():
        if (axis := axes.get(each.tag[0])) is not None:
            axis.append(each.text)
    texts: list[Any] = [None] * (2 * len(axes["x"]))
    if len(axes["x"]) != len(axes["y"]):
        raise Invalid(f"its polygon has {len(axes['x'])} x, but {len(axes['y'])} y")
    texts[::2], texts[1::2] = axes.values()
    texts = texts or list(
        filter(None, _BETWEEN_NUMBERS.split(" ".join(map(str, element.itertext()))))
    )
    try:
        return list(map(float, texts))
    except (TypeError, ValueError):
        return [read_number(text or "", "polygon") for text in texts]
