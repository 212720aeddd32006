"""Batches for Hugging Face's Mask2Former and MaskFormer."""

from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.dataset.samples.mask_layers import flattened
from workflow.errors import ConfigError
from workflow.kernels.masks.moved_spans import move_spans
from workflow.kernels.masks.span_regions import region_of, without
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of
from workflow.ops.arrays import Array, Call
from workflow.training.collate.collation import PaddingCollation
from workflow.training.collate.semantic import require_stored_labels, spans_of_labels
from workflow.training.transforms.photometric import Normalise

Task = Literal["instance", "semantic", "panoptic"]
Segments = tuple[Spans, NDArray[np.int64]]  # N masks, and the label (N,) of each

IMAGENET = Normalise((123.675, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375))


class Mask2FormerCollation(PaddingCollation):
    """The dict that `Mask2FormerImageProcessor` gives, for `model(**batch)`.

    It has float32 `pixel_values` (B, 3, H, W) and int64 `pixel_mask` (B, H, W), and for each image
    float32 `mask_labels` (N, H, W) and int64 `class_labels` (N,), which `id2label` names.
    Images get ImageNet's normalisation, unless a step gave them another.

    task: "instance" gives each object's whole mask, and "semantic" each class of `semantic`.
        "panoptic" gives the visible part of each object, and then each class of stuff.
    mask_ratio: masks are this many times smaller a side. The loss samples them at any size.
    """

    usual_normalisation = IMAGENET

    def __init__(
        self, task: Task = "instance", *, mask_ratio: int = 1, device: Any = "cpu", **options: Any
    ) -> None:
        super().__init__(device=device, **options)
        call = Call("Mask2FormerCollation")
        call.choice("task", task, get_args(Task))
        self.task, self.mask_ratio = task, call.integer("mask_ratio", mask_ratio, 1)

    def id2label(self, dataset: Dataset) -> dict[int, str]:
        """The name of each class that the model predicts, for its configuration."""
        return dict(enumerate(dataset.classes[self._first_label(dataset) :]))

    def reads(self, dataset: Dataset) -> list[str]:
        others = {"instance": ["masks"], "semantic": [], "panoptic": ["instance"]}
        return ["semantic", *others[self.task]]

    def collate(self, samples: list[Sample]) -> dict[str, Any]:
        return self._painted(list(map(with_normalisation, samples)), self._segments(samples))

    def _sizes(self, samples: list[Sample]) -> tuple[NDArray, tuple[int, int], tuple[int, int]]:
        """Each sample's height and width (B, 2), the batch's, and its masks'."""
        sizes, (height, width) = self._padded_size(samples)
        return sizes, (height, width), (-(-height // self.mask_ratio), -(-width // self.mask_ratio))

    def _segments(self, samples: list[Sample]) -> list[Segments]:
        _, size, mask_size = self._sizes(samples)
        return [self._targets(sample, size, mask_size) for sample in samples]

    def _painted(self, samples: list[Any], segments: list[Segments]) -> dict[str, Any]:
        """Make the tensors. Of the samples it needs only `height`, `width` and `write_planes`."""
        sizes, size, mask_size = self._sizes(samples)
        spans, labels = zip(*segments, strict=True)
        masks = self._object_masks(Spans.join(spans), mask_size, np.float32)
        ends = offsets_of(list(map(len, spans)))
        return {
            "pixel_values": self._images(samples, size),
            "pixel_mask": self._pixel_mask(sizes, size),
            "mask_labels": [masks[start:stop] for start, stop in pairwise(ends)],
            "class_labels": list(map(self._on_device, labels)),
        }

    def _first_label(self, dataset: Dataset) -> int:
        """The store's label of class 0. Background is a class only where every pixel needs one."""
        return int(dataset.has_background and self.task != "semantic")

    def _targets(
        self, sample: Sample, size: tuple[int, int], mask_size: tuple[int, int]
    ) -> Segments:
        """The masks that have a pixel once the frame `size` shrinks to `mask_size`, and classes."""
        sample.dataset.require_masks()
        find = {"instance": _instances, "semantic": _classes, "panoptic": _panoptic_segments}
        spans, labels = find[self.task](sample)
        if mask_size != size:
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new)
                for old, new in zip(size, mask_size, strict=True)
            )
            spans = move_spans(spans, size, rows, columns, (0, 0))
        classes = labels - self._first_label(sample.dataset)
        keep = (spans.stop > spans.start) & (classes >= 0)
        return spans.select(keep), classes[keep]

    def _pixel_mask(self, sizes: NDArray, size: tuple[int, int]) -> Array:
        """(B, *size), 1 on each image and 0 on its padding. sizes: (B, 2)."""
        rows, columns = (
            self._on_device((np.arange(side) < own[:, None]).astype(np.int64))
            for side, own in zip(size, sizes.T, strict=True)
        )
        return rows[:, :, None] & columns[:, None, :]


def with_normalisation(sample: Sample) -> Sample:
    """The sample with ImageNet's normalisation, unless a step has given it one."""
    return sample if sample.unedited().normalisation else IMAGENET(sample)


def _instances(sample: Sample) -> Segments:
    """Objects that are neither crowds nor stuff, less any ignored pixels that lie over them."""
    keep, ignored = ~(sample.is_crowd | sample.is_stuff), sample.dataset.ignore_index
    if not keep.any() and all(each.is_stuff for each in sample.dataset._manifest.classes):
        raise ConfigError(
            f"Mask2FormerCollation: {sample.dataset.location} has regions of classes, and no "
            'instances. Give task="semantic".'
        )
    spans = sample.spans.select(keep)
    # Most images have none, which their stored masks show without being resampled.
    layers = flattened(sample.unedited().mask_layers)
    if any(layer.labels("semantic")[0].max() == ignored for layer in layers):
        is_ignored, both = spans_of_labels(sample.semantic[..., 0] == ignored)
        spans = without(spans, region_of(both.select(is_ignored > 0)))
    return spans, sample.labels[keep]


def _classes(sample: Sample) -> Segments:
    require_stored_labels(sample)
    labels, spans = spans_of_labels(sample.semantic[..., 0])
    keep = labels != sample.dataset.ignore_index
    return spans.select(keep), labels[keep]


def _panoptic_segments(sample: Sample) -> Segments:
    """Each object's visible part, in order, and then the stuff by rising label. No crowds."""
    require_stored_labels(sample)
    instance, semantic = sample.instance[..., 0], sample.semantic[..., 0]
    count, dataset = len(sample.labels), sample.dataset
    # The label of each segment's number: 1 + an object's index, or 1 + count + a class of stuff.
    labels = np.hstack(
        [-1, np.where(sample.is_crowd, -1, sample.labels), range(dataset.num_classes)]
    )
    labels[1 + count + sample.labels[sample.is_stuff & sample.is_crowd]] = -1
    numbers = semantic.astype(np.min_scalar_type(len(labels))) + (1 + count)
    np.copyto(numbers, instance, "unsafe", where=instance > 0)
    numbers[(instance > count) | (semantic == dataset.ignore_index)] = 0
    found, spans = spans_of_labels(numbers)
    keep = labels[found] >= 0
    return spans.select(keep), labels[found[keep]]
