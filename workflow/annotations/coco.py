"""COCO's JSON and its relatives, told apart by their content. Geometry stays unparsed."""

import posixpath
from array import array
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from workflow.annotations.columns import FromText
from workflow.annotations.documents import Annotation, Document, Image, Scalar
from workflow.annotations.forms import FLAGS
from workflow.annotations.source import Source
from workflow.annotations.stuff import role_in_coco
from workflow.annotations.table import VOID, Attachment, Category, Role
from workflow.errors import InputError
from workflow.ids import Id, canonical, without_point
from workflow.io.threads import mapping
from workflow.kernels.codecs.json_members import Irregular

FORMATS_REMEDY = "Give COCO, LVIS, panoptic or SA-1B JSON, or Pascal VOC XML."


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: Id | None = None
    isthing: Scalar = None


class _OnlyImage(msgspec.Struct):
    image_id: Id
    file_name: str | None = None
    height: int | float | str | None = None
    width: int | float | str | None = None


class _PanopticEntry(msgspec.Struct, gc=False):
    image_id: Id | None = None
    file_name: Any = None
    segments_info: list[Annotation] | None = None


class _Panoptic(msgspec.Struct):
    annotations: list[_PanopticEntry]


class _Json(msgspec.Struct):
    images: list[Image] | None = None
    image: _OnlyImage | None = None
    annotations: list[Annotation] | None = None
    categories: list[_Category] | None = None


class _Outline(_Json):
    annotations: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


def read_columns(source: Source) -> Document | None:
    """The quick way for a large file of several images; None where `read_json` is needed."""
    with suppress(Irregular, msgspec.DecodeError, InputError):
        content = source.decode(_Outline)
        names = [_category(each).name for each in content.categories or []]
        if (
            content.image is None
            and len(content.images or ()) > 1
            and 0 < len(names) == len(set(names))
            and memoryview(content.annotations)[:1] == b"["
            and (columns := FromText(content.annotations))
        ):
            document = Document(source, _images(content), [], _categories(content.categories, []))
            document.columns = columns
            return document
    return None


def read_json(source: Source) -> Document:
    content = _decode(source, _Json | list[Annotation])
    if isinstance(content, list):
        if content and all(entry.image_id is None for entry in content):
            raise InputError(f"{source.name}: this is a list, but not of results. {FORMATS_REMEDY}")
        return Document(source, None, content, [])
    entries = content.annotations or []
    if content.image is not None and content.annotations is not None:
        return _from_sa1b(source, content.image, entries)
    if not content.images or (entries and not content.categories):
        raise InputError(f"{source.name}: {_what_it_is(source)}")
    categories = _categories(content.categories or [], entries)
    document = Document(
        source, _images(content), entries, categories, content.annotations is not None
    )
    if entries and entries[0].segments_info:
        _unfold_panoptic(document, _decode(source, _Panoptic).annotations)
    return document


def _images(content: _Json) -> list[Image]:
    images = content.images or []
    if len(set(map(attrgetter("id"), images))) < len(images):
        # Files that were merged by concatenation repeat whole entries, which is harmless.
        images = list({msgspec.structs.astuple(i)[:4]: i for i in images}.values())
    for image in images:
        # LVIS has no file names, or stale ones, and mixes COCO's folders.
        if isinstance(image.coco_url, str) and (not image.file_name or image.neg_category_ids):
            image.file_name = "/".join(image.coco_url.split("/")[-2:]) or image.file_name
    return images


def _decode(source: Source, schema: Any) -> Any:
    try:
        return source.decode(schema)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source.name}: not in a format of annotations: {error}. {FORMATS_REMEDY}"
        ) from None


def _what_it_is(source: Source) -> str:
    """Of an object that lacks images or categories."""
    keys = source.decode(dict[str, msgspec.Raw])
    entries = msgspec.json.decode(keys.get("annotations", b"null"), type=list[msgspec.Raw] | None)
    if entries and "caption" in msgspec.json.decode(entries[0], type=dict[str, msgspec.Raw]):
        return "this is a captions file, which has no objects. Give the instances file."
    if "images" in keys or "annotations" in keys:
        missing = "categories" if source.decode(_Json).images else "images"
        return f"its list of {missing} is missing or empty. Export the {missing} with the file."
    shown = ", ".join(map(repr, list(keys)[:6])) or "nothing"
    return f"this is not an annotation file: it has {shown}, but no images. {FORMATS_REMEDY}"


def _categories(listed: list[_Category], entries: list[Annotation]) -> list[Category]:
    categories = list(dict.fromkeys(map(_category, listed)))
    if len({category.name for category in categories}) == len(categories):
        return categories
    used = {canonical(id_) for id_ in {entry.category_id for entry in entries} if id_ is not None}
    seen: Counter[str] = Counter()
    numbered = {}
    for category in sorted(categories, key=lambda each: canonical(each.id or 0) not in used):
        numbered[category] = msgspec.structs.replace(category, repeat=seen[category.name])
        seen[category.name] += 1
    return [numbered[category] for category in categories]


def _category(entry: _Category) -> Category:
    name = str(without_point(entry.id) if entry.name is None else entry.name)
    role = role_in_coco(canonical(entry.id), name)
    if entry.isthing not in (None, "") and role != Role.COVER:
        role = Role.THING if FLAGS[entry.isthing] else Role.STUFF
    return Category(without_point(entry.id), name, role)


def _from_sa1b(source: Source, image: _OnlyImage, entries: list[Annotation]) -> Document:
    for entry in entries:
        entry.image_id, entry.category_id = image.image_id, 1
    images = [Image(image.image_id, image.file_name, image.height, image.width)]
    return Document(source, images, entries, [Category(1, "object")])


def _unfold_panoptic(document: Document, entries: list[_PanopticEntry]) -> None:
    """Make each segment an annotation, the void too. The PNGs of NAME.json are in NAME/."""
    file = document.source.file
    folder = posixpath.splitext(file.base_name)[0]
    document.annotations = []

    def attach(position: int) -> Attachment:
        name, segments = entries[position].file_name, entries[position].segments_info
        place = f"{file.name}: annotations[{position}]"
        parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
        if segments is None or {"", ".."} & set(parts):
            raise InputError(f"{place} needs segments_info, and a file_name within {folder}/.")
        png = file.beside(folder, *parts)
        ids = array("q", [_segment_id(place, segment.id) for segment in segments])
        if len(set(ids)) < len(ids):
            raise InputError(f"{place} lists a segment id twice. Give each segment its own.")
        try:
            return Attachment.of(png, "panoptic", ids)
        except InputError as error:
            raise InputError(
                f"{error} A panoptic file's PNGs belong in the folder {folder}/ beside it."
            ) from None

    document.categories.append(VOID)
    with mapping(is_remote=not file.is_local) as each:
        document.attachments = list(each(attach, range(len(entries))))
    for position, (entry, png) in enumerate(zip(entries, document.attachments, strict=True)):
        for segment, number in zip(entry.segments_info or [], png.segments, strict=True):
            segment.image_id = entry.image_id
            document.annotations.append(segment)
            document.links.extend((position, position, number))
        if 0 not in png.segments:
            document.annotations.append(Annotation(image_id=entry.image_id, category_id=VOID.name))
            document.links.extend((position, position, 0))


def _segment_id(place: str, value: Any) -> int:
    number = None if value is None else canonical(value)
    if not isinstance(number, int) or not 0 <= number < 2**24:
        raise InputError(f"{place} has the segment id {value!r}. Give R + 256 G + 65536 B.")
    return number
