"""COCO's instances and results files. Its other kinds of file are told apart by their content."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from workflow.errors import InputError
from workflow.formats.coco.panoptic import index_panoptic
from workflow.formats.coco.records import (
    Scalar,
    Size,
    as_entries,
    decode_entries,
    image_rows,
    index_annotations,
    other_fields,
)
from workflow.formats.coco.segmentation_text import read_segmentation
from workflow.formats.coco.stuff import role_in_coco
from workflow.formats.documents import Category, Document, Role
from workflow.formats.image_places import find_images
from workflow.formats.protocol import Format
from workflow.formats.source import Source, encoding_error
from workflow.formats.texts import Texts
from workflow.formats.values import FLAGS
from workflow.ids import Id, canonical, without_point
from workflow.kernels.codecs.json_numbers import read_plain_lists
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of

_ROBOFLOWS_FILE = "_annotations.coco.json"  # Its images are beside it.
_REMEDY = "Give COCO, LVIS, panoptic or SA-1B JSON, or name another format with --format."


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: Id | None = None
    isthing: Scalar = None


class _Sa1bImage(msgspec.Struct):
    image_id: Id
    file_name: str | None = None
    height: Size = None
    width: Size = None


class _Keys(msgspec.Struct):
    segments_info: msgspec.Raw = msgspec.Raw()


class _File(msgspec.Struct):
    images: msgspec.Raw = msgspec.Raw(b"null")
    image: msgspec.Raw = msgspec.Raw(b"null")
    annotations: msgspec.Raw = msgspec.Raw(b"null")
    categories: msgspec.Raw = msgspec.Raw(b"null")


class Coco(Format):
    """A piece is an annotation's `segmentation`, as JSON text."""

    name = "coco"
    title = "COCO, LVIS, panoptic or SA-1B JSON"
    suffixes = (".json",)
    states_boxes = True
    long_list = "annotations"

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"{")

    def cut(self, source: Source) -> Document:
        with _explained(source):
            content = source.decode(_File)
            is_annotated = memoryview(content.annotations)[:1] != b"n"
            images = image_rows(as_entries(content.images))
            categories = _categories(as_entries(content.categories))
            document, is_panoptic = index_annotations(listed := as_entries(content.annotations))
            count = document.annotations.count
            image = msgspec.json.decode(content.image, type=_Sa1bImage | None)
            if image is not None and is_annotated:
                [rest] = other_fields(b"[%s]" % bytes(content.image), image.__struct_fields__)
                document.add_image(*msgspec.structs.astuple(image), metadata=rest)
                image_ids = [image.image_id] * count
                document.annotations.update(image_id=image_ids, category_id=[1] * count)
                document.categories = [Category(1, "object")]
            elif not images.count or (count and not categories):
                raise InputError(f"{source.name}: {_what_it_is(source, images.count > 0)}")
            else:
                if is_panoptic:
                    document = index_panoptic(source.file, listed)
                document.images, document.categories[:0] = images, categories
        if source.file.base_name == _ROBOFLOWS_FILE and not source.context.images:
            find_images(source, document, [])
        document.is_fully_annotated = is_annotated
        return document

    def cut_entries(self, source: Source, first: int, sample: bytes) -> Document:
        with _explained(source):
            listed = source.decode(msgspec.Raw)
            document, _ = index_annotations(listed, first)
            keys = Source(source.file, np.frombuffer(sample, np.uint8)).decode(list[_Keys])
            if self.lists_images and keys[0].segments_info:
                return index_panoptic(source.file, listed, first)
        return document

    def read(self, piece: bytes, height: int, width: int) -> Any:
        return read_segmentation(piece)

    def read_polygons(self, pieces: Texts) -> Polygons:
        numbers, lengths, rings = read_plain_lists(pieces.content, pieces.offsets, 6)
        return Polygons(numbers.reshape(-1, 2), offsets_of(lengths // 2), offsets_of(rings))


class CocoResults(Coco):
    """A model's predictions: a list of annotations, without images or categories."""

    title = "COCO results"
    lists_images = False
    long_list = ""

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"[")

    def cut(self, source: Source) -> Document:
        with _explained(source):
            document, _ = index_annotations(source.decode(msgspec.Raw))
        if document.annotations.count and "image_id" not in document.annotations:
            raise InputError(f"{source.name}: this is a list, but not of results. {_REMEDY}")
        document.is_fully_annotated = True
        return document


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source.name}: not in a format of annotations: {error}. {_REMEDY}"
        ) from None
    except (UnicodeDecodeError, msgspec.DecodeError) as error:  # The syntax has been checked.
        raise encoding_error(source.name, error) from None


def _what_it_is(source: Source, has_images: bool) -> str:
    """Explain why an object that lacks images or categories cannot be used."""
    keys = source.decode(dict[str, msgspec.Raw])
    listed = as_entries(keys.get("annotations", msgspec.Raw(b"null")))
    entries = msgspec.json.decode(listed, type=list[msgspec.Raw])
    if entries and "caption" in msgspec.json.decode(entries[0], type=dict[str, msgspec.Raw]):
        return "this is a captions file, which has no objects. Give the instances file."
    if "images" in keys or ("annotations" in keys and "data" not in keys):  # Label Studio has data.
        missing = "categories" if has_images else "images"
        return f"its list of {missing} is missing or empty. Export the {missing} with the file."
    shown = ", ".join(map(repr, list(keys)[:6])) or "nothing"
    return f"this is not an annotation file: it has {shown}, but no images. {_REMEDY}"


def _categories(listed: bytes | msgspec.Raw) -> list[Category]:
    """Files that were merged by concatenation repeat entries. Each is taken once."""
    decode_entries(listed, _Category, 0, member="categories")  # for its error
    distinct: dict[tuple, Category] = {}
    for text in msgspec.json.decode(listed, type=list[msgspec.Raw]):
        each = _category(bytes(text))
        distinct.setdefault((each.id, each.name, each.role), each)
    return list(distinct.values())


@lru_cache(4096)  # Files of one image each repeat their categories.
def _category(text: bytes) -> Category:
    entry = msgspec.json.decode(text, type=_Category)
    [fields] = other_fields(b"[%s]" % text, _Category.__struct_fields__)
    name = str(without_point(entry.id) if entry.name is None else entry.name)
    role = role_in_coco(canonical(entry.id), name)
    if entry.isthing not in (None, "") and role != Role.COVER:
        role = Role.THING if FLAGS[entry.isthing] else Role.STUFF
    return Category(without_point(entry.id), name, role, fields=fields)
