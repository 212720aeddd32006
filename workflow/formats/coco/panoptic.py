"""COCO panoptic: each segment is an annotation, whose mask is in its image's PNG."""

from array import array
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np

from workflow.errors import InputError
from workflow.formats.coco.records import decode_entries, index_annotations
from workflow.formats.documents import VOID, Attachment, Document
from workflow.formats.values import as_list
from workflow.ids import Id, canonical
from workflow.io.files import InputFile
from workflow.io.threads import mapping

_VOID = msgspec.json.encode(
    {"id": 0, "category_id": VOID.name, "area": 0, "iscrowd": 0, "bbox": [0] * 4}
)
_UNUSED = 2**24


class _Entry(msgspec.Struct, gc=False):
    image_id: Id | None = None
    file_name: Any = None
    segments_info: list[msgspec.Raw] | None = None


def index_panoptic(file: InputFile, listed: bytes | msgspec.Raw, first: int = 0) -> Document:
    """A document of the segments in a panoptic file's annotations, and of each one's void.

    The PNGs of NAME.json are in the folder NAME. first: the number of entries before these.
    """
    entries = decode_entries(listed, _Entry, first)
    counts = [len(entry.segments_info or ()) for entry in entries]
    document, _ = index_annotations(
        b"[%s]"
        % b",".join([each for entry in entries for each in (*(entry.segments_info or ()), _VOID)])
    )
    rows, ids = document.annotations, iter(as_list(document.annotations["id"]))
    own_ids = [list(islice(ids, count + 1))[:-1] for count in counts]
    with mapping(is_remote=not file.is_local) as each:
        pngs = list(
            each(
                lambda at: _attach(file, first + at, entries[at], own_ids[at]), range(len(entries))
            )
        )
    positions = np.repeat(np.arange(len(entries)), np.add(counts, 1))
    # A file that lists the segment 0 has no void, so that annotation gets a value no pixel has.
    segments = [(*png.segments, _UNUSED if 0 in png.segments else 0) for png in pngs]
    rows["segment"] = list(chain.from_iterable(segments))
    rows["image_id"] = [entries[at].image_id for at in positions.tolist()]
    rows["position"], rows["attachment"] = first + positions, positions
    del rows["piece"]
    rows.pop("is_box", None)
    document.attachments, document.categories = pngs, [VOID]
    return document


def _attach(file: InputFile, position: int, entry: _Entry, ids: list[Any]) -> Attachment:
    folder, place = file.stem, f"{file.name}: annotations[{position}]"
    name = entry.file_name
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if entry.segments_info is None or {"", ".."} & set(parts):
        raise InputError(f"{place} needs segments_info, and a file_name within {folder}/.")
    segments = array("q", [_segment_id(place, value) for value in ids])
    if len(set(segments)) < len(segments):
        raise InputError(f"{place} lists a segment id twice. Give each segment its own.")
    try:
        return Attachment.of(png := file.beside(folder, *parts), png.read().data, segments)
    except InputError as error:
        raise InputError(
            f"{error} A panoptic file's PNGs belong in the folder {folder}/ beside it."
        ) from None


def _segment_id(place: str, value: Any) -> int:
    number = None if value is None else canonical(value)
    if not isinstance(number, int) or not 0 <= number < _UNUSED:
        raise InputError(f"{place} has the segment id {value!r}. Give R + 256 G + 65536 B.")
    return number
