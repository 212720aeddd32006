"""The JSON objects of a COCO file, and their conversion to a document's columns.

Boxes and segmentations stay JSON text: a Python object for each number would be most of the job.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from workflow.formats.documents import Document, Rows
from workflow.formats.texts import Texts
from workflow.formats.values import FLAGS, Invalid, read_box
from workflow.ids import Id
from workflow.kernels.codecs.json_numbers import read_plain_lists
from workflow.schema import Level, input_columns

Scalar = bool | int | float | str | None
Size = int | float | str | None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | int | None = None
    height: Size = None
    width: Size = None
    coco_url: Any = None
    neg_category_ids: msgspec.Raw = msgspec.Raw()  # only LVIS has them


class _Annotation(msgspec.Struct, gc=False):
    id: Id | None = None
    image_id: Id | None = None
    category_id: Id | None = None
    bbox: msgspec.Raw = msgspec.Raw()
    segmentation: msgspec.Raw = msgspec.Raw()
    score: Any = None
    is_crowd: Scalar = None  # some tools' spelling of iscrowd
    segments_info: msgspec.Raw = msgspec.Raw()  # only a panoptic file has it


def _schema_fields(level: Level) -> dict[str, str]:
    """COCO's field for each of the schema's columns that has one."""
    return {name: each.coco for name, each in input_columns(level).items() if each.coco}


def _with_schema_fields(base: type[msgspec.Struct], level: Level) -> Any:
    columns = input_columns(level)
    is_flag = {name: each.dtype == "bool" and not each.shape for name, each in columns.items()}
    fields: list[Any] = [
        (field, Scalar if is_flag[name] else Any, None)
        for name, field in _schema_fields(level).items()
        if field not in base.__struct_fields__
    ]
    return msgspec.defstruct(base.__name__[1:], fields, bases=(base,), gc=False)


Image: Any = _with_schema_fields(_Image, Level.IMAGE)
Annotation: Any = _with_schema_fields(_Annotation, Level.OBJECT)


def document_of(images: Sequence[_Image], annotations: Sequence[_Annotation]) -> Document:
    """A document of these, without categories."""
    image_fields = {name: name for name in ("id", "file_name", "height", "width")}
    fields = {name: name for name in ("id", "image_id", "category_id", "score")}
    fields |= {"piece": "segmentation", "box": "bbox", "crowd_alias": "is_crowd"}
    document = Document(
        images=_rows(images, image_fields | _schema_fields(Level.IMAGE)),
        annotations=(rows := _rows(annotations, fields | _schema_fields(Level.OBJECT))),
    )
    if aliases := rows.pop("crowd_alias", None):
        pairs = zip(rows.get("is_crowd", aliases), aliases, strict=True)
        rows["is_crowd"] = [alias if FLAGS[flag] == 0 else flag for flag, alias in pairs]
    _read_boxes(Texts.join(rows.pop("box", [])), document)
    return document


def read_json_value(text: bytes) -> Any:
    """One box or segmentation; None if the text is empty."""
    try:
        return msgspec.json.decode(text) if text else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"its geometry cannot be read ({error})") from None


def _rows(entries: Sequence[msgspec.Struct], fields: dict[str, str]) -> Rows:
    """fields: the JSON field of each column. One that no entry has is left out."""
    rows = Rows()
    rows.count = len(entries)
    for name, field in fields.items():
        values = list(map(attrgetter(field), entries))
        if values and (values[0] is not None or values.count(None) < len(values)):
            rows[name] = values
    return rows


def _read_boxes(texts: Texts, document: Document) -> None:
    """Plain lists of four numbers are parsed in one call, and the others one by one."""
    numbers, lengths, lists = read_plain_lists(texts.content, texts.offsets, 4)
    boxes = np.full((len(texts), 4), np.nan)
    owners = np.repeat(np.arange(len(texts)), lists)
    is_box = (lengths == 4) & (lists[owners] == 1)
    boxes[owners[is_box]] = numbers[np.repeat(is_box, lengths)].reshape(-1, 4)
    for row in np.flatnonzero(np.isnan(boxes[:, 0]) & (np.diff(texts.offsets) > 1)).tolist():
        try:
            boxes[row] = read_box(read_json_value(texts.text(row)))
        except Invalid as error:
            document.invalid_boxes[row] = str(error)
    document.boxes.frombytes(boxes.tobytes())
