"""Every column of a store, declared once. docs/store.md describes them."""

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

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
    """One array of a store. A plain column has a row of numbers for each item of its level.

    shape: the axes of one row, by name. An axis of 0 is as long as the job's input needs.
    missing: for a column that the readers fill, the value of an item that has none. A store that
        was written before the column existed reads as all missing.
    coco: the field of a COCO image or annotation that holds it, for reading and for export.
    bounds: the least and the greatest value that a store may hold.
    read_as: the dtype that samples give, if it is not the stored one.
    rows: if it is not plain, the name of the axis that it has in place of items.
    json: if it holds a JSON list for each partition, the type of an item.
    chunks: how many a shard has room for.
    is_optional: a store has it only if its input has a value for it.
    """

    level: Level
    name: str
    dtype: str
    shape: dict[str, int] = field(default_factory=dict)
    _: KW_ONLY
    missing: float | None = None
    coco: str | None = None
    bounds: tuple[float, float] | None = None
    read_as: str | None = None
    rows: str | None = None
    json: Any = None
    chunks: int = 32
    is_optional: bool = False

    @property
    def path(self) -> str:
        return f"{self.level}/{self.name}"

    @property
    def is_offsets(self) -> bool:
        """Whether it says where each item's list starts in another column, and the last ends."""
        return str(self.rows).endswith("_edge")

    def all_missing(self, count: int) -> NDArray:
        """The rows of so many items that have no value: (count, *shape)."""
        return np.full((count, *self.shape.values()), self.missing, self.dtype)

    def is_missing(self, rows: NDArray) -> NDArray[np.bool_]:
        """Which of these rows (N, *shape) have no value: (N,)."""
        return ((rows != rows) | (rows == self.missing)).all(axis=tuple(range(1, rows.ndim)))


_IMAGE, _OBJECT, _ROI = Level.IMAGE, Level.OBJECT, Level.ROI
_SIDE, _CORNERS = (1, limits.MAX_SIDE), {"corner": 4}
_COORDINATE = (-4 * limits.MAX_COORDINATE, 4 * limits.MAX_COORDINATE)
_POINTS = {"keypoint": 0, "xyv": 3}
_MATCH = (-1, limits.MAX_OBJECTS_PER_IMAGE)

_COLUMNS = (
    Column(_IMAGE, "height", "int32", bounds=_SIDE),
    Column(_IMAGE, "width", "int32", bounds=_SIDE),
    Column(_IMAGE, "folder", "int32"),
    Column(_IMAGE, "applies_exif", "bool", missing=False, is_optional=True),
    Column(_IMAGE, "id", "uint8", rows="id_byte", json=Id),
    Column(_IMAGE, "file_name", "uint8", rows="file_name_byte", json=str),
    Column(_IMAGE, "is_embedded", "bool", missing=False, is_optional=True),
    Column(_IMAGE, "metadata", "uint8", rows="metadata_byte", json=Raw, is_optional=True),
    Column(_IMAGE, "pixel_format", "uint8", rows="pixel_format_byte", json=Raw, is_optional=True),
    Column(_OBJECT, "boxes", "float32", _CORNERS, bounds=_COORDINATE),
    Column(_OBJECT, "labels", "int32", read_as="int64"),
    Column(_OBJECT, "areas", "float32", missing=np.nan, coco="area"),
    Column(_OBJECT, "is_crowd", "bool", missing=False, coco="iscrowd"),
    Column(_OBJECT, "is_stuff", "bool"),
    Column(_OBJECT, "is_difficult", "bool", missing=False, coco="difficult"),
    Column(_OBJECT, "has_mask", "bool"),
    Column(_OBJECT, "scores", "float32", missing=np.nan, coco="score", is_optional=True),
    Column(_OBJECT, "keypoints", "float32", _POINTS, missing=0, chunks=256, is_optional=True),
    Column(_OBJECT, "attributes", "uint8", rows="attribute_byte", json=Raw, is_optional=True),
    Column(_OBJECT, "offsets", "int64", rows="image_edge"),
    Column(_OBJECT, "id", "uint8", rows="id_byte", json=Id | None),
    Column(_OBJECT, "rle_offsets", "int64", rows="object_edge"),
    Column(_OBJECT, "rle", "uint8", rows="rle_byte", chunks=256),
    Column(_OBJECT, "polygon_offsets", "int64", rows="object_edge"),
    Column(_OBJECT, "vertex_offsets", "int64", rows="polygon_edge"),
    Column(_OBJECT, "vertices", "float32", {"xy": 2}, rows="vertex", chunks=256),
    Column(_ROI, "boxes", "float32", _CORNERS, bounds=(-1e30, 1e30), chunks=256),
    Column(_ROI, "matches", "int32", bounds=_MATCH, read_as="int64"),
    Column(_ROI, "labels", "int32", read_as="int64"),
    Column(_ROI, "box_targets", "float32", {"delta": 4}, chunks=256),
    Column(_ROI, "offsets", "int64", rows="image_edge"),
    Column(_ROI, "mask_offsets", "int64", rows="image_edge"),
    Column(Level.PROBLEM, "problems", "uint8", rows="problem_byte", json=Problem),
)
COLUMNS = {column.path: column for column in _COLUMNS}
METADATA, KEYPOINTS, ATTRIBUTES = "images/metadata", "objects/keypoints", "objects/attributes"
PIXEL_FORMATS = "images/pixel_format"


# A sample's other attributes, and the other fields of a reader's rows.
RESERVED_NAMES = {
    "annotation_ids", "attachment", "box", "category", "category_id", "category_ids",
    "class_names", "dataset", "file", "ids", "image", "image_id", "index", "instance", "masks",
    "origin", "photograph", "piece", "pieces", "pixels", "planes", "polygons", "position",
    "positions", "random", "rles", "rois", "score", "segment", "semantic", "spans", "stored",
    "invalid", "is_box", "left_out", "noted", "z_order",
}  # fmt: skip


def check_names(columns: Iterable[Column]) -> None:
    """Raise if a column of images or objects would hide another, or something else of its name."""
    own = [each for each in columns if each.level in (_IMAGE, _OBJECT)]
    taken = Counter([*RESERVED_NAMES, *(each.name for each in own)])
    for column in own:
        if column.rows is None and taken[column.name] > 1:
            raise ValueError(f"The column {column.path} needs a name that nothing else has.")


check_names(_COLUMNS)


def plain_columns(level: Level) -> dict[str, Column]:
    """The level's columns that have a row for each item, by name."""
    return {each.name: each for each in _COLUMNS if each.level == level and each.rows is None}


def input_columns(level: Level) -> dict[str, Column]:
    """Those of the plain columns that readers fill and that have one shape in all jobs, by name."""
    return {
        name: each
        for name, each in plain_columns(level).items()
        if each.missing is not None and all(each.shape.values())
    }
