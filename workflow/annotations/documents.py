"""One file's entries in COCO's terms, which is what the reader of each format gives."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from workflow.annotations.source import Source
from workflow.annotations.table import Attachment, Category
from workflow.ids import Id

if TYPE_CHECKING:
    from workflow.annotations.columns import FromText

Scalar = bool | int | float | str | None


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | int | None = None
    height: int | float | str | None = None
    width: int | float | str | None = None
    coco_url: Any = None
    neg_category_ids: msgspec.Raw = msgspec.Raw()  # only LVIS has them


class Annotation(msgspec.Struct, gc=False):
    id: Id | None = None
    image_id: Id | None = None
    category_id: Id | None = None
    bbox: msgspec.Raw = msgspec.Raw()
    segmentation: msgspec.Raw = msgspec.Raw()
    area: Any = None
    score: Any = None
    iscrowd: Scalar = None
    is_crowd: Scalar = None
    difficult: Scalar = None
    segments_info: msgspec.Raw = msgspec.Raw()  # only a panoptic file has it


@dataclass
class Document:
    """images: None for a list of results, which refers to other files'.

    categories: those without an id are referred to by name.
    is_annotated: False if the file lists images only.
    columns: a large file's annotations, in place of `annotations`.
    links: if the masks are in `attachments`, three numbers for each annotation: its position in
        the file, its attachment, and its segment there.
    """

    source: Source
    images: list[Image] | None
    annotations: list[Annotation]
    categories: list[Category]
    is_annotated: bool = True
    attachments: list[Attachment] = field(default_factory=list)
    links: "array[int]" = field(default_factory=lambda: array("q"))
    columns: "FromText | None" = None

    def __len__(self) -> int:
        return len(self.annotations if self.columns is None else self.columns)
