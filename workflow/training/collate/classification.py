"""Batches for classifying whole images, by the objects in them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.kernels.boxes.extents import areas_of
from workflow.ops.arrays import Array
from workflow.training.collate.collation import Collation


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

    def collate(self, samples: list[Sample]) -> ClassificationBatch:
        labels = np.array([self._label(sample) for sample in samples])
        return ClassificationBatch(self._images_of_one_size(samples), self._on_device(labels))

    def _label(self, sample: Sample) -> int | NDArray[np.float32]:
        keep, dataset = self._included(sample, with_masks=False), sample.dataset
        if self.multi_hot:
            return np.isin(np.arange(dataset.num_classes), sample.labels[keep]).astype(np.float32)
        if not keep.any():
            return 0 if dataset.has_background else -1
        areas = np.where(sample.areas > 0, sample.areas, areas_of(sample.boxes))
        return sample.labels[keep][areas[keep].argmax()]
