"""One image's stored RoIs."""

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.lazy import add_columns, lazy
from workflow.dataset.open_stores import OpenStore
from workflow.schema import Level, plain_columns
from workflow.store.layout import MASK_TARGETS

_COLUMNS = plain_columns(Level.ROI)


def as_fractions(targets: NDArray) -> NDArray[np.float32]:
    """Convert mask targets of any `targets.dtype` to float32 in 0..1."""
    if targets.dtype == np.uint8:
        return targets / np.float32(255)
    return targets.astype(np.float32, copy=False)


class Rois:
    """R RoIs. Positives come first, and first among them those that have a mask target."""

    def __init__(self, store: OpenStore, partition: int, row: int) -> None:
        self._store = store
        self._reader = reader = store.reader
        self._partition, self._row = partition, row
        self._rows = reader.bounds("rois/offsets", partition, row)
        self._target_rows = reader.bounds("rois/mask_offsets", partition, row)

    def __len__(self) -> int:
        return self._rows[1] - self._rows[0]

    def __repr__(self) -> str:
        return f"<{len(self)} RoIs, {self.has_mask.sum()} with a mask target>"

    @lazy
    def boxes(self) -> NDArray[np.float32]:
        """(R, 4), x1 y1 x2 y2 in pixels."""
        return self._column("boxes")

    @lazy
    def matches(self) -> NDArray[np.int64]:
        """(R,), the index of each RoI's object in the sample; -1 for background."""
        matches = self._column("matches")
        first, last = self._reader.bounds("objects/offsets", self._partition, self._row)
        if matches.max(initial=-1) >= last - first:
            raise self._reader.damaged("rois/matches", self._partition, "a RoI has no such object")
        return matches

    @lazy
    def labels(self) -> NDArray[np.int64]:
        """(R,). Background is 0 or, where 0 is a class, the number of classes."""
        return self._column("labels")

    @lazy
    def box_targets(self) -> NDArray[np.float32]:
        """(R, 4), dx dy dw dh, less `targets.box_means` and over `targets.box_stds`."""
        return self._column("box_targets")

    @lazy
    def has_mask(self) -> NDArray[np.bool_]:
        """(R,), which RoIs have a mask target: the positives whose object has a mask."""
        return np.arange(len(self)) < self._target_rows[1] - self._target_rows[0]

    @lazy
    def mask_targets(self) -> NDArray[np.float32]:
        """(has_mask.sum(), h, w) in 0..1. Row k belongs to RoI k."""
        if MASK_TARGETS not in self._reader.arrays:
            return np.empty(
                (0, *self._reader.manifest.job.settings["targets.mask_size"]), np.float32
            )
        return as_fractions(self._reader.rows(MASK_TARGETS, self._partition, *self._target_rows))

    def _column(self, name: str) -> NDArray:
        column = _COLUMNS[name]
        rows = self._reader.rows(column.path, self._partition, *self._rows)
        rows = self._store.convert(column.path, rows)
        return rows.astype(column.read_as) if column.read_as else rows


add_columns(Rois, _COLUMNS, lambda rois, name: rois._column(name))
