"""Put tables end to end, with no more of them in memory than planning needs."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from workflow.annotations.spilling import SpilledArray, SpilledTexts
from workflow.annotations.table import Annotations, AnnotationTable, ImageTable
from workflow.annotations.texts import Excerpts, Texts

_PLANNED_WITH = ("file", "image", "category", "is_crowd", "scores")


class Joiner:
    """tables: those added so far. Their annotations' columns are all the joined ones."""

    def __init__(self) -> None:
        self.tables: list[AnnotationTable] = []
        self._columns: dict[str, Any] = {}
        self._files = self._images = self._categories = self._attachments = self._rows = 0

    def add(self, table: AnnotationTable, refers_back: bool = False) -> None:
        """refers_back: its image rows are already those of the joined table."""
        annotations = table.annotations
        shifts = {
            "file": self._files,
            "image": 0 if refers_back else self._images,
            "category": self._categories,
            "attachment": self._attachments,
        }
        for name in (each.name for each in fields(annotations)[1:]):
            column = getattr(annotations, name)
            if name not in self._columns:
                is_text = isinstance(column, Texts | Excerpts)
                self._columns[name] = SpilledTexts() if is_text else SpilledArray(column.dtype)
            if name in shifts:
                column = np.where(column < 0, column, column + shifts[name])
            self._columns[name].append(column)
        self.tables.append(
            replace(
                table,
                images=replace(table.images, file=table.images.file + self._files),
                annotations=replace(annotations, **self._columns),
                invalid={self._rows + row: cause for row, cause in table.invalid.items()},
            )
        )
        self._files += len(table.files)
        self._images += len(table.images)
        self._categories += len(table.categories)
        self._attachments += len(table.attachments)
        self._rows += len(annotations)

    def joined(self) -> AnnotationTable:
        """This uses the tables up."""
        table = _join(self.tables)
        self.tables.clear()
        held = {name: self._columns[name].mapped().copy() for name in _PLANNED_WITH}
        return replace(table, annotations=replace(table.annotations, **held))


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
        return {key: value for part in parts for key, value in part.items()}
    return sum(parts) if isinstance(first, int) else first
