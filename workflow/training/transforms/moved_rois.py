"""A transformed sample's RoIs, with targets that are computed afresh."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workflow import ops
from workflow.annotations.objects import has_area
from workflow.dataset import Rois
from workflow.dataset.lazy import lazy
from workflow.dataset.rois import as_fractions
from workflow.kernels.masks.roi_align import span_targets

if TYPE_CHECKING:
    from workflow.training.transforms.transformed import TransformedSample

_ROUNDING = 1e-3  # of an IoU


class MovedRois(Rois):
    """The stored RoIs that are still what they were: positives of an object, or background."""

    def __init__(self, sample: "TransformedSample") -> None:
        self._settings = sample.dataset.reader.manifest.job.settings
        stored = sample.stored.rois
        # An extra last entry in a column of the objects serves the match -1.
        new_index = np.full(len(sample.stored.boxes) + 1, -1)
        new_index[sample.stored_objects] = np.arange(len(sample.boxes))
        boxes, matches = sample.geometry.move_boxes(stored.boxes), new_index[stored.matches]
        if sample.is_cropped:
            boxes = sample.geometry.clip_boxes(boxes)
        keep = has_area(boxes) & ((matches >= 0) == (stored.matches >= 0))
        keep &= np.append(has_area(sample.boxes), True)[matches]
        if sample.is_cropped:
            keep &= self._verdicts_hold(sample, boxes, matches)
        masked = np.append(sample.has_mask, False)[matches]
        order = np.flatnonzero(keep)
        # As in the store: positives with a mask, the other positives, and then the background.
        order = order[np.lexsort((~masked[order], matches[order] < 0))]
        self.boxes, self.matches, self.has_mask = boxes[order], matches[order], masked[order]
        labels = np.append(sample.labels, 0)[self.matches]
        self.labels = np.where(self.matches >= 0, labels, stored.labels[order])
        self._objects, self._spans, self._size = sample.boxes, sample.spans, sample.geometry.size

    def __len__(self) -> int:
        return len(self.boxes)

    @lazy
    def box_targets(self) -> NDArray[np.float32]:
        norms = self._settings["targets.box_means"], self._settings["targets.box_stds"]
        return ops.box_encode(self.matches >= 0, self.matches, self.boxes, self._objects, *norms)[0]

    @lazy
    def mask_targets(self) -> NDArray[np.float32]:
        heights, widths = (np.full(len(self._spans), side) for side in self._size)
        names = "mask_size", "sample_ratio", "aligned", "dtype"
        sampling = {name: self._settings[f"targets.{name}"] for name in names}
        rois = self.boxes[self.has_mask], self.matches[self.has_mask]
        return as_fractions(span_targets(self._spans, heights, widths, *rois, **sampling))

    def _verdicts_hold(
        self, sample: "TransformedSample", boxes: NDArray[np.float32], matches: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """(R,), for each stored RoI. Clipping changes overlaps, unlike any other step.

        boxes: (R, 4), clipped. matches: (R,), among the sample's objects, or -1.
        """
        stored, positives = sample.stored, np.flatnonzero(matches >= 0)
        ious = ops.box_iou(boxes, sample.boxes)
        best = ious[:, ~sample.is_crowd & ~sample.is_stuff].max(axis=1, initial=0)
        holds = (best < self._settings["targets.iou_low"]) | (best == 0)
        before = ops.box_iou(stored.rois.boxes, stored.boxes)
        needed = np.minimum(
            before[positives, stored.rois.matches[positives]] * (1 - _ROUNDING),
            self._settings["targets.iou_high"],
        )
        holds[positives] = ious[positives, matches[positives]] >= needed
        return holds
