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

from workflow.annotations.coco import FORMATS_REMEDY, read_json
from workflow.annotations.documents import Document, Image
from workflow.annotations.forms import FLAGS, read_floats
from workflow.annotations.image_sizes import check_declared_sizes
from workflow.annotations.locations import InputFile
from workflow.annotations.source import Source
from workflow.annotations.table import (
    Annotations,
    AnnotationTable,
    Attachment,
    Category,
    ImageTable,
    Origin,
)
from workflow.annotations.texts import Texts
from workflow.annotations.voc import read_voc
from workflow.errors import InputError
from workflow.ids import Id, Positions, without_point
from workflow.kernels.ragged import offsets_of

Codes = Mapping[Any, int]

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
    for file in files:
        try:
            source = Source(file)
            if source.first_character == "[" and are_many:
                results.append(file)
                continue
            listings.append(_list(read_document(source), categories, are_many))
        except InputError as error:
            errors.append(str(error))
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
    """This uses a lone source up: its buffer ends up holding the segmentations alone."""
    documents = [listing.document for listing in listings]
    counts = [len(document.annotations) for document in documents]
    file = np.repeat(np.arange(len(documents), dtype=np.int32), counts)
    entries = list(chain.from_iterable(document.annotations for document in documents))
    invalid: dict[int, str] = {}

    def gather(field: str) -> list[Any]:
        return list(map(attrgetter(field), entries))

    def look_up(field: str, codes: Sequence[Codes], complaint: str) -> NDArray[np.int64]:
        values = gather(field)
        if values and len(codes) == 1 and values.count(values[0]) == len(values):  # as is usual
            column = np.full(len(values), codes[0][values[0]])
        elif len(codes) == 1:
            column = np.fromiter(map(codes[0].__getitem__, values), np.int64, len(values))
        else:
            found = (codes[own][value] for own, value in zip(file.tolist(), values, strict=True))
            column = np.fromiter(found, np.int64, len(values))
        for row in np.flatnonzero(column < 0).tolist():
            value = values[row]
            missing = f"it has no {field}"
            invalid.setdefault(
                row, missing if value is None else f"its {field} {value!r} {complaint}"
            )
        return column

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
    with np.errstate(over="ignore"):
        areas, scores = (
            read_floats(gather(field)).astype(np.float32) for field in ("area", "score")
        )
    has_masks = list(map(_has_masks, documents))
    ids, boxes = Texts.encode(gather("id")), Texts.join(gather("bbox"))
    buffer = None if are_many else documents[0].source.surrender()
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
        areas=areas,
        scores=scores,
        ids=ids,
        boxes=boxes,
        segmentations=Texts.join(gather("segmentation"), into=buffer),
    )
    return AnnotationTable(
        files=[document.source.file for document in documents],
        digests=list(map(_digest, documents)),
        has_masks=has_masks,
        size=sum(document.source.size for document in documents),
        images=_index_images([document.images or [] for document in documents]),
        categories=categories,
        annotations=annotations,
        attachments=[attachment for each in documents for attachment in each.attachments],
        invalid=invalid,
    )


def _links(document: Document) -> NDArray[np.int32]:
    """(3, A): each annotation's position, attachment and segment."""
    if document.links:
        return np.frombuffer(document.links, np.int64).reshape(-1, 3).T.astype(np.int32)
    links = np.full((3, len(document.annotations)), -1, np.int32)
    links[0] = np.arange(len(document.annotations))
    return links


def _has_geometry(document: Document) -> bool:
    return any(_DIGIT.search(entry.segmentation) for entry in document.annotations)


def _has_masks(document: Document) -> bool:
    """An empty list of annotations says that all is background, which is a mask."""
    if not document.annotations:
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
    return ImageTable(
        [without_point(image.id) for image in images],
        ["" if image.file_name is None else str(image.file_name) for image in images],
        np.array([image.height for image in images], np.int64),
        np.array([image.width for image in images], np.int64),
        file,
        np.arange(len(images)) - offsets_of(counts)[file],
        np.zeros(len(images), np.int64),
    )
