"""Every column of a store, declared once. docs/store.md describes them."""

import enum
from dataclasses import dataclass, field
from typing import Any

from workflow import limits
from workflow.ids import Id
from workflow.problems import Problem


class Level(enum.StrEnum):
    """What a column has one row for. The value names the column's group in the store."""

    IMAGE = "images"
    OBJECT = "objects"
    ROI = "rois"
    PROBLEM = "input"


@dataclass(frozen=True)
class Column:
    """One array of a store.

    rows: the name of its first axis, after the partition. shape: the further axes, by name.
    bounds: the least and the greatest value that it may hold.
    json: if it holds a JSON list for each partition, in place of rows, the type of an item.
    chunks: how many a shard has room for.
    """

    level: Level
    name: str
    dtype: str
    rows: str
    shape: dict[str, int] = field(default_factory=dict)
    bounds: tuple[float, float] | None = None
    json: Any = None
    chunks: int = 32

    @property
    def path(self) -> str:
        return f"{self.level}/{self.name}"

    @property
    def is_offsets(self) -> bool:
        """Whether it says where each row's list starts in another column, and the last ends."""
        return self.rows.endswith("_edge")


_IMAGE, _OBJECT, _ROI = Level.IMAGE, Level.OBJECT, Level.ROI
_SIDE, _CORNERS = (1, limits.MAX_SIDE), {"corner": 4}
_COORDINATE = (-4 * limits.MAX_COORDINATE, 4 * limits.MAX_COORDINATE)

_COLUMNS = (
    Column(_IMAGE, "height", "int32", "image", bounds=_SIDE),
    Column(_IMAGE, "width", "int32", "image", bounds=_SIDE),
    Column(_IMAGE, "folder", "int32", "image"),
    Column(_IMAGE, "id", "uint8", "id_byte", json=Id),
    Column(_IMAGE, "file_name", "uint8", "file_name_byte", json=str),
    Column(_OBJECT, "offsets", "int64", "image_edge"),
    Column(_OBJECT, "id", "uint8", "id_byte", json=Id | None),
    Column(_OBJECT, "boxes", "float32", "object", _CORNERS, _COORDINATE),
    Column(_OBJECT, "labels", "int32", "object"),
    Column(_OBJECT, "areas", "float32", "object"),
    Column(_OBJECT, "is_crowd", "bool", "object"),
    Column(_OBJECT, "is_stuff", "bool", "object"),
    Column(_OBJECT, "is_difficult", "bool", "object"),
    Column(_OBJECT, "has_mask", "bool", "object"),
    Column(_OBJECT, "rle_offsets", "int64", "object_edge"),
    Column(_OBJECT, "rle", "uint8", "rle_byte", bounds=(48, 111), chunks=256),
    Column(_OBJECT, "polygon_offsets", "int64", "object_edge"),
    Column(_OBJECT, "vertex_offsets", "int64", "polygon_edge"),
    Column(_OBJECT, "vertices", "float32", "vertex", {"xy": 2}, chunks=256),
    Column(Level.PROBLEM, "problems", "uint8", "problem_byte", json=Problem),
    Column(_ROI, "offsets", "int64", "image_edge"),
    Column(_ROI, "boxes", "float32", "roi", _CORNERS, (-1e30, 1e30), chunks=256),
    Column(_ROI, "matches", "int32", "roi", bounds=(-1, limits.MAX_OBJECTS_PER_IMAGE)),
    Column(_ROI, "labels", "int32", "roi"),
    Column(_ROI, "box_targets", "float32", "roi", {"delta": 4}, chunks=256),
    Column(_ROI, "mask_offsets", "int64", "image_edge"),
)
COLUMNS = {column.path: column for column in _COLUMNS}
