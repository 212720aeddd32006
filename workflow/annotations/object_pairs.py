"""Compare the boxes and masks of annotations that are on one image."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.columns import take
from workflow.annotations.objects import build_objects
from workflow.annotations.table import Annotations, AnnotationTable, Batch, ImageTable, Origin
from workflow.config import Config, Objects, Targets
from workflow.kernels.backend import CPU
from workflow.kernels.boxes.extents import paired_ious
from workflow.kernels.ragged import offsets_of

_LENIENT = Config(objects=Objects(invalid="skip"), targets=Targets(rois="none"))
_IMAGE_APART = 16.0 * limits.MAX_COORDINATE


class Shapes:
    """The boxes and masks of A annotations. Outlines are read only where they are needed.

    boxes: (A, 4), x1 y1 x2 y2; NaN where the file states none and the outline is not read.
    """

    def __init__(self, table: AnnotationTable, origins: list[Origin], images: ImageTable) -> None:
        self._table, self._origins, self._images = table, origins, images
        stated = table.annotations.boxes
        self.boxes = np.hstack([stated[:, :2], stated[:, :2] + stated[:, 2:]])
        self._is_read = np.zeros(len(stated), np.bool_)
        self._spans: dict[int, NDArray[np.uint16]] = {}

    def read(self, rows: NDArray[np.int64]) -> None:
        """Read these annotations' outlines. One that is invalid gives no mask."""
        rows = np.unique(rows[~self._is_read[rows]])
        if not len(rows):
            return
        self._is_read[rows] = True
        annotations = Annotations.from_arrays(take(self._table.annotations.arrays(), rows))
        batch = Batch(
            images=self._images,
            object_offsets=offsets_of(np.bincount(annotations.image, minlength=len(self._images))),
            annotations=annotations,
            labels=np.zeros(len(rows), np.int64),
            roles=np.zeros(len(rows), np.int8),
            origins=self._origins,
            attachments=self._table.attachments,
            has_masks=False,
        )
        objects, findings = build_objects("", batch, _LENIENT, CPU)
        rows, spans = rows[findings.kept], objects.spans
        is_unstated = np.isnan(self.boxes[rows, 0])
        self.boxes[rows[is_unstated]] = objects.boxes[is_unstated]
        for k in np.flatnonzero(objects.has_mask).tolist():
            self._spans[rows.item(k)] = spans.table[spans.start[k] : spans.stop[k]]

    def has_mask(self, row: int) -> bool:
        return row in self._spans

    def pixels(self, one: int, other: int) -> tuple[int, int, int]:
        """The number of pixels in two masks that have been read, and in both."""
        tables = [self._spans[row].astype(np.int64) for row in (one, other)]
        edges = np.concatenate([(each[:, :1] << 16 | each[:, 1:]).ravel() for each in tables])
        order = np.argsort(edges)
        depths = np.cumsum(1 - 2 * (order & 1))
        first, second = (int((each[:, 2] - each[:, 1]).sum()) for each in tables)
        return first, second, int(np.diff(edges[order])[depths[:-1] == 2].sum())


def overlapping_pairs(
    boxes: NDArray[np.float64], images: NDArray, files: NDArray
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]]:
    """Yield the pairs from two files on one image whose boxes have an IoU of a half or more.

    boxes: (K, 4), finite corners. images, files: (K,).
    Each item is the rows (P,) of one and of the other, and their IoUs. Equal boxes have 1.
    """
    lefts = images * _IMAGE_APART + boxes[:, 0]
    order = np.argsort(lefts, kind="stable")
    # Such a box starts before the middle of the one to its left.
    reach = lefts + (boxes[:, 2] - boxes[:, 0]) / 2 + 1
    stops = np.searchsorted(lefts[order], reach[order], "right")
    active, step = np.arange(len(order)), 0
    while len(active := active[active + (step := step + 1) < stops[active]]):
        one, other = order[active], order[active + step]
        is_mixed = files[one] != files[other]
        one, other = one[is_mixed], other[is_mixed]
        a, b = boxes[one], boxes[other]
        ious = np.where((a == b).all(axis=1), 1, paired_ious(a, b))
        yield one[ious >= 0.5], other[ious >= 0.5], ious[ious >= 0.5]
