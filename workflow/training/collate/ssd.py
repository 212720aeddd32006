"""SSD's batches, as Caffe's AnnotatedDataLayer gives them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow import ops
from workflow.dataset import Dataset, Sample
from workflow.ops.arrays import Array, Call
from workflow.training.collate.collation import Collation


class SsdBatch(NamedTuple):
    """images: float32 (B, 3, H, W). origins: int64 (B, 12), for `to_coco_results`.

    labels: float32 (1, 1, max(K, 1), 8): the image's place in the batch, label, instance id,
        x1 y1 x2 y2 as fractions, and difficult. Without boxes it is one row of -1.
    prior_labels: int64 (B, A), 0 for background. prior_targets: float32 (B, A, 4).
    """

    images: Array
    labels: Array
    prior_labels: Array | None
    prior_targets: Array | None
    origins: Array


class SsdCollation(Collation):
    """priors: (A, 4), corners as fractions, to be matched from `threshold` on and encoded."""

    def __init__(self, priors: Array = None, *, threshold: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.priors = None if priors is None else Call("SsdCollation").boxes("priors", priors)
        self.threshold = threshold

    def reads(self, dataset: Dataset) -> list[str]:
        return ["is_difficult"]

    def collate(self, samples: list[Sample]) -> SsdBatch:
        images = self._images_of_one_size(samples)
        rows, is_crowd = self._rows(samples)
        blob = (rows if len(rows) else np.full((1, 8), -1, np.float32))[None, None]
        batch = SsdBatch(images, self._on_device(blob), None, None, self._origins(samples))
        if self.priors is None:
            return batch
        self._require_background(samples[0].dataset)
        labels, targets = map(
            self._on_device, self._encode(rows[~is_crowd], len(samples), self.priors)
        )
        return batch._replace(prior_labels=labels, prior_targets=targets)

    def _rows(self, samples: list[Sample]) -> tuple[NDArray[np.float32], NDArray]:
        """The blob's rows (K, 8), and which of them are crowds (K,)."""

        def column(name: str) -> NDArray:
            return np.concatenate([getattr(sample, name) for sample in samples])

        items = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
        sizes = np.array([(sample.width, sample.height) * 2 for sample in samples], np.float32)
        boxes = np.concatenate([sample.clipped_boxes() for sample in samples])
        boxes /= sizes[items]
        pairs = [pair for sample in samples for pair in _instance_ids(sample)]
        groups, numbers = np.array(pairs).reshape(-1, 2).T
        is_crowd = column("is_crowd")
        is_difficult = column("is_difficult") | is_crowd
        rows = np.column_stack([items, column("labels"), numbers, boxes, is_difficult])
        order = np.lexsort((groups, items))
        order = order[self._is_included(boxes, column("is_stuff"), is_crowd)[order]]
        return rows[order].astype(np.float32), is_crowd[order]

    def _encode(self, rows: NDArray, images: int, priors: NDArray) -> tuple[NDArray, NDArray]:
        """The batch's `prior_labels` and `prior_targets`. rows: (K, 8), sorted by image."""
        items = rows[:, 0].astype(np.int64)
        slots = np.arange(len(rows)) - np.searchsorted(items, items)
        # Boxes without an area match nothing, and the extra last one serves the match -1.
        padded = np.zeros((images, slots.max(initial=0) + 2, 8), np.float32)
        padded[items, slots] = rows
        boxes = padded[..., 3:7]
        matches = ops.ssd_match(boxes, priors, self.threshold)
        labels = np.take_along_axis(padded[..., 1].astype(np.int64), matches, axis=1)
        targets = ops.box_encode(matches >= 0, matches, priors, boxes)[0]
        return labels, targets.astype(np.float32, copy=False)  # also for float64 priors


def _instance_ids(sample: Sample) -> list[tuple[int, int]]:
    """Each object's annotation group and instance id, as in Caffe: a group is one label's objects.

    The stored objects are counted, so that dropping one renumbers no other.
    """
    groups: dict[int, tuple[int, int]] = {}
    pairs = []
    for label in sample.unedited().stored_column("labels").tolist():
        group, number = groups.get(label) or (len(groups), 0)
        groups[label] = group, number + 1
        pairs.append((group, number))
    return [pairs[index] for index in sample.unedited().objects["stored_objects"].tolist()]
