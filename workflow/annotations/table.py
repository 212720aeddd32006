"""The columnar form of a data set's annotations. Geometry stays unparsed text until a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.ids import Id
from workflow.kernels.json_numbers import SEPARATOR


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
class AnnotationTable:
    """A file's images, categories and A annotations, all in file order.

    entries: each annotation's `id`, and its `bbox` and `segmentation` as JSON text.
    image, category: int64 (A,), rows of `images` and `categories`; -1 where invalid.
    is_crowd, is_difficult: bool (A,). areas: float32 (A,), NaN where the file has none.
    invalid: what is wrong, by position, with the annotations that cannot be used.
    """

    images: ImageTable
    categories: list[Category]
    entries: Sequence[Any]
    image: NDArray[np.int64]
    category: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    areas: NDArray[np.float32]
    invalid: dict[int, str]


@dataclass(frozen=True)
class Batch:
    """Some images with their M annotations and no others: all that one task receives.

    object_offsets: int64 (N + 1,), each image's annotations, which keep their file order.
    positions: int64 (M,), in the file's list. labels: int64 (M,).
    annotation_ids: a JSON list. boxes, segmentations: M JSON texts, each followed by SEPARATOR.
    """

    images: ImageTable
    object_offsets: NDArray[np.int64]
    positions: NDArray[np.int64]
    labels: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    areas: NDArray[np.float32]
    annotation_ids: bytes
    boxes: bytes
    segmentations: bytes

    @classmethod
    def cut(
        cls,
        table: AnnotationTable,
        images: NDArray[np.int64],
        positions: NDArray[np.int64],
        object_offsets: NDArray[np.int64],
        label_of_category: NDArray[np.int64],
    ) -> Self:
        entries = list(map(table.entries.__getitem__, positions.tolist()))
        return cls(
            table.images.take(images),
            object_offsets,
            positions,
            label_of_category[table.category[positions]],
            table.is_crowd[positions],
            table.is_difficult[positions],
            table.areas[positions],
            msgspec.json.encode(list(map(attrgetter("id"), entries))),
            SEPARATOR.join([*map(attrgetter("bbox"), entries), b""]),
            SEPARATOR.join([*map(attrgetter("segmentation"), entries), b""]),
        )
