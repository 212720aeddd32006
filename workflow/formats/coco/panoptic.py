"""COCO panoptic: each segment is an annotation, whose mask is in its image's PNG."""

import posixpath
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from workflow.errors import InputError
from workflow.formats.coco.records import Annotation, document_of
from workflow.formats.documents import VOID, Attachment, Document
from workflow.ids import Id, canonical
from workflow.io.files import InputFile
from workflow.io.threads import mapping

_VOID_SEGMENT = 0


class _Entry(msgspec.Struct, gc=False):
    image_id: Id | None = None
    file_name: Any = None
    segments_info: list[Annotation] | None = None


class Panoptic(msgspec.Struct):
    annotations: list[_Entry]


def panoptic_document(file: InputFile, images: Sequence[Any], entries: list[_Entry]) -> Document:
    """The PNGs of NAME.json are in the folder NAME. Each one's void is an annotation too."""
    with mapping(is_remote=not file.is_local) as each:
        pngs = list(each(lambda pair: _attach(file, *pair), enumerate(entries)))
    annotations, positions, segments = [], [], []
    for position, (entry, png) in enumerate(zip(entries, pngs, strict=True)):
        listed = list(entry.segments_info or ())
        segments += png.segments
        if _VOID_SEGMENT not in png.segments:
            listed.append(Annotation(category_id=VOID.name))
            segments.append(_VOID_SEGMENT)
        for annotation in listed:
            annotation.image_id = entry.image_id
        annotations += listed
        positions += [position] * len(listed)
    document = document_of(images, annotations)
    document.annotations.update(position=positions, attachment=positions, segment=segments)
    document.attachments, document.categories = pngs, [VOID]
    return document


def _attach(file: InputFile, position: int, entry: _Entry) -> Attachment:
    folder, place = posixpath.splitext(file.base_name)[0], f"{file.name}: annotations[{position}]"
    name = entry.file_name
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if entry.segments_info is None or {"", ".."} & set(parts):
        raise InputError(f"{place} needs segments_info, and a file_name within {folder}/.")
    ids = array("q", [_segment_id(place, segment.id) for segment in entry.segments_info])
    if len(set(ids)) < len(ids):
        raise InputError(f"{place} lists a segment id twice. Give each segment its own.")
    try:
        return Attachment.png(file.beside(folder, *parts), ids)
    except InputError as error:
        raise InputError(
            f"{error} A panoptic file's PNGs belong in the folder {folder}/ beside it."
        ) from None


def _segment_id(place: str, value: Any) -> int:
    number = None if value is None else canonical(value)
    if not isinstance(number, int) or not 0 <= number < 2**24:
        raise InputError(f"{place} has the segment id {value!r}. Give R + 256 G + 65536 B.")
    return number
