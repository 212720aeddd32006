"""The batches of Caffe's AnnotatedDataLayer: for detection, and for classification."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow import ops
from workflow.annotations.objects import has_area
from workflow.dataset import Dataset
from workflow.ops.arrays import Array, Call
from workflow.training.collation import Collation
from workflow.training.transformed import TransformedSample


class SsdBatch(NamedTuple):
    """images: float32 (B, 3, H, W). origins: (B, 7), for `to_coco_results`.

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

    def collate(self, samples: list[TransformedSample]) -> SsdBatch:
        images = self._images_of_one_size(samples)
        tables, objects = zip(*map(self._rows, range(len(samples)), samples), strict=True)
        rows = np.concatenate(tables)
        blob = (rows if len(rows) else np.full((1, 8), -1, np.float32))[None, None]
        encoded = [None, None]
        if self.priors is not None:
            self._require_background(samples[0].dataset)
            encoded = list(map(self._placed, self._encode(objects, self.priors)))
        return SsdBatch(images, self._placed(blob), encoded[0], encoded[1], self._origins(samples))

    def _rows(self, item: int, sample: TransformedSample) -> tuple[NDArray, NDArray]:
        """The sample's rows of the blob, and those of them that are not crowds."""
        boxes = sample.geometry.clip_boxes(sample.boxes)
        boxes /= np.array([sample.width, sample.height] * 2, np.float32)
        groups: dict[int, list[int]] = {}
        for index, label in enumerate(sample.stored.labels.tolist()):
            groups.setdefault(label, []).append(index)
        # Objects are numbered as they were stored, so that dropping one renumbers no other.
        places = np.empty((len(sample.stored.labels), 2), np.int64)
        for group, members in enumerate(groups.values()):
            places[members] = [(group, instance) for instance in range(len(members))]
        group_of, instance_of = places[sample.stored_objects].T
        rows = np.empty((len(boxes), 8), np.float32)
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3:7] = item, sample.labels, instance_of, boxes
        rows[:, 7] = sample.is_difficult | sample.is_crowd
        order = np.argsort(group_of, kind="stable")
        order = order[(self._presented(sample, with_masks=False) & has_area(boxes))[order]]
        return rows[order], rows[order[~sample.is_crowd[order]]]

    def _encode(self, tables: tuple[NDArray, ...], priors: NDArray) -> tuple[NDArray, NDArray]:
        # Boxes without an area match nothing, and the extra last one serves the match -1.
        padded = np.zeros((len(tables), max(map(len, tables)) + 1, 8), np.float32)
        for rows, table in zip(padded, tables, strict=True):
            rows[: len(table)] = table
        boxes = padded[..., 3:7]
        matches = ops.ssd_match(boxes, priors, self.threshold)
        labels = np.take_along_axis(padded[..., 1].astype(np.int64), matches, axis=1)
        return labels, ops.box_encode(matches >= 0, matches, priors, boxes)[0]


class ClassificationBatch(NamedTuple):
    """images: float32 (B, 3, H, W). labels: int64 (B,), or float32 (B, num_classes)."""

    images: Array
    labels: Array


class ClassificationCollation(Collation):
    """Each image's largest object's label, or with `multi_hot` a 1 for each class in it.

    An image without objects is background, or -1 in a store where 0 is a class.
    """

    def __init__(self, *, multi_hot: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.multi_hot = multi_hot

    def reads(self, dataset: Dataset) -> list[str]:
        return [] if self.multi_hot else ["areas", "masks"]

    def collate(self, samples: list[TransformedSample]) -> ClassificationBatch:
        labels = np.array([self._label(sample) for sample in samples])
        return ClassificationBatch(self._images_of_one_size(samples), self._placed(labels))

    def _label(self, sample: TransformedSample) -> Any:
        keep, dataset = self._presented(sample, with_masks=False), sample.dataset
        if self.multi_hot:
            return np.isin(np.arange(dataset.num_classes), sample.labels[keep]).astype(np.float32)
        if not keep.any():
            return 0 if dataset.has_background else -1
        return sample.labels[keep][sample.areas[keep].argmax()]
