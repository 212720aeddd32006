"""Batches for semantic segmentation, padded to one size."""

from typing import Any, NamedTuple

import numpy as np

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.ops.arrays import Array
from workflow.training.collate.collation import PaddingCollation


class SemanticBatch(NamedTuple):
    """images: float32 (B, 3, H, W). labels: int64 (B, H, W)."""

    images: Array
    labels: Array


class SemanticCollation(PaddingCollation):
    """ignore_index: for padding and ignored pixels; by default the store's."""

    def __init__(self, *, ignore_index: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.ignore_index = ignore_index

    def reads(self, dataset: Dataset) -> list[str]:
        return ["semantic"]

    def collate(self, samples: list[Sample]) -> SemanticBatch:
        dataset, (_, size) = samples[0].dataset, self._padded_size(samples)
        ignored = dataset.ignore_index if self.ignore_index is None else self.ignore_index
        if int(dataset.has_background) <= ignored < dataset.num_classes:
            raise ConfigError(
                f"SemanticCollation: ignore_index {ignored} is the label of "
                f"{dataset.classes[ignored]!r}. Choose another, such as -100."
            )
        labels = np.full((len(samples), *size), ignored, np.int64)
        for sample, plane in zip(samples, labels, strict=True):
            _require_stored_labels(sample)
            semantic = sample.semantic[..., 0]
            is_labelled = (
                True if ignored == dataset.ignore_index else semantic != dataset.ignore_index
            )
            np.copyto(plane[: sample.height, : sample.width], semantic, where=is_labelled)
        return SemanticBatch(self._images(samples, size), self._on_device(labels))


def _require_stored_labels(sample: Sample) -> None:
    stored = np.concatenate([source.column("labels") for source, _ in sample.unedited().layers])
    if not np.array_equal(sample.labels, stored[sample.stored_objects]):
        raise InputError(
            f"SemanticCollation: image {sample.image_id!r} was given other labels, which its "
            "semantic mask does not follow. Map the batch's labels instead, or set masks.labels."
        )
