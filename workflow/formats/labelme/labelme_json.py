"""LabelMe's JSON, one file for each image. X-AnyLabeling writes it too."""

import base64
import math
import re
import reprlib
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from workflow.errors import InputError
from workflow.formats.documents import VOID, Document
from workflow.formats.heads import first_keys
from workflow.formats.labelme.labelme_images import add_image
from workflow.formats.shapes.drawings import Drawing, DrawnFormat, piece_of
from workflow.formats.shapes.geometry import (
    Circle,
    Extent,
    Png,
    Polygon,
    extent_of,
    read_points,
    within_range,
)
from workflow.formats.source import Source
from workflow.formats.values import Invalid
from workflow.problems import Kind

_OWN_KEYS = {b"shapes", b"imagePath", b"imageData"}
_COCO_KEYS = {b"images", b"annotations", b"categories", b"image"}
_VOID, _BACKGROUND = "__ignore__", "_background_"
_POLYGONS = (None, "polygon", "oriented_rectangle", "rotation", "quadrilateral")
_WITHOUT_AREA = ("line", "linestrip", "point", "points", "cuboid")
_NOT_ATTRIBUTES = {
    "label", "points", "shape_type", "mask", "score", "difficult", "line_color", "fill_color",
    "attributes",
}  # fmt: skip
_NUMBERED = re.compile(r"(.+)-\d+")
_EMPTY: tuple[Any, ...] = (None, "", [], {})

_Shape = Polygon | Circle | Png


class LabelMe(DrawnFormat):
    name = "labelme"
    title = "LabelMe JSON"
    suffixes = (".json",)
    applies_exif = True
    is_named_by_image = True

    def recognises(self, source: Source) -> bool:
        for key in first_keys(source.head) if source.head.startswith(b"{") else ():
            if key in _OWN_KEYS or key in _COCO_KEYS:
                return key in _OWN_KEYS
        return False

    def cut(self, source: Source) -> Document:
        try:
            content = source.decode(dict[str, Any])
            entries = msgspec.convert(content.pop("shapes", None), list[dict])
        except msgspec.ValidationError as error:
            raise InputError(
                f"{source.name}: this is not LabelMe's JSON, an object with a list of shapes "
                f"({error}). Correct it, or name its format with --format."
            ) from None
        document, is_old = Document(is_fully_annotated=True), _is_before_groups(content, entries)
        image = add_image(source, document, content)
        objects: dict[tuple[str, Hashable], list[tuple[int, _Shape]]] = {}
        backgrounds: list[tuple[int, _Shape]] = []
        others: list[tuple[int, str | None, dict[str, Any]]] = []
        for position, entry in enumerate(entries):
            label, group = entry.get("label"), entry.get("group_id")
            label = _class_name(label)
            group = (position,) if group is None else str(group)
            if is_old and entry.get("group_id") is None and (found := _NUMBERED.fullmatch(label)):
                label, group = found[1], label
            try:
                if (shape := _read_shape(entry)) is None:
                    others.append((position, label or None, {"left_out": Kind.NO_AREA}))
                elif not label:
                    raise Invalid("it has no label")
                elif label == _BACKGROUND:
                    backgrounds.append((position, shape))
                else:
                    objects.setdefault((label, group), []).append((position, shape))
            except Invalid as error:
                others.append((position, None, {"invalid": str(error)}))

        erasers = _Erasers(backgrounds, entries) if backgrounds else None
        for (label, _), shapes in objects.items():
            first, last = shapes[0][0], shapes[-1][0]
            columns = _columns([entries[position] for position, _ in shapes])
            if is_old and label != _class_name(entries[first]["label"]):
                columns["noted"] = Kind.NUMBERED_LABEL
            is_plain = len(shapes) == 1 and not erasers
            document.add_annotation(
                image, VOID.name if label == _VOID else label,
                piece=piece_of(shapes[0][1]) if is_plain else _drawing(shapes, erasers).piece(),
                position=first, z_order=last + 1, **columns,
            )  # fmt: skip
        document.name_categories()
        if any(label == _VOID for label, _ in objects):
            document.categories.append(VOID)
        for position, name, columns in others:
            document.add_annotation(image, name, position=position, **columns)
        return document


def _class_name(label: Any) -> str:
    """Labels are typed anew for each shape, so those that look alike are made equal."""
    return unicodedata.normalize("NFC", str(label).strip()) if type(label) in (str, int) else ""


def _is_before_groups(content: dict[str, Any], entries: list[dict]) -> bool:
    """Whether LabelMe wrote the file before version 4. X-AnyLabeling has those numbers too."""
    if "lineColor" in content:
        return True
    is_early = str(content.get("version")).startswith(("2.", "3."))
    return is_early and not any("difficult" in entry for entry in entries)


def _read_shape(entry: dict[str, Any]) -> _Shape | None:
    """None if it has no area."""
    if (kind := entry.get("shape_type")) in _WITHOUT_AREA:
        return None
    numbers = read_points(entry.get("points"))
    if kind in _POLYGONS:
        return Polygon.of(numbers) if len(numbers) >= 6 else None
    counts = {"rectangle": (2, 4), "circle": (2,), "mask": (1, 2)}
    if not isinstance(kind, str) or kind not in counts:
        why = (
            "whose points each tool defines differently" if kind == "ellipse" else "an unknown one"
        )
        raise Invalid(f"its shape_type is {reprlib.repr(kind)}, {why}. Draw it as a polygon")
    if len(numbers) == 2 and kind != "mask":  # Drawing it was begun, and no more.
        return None
    if len(numbers) // 2 not in counts[kind]:
        raise Invalid(f"its {kind} has {len(numbers) // 2} points, and should have 2")
    x, y, *rest = within_range(numbers)
    if kind == "rectangle":
        return Polygon.rectangle(extent_of(numbers))
    if kind == "circle":
        return Circle(x, y, math.sqrt((x - rest[0]) ** 2 + (y - rest[1]) ** 2))
    with suppress(TypeError, ValueError):
        return Png(base64.b64decode(entry.get("mask")), (round(x), round(y)))  # type: ignore[arg-type]
    raise Invalid("its mask is not a PNG in base64")


def _columns(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """What an object's shapes have besides their geometry. The first that has a field gives it."""
    attributes, columns = {}, {}
    for entry in reversed(entries):
        for key in entry.keys() - _NOT_ATTRIBUTES:
            if entry[key] not in _EMPTY:
                attributes[key] = entry[key]
        if isinstance(own := entry.get("attributes"), dict):
            attributes |= own
        if entry.get("score") is not None:
            columns["score"] = entry["score"]
        if difficult := entry.get("difficult"):
            columns["is_difficult"] = str(difficult)
    if attributes:
        columns["attributes"] = dict(sorted(attributes.items()))
    return columns


class _Erasers:
    """The shapes labelled as background, which cut holes in the shapes below them."""

    def __init__(self, shapes: list[tuple[int, _Shape]], entries: list[dict]) -> None:
        self._shapes, self._entries = shapes, entries
        self._positions = np.array([position for position, _ in shapes])
        self._extents = np.array([self._extent(*each) for each in shapes])

    def above(self, shapes: list[tuple[int, _Shape]]) -> list[tuple[int, _Shape]]:
        """Those that may cover some of these."""
        may_cover = np.zeros(len(self._shapes), np.bool_)
        starts, stops = self._extents[:, :2] - 2, self._extents[:, 2:] + 2
        for position, shape in shapes:
            extent = self._extent(position, shape)
            is_near = ((starts < extent[2:]) & (stops > extent[:2])).all(axis=1)
            may_cover |= is_near & (self._positions > position)
        return [self._shapes[row] for row in np.flatnonzero(may_cover).tolist()]

    def _extent(self, position: int, shape: _Shape) -> Extent:
        if isinstance(shape, Png):
            x, y, *corner = read_points(self._entries[position]["points"])
            right, bottom = corner or (math.inf, math.inf)
            return x, y, right, bottom
        return shape.extent()


def _drawing(shapes: list[tuple[int, _Shape]], erasers: _Erasers | None) -> Drawing:
    """shapes: one object's, each after its position."""
    cuts = dict(erasers.above(shapes)) if erasers else {}
    every = sorted((dict(shapes) | cuts).items())
    is_interrupted = shapes[-1][0] - shapes[0][0] >= len(shapes)
    return Drawing(
        [shape for _, shape in every],
        [row for row, (position, _) in enumerate(every) if position in cuts],
        [position + 1 for position, _ in every] if is_interrupted else [],
    )
