"""Batches for semantic segmentation, padded to one size."""

from typing import Any, NamedTuple

import numpy as np

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.ops.arrays import Array
from workflow.training.collate.collation import PaddingCollation
from workflow.training.collate.cuda_devices import is_cuda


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
        for sample in samples:
            _require_stored_labels(sample)
        return SemanticBatch(self._images(samples, size), self._labels(samples, size, ignored))

    def _labels(self, samples: list[Sample], size: tuple[int, int], ignored: int) -> Array:
        """Stack the masks in the store's dtype, which is what a GPU gets, and then widen them."""
        shape, stored = (len(samples), *size), samples[0].dataset.ignore_index
        dtype = np.result_type(*{sample.semantic.dtype for sample in samples})
        on_gpu = is_cuda(self.device)
        narrow, send = self._staging(shape, dtype) if on_gpu else (np.empty(shape, dtype), None)
        for sample, plane in zip(samples, narrow, strict=True):
            plane[sample.height :] = plane[:, sample.width :] = stored
            plane[: sample.height, : sample.width] = sample.semantic[..., 0]
        if send:
            labels = send().long()
            return labels if ignored == stored else labels.masked_fill_(labels == stored, ignored)
        labels = narrow.astype(np.int64)
        if ignored != stored:
            np.copyto(labels, ignored, where=narrow == stored)
        return self._on_device(labels)


def _require_stored_labels(sample: Sample) -> None:
    if not np.array_equal(sample.labels, sample.unedited().column("semantic_labels")):
        raise InputError(
            f"Image {sample.image_id!r} was assigned other labels, which its semantic mask does "
            "not follow. Use sample.replace(labels=...), or set masks.labels."
        )
