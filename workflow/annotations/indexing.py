"""Some files to one table. Their images are only listed here; merging.py tells which are one."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.coco import FORMATS_REMEDY, read_columns, read_json
from workflow.annotations.columns import Columns, FromObjects, Values
from workflow.annotations.documents import Document, Image
from workflow.annotations.forms import FLAGS, read_floats
from workflow.annotations.image_sizes import check_declared_sizes
from workflow.annotations.source import Source
from workflow.annotations.table import (
    Annotations,
    AnnotationTable,
    Attachment,
    Category,
    ImageTable,
    Origin,
)
from workflow.annotations.voc import read_voc
from workflow.errors import InputError
from workflow.ids import Id, Positions, without_point
from workflow.io.compression import is_too_expanded, require_usual_expansion
from workflow.io.files import InputFile, explained
from workflow.kernels.ragged import offsets_of

Codes = Mapping[Any, int]

_LARGE = 4_000_000  # bytes, from which on columns are quicker than objects
_DIGIT = re.compile(rb"\d")
_NO_GEOMETRY = msgspec.Raw()


@dataclass(frozen=True)
class Indexed:
    """table: None if no file gave one. results: the files that need other files' images."""

    table: AnnotationTable | None
    results: list[InputFile]
    errors: list[str]


@dataclass(frozen=True)
class Listing:
    """A document, and the rows that its annotations' image and category ids stand for."""

    document: Document
    images: Codes
    categories: Codes


def read_document(source: Source) -> Document:
    if source.first_character == "<":
        return read_voc(source)
    if source.first_character in ("{", "["):
        return read_json(source)
    if not source.first_character:
        raise InputError(f"{source.name}: the file is empty. Export or download it again.")
    raise InputError(
        f"{source.name}: this is not an annotation file, since it is neither JSON nor XML. "
        f"{FORMATS_REMEDY}"
    )


def index_files(files: Sequence[InputFile], are_many: bool) -> Indexed:
    """are_many: the data set has other files, so a single image's geometry is left in its file."""
    listings, results, errors = [], [], []
    categories: dict[Category, int] = {}
    stored = expanded = 0
    for file in files:
        try:
            source = Source(file)
            stored, expanded = stored + source.stored_size, expanded + source.size
            with explained(file.name):  # Many small files must not add up to more than one may be.
                require_usual_expansion(stored, expanded)
            if source.first_character == "[" and are_many:
                results.append(file)
                continue
            is_large = len(files) == 1 and source.size > _LARGE and source.first_character == "{"
            document = read_columns(source) if is_large else None
            document = read_document(source) if document is None else document
            listings.append(_list(document, categories, are_many))
        except InputError as error:
            errors.append(str(error))
            if is_too_expanded(stored, expanded):
                break
    return Indexed(
        tabulate(listings, list(categories), are_many) if listings else None, results, errors
    )


def _list(document: Document, categories: dict[Category, int], are_many: bool) -> Listing:
    """New categories are added to `categories`."""
    source, images = document.source, document.images
    if images is None:
        raise InputError(
            f"{source.name}: this is a list of results, which says nothing of its images. Give the "
            "file that lists them as well, such as the instances or image-info file."
        )
    check_declared_sizes(source.name, images)
    names = [image.file_name for image in images]
    image_codes = _unique_positions(source.name, "images", [image.id for image in images], names)
    keys = [each.name if each.id is None else each.id for each in document.categories]
    _unique_positions(source.name, "categories", keys, [each.name for each in document.categories])
    rows = [categories.setdefault(each, len(categories)) for each in document.categories]
    if are_many and len(images) == 1 and not document.attachments and _has_geometry(document):
        document.attachments = [Attachment(source.file, source.digest, "json")]
        for position, entry in enumerate(document.annotations):
            document.links.extend((position, 0, position))
            entry.segmentation = _NO_GEOMETRY
    return Listing(document, image_codes, Positions(keys, rows))


def tabulate(
    listings: Sequence[Listing], categories: list[Category], are_many: bool
) -> AnnotationTable:
    documents = [listing.document for listing in listings]
    file = np.repeat(np.arange(len(documents), dtype=np.int32), list(map(len, documents)))
    columns: Columns = documents[0].columns or FromObjects(
        list(chain.from_iterable(document.annotations for document in documents))
    )
    invalid: dict[int, str] = {}

    def look_up(field: str, codes: Sequence[Codes], complaint: str) -> NDArray[np.int64]:
        values = columns.values(field)
        column = _coded(values, codes, file)
        for row in np.flatnonzero(column < 0).tolist():
            value = None if values is None else values[row]
            value = value.item() if isinstance(value, np.generic) else value
            missing = f"it has no {field}"
            invalid.setdefault(
                row, missing if value is None else f"its {field} {value!r} {complaint}"
            )
        return column

    def floats(field: str) -> NDArray[np.float32]:
        if (values := columns.values(field)) is None:
            return np.full(len(file), np.nan, np.float32)
        with np.errstate(over="ignore"):
            return (read_floats(values) if isinstance(values, list) else values).astype(np.float32)

    def from_each_file(column: NDArray, lengths: list[int]) -> NDArray:
        return np.where(column < 0, -1, column + offsets_of(lengths)[file]).astype(np.int32)

    image = look_up("image_id", [each.images for each in listings], "is not among the images")
    category = look_up(
        "category_id", [each.categories for each in listings], "is not among the categories"
    )
    crowd, crowd_alias, difficult = (
        look_up(field, [FLAGS], "is neither 0 nor 1") > 0
        for field in ("iscrowd", "is_crowd", "difficult")
    )
    links = np.concatenate([_links(document) for document in documents], axis=1)
    annotations = Annotations(
        origins=[
            Origin(each.source.name, are_many and len(each.images or ()) == 1) for each in documents
        ],
        file=file,
        positions=links[0],
        image=from_each_file(image, [len(each.images or ()) for each in documents]),
        category=category.astype(np.int32),
        attachment=from_each_file(links[1], [len(each.attachments) for each in documents]),
        segment=links[2],
        is_crowd=crowd | crowd_alias,
        is_difficult=difficult,
        areas=floats("area"),
        scores=floats("score"),
        ids=columns.texts("id"),
        boxes=columns.texts("bbox"),
        segmentations=columns.texts("segmentation"),
    )
    return AnnotationTable(
        files=[document.source.file for document in documents],
        digests=list(map(_digest, documents)),
        has_masks=list(map(_has_masks, documents)),
        size=sum(document.source.size for document in documents),
        images=_index_images([document.images or [] for document in documents]),
        categories=categories,
        annotations=annotations,
        attachments=[attachment for each in documents for attachment in each.attachments],
        invalid=invalid,
    )


def _coded(values: Values | None, codes: Sequence[Codes], file: NDArray[np.int32]) -> NDArray:
    """Each of A values by its file's codes, or by the only ones. file: (A,)."""
    if values is None:
        return np.full(len(file), codes[0][None])
    if isinstance(values, np.ndarray):
        low, high = int(values.min()), int(values.max())
        if high - low > 8 * len(values):
            distinct, which = np.unique(values, return_inverse=True)
            return _coded(distinct.tolist(), codes, file)[which]
        table = np.bincount(steps := values - low)  # several times quicker than sorting
        occurring = np.flatnonzero(table)
        table[occurring] = _coded((occurring + low).tolist(), codes, file)
        return table[steps]
    if len(codes) == 1:
        return np.fromiter(map(codes[0].__getitem__, values), np.int64, len(values))
    found = (codes[own][value] for own, value in zip(file.tolist(), values, strict=True))
    return np.fromiter(found, np.int64, len(values))


def _links(document: Document) -> NDArray[np.int32]:
    """(3, A): each annotation's position, attachment and segment."""
    if document.links:
        return np.frombuffer(document.links, np.int64).reshape(-1, 3).T.astype(np.int32)
    links = np.full((3, len(document)), -1, np.int32)
    links[0] = np.arange(len(document))
    return links


def _has_geometry(document: Document) -> bool:
    if document.columns:
        excerpts = document.columns.texts("segmentation")
        return any(_DIGIT.search(excerpts.content.data, *place) for place in excerpts.places)
    return any(_DIGIT.search(entry.segmentation) for entry in document.annotations)


def _has_masks(document: Document) -> bool:
    """An empty list of annotations says that all is background, which is a mask."""
    if not len(document):
        return document.is_annotated and document.source.first_character != "<"
    return bool(document.attachments) or _has_geometry(document)


def _digest(document: Document) -> str:
    """A VOC file's name is its image's id, so that counts too."""
    source = document.source
    others = [each.sha256 for each in document.attachments if each.kind != "json"]
    others += [source.file.base_name] if source.first_character == "<" else []
    return (
        hashlib.sha256("".join([source.digest, *others]).encode()).hexdigest()
        if others
        else source.digest
    )


def _unique_positions(file: str, what: str, ids: Sequence[Id], names: Sequence[Any]) -> Positions:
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


def _index_images(lists: list[list[Image]]) -> ImageTable:
    images, counts = list(chain(*lists)), list(map(len, lists))
    file = np.repeat(np.arange(len(lists)), counts)
    ids, names, heights, widths = (
        list(map(attrgetter(field), images)) for field in ("id", "file_name", "height", "width")
    )
    return ImageTable(
        list(map(without_point, ids)) if float in set(map(type, ids)) else ids,
        names if set(map(type, names)) == {str} else ["" if n is None else str(n) for n in names],
        np.array(heights, np.int64),
        np.array(widths, np.int64),
        file,
        np.arange(len(images)) - offsets_of(counts)[file],
        np.zeros(len(images), np.int64),
    )
