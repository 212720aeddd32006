"""Put tables end to end, with no more of them in memory than planning needs."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import Annotations, AnnotationTable, ImageTable
from workflow.formats.texts import Texts
from workflow.io.spilling import SpilledArray

_PLANNED_WITH = ("file", "image", "category", "is_crowd", "scores")


class Joiner:
    """tables: those added so far, without their annotations, which wait in temporary files."""

    def __init__(self) -> None:
        self.tables: list[AnnotationTable] = []
        self._arrays: dict[str, Any] = {}
        self._files = self._images = self._categories = self._attachments = self._rows = 0

    def add(self, table: AnnotationTable, refers_back: bool = False) -> None:
        """refers_back: its image rows are already those of the joined table."""
        shifts = {
            "file": self._files,
            "image": 0 if refers_back else self._images,
            "category": self._categories,
            "attachment": self._attachments,
        }
        for name, rows in table.annotations.arrays().items():
            if name not in self._arrays:
                self._arrays[name] = (
                    _SpilledTexts() if isinstance(rows, Texts) else SpilledArray(rows)
                )
            self._arrays[name].append(
                np.where(rows < 0, rows, rows + shifts[name]) if name in shifts else rows
            )
        self.tables.append(
            replace(
                table,
                images=replace(table.images, file=table.images.file + self._files),
                annotations=Annotations.from_arrays(table.annotations.origins, self._arrays),
                invalid={self._rows + row: why for row, why in table.invalid.items()},
                invalid_boxes={self._rows + row: why for row, why in table.invalid_boxes.items()},
            )
        )
        self._files += len(table.files)
        self._images += len(table.images)
        self._categories += len(table.categories)
        self._attachments += len(table.attachments)
        self._rows += len(table.annotations)

    def joined(self) -> AnnotationTable:
        """The whole table. This uses the added ones up."""
        table = _join(self.tables)
        self.tables.clear()
        held = {name: self._arrays[name].mapped().copy() for name in _PLANNED_WITH}
        annotations = Annotations.from_arrays(table.annotations.origins, self._arrays | held)
        return replace(table, annotations=annotations)


class _SpilledTexts:
    def __init__(self) -> None:
        self._content = SpilledArray(np.zeros(0, np.uint8))
        self._offsets = SpilledArray(start := np.zeros(1, np.int64))
        self._offsets.append(start)

    def append(self, texts: Texts) -> None:
        self._offsets.append(texts.offsets[1:] + len(self._content))
        self._content.append(texts.content)

    def __getitem__(self, rows: NDArray[np.int64]) -> Texts:
        return Texts(self._content.mapped(), self._offsets.mapped())[rows]


def _join(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, AnnotationTable | ImageTable | Annotations):
        return type(first)(
            *(_join([getattr(part, each.name) for part in parts]) for each in fields(first))
        )
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if isinstance(first, dict):
        by_key: dict[Any, list[Any]] = {}
        for key, value in (item for part in parts for item in part.items()):
            by_key.setdefault(key, []).append(value)
        return {key: _join(values) for key, values in by_key.items()}
    return sum(parts) if isinstance(first, int) else first
