"""The columnar form of a data set's annotations. Geometry stays unparsed text until a worker."""

from dataclasses import dataclass, fields
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.texts import Texts
from workflow.ids import Id


class Category(msgspec.Struct, frozen=True):
    id: Id
    name: str


@dataclass(frozen=True)
class ImageTable:
    """N images. heights, widths: int64 (N,)."""

    ids: list[Id]
    file_names: list[str]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: NDArray[np.int64]) -> Self:
        listed = rows.tolist()
        return type(self)(
            [self.ids[row] for row in listed],
            [self.file_names[row] for row in listed],
            self.heights[rows],
            self.widths[rows],
        )


@dataclass(frozen=True)
class Annotations:
    """A annotations, with their ids and geometry as JSON text.

    positions: int64 (A,), in the file's list.
    image, category: int64 (A,), rows of the file's images and categories; -1 where invalid.
    is_crowd, is_difficult: bool (A,). areas: float32 (A,), NaN where the file has none.
    """

    positions: NDArray[np.int64]
    image: NDArray[np.int64]
    category: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    areas: NDArray[np.float32]
    ids: Texts
    boxes: Texts
    segmentations: Texts

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: NDArray[np.int64]) -> Self:
        return type(self)(*(getattr(self, column.name).take(rows) for column in fields(self)))


@dataclass(frozen=True)
class AnnotationTable:
    """A file's content, in file order. invalid: what is wrong with an annotation, by its row."""

    images: ImageTable
    categories: list[Category]
    annotations: Annotations
    invalid: dict[int, str]


@dataclass(frozen=True)
class Batch:
    """N images with their M annotations and no others: all that one task receives.

    object_offsets: int64 (N + 1,), each image's annotations, in file order. labels: int64 (M,).
    proposals: if the job has any, their boxes (T, 4) and offsets by image (N + 1,).
    """

    images: ImageTable
    object_offsets: NDArray[np.int64]
    annotations: Annotations
    labels: NDArray[np.int64]
    proposals: tuple[NDArray[np.float32], NDArray[np.int64]] | None
