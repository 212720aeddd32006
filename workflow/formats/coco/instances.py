"""COCO's instances and results files. Its other kinds of file are told apart by their content."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from workflow.errors import InputError
from workflow.formats.coco.panoptic import index_panoptic
from workflow.formats.coco.records import (
    Image,
    Scalar,
    Size,
    image_rows,
    index_annotations,
)
from workflow.formats.coco.segmentation_text import read_segmentation
from workflow.formats.coco.stuff import role_in_coco
from workflow.formats.documents import Category, Document, Role
from workflow.formats.protocol import Format
from workflow.formats.source import Source, encoding_error
from workflow.formats.texts import Texts
from workflow.formats.values import FLAGS
from workflow.ids import Id, canonical, without_point
from workflow.kernels.codecs.json_numbers import read_plain_lists
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of

_REMEDY = "Give COCO, LVIS, panoptic or SA-1B JSON, or a file of another known format."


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
    images: list[Image] | None = None
    image: _Sa1bImage | None = None
    annotations: msgspec.Raw = msgspec.Raw(b"null")
    categories: list[_Category] | None = None


class Coco(Format):
    """A piece is an annotation's `segmentation`, as JSON text."""

    title = "COCO, LVIS, panoptic or SA-1B JSON"
    suffixes = (".json",)
    long_list = "annotations"

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"{")

    def cut(self, source: Source) -> Document:
        with _explained(source):
            content = source.decode(_File)
            is_annotated = memoryview(content.annotations)[:1] != b"n"
            document, is_panoptic = index_annotations(
                content.annotations if is_annotated else b"[]"
            )
            count = document.annotations.count
            if content.image is not None and is_annotated:
                document.add_image(*msgspec.structs.astuple(content.image))
                image_ids = [content.image.image_id] * count
                document.annotations.update(image_id=image_ids, category_id=[1] * count)
                document.categories = [Category(1, "object")]
            elif not content.images or (count and not content.categories):
                raise InputError(f"{source.name}: {_what_it_is(source)}")
            else:
                if is_panoptic:
                    document = index_panoptic(source.file, content.annotations)
                document.images = image_rows(_distinct_images(content.images))
                document.categories[:0] = dict.fromkeys(map(_category, content.categories or ()))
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
    except UnicodeDecodeError as error:
        raise encoding_error(source.name, error) from None


def _what_it_is(source: Source) -> str:
    """Explain why an object that lacks images or categories cannot be used."""
    keys = source.decode(dict[str, msgspec.Raw])
    entries = msgspec.json.decode(keys.get("annotations", b"null"), type=list[msgspec.Raw] | None)
    if entries and "caption" in msgspec.json.decode(entries[0], type=dict[str, msgspec.Raw]):
        return "this is a captions file, which has no objects. Give the instances file."
    if "images" in keys or "annotations" in keys:
        missing = "categories" if source.decode(_File).images else "images"
        return f"its list of {missing} is missing or empty. Export the {missing} with the file."
    shown = ", ".join(map(repr, list(keys)[:6])) or "nothing"
    return f"this is not an annotation file: it has {shown}, but no images. {_REMEDY}"


def _distinct_images(images: list[Image]) -> list[Image]:
    if len(set(map(attrgetter("id"), images))) < len(images):
        # Files that were merged by concatenation repeat whole entries, which is harmless.
        images = list({(i.id, i.file_name, i.height, i.width): i for i in images}.values())
    for image in images:
        # LVIS has no file names, or stale ones, and mixes COCO's folders.
        if isinstance(image.coco_url, str) and (not image.file_name or image.neg_category_ids):
            image.file_name = "/".join(image.coco_url.split("/")[-2:]) or image.file_name
    return images


def _category(entry: _Category) -> Category:
    name = str(without_point(entry.id) if entry.name is None else entry.name)
    role = role_in_coco(canonical(entry.id), name)
    if entry.isthing not in (None, "") and role != Role.COVER:
        role = Role.THING if FLAGS[entry.isthing] else Role.STUFF
    return Category(without_point(entry.id), name, role)
