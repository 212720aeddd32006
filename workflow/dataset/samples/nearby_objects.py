"""A large image as a source of only some of its objects, so that a crop reads no others."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.sources import OBJECT_COLUMNS, Source
from workflow.fields import as_attributes, decode_fields
from workflow.ids import Id
from workflow.schema import ATTRIBUTES
from workflow.windows import Window, checked_window

_LISTS = ("annotation_ids", "attributes", "polygons")
_OF_THE_IMAGE = ("image_id", "file_name", "photograph", "random")


class NearbyObjects(Source):
    """whole: the image's own source. rows: (K,), rising, its objects that this one has."""

    def __init__(self, whole: Source, rows: NDArray[np.int64]) -> None:
        vars(self).update(vars(whole))
        self.whole, self.rows, self._table = whole, rows, whole.objects_by_place()
        self.loaded = {}

    @property
    def stored(self) -> Source:
        return self.whole

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def is_crowded(self) -> bool:
        return False

    def get(self, name: str) -> Any:
        """What the whole has loaded may have been edited, and comes before the store."""
        if name not in self.loaded and (known := self.whole.loaded.get(name)) is not None:
            if name in OBJECT_COLUMNS:
                self.loaded[name] = known[self.rows]
            elif name in _LISTS:
                self.loaded[name] = [known[row] for row in self.rows.tolist()]
            elif name in _OF_THE_IMAGE:
                return known
            elif name == "spans":
                self.loaded[name] = known.select(self.rows)
        return super().get(name)

    def semantic(self, window: Window | None = None) -> NDArray[np.unsignedinteger]:
        return self.whole.labels_in("semantic", checked_window(window, *self.size))

    def instance(self, window: Window | None = None) -> NDArray[np.unsignedinteger]:
        """The objects that it lacks take the dtype's maximum."""
        labels = self.whole.labels_in("instance", checked_window(window, *self.size))
        numbers = np.full(len(self._table) + 2, np.iinfo(labels.dtype).max, labels.dtype)
        numbers[0], numbers[self.rows + 1] = 0, np.arange(len(self.rows)) + 1
        return numbers.take(labels, mode="clip")

    def annotation_ids(self) -> list[Id | None]:
        return self._table.entries("objects/id", self.rows)

    def attributes(self) -> list[dict[str, Any]]:
        if ATTRIBUTES not in self._reader.arrays:
            return [{} for _ in self.rows]
        return [as_attributes(decode_fields(e)) for e in self._table.entries(ATTRIBUTES, self.rows)]

    def polygons(self) -> list[list[NDArray[np.float32]]]:
        return self._table.polygons(self.rows)

    def rle_text(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        return self._table.rle_text(self.rows)

    def rois(self) -> Any:
        """Its objects' RoIs and all the background, with the columns that `MovedRois` reads."""
        stored = self.whole.get("rois")
        numbers = np.full(len(self._table) + 1, -2)
        numbers[self.rows], numbers[-1] = np.arange(len(self.rows)), -1
        keep = (matches := numbers[stored.matches]) > -2
        return SimpleNamespace(
            boxes=stored.boxes[keep], matches=matches[keep], labels=stored.labels[keep]
        )

    def _rows_of(self, path: str) -> NDArray:
        return self._table.rows(path, self.rows)


def numbered_as_stored(sources: list[Any], rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Turn indices (M,) among these sources' objects into those among their whole images'."""
    if not any(isinstance(source, NearbyObjects) for source in sources):
        return rows.copy()
    numbers, first = [], 0
    for source in sources:
        is_part = isinstance(source, NearbyObjects)
        numbers.append(first + (source.rows if is_part else np.arange(len(source.get("boxes")))))
        first += source.whole.count if is_part else len(numbers[-1])
    return np.concatenate(numbers)[rows]
