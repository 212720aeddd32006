"""Batches for DETR and its descendants, such as RF-DETR."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import InputError
from workflow.ops.arrays import Array
from workflow.training.collate.collation import PaddingCollation


class DetrBatch(NamedTuple):
    """images: float32 (B, 3, H, W). padding: bool (B, H, W), True outside each image."""

    images: Array
    padding: Array
    targets: list[dict[str, Array]]


class DetrCollation(PaddingCollation):
    """Padded images, and for each a dict of its N objects. Crowds are left out, in validation too.

    A dict has `boxes` (N, 4), the centre, width and height as fractions of the unpadded image;
    `labels`, which count the classes from 0; `area`; `iscrowd`; bool `masks` (N, h, w), unpadded;
    `image_id` (1,), as in `to_coco`; and the heights and widths `size` and `orig_size`.

    masks: by default they are given if the store has any.
    """

    def __init__(self, *, masks: bool | None = None, device: Any = "cpu", **options: Any) -> None:
        super().__init__(device=device, **options)
        self.masks = masks

    @staticmethod
    def stored_labels(dataset: Dataset) -> list[int]:
        """The data set's label for each of a batch's. Background and unused labels have none."""
        return sorted(label for label in dataset.category_ids if label >= dataset.has_background)

    def reads(self, dataset: Dataset) -> list[str]:
        return ["areas", "masks"]

    def collate(self, samples: list[Sample]) -> DetrBatch:
        sizes, size = self._padded_size(samples)
        padding = np.zeros((len(samples), *size), np.bool_)
        for outside, (height, width) in zip(padding, sizes, strict=True):
            outside[height:] = outside[:, width:] = True
        dataset = samples[0].dataset
        labels = {stored: label for label, stored in enumerate(self.stored_labels(dataset))}
        with_masks = dataset.has_masks if self.masks is None else self.masks
        chosen = [(s, self._included(s, with_masks=with_masks).nonzero()[0]) for s in samples]
        targets = [self._target(sample, objects, labels) for sample, objects in chosen]
        if with_masks:
            dataset.require_masks()
            spans = [sample.spans.select(objects) for sample, objects in chosen]
            masks = self._batch_masks(spans, [(s.height, s.width) for s in samples], np.bool_)
            for target, own in zip(targets, masks, strict=True):
                target["masks"] = own
        return DetrBatch(self._images(samples, size), self._on_device(padding), targets)

    def _is_included(self, boxes: NDArray, is_stuff: NDArray, is_crowd: NDArray) -> NDArray:
        """DETR's loss does not read `iscrowd`, and may be computed in validation."""
        return super()._is_included(boxes, is_stuff, is_crowd) & ~is_crowd

    def _target(self, sample: Sample, objects: NDArray, labels: dict[int, int]) -> dict[str, Array]:
        """objects: (N,), those that are included."""
        size, stored = (sample.height, sample.width), sample.dataset[sample.index]
        corners = sample.clipped_boxes()[objects] / np.array(size[::-1] * 2, np.float32)
        near, far = corners[:, :2], corners[:, 2:]
        try:
            numbers = [labels[label] for label in sample.labels[objects].tolist()]
        except KeyError as error:
            raise InputError(
                f"DetrCollation: image {sample.image_id!r} has an object with the label {error}, "
                "which is no class. Give it a class's label, or leave it out."
            ) from None
        arrays: dict[str, NDArray] = {
            "boxes": np.hstack([(near + far) / 2, far - near]),
            "labels": np.array(numbers, np.int64),
            "image_id": np.array([sample.dataset._coco_ids.images.ids[sample.index]], np.int64),
            "area": sample.areas[objects],
            "iscrowd": np.zeros(len(objects), np.int64),
            "orig_size": np.array([stored.height, stored.width], np.int64),
            "size": np.array(size, np.int64),
            "origin": sample.origin,
        }
        return {name: self._on_device(array) for name, array in arrays.items()}
