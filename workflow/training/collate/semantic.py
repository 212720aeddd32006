"""Batches for semantic segmentation, padded to one size."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.kernels.codecs.png_regions import spans_by_value
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Array
from workflow.training.collate.collation import PaddingCollation
from workflow.training.collate.cuda_devices import painting_gpu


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
            require_stored_labels(sample)
        return SemanticBatch(self._images(samples, size), self._labels(samples, size, ignored))

    def _labels(self, samples: list[Sample], size: tuple[int, int], ignored: int) -> Array:
        """(B, *size). A GPU gets each label's runs, and paints them."""
        stored, masks = samples[0].dataset.ignore_index, [s.semantic[..., 0] for s in samples]
        if painting_gpu(self.device):
            found = list(map(spans_of_labels, masks))
            spans = [each.select(values != stored) for values, each in found]
            values = [values[values != stored] for values, _ in found]
            return self._index_maps(spans, size, values, ignored)
        labels = np.empty((len(samples), *size), np.int64)
        for mask, plane in zip(masks, labels, strict=True):
            height, width = mask.shape
            plane[height:] = plane[:, width:] = ignored
            plane[:height, :width] = mask
            if ignored != stored:
                np.copyto(plane[:height, :width], ignored, where=mask == stored)
        return self._on_device(labels)


def require_stored_labels(sample: Sample) -> None:
    if not np.array_equal(sample.labels, sample.unedited().column("semantic_labels")):
        raise InputError(
            f"Image {sample.image_id!r} was assigned other labels, which its semantic mask does "
            "not follow. Use sample.replace(labels=...), or set masks.labels."
        )


def spans_of_labels(labels: NDArray) -> tuple[NDArray[np.int64], Spans]:
    """The V values that occur, rising, and the mask of each.

    labels: (H, W), bool or unsigned, of up to four bytes and below 2 ** 24.
    """
    height, width = labels.shape
    lines = np.zeros((height, 1 + width * labels.itemsize), np.uint8)  # a PNG's unfiltered rows
    lines[:, 1:] = np.ascontiguousarray(labels).view(np.uint8)
    lines.flags.writeable = False
    return spans_by_value(lines.ravel(), height, width)
