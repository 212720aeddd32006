"""Read the <object>s of a VOC file, with what tools add: polygons, rotation and attributes."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec

from workflow.fields import NESTED, encode_fields
from workflow.formats.documents import Document
from workflow.formats.shapes.geometry import Polygon, as_box, read_coordinates
from workflow.formats.values import NO_BOX, Invalid, read_number, rotated_corners
from workflow.formats.xml_trees import Element
from workflow.problems import Kind

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CORNERS_OF = itemgetter(*_CORNERS)
_COLUMNS = {"iscrowd": "is_crowd", "score": "scores"}
_SHAPES = ("robndbox", "polygon", "segmentation")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d{1,17})?", re.ASCII)
_BETWEEN_NUMBERS = re.compile(r"[\s,;()\[\]]+")


class VocObject(msgspec.Struct, gc=False):
    """Its fields are the arguments of `Document.add_annotation`. attributes: as JSON.

    rare: the arguments that few objects have, by name.
    """

    name: str | None = None
    box: Sequence[float] = NO_BOX
    piece: bytes = b""
    attributes: bytes = b""
    is_difficult: str | None = None
    rare: dict[str, Any] = {}


def read_objects(elements: list[Element]) -> list[VocObject]:
    """VOC counts pixels from 1 and includes the last, but a file with a 0 counts from 0."""
    objects, is_from_zero = list(map(_read_object, elements)), False
    upright = [each for each in objects if "is_box" not in each.rare]
    for each in upright:
        if (0 <= each.box[0] < 1 or 0 <= each.box[1] < 1) and any(each.box):
            each.rare["noted"], is_from_zero = Kind.ZERO_BASED, True
    # Only CVAT and Datumaro write a rotation, and they count from 0.
    if not is_from_zero and not any(b'"rotation":' in each.attributes for each in objects):
        for each in upright:
            x, y, width, height = each.box
            each.box = x - 1, y - 1, width + 1, height + 1
    return objects


def add_objects(document: Document, image_id: str, objects: list[VocObject]) -> None:
    """Add them a column at a time, which takes a fifth of `add_annotation`'s time."""
    rows = document.annotations
    rows.count, rows["image_id"] = len(objects), [image_id] * len(objects)
    rows["category_id"] = [each.name for each in objects]
    rows["piece"] = [each.piece for each in objects]
    rows["attributes"] = [each.attributes for each in objects]
    rows["is_difficult"] = [each.is_difficult for each in objects]
    for name in {name for each in objects for name in each.rare}:
        rows[name] = [each.rare.get(name) for each in objects]
    document.boxes.extend([number for each in objects for number in each.box])


def text_of(element: Element | None) -> str | None:
    return None if element is None else (element.text or "").strip() or None


def as_fields(elements: Iterable[Element]) -> dict[str, Any]:
    """The elements' values, by tag."""
    return _by_name((each.tag, _content_of(each)) for each in elements)


def _content_of(element: Element) -> Any:
    """Its text or, if it has children, a tuple of their tags and contents."""
    if not len(element):
        return element.text
    return tuple([(child.tag, _content_of(child)) for child in element])


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """pairs: each a name and what `_content_of` gives. Those that share a name make a list."""
    lists: dict[str, list[Any]] = {}
    for name, content in pairs:
        value = _by_name(content) if type(content) is tuple else _as_value(content or "")
        lists.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in lists.items()}


@lru_cache(1024)
def _read_attributes(pairs: tuple[tuple[str, Any], ...]) -> tuple[bytes, Any]:
    """Returns them as JSON, and the rotation among them. Most objects have the same ones."""
    fields = _by_name(pairs)
    return encode_fields({NESTED: fields}), fields.get("rotation")


def _as_value(text: str) -> Any:
    """A number or a truth value, if the text is one as Python would write it."""
    if number := _NUMBER.fullmatch(text := text.strip()):
        return float(text) if number[2] else int(text)
    return {"True": True, "true": True, "False": False, "false": False}.get(text, text)


def _read_object(element: Element) -> VocObject:
    read, bndbox, shapes, pairs = VocObject(), None, [], []
    for child in element:
        if (tag := child.tag) == "name":
            read.name = read.name or (child.text or "").strip() or None
        elif tag == "bndbox":
            bndbox = child if bndbox is None else bndbox
        elif tag == "difficult":
            read.is_difficult = child.text
        elif tag in _COLUMNS:
            read.rare[_COLUMNS[tag]] = child.text
        elif tag in _SHAPES:
            shapes.append(child)
        elif tag == "attributes" and len(child):  # CVAT gives each a <name> and a <value>.
            pairs += [
                (name, each.findtext("value"))
                if (name := each.findtext("name"))
                else (each.tag, _content_of(each))
                for each in child
            ]
        else:
            pairs.append((tag, _content_of(child)))
    read.attributes, rotation = _read_attributes(tuple(pairs)) if pairs else (b"", None)
    try:
        read.box = NO_BOX if bndbox is None else _read_box(bndbox)
        if shapes or rotation:
            _add_shapes(read, shapes, rotation)
    except Invalid as error:
        read.rare["invalid"] = str(error)
    return read


def _read_box(element: Element) -> Sequence[float]:
    """Returns xmin, ymin, and the distances from those to xmax and ymax."""
    texts: dict[str, Any] = {child.tag: child.text for child in element}
    try:
        left, top, right, bottom = map(float, _CORNERS_OF(texts))
    except (KeyError, TypeError, ValueError):
        named = (read_number(texts.get(each) or f"no {each}", "bbox") for each in _CORNERS)
        left, top, right, bottom = named
    return left, top, right - left, bottom - top


def _add_shapes(read: VocObject, shapes: list[Element], rotation: Any) -> None:
    """Polygons are its mask. Without any, its piece may be a rotated box."""
    robndbox = next((each for each in shapes if each.tag == "robndbox"), None)
    polygons = [_read_polygon(each) for each in shapes if each.tag != "robndbox"]
    if (rotated := _rotated_box(robndbox, read.box, rotation)) is not None:
        read.box, read.rare["is_box"] = as_box(rotated.extent()), not any(polygons)
        polygons = polygons if any(polygons) else [rotated.vertices().ravel().tolist()]
    if any(polygons):
        read.piece = msgspec.json.encode(polygons)


def _rotated_box(robndbox: Element | None, box: Sequence[float], rotation: Any) -> Polygon | None:
    """roLabelImg's angle is in radians, and CVAT's rotation in degrees. Both turn clockwise."""
    if robndbox is not None:
        texts = {child.tag: child.text for child in robndbox}
        if "cx" not in texts and len(corners := _read_polygon(robndbox)) == 8:
            return Polygon.of(corners)
        x, y, width, height, angle = read_coordinates(texts, "cx", "cy", "w", "h", "angle")
        degrees = math.degrees(angle)
    elif rotation and box is not NO_BOX:
        [degrees] = read_coordinates({"rotation": rotation}, "rotation")
        left, top, width, height = box
        x, y = left + width / 2, top + height / 2
    else:
        return None
    return Polygon.of(rotated_corners(x - width / 2, y - height / 2, width, height, degrees))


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
