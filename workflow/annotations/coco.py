"""Index a COCO instances file, without parsing its geometry."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.forms import FLAGS
from workflow.annotations.source import Source
from workflow.annotations.table import Annotations, AnnotationTable, Category, ImageTable
from workflow.annotations.texts import Texts
from workflow.errors import InputError
from workflow.ids import Id, Positions, without_point

_Scalar = bool | int | float | str | None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | int | None = None
    height: int | float | str | None = None
    width: int | float | str | None = None


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: Id | None = None


class _Annotation(msgspec.Struct, gc=False):
    id: Id | None = None
    image_id: Id | None = None
    category_id: Id | None = None
    bbox: msgspec.Raw = msgspec.Raw()
    segmentation: msgspec.Raw = msgspec.Raw()
    area: Any = None
    iscrowd: _Scalar = None
    is_crowd: _Scalar = None
    difficult: _Scalar = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def index_coco(source: Source) -> AnnotationTable:
    """This uses the source up: its buffer ends up holding the segmentations alone."""
    try:
        document = source.decode(_Document)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source.name}: not in COCO's instances format: {error}. Give a JSON object with "
            "lists of images, annotations and categories."
        ) from None
    images = _index_images(source.name, document.images)
    categories = _index_categories(source.name, document.categories)
    entries = document.annotations
    invalid: dict[int, str] = {}

    def gather(field: str) -> list[Any]:
        return list(map(attrgetter(field), entries))

    def look_up(field: str, codes: Mapping[Any, int], complaint: str) -> NDArray[np.int64]:
        values = gather(field)
        if values and values.count(values[0]) == len(values):  # as most optional fields are
            column = np.full(len(values), codes[values[0]])
        else:
            column = np.fromiter(map(codes.__getitem__, values), np.int64, len(values))
        for position in np.flatnonzero(column < 0).tolist():
            value = values[position]
            invalid.setdefault(
                position,
                f"it has no {field}" if value is None else f"its {field} {value!r} {complaint}",
            )
        return column

    image_rows = _unique_positions(source.name, "images", images.ids, images.file_names)
    category_rows = Positions([category.id for category in categories])
    image = look_up("image_id", image_rows, "is not among the file's images")
    category = look_up("category_id", category_rows, "is not among the file's categories")
    crowd, crowd_alias, difficult = (
        look_up(field, FLAGS, "is neither 0 nor 1") > 0
        for field in ("iscrowd", "is_crowd", "difficult")
    )
    with np.errstate(over="ignore"):
        areas = _floats(gather("area")).astype(np.float32)
    ids, boxes = Texts.encode(gather("id")), Texts.join(gather("bbox"))
    segmentations = Texts.join(gather("segmentation"), into=source.surrender())
    annotations = Annotations(
        np.arange(len(entries)), image, category, crowd | crowd_alias, difficult, areas, ids, boxes,
        segmentations,
    )  # fmt: skip
    return AnnotationTable(images, categories, annotations, invalid)


def _floats(values: Iterable[Any]) -> NDArray[np.float64]:
    """NaN for each value that is not a number, or a number in text."""

    def convert(value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            return np.nan

    listed = list(values)
    try:
        return np.fromiter(listed, np.float64, len(listed))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(convert, listed), np.float64, len(listed))


def _unique_positions(file: str, what: str, ids: Sequence[Id], names: Sequence[str]) -> Positions:
    positions = Positions(ids)
    if len(positions) < len(ids):
        first = next(row for row, value in enumerate(ids) if positions[value] != row)
        other = positions[ids[first]]
        raise InputError(
            f"{file}: id {ids[first]!r} is given to two {what}, {names[first]!r} ({what}[{first}]) "
            f"and {names[other]!r} ({what}[{other}]), so annotations could mean either. "
            "Give each its own id."
        )
    return positions


def _index_images(file: str, images: list[_Image]) -> ImageTable:
    if not images:
        raise InputError(f"{file}: the list of images is empty. Export the images with the file.")
    heights = _floats(map(attrgetter("height"), images))
    widths = _floats(map(attrgetter("width"), images))
    sides = np.stack([heights, widths])
    for wrong, complaint in (
        (
            ~((sides >= 1) & (sides == np.floor(sides))).all(axis=0),
            "Give its size in whole pixels.",
        ),
        (
            (sides > limits.MAX_SIDE).any(axis=0)
            | (sides.clip(0, limits.MAX_SIDE).prod(axis=0) > limits.MAX_PIXELS),
            f"The limits are {limits.MAX_SIDE:,} pixels a side and {limits.MAX_PIXELS:,} in all. "
            "Correct the size, or cut the image into tiles.",
        ),
    ):
        if wrong.any():
            row = int(wrong.argmax())
            image = images[row]
            raise InputError(
                f"{file}: image {image.id!r} (images[{row}], {image.file_name!r}) has height "
                f"{image.height!r} and width {image.width!r}. {complaint}"
            )
    return ImageTable(
        [without_point(image.id) for image in images],
        ["" if image.file_name is None else str(image.file_name) for image in images],
        heights.astype(np.int64),
        widths.astype(np.int64),
    )


def _index_categories(file: str, listed: list[_Category]) -> list[Category]:
    # Files that were merged by concatenation repeat whole entries, which is harmless.
    categories = list(
        dict.fromkeys(
            Category(without_point(entry.id), str(entry.id if entry.name is None else entry.name))
            for entry in listed
        )
    )
    _unique_positions(
        file,
        "categories",
        [category.id for category in categories],
        [category.name for category in categories],
    )
    return categories
