"""Read a COCO file's lists of images and of annotations into a document's columns.

A Python object for each annotation would be most of the cost of indexing. So a kernel finds each
field's values in the text, and they are parsed a column at a time.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.formats.coco.rotated_boxes import rotate_boxes
from workflow.formats.documents import Document, Rows
from workflow.formats.texts import Excerpts
from workflow.formats.values import FLAGS, Invalid, Values, as_list, read_box
from workflow.ids import Id
from workflow.kernels.codecs.json_members import UnusualList, find_members
from workflow.kernels.codecs.json_numbers import read_boxes, read_numbers
from workflow.schema import Level, input_columns

Scalar = bool | int | float | str | None
Size = int | float | str | None


def _schema_fields(level: Level) -> dict[str, tuple[str, Any]]:
    """For each of the schema's columns that COCO has: its field there, and that field's type."""
    return {
        name: (each.coco, Scalar if each.dtype == "bool" and not each.shape else Any)
        for name, each in input_columns(level).items()
        if each.coco
    }


_IMAGE_FIELDS = {
    "file_name": ("file_name", str | int | None),
    "height": ("height", Size),
    "width": ("width", Size),
    **_schema_fields(Level.IMAGE),
}
_FIELDS = {
    **{name: (name, Id | None) for name in ("id", "image_id", "category_id")},
    "crowd_alias": ("is_crowd", Scalar),
    "keypoints": ("keypoints", Any),
    **_schema_fields(Level.OBJECT),
}
_KEYS = (*(key for key, _ in _FIELDS.values()), "bbox", "segmentation", "segments_info")
_BOX, _SEGMENTATION, _SEGMENTS, _REST = range(-4, 0)

_Image: Any = msgspec.defstruct(
    "_Image", [("id", Id), *((key, kind, None) for key, kind in _IMAGE_FIELDS.values())], gc=False
)
_IMAGE_KEYS = (*_Image.__struct_fields__, "coco_url", "neg_category_ids")


class _Block(NamedTuple):
    """B annotations. values: for each of _FIELDS, or None.

    places, rest: (B, 2), of the segmentations and of the fields that have no column.
    """

    values: list[Values | None]
    boxes: NDArray[np.float64]
    invalid_boxes: dict[int, str]
    places: NDArray[np.int64]
    rest: NDArray[np.int64]
    has_segments: bool


def image_rows(listed: bytes | msgspec.Raw) -> Rows:
    """listed: JSON that msgspec has found valid. A value of the wrong type raises its error."""
    images = decode_entries(listed, _Image, 0, member="images")
    if not images:
        return Rows()
    text, rest, blocks = _members(
        listed, _IMAGE_KEYS, len(_IMAGE_KEYS) - 2, 0, lambda _, __, places: places[-3:]
    )
    urls, negatives, others = np.concatenate(blocks, axis=1)
    # LVIS has no file names, or stale ones, and mixes COCO's folders.
    names = list(map(attrgetter("file_name"), images))
    if not all(names) or negatives.any():
        is_unnamed = ~np.fromiter(names, np.bool_, len(images)) | (negatives[:, 1] > 0)
        named = np.flatnonzero(is_unnamed & (text[urls[:, 0]] == ord('"')))
        given = msgspec.json.decode(Excerpts(text, urls)[named].as_list())
        for row, url in zip(named.tolist(), given, strict=True):
            images[row].file_name = "/".join(url.split("/")[-2:]) or images[row].file_name
    if len(set(map(attrgetter("id"), images))) < len(images):
        # Files that were merged by concatenation repeat whole entries, which is harmless.
        kept = {(i.id, i.file_name, i.height, i.width): row for row, i in enumerate(images)}
        images, others = [images[row] for row in kept.values()], others[list(kept.values())]
    keys = {"id": "id"} | {name: key for name, (key, _) in _IMAGE_FIELDS.items()}
    rows = Rows({name: list(map(attrgetter(key), images)) for name, key in keys.items()})
    rows.count, rows["metadata"] = len(images), Excerpts(rest, others)
    return rows


def other_fields(listed: bytes | msgspec.Raw, keys: tuple[str, ...]) -> list[bytes]:
    """Each object of a JSON list without these keys, as from `encode_fields`."""
    _, rest, blocks = _members(listed, keys, len(keys), 0, lambda _, __, places: places[-1])
    return [bytes(each) for places in blocks for each in Excerpts(rest, places)]


def as_entries(member: msgspec.Raw) -> bytes | msgspec.Raw:
    """A file's list of entries. Some tools write an object instead, with the ids as its keys."""
    start = memoryview(member)[:1]
    if start == b"{":
        return b"[%s]" % b",".join(
            msgspec.json.decode(member, type=dict[str, msgspec.Raw]).values()
        )
    return b"[]" if start == b"n" else member


def index_annotations(listed: bytes | msgspec.Raw, first: int = 0) -> tuple[Document, bool]:
    """A document of just these annotations, and whether they are panoptic entries.

    listed: JSON that msgspec has found valid. A value of the wrong type raises its error.
    first: the number of annotations before these, for that error.
    """
    text, rest, blocks = _members(listed, _KEYS, len(_KEYS), first, _read_block)
    document = Document()
    rows = document.annotations
    for block in blocks:
        document.boxes.frombytes(block.boxes.data.cast("B"))
        document.invalid_boxes |= {rows.count + k: why for k, why in block.invalid_boxes.items()}
        rows.count += len(block.boxes)
    for number, name in enumerate(_FIELDS):
        parts: list[Any] = [block.values[number] for block in blocks]
        if parts and all(isinstance(part, np.ndarray) for part in parts):
            rows[name] = np.concatenate(parts)
        elif any(part is not None for part in parts):
            lists = (
                [None] * len(b.boxes) if p is None else p
                for p, b in zip(parts, blocks, strict=True)
            )
            rows[name] = list(chain.from_iterable(map(as_list, lists)))
    if (aliases := rows.pop("crowd_alias", None)) is not None:
        pairs = zip(as_list(rows.get("is_crowd", aliases)), as_list(aliases), strict=True)
        rows["is_crowd"] = [alias if FLAGS[flag] == 0 else flag for flag, alias in pairs]
    if blocks:
        rows["piece"] = Excerpts(text, np.concatenate([block.places for block in blocks]))
    if any(block.rest.any() for block in blocks):
        rows["attributes"] = Excerpts(rest, np.concatenate([block.rest for block in blocks]))
        rotate_boxes(document)
    return document, bool(blocks) and blocks[0].has_segments


def read_json_value(text: bytes) -> Any:
    """Decode one box or segmentation."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"its geometry cannot be read ({error})") from None


def _members(
    listed: Any, keys: tuple[str, ...], taken: int, first: int, read: Callable[..., Any]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8], list[Any]]:
    """Run `find_members`. Returns its text, its `rest`, and `read(text, first, places)` of each
    block, where `first` is the number of entries before that block.
    """

    def scan(listed: Any, has_plain_keys: bool) -> tuple[NDArray, NDArray, list[Any]]:
        text, rest = np.frombuffer(listed, np.uint8), np.empty(len(listed), np.uint8)
        if text[0] != ord("["):
            raise UnusualList
        text.flags.writeable = False  # One compiled form of each kernel then serves.
        found = find_members(text, keys, has_plain_keys, taken, rest)
        return text, rest, [read(text, first + done, places) for done, places in found]

    try:
        return scan(listed, has_plain_keys=False)
    except UnusualList:  # Decoding refuses what is no object, and encoding undoes needless escapes.
        objects = decode_entries(listed, dict[str, msgspec.Raw], first)
        return scan(msgspec.json.encode(objects), has_plain_keys=True)


def _read_block(text: NDArray[np.uint8], first: int, places: NDArray[np.int64]) -> _Block:
    """first: the first annotation's number. places: from `find_members`, for _KEYS."""
    values: list[Values | None] = []
    for (key, kind), own, numbers in zip(
        _FIELDS.values(), places, read_numbers(text, places[:_BOX]), strict=False
    ):
        if numbers is None or (numbers.dtype.kind == "f" and kind is not Any):  # An id is exact.
            listed = b",".join([each or b"null" for each in Excerpts(text, own)])
            values.append(decode_entries(b"[%s]" % listed, kind, first, f".{key}"))
        else:
            values.append(numbers if len(numbers) else None)
    boxes, invalid = read_boxes(text, places[_BOX]), {}
    for row in np.isnan(boxes[:, 0]).nonzero()[0].tolist():
        start, stop = places[_BOX, row].tolist()
        try:
            boxes[row] = read_box(read_json_value(text[start:stop].tobytes() or b"null"))
        except Invalid as error:
            invalid[row] = str(error)
    pieces, rest = places[_SEGMENTATION].copy(), places[_REST].copy()
    return _Block(values, boxes, invalid, pieces, rest, places[_SEGMENTS, 0, 1] > 0)


def decode_entries(
    listed: Any, kind: Any, first: int, path: str = "", member: str = "annotations"
) -> list[Any]:
    """Decode a list with an item for each entry of `member` from `first` on. path: of an item."""
    try:
        return msgspec.json.decode(listed, type=list[kind])
    except msgspec.ValidationError as error:
        cause, _, item = str(error).partition(" - at `$[")
        number, _, within = item.rstrip("`").partition("]")
        place = f"[{first + int(number)}]{path}{within}" if item else ""
        raise msgspec.ValidationError(f"{cause} - at `{member}{place}`") from None
