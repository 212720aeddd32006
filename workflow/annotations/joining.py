"""Put tables end to end. Their texts wait in temporary files, not in the driver's memory."""

import mmap
import tempfile
import weakref
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import Annotations, AnnotationTable, ImageTable
from workflow.annotations.texts import Texts
from workflow.errors import InputError
from workflow.kernels.ragged import offsets_of

_TEXT_COLUMNS = ("ids", "boxes", "segmentations")


class _SpilledTexts:
    """Stands in for `Texts`, as far as a table's columns are used."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="mask-workflow-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lengths: list[NDArray[np.int64]] = []
        self._offsets = offsets_of([])

    def append(self, texts: Texts) -> None:
        try:
            self._file.write(texts.content.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot write: {error.strerror}. Several files need "
                "about their own size there. Point TMPDIR at a folder with room."
            ) from None
        self._lengths.append(np.diff(texts.offsets))

    def take(self, rows: NDArray[np.int64]) -> Texts:
        """The file is mapped anew, so that the pages that were read do not stay in memory."""
        if self._lengths:
            self._offsets = offsets_of(np.concatenate([np.diff(self._offsets), *self._lengths]))
            self._lengths.clear()
        content = (
            mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self._offsets[-1] else b""
        )
        return Texts(np.frombuffer(content, np.uint8), self._offsets).take(rows)


class Joiner:
    """tables: those added so far, without their texts."""

    def __init__(self) -> None:
        self.tables: list[AnnotationTable] = []
        self._texts: dict[str, Any] = {name: _SpilledTexts() for name in _TEXT_COLUMNS}
        self._files = self._images = self._categories = self._attachments = self._rows = 0

    def add(self, table: AnnotationTable, refers_back: bool = False) -> None:
        """refers_back: its image rows are already those of the joined table."""
        annotations = table.annotations
        for name, spilled in self._texts.items():
            spilled.append(getattr(annotations, name))
        shifts = {
            "file": self._files,
            "image": 0 if refers_back else self._images,
            "category": self._categories,
            "attachment": self._attachments,
        }
        shifted = {
            name: np.where((column := getattr(annotations, name)) < 0, column, column + shift)
            for name, shift in shifts.items()
        }
        self.tables.append(
            replace(
                table,
                images=replace(table.images, file=table.images.file + self._files),
                annotations=replace(annotations, **shifted, **self._texts),
                invalid={self._rows + row: cause for row, cause in table.invalid.items()},
            )
        )
        self._files += len(table.files)
        self._images += len(table.images)
        self._categories += len(table.categories)
        self._attachments += len(table.attachments)
        self._rows += len(annotations)

    def joined(self) -> AnnotationTable:
        return _join(self.tables)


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
