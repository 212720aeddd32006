"""Adapters for torchvision's detection models and for torch's DataLoader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError
from workflow.ops.arrays import Array
from workflow.training.collate.collation import Collation
from workflow.training.transforms.steps import Transform, outputs_of


class DetectionBatch(NamedTuple):
    """What torchvision's detection models take: `model(*batch)`."""

    images: list[Array]
    targets: list[dict[str, Any]]


class DetectionCollation(Collation):
    """Images as float32 (3, H, W), each with `boxes`, `labels`, uint8 `masks`, `area`, `iscrowd`,
    `image_id`, and `origin` for `to_coco_results`.

    masks: by default they are given if the store has any.
    """

    def __init__(self, *, masks: bool | None = None, device: Any = "cpu", **options: Any) -> None:
        super().__init__(device=device, **options)
        self.masks = masks

    def reads(self, dataset: Dataset) -> list[str]:
        return ["image_id", "areas", "masks"]

    def collate(self, samples: list[Sample]) -> DetectionBatch:
        self._require_background(samples[0].dataset)
        dataset, sizes = samples[0].dataset, [(sample.height, sample.width) for sample in samples]
        with_masks = dataset.has_masks if self.masks is None else self.masks
        chosen = [(s, self._included(s, with_masks=with_masks).nonzero()[0]) for s in samples]
        images, masks = list(map(self._image, samples)), [None] * len(samples)
        if with_masks:
            dataset.require_masks()
            masks = self._batch_masks([s.spans.select(rows) for s, rows in chosen], sizes, np.uint8)
        targets = [self._target(*pair, own) for pair, own in zip(chosen, masks, strict=True)]
        return DetectionBatch(images, targets)

    def _image(self, sample: Sample) -> Array:
        return self._images([sample], (sample.height, sample.width))[0]

    def _target(self, sample: Sample, objects: NDArray, masks: Array | None) -> dict[str, Any]:
        """objects: (K,), those that are included. masks: theirs, (K, H, W)."""
        arrays: dict[str, Array] = {
            "boxes": sample.boxes.take(objects, 0),
            "labels": sample.labels[objects],
            "area": sample.areas[objects],
            "iscrowd": sample.is_crowd[objects].astype(np.int64),
            "origin": sample.origin,
        }
        placed = {name: self._on_device(array) for name, array in arrays.items()}
        if masks is not None:
            placed["masks"] = masks
        return {"image_id": sample.image_id, **placed}


class TvTensorCollation(DetectionCollation):
    """The same as `tv_tensors`, for v2 transforms. An 8-bit image is uint8 unless normalised."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.device is None:
            raise ConfigError('TvTensorCollation: give a device, such as "cpu".')

    def _image(self, sample: Sample) -> Array:
        from torchvision import tv_tensors

        if sample.unedited().normalisation or sample.unedited().depth() != "plain":
            return tv_tensors.Image(super()._image(sample))
        return tv_tensors.Image(self._on_device(sample.image).permute(2, 0, 1))

    def _target(self, sample: Sample, objects: NDArray, masks: Array | None) -> dict[str, Any]:
        from torchvision import tv_tensors

        target, size = super()._target(sample, objects, masks), (sample.height, sample.width)
        target["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)
        if "masks" in target:
            target["masks"] = tv_tensors.Mask(target["masks"])
        return target


def _with_images(samples: list[Any]) -> list[Any]:
    """Decode the images in the worker, or else the main process would."""
    for sample in samples:
        getattr(sample, "image", None)
    return samples


@dataclass(frozen=True)
class TransformAndCollate:
    """A `collate_fn` for torch's DataLoader, whose workers then run the transform too."""

    transform: Transform
    collate: Callable[[list[Any]], Any] = _with_images

    def __call__(self, samples: Sequence[Sample]) -> Any:
        return self.collate([each for one in samples for each in outputs_of(self.transform, one)])
