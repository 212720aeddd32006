"""Convert several files' documents to columns of numbers, all in one go."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.columns import Columns
from workflow.annotations.table import Annotations, AnnotationTable, ImageFields, ImageTable
from workflow.errors import InputError
from workflow.fields import NESTED, as_attributes, decode_fields, encode_fields, merge_fields
from workflow.formats.documents import Document, Rows
from workflow.formats.keypoints import most_keypoints, read_keypoints
from workflow.formats.texts import Excerpts, Texts
from workflow.formats.values import FLAGS, OUT_OF_RANGE, as_list, look_up, read_column, read_floats
from workflow.ids import without_point
from workflow.kernels.ragged import offsets_of
from workflow.problems import Kind
from workflow.schema import ATTRIBUTES, KEYPOINTS, METADATA, Level, input_columns

_IGNORE = re.compile(rb'"ignore"\s*:\s*"?\s*[1tTyY]')


@dataclass(frozen=True)
class Listing:
    """One file's document, or that of a part of it. file: its row among the job's.

    images, categories: the row that each of its ids stands for, or -1.
    first: the number of the file's annotations before these.
    """

    file: int
    name: str
    document: Document
    images: Mapping[Any, int]
    categories: Mapping[Any, int]
    first: int = 0


class _Stacked:
    """Several files' rows, end to end. file, positions: (R,), where each is from."""

    def __init__(self, parts: list[Rows]) -> None:
        self._parts, counts = parts, [part.count for part in parts]
        self.file = np.repeat(np.arange(len(parts), dtype=np.int32), counts)
        self.positions = np.arange(len(self.file)) - offsets_of(counts)[self.file]

    def has(self, name: str) -> bool:
        return any(name in part for part in self._parts)

    def values(self, name: str) -> Any:
        if len(self._parts) == 1 and name in self._parts[0]:
            return self._parts[0][name]
        lists = (
            as_list(part[name]) if name in part else [None] * part.count for part in self._parts
        )
        return list(chain.from_iterable(lists))

    def floats(self, name: str) -> NDArray[np.float64]:
        return read_floats(self.values(name)) if self.has(name) else np.full(len(self.file), np.nan)

    def integers(self, name: str, default: NDArray | int) -> NDArray[np.int32]:
        given = self.floats(name)
        return np.where(np.isnan(given), default, given).astype(np.int32)

    def given(self, name: str) -> dict[int, Any]:
        """A field that few rows have, by row."""
        values = self.values(name) if self.has(name) else ()
        return {row: value for row, value in enumerate(values) if value}

    def fields(self, name: str, under: str = "") -> Texts:
        """A field that holds dicts or their JSON, as texts. under: the key to put a dict under."""
        if not self.has(name):
            return Texts.empty(len(self.file))
        if isinstance(values := self.values(name), Excerpts):
            return values[:]
        return Texts.join(
            [
                encode_fields({under: each} if under and each else each)
                if isinstance(each, dict | None)
                else each
                for each in values
            ]
        )

    def columns(self, level: Level, invalid: dict[int, str]) -> dict[str, NDArray]:
        """The schema's input columns. What is wrong with a row is added to `invalid`."""
        columns = {}
        for name, column in input_columns(level).items():
            columns[name] = column.all_missing(len(self.file))
            if self.has(name):
                columns[name], complaints = read_column(column, self.values(name))
                invalid |= complaints | invalid
        return columns


def tabulate_annotations(listings: Sequence[Listing]) -> AnnotationTable:
    """Image rows count through all the documents. One document's pieces stay in its text."""
    documents = [listing.document for listing in listings]
    rows = _Stacked([document.annotations for document in documents])
    invalid, noted = rows.given("invalid"), rows.given("noted")

    def rows_of(field: str, kind: str) -> NDArray[np.int32]:
        codes, values = [getattr(listing, kind) for listing in listings], rows.values(field)
        if len(codes) == 1:
            column = look_up(values, codes[0])
        else:
            pairs = zip(rows.file.tolist(), values, strict=True)
            column = np.fromiter((codes[file][value] for file, value in pairs), np.int32)
        for row in np.flatnonzero(column < 0).tolist():
            [value] = as_list(values[row : row + 1])
            unknown = f"its {field} {value!r} is not among the {kind}"
            invalid.setdefault(row, f"it has no {field}" if value is None else unknown)
        return column

    def across_files(column: NDArray[np.int32], counts: list[int]) -> NDArray[np.int32]:
        return np.where(column < 0, -1, column + offsets_of(counts)[rows.file]).astype(np.int32)

    image, category = rows_of("image_id", "images"), rows_of("category_id", "categories")
    pieces = rows.values("piece")
    if not isinstance(pieces, Excerpts):
        pieces = Texts.join([piece or b"" for piece in pieces])
    boxes, invalid_boxes = _boxes(documents)
    keypoints, attributes = Texts.empty(len(boxes)), rows.fields("attributes", NESTED)
    if rows.has("keypoints"):
        are_predicted = ~np.isnan(rows.floats("scores"))
        keypoints, odd = read_keypoints(values := rows.values("keypoints"), are_predicted)
        if odd:
            kept = {row: encode_fields({"keypoints": values[row]}) for row in odd}
            attributes = attributes.replaced(
                {row: merge_fields([attributes.text(row), kept[row]]) for row in odd}
            )
            noted |= dict.fromkeys(odd, Kind.ODD_KEYPOINTS)
    columns = rows.columns(Level.OBJECT, invalid)
    columns["is_crowd"][_ignored(attributes)] = True  # It is kept, but is no target.
    z_order = np.zeros(len(boxes), np.float32)
    if rows.has("z_order"):
        z_order[:] = np.nan_to_num(rows.floats("z_order")).clip(-(2**31), 2**31)
    annotations = Annotations(
        file=_of_each(listings, "file")[rows.file],
        positions=rows.integers(
            "position", rows.positions + _of_each(listings, "first")[rows.file]
        ),
        image=across_files(image, [each.images.count for each in documents]),
        category=category,
        attachment=across_files(
            rows.integers("attachment", -1), [len(each.attachments) for each in documents]
        ),
        segment=rows.integers("segment", -1),
        z_order=z_order,
        is_box=rows.floats("is_box") > 0,
        boxes=boxes,
        ids=Texts.encode(as_list(rows.values("id"))),
        pieces=pieces,
        keypoints=keypoints,
        attributes=attributes,
        columns=columns,
    )
    attachments = [attachment for each in documents for attachment in each.attachments]
    return AnnotationTable(
        annotations, attachments, invalid, invalid_boxes, rows.given("left_out"), noted,
        _image_fields(listings),
    )  # fmt: skip


def _ignored(attributes: Texts) -> list[int]:
    """The rows that have an `ignore` flag set."""
    found = attributes.matching(_IGNORE)
    flags = (as_attributes(decode_fields(attributes.text(row))).get("ignore") for row in found)
    return [row for row, flag in zip(found, flags, strict=True) if FLAGS[str(flag)] == 1]


def filled_columns(table: AnnotationTable, images: Columns) -> dict[str, int]:
    """The optional columns that have values, by path. Keypoints have their number.

    images: the arrays of the images that were listed with the table, if any were.
    """
    annotations = table.annotations
    sizes = {
        KEYPOINTS: most_keypoints(annotations.keypoints),
        ATTRIBUTES: int(np.diff(annotations.attributes.places).any()),
        METADATA: int(len(table.metadata.images) > 0),
    }
    for level, arrays in (Level.OBJECT, annotations.columns), (Level.IMAGE, images):
        for name, column in input_columns(level).items():
            if column.is_optional and name in arrays:
                sizes[column.path] = int(not column.is_missing(arrays[name]).all())
    return {path: size for path, size in sizes.items() if size}


def _image_fields(listings: Sequence[Listing]) -> ImageFields:
    rows = _Stacked([listing.document.images for listing in listings])
    texts = rows.fields("metadata")
    images = np.flatnonzero(np.diff(texts.places))
    files = _of_each(listings, "file")[rows.file[images]]
    return ImageFields(images.astype(np.int32), files, texts[images])


def _of_each(listings: Sequence[Listing], field: str) -> NDArray[np.int32]:
    return np.array([getattr(each, field) for each in listings], np.int32)


def _boxes(documents: list[Document]) -> tuple[NDArray[np.float64], dict[int, str]]:
    """Returns (A, 4), NaN where a box is missing or of no use; and what is wrong, by row."""
    boxes = np.frombuffer(bytearray().join(each.boxes for each in documents)).reshape(-1, 4)
    starts = offsets_of([each.annotations.count for each in documents]).tolist()
    invalid = {
        start + row: complaint
        for start, document in zip(starts, documents, strict=False)
        for row, complaint in document.invalid_boxes.items()
    }
    x, y, width, height = boxes.T
    largest = np.maximum(np.maximum(abs(x), abs(y)), np.maximum(abs(width), abs(height)))
    is_far = (largest > limits.MAX_COORDINATE) & np.isfinite(largest)
    invalid |= dict.fromkeys(np.flatnonzero(is_far).tolist(), f"its bbox has {OUT_OF_RANGE}")
    # Tools write all zeros for "no box".
    boxes[~((largest > 0) & (largest <= limits.MAX_COORDINATE) & (width >= 0) & (height >= 0))] = (
        np.nan
    )
    return boxes, invalid


def tabulate_images(listings: Sequence[Listing]) -> ImageTable:
    rows = _Stacked([listing.document.images for listing in listings])
    ids, names, invalid = rows.values("id"), rows.values("file_name"), dict[int, str]()
    columns = rows.columns(Level.IMAGE, invalid)
    for row, complaint in invalid.items():
        file = listings[rows.file[row]].name
        raise InputError(f"{file}: image {ids[row]!r}: {complaint}. Correct it.")
    return ImageTable(
        list(map(without_point, ids)) if float in set(map(type, ids)) else ids,
        names if set(map(type, names)) == {str} else ["" if n is None else str(n) for n in names],
        np.array(rows.values("height"), np.int64),
        np.array(rows.values("width"), np.int64),
        _of_each(listings, "file")[rows.file],
        rows.positions.astype(np.int32),
        np.zeros(len(ids), np.int64),
        columns,
    )
