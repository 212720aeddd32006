"""A transformed sample's RoIs, with their targets computed again."""

import numpy as np
from numpy.typing import NDArray

from workflow import ops
from workflow.dataset.lazy import lazy
from workflow.dataset.samples.affine_maps import GeneralAffine, Geometry
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.rois import Rois, as_fractions
from workflow.kernels.boxes.extents import has_area, paired_ious
from workflow.kernels.masks.roi_align import span_targets
from workflow.kernels.masks.spans import Spans

_ROUNDING = 1e-3  # of an IoU


class MovedRois(Rois):
    """The stored RoIs that still match their object, or are still background.

    spans: the masks of the composition's objects.
    """

    def __init__(self, composition: Composition, spans: Spans) -> None:
        self._settings = composition.source.dataset.reader.manifest.job.settings
        self._objects, self._spans = composition.objects["boxes"], spans
        self._size, self._stored = composition.size, []
        parts, count = [], 0
        for source, geometry in composition.layers:
            self._stored.append(stored := source.get("rois"))
            moved = geometry.move_boxes(stored.boxes)
            moved = geometry.clip_boxes(moved) if composition.is_cropped else moved
            parts.append((moved, np.where(stored.matches >= 0, stored.matches + count, -1)))
            count += len(source.get("boxes"))
        boxes, old_matches = map(np.concatenate, zip(*parts, strict=True))
        # An extra last entry in a column of the objects serves the match -1.
        new_index = np.full(count + 1, -1)
        new_index[composition.objects["stored_objects"]] = np.arange(len(spans))
        matches = new_index[old_matches]
        if "is_fitted" in composition.objects:
            self._follow_objects(composition, boxes, matches, old_matches)
        keep = has_area(boxes) & ((matches >= 0) == (old_matches >= 0))
        keep &= np.append(has_area(self._objects), True)[matches]
        if composition.is_cropped:
            keep &= self._still_match(composition, boxes, matches, old_matches)
        masked = np.append(spans.stop > spans.start, False)[matches]
        order = np.flatnonzero(keep)
        # As in the store: positives with a mask, the other positives, and then the background.
        self._order = order = order[np.lexsort((~masked[order], matches[order] < 0))]
        self.boxes, self.matches, self.has_mask = boxes[order], matches[order], masked[order]
        labels = np.append(composition.column("labels"), 0)[self.matches]
        self.labels = np.where(self.matches >= 0, labels, self._column("labels"))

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

    def _column(self, name: str) -> NDArray:
        return self._stored_column(name)[self._order]

    def _stored_column(self, name: str) -> NDArray:
        return np.concatenate([getattr(stored, name) for stored in self._stored])

    def _follow_objects(
        self, composition: Composition, boxes: NDArray, matches: NDArray, old_matches: NDArray
    ) -> None:
        """Place positives on their object's box as they lay on the stored one, where a step did
        more than move that box. The arguments are those of `_still_match`.
        """
        owners = [
            np.full(len(source.get("boxes")), _is_askew(each))
            for source, each in composition.layers
        ]
        is_loose = np.concatenate(owners)[composition.objects["stored_objects"]]
        is_loose |= composition.objects["is_fitted"] | composition.objects["is_redrawn"]
        [rows] = np.append(is_loose, False)[matches].nonzero()
        old = composition.stored_column("boxes")[old_matches[rows]].reshape(-1, 2, 2)
        new = self._objects[matches[rows]].reshape(-1, 2, 2)
        offsets = self._stored_column("boxes")[rows].reshape(-1, 2, 2) - old
        scale = np.diff(new, axis=1) / np.diff(old, axis=1).clip(_ROUNDING)
        boxes[rows] = composition.clip_boxes((new + offsets * scale).reshape(-1, 4))

    def _still_match(
        self, composition: Composition, boxes: NDArray, matches: NDArray, old_matches: NDArray
    ) -> NDArray[np.bool_]:
        """(R,), whether each stored RoI's IoUs still make it a positive, or background.

        boxes: (R, 4), clipped. matches, old_matches: (R,), among the objects now and as stored.
        """
        holds = np.zeros(len(boxes), np.bool_)
        # Only background is compared with all objects, since there may be a positive for each.
        if len(background := np.flatnonzero(old_matches < 0)):
            can_match = ~composition.column("is_crowd") & ~composition.column("is_stuff")
            best = ops.box_iou(boxes[background], self._objects[can_match]).max(axis=1, initial=0)
            holds[background] = (best < self._settings["targets.iou_low"]) | (best == 0)
        positives = np.flatnonzero(matches >= 0)
        stored = composition.stored_column("boxes")[old_matches[positives]]
        before, now = paired_ious(
            np.array([self._stored_column("boxes")[positives], boxes[positives]]),
            np.array([stored, self._objects[matches[positives]]]),
        )
        needed = np.minimum(before * (1 - _ROUNDING), self._settings["targets.iou_high"])
        holds[positives] = now >= needed
        return holds


def _is_askew(geometry: Geometry) -> bool:
    return isinstance(geometry, GeneralAffine) and not geometry.is_upright
