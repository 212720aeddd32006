"""Batches for Ultralytics' segmentation models."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.kernels.image.opencv import cv2
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Array, Call
from workflow.training.collate.collation import Collation


class _Objects(NamedTuple):
    """An image's M objects. by_area: the indices of those in the batch, the largest first."""

    classes: NDArray[np.float32]
    boxes: NDArray[np.float32]
    spans: Spans
    by_area: NDArray[np.int64]


class YoloCollation(Collation):
    """Ultralytics' dict for B images of one size, with N objects.

    img: uint8 (B, 3, H, W), RGB. cls: float32 (N, 1). batch_idx: float32 (N,), each one's image.
    bboxes: float32 (N, 4), centre and size as fractions of the image.
    masks: uint8 (N, h, w), where h and w are H and W over `mask_ratio`. With `overlap_mask` it is
        (B, h, w), and numbers each image's objects from 1, in int32 if one has over 255. They
        are then in order of falling area, so that small ones are on top.
    sem_masks: float32 (B, h, w), the class of the smallest object on each pixel, or 0.
    im_file, ori_shape, resized_shape, ratio_pad: tuples, with an entry for each image.

    Crowds and objects without a mask are left out of validation too: Ultralytics cannot ignore one.

    class_indices: each label's `cls`; objects with other labels are left out. By default the
        store's classes are numbered from 0, in order.
    """

    def __init__(
        self,
        *,
        mask_ratio: int = 4,
        overlap_mask: bool = True,
        class_indices: Mapping[int, int] | None = None,
        device: Any = "cpu",
    ) -> None:
        super().__init__(training=True, device=device)
        call = Call("YoloCollation")
        self.mask_ratio, self.overlap_mask = call.integer("mask_ratio", mask_ratio, 1), overlap_mask
        self.class_indices = class_indices
        for index in (class_indices or {}).values():
            call.integer("a class's index", index, 0)

    def reads(self, dataset: Dataset) -> list[str]:
        return ["file_name", "masks"]

    def collate(self, samples: list[Sample]) -> dict[str, Any]:
        dataset = samples[0].dataset
        dataset.require_masks()
        images = self._images_of_one_size(samples)
        height, width = images.shape[2:]
        size = height // self.mask_ratio, width // self.mask_ratio
        if min(size) == 0:
            raise ConfigError(
                f"YoloCollation: mask_ratio = {self.mask_ratio} leaves no pixel of an image of "
                f"{height} x {width}. Choose a smaller one."
            )
        indices = self.class_indices
        if indices is None:
            indices = {label: index for index, label in enumerate(sorted(dataset.category_ids))}
        objects = [self._objects(sample, indices, size) for sample in samples]
        stacked = [each.spans.select(each.by_area) for each in objects]
        class_maps = self._index_maps(stacked, size, [x.classes[x.by_area] for x in objects])
        rows = [each.by_area if self.overlap_mask else np.sort(each.by_area) for each in objects]
        counts, pairs = list(map(len, rows)), list(zip(objects, rows, strict=True))
        if self.overlap_mask:
            numbers = np.arange(1, max(counts) + 1, dtype="u1" if max(counts) <= 255 else "i4")
            masks = self._index_maps(stacked, size, [numbers[:count] for count in counts])
        else:
            spans = Spans.join([each.spans.select(own) for each, own in pairs])
            masks = self._object_masks(spans, size, np.uint8)
        boxes = np.concatenate([each.boxes[own] for each, own in pairs])
        classes = np.concatenate([each.classes[own] for each, own in pairs])
        return {
            "batch_idx": self._on_device(np.arange(len(samples), dtype=np.float32).repeat(counts)),
            "bboxes": self._on_device(centred_boxes(boxes, height, width)),
            "cls": self._on_device(classes[:, None]),
            "im_file": tuple(map(_file_name, samples)),
            "img": images,
            "masks": masks,
            "ori_shape": tuple((y2 - y1, x2 - x1) for x1, y1, x2, y2 in map(_window, samples)),
            "ratio_pad": tuple(map(_ratio_and_padding, samples)),
            "resized_shape": ((height, width),) * len(samples),
            "sem_masks": class_maps,
        }

    def _objects(
        self, sample: Sample, indices: Mapping[int, int], size: tuple[int, int]
    ) -> _Objects:
        classes = self._classes(sample, indices)
        spans = sample.derive(sample.unedited()).resize(*size).spans
        areas, boxes = spans.measure()[0], sample.clipped_boxes()
        keep = self._is_included(boxes, sample.is_stuff, sample.is_crowd) & (classes >= 0)
        if not areas[keep].all():  # Only then are masks needed at the image's size too.
            keep &= sample.has_mask | _is_too_thin_to_show(sample)
        [rows] = keep.nonzero()
        return _Objects(classes, boxes, spans, rows[np.argsort(-areas[rows], kind="stable")])

    def _classes(self, sample: Sample, indices: Mapping[int, int]) -> NDArray[np.float32]:
        """(M,), each object's `cls`, or -1."""
        labels = sample.labels.tolist()
        if self.class_indices is None and (unknown := set(labels) - indices.keys()):
            raise InputError(
                f"YoloCollation: image {sample.image_id!r} has the label {min(unknown)}, which is "
                "none of the store's classes. Give class_indices for the labels that you assign."
            )
        return np.array([indices.get(label, -1) for label in labels], np.float32)

    def _images(self, samples: list[Sample], size: tuple[int, int]) -> Array:
        """Stack images of one size as uint8 (B, 3, *size)."""
        images, send = self._staging((len(samples), 3, *size), np.uint8)
        for sample, planes in zip(samples, images, strict=True):
            if sample.unedited().normalisation:
                raise ConfigError(
                    "YoloCollation: Ultralytics takes bytes, and scales them itself. Leave "
                    "Normalise out of the transform."
                )
            sample.require_rgb("YoloCollation")
            cv2.split(sample.image, list(planes))
        return send()


def _is_too_thin_to_show(sample: Sample) -> NDArray[np.bool_] | bool:
    """(M,). Where an image was only shrunk, an object that lost its mask must still be found."""
    value = sample.unedited()
    return not value.is_cropped and len(value.layers) == 1 and value.had_masks()


def centred_boxes(corners: NDArray[np.float32], height: int, width: int) -> NDArray[np.float32]:
    """Convert (M, 4) corners in pixels to centres and sizes, as fractions of the image."""
    near, far = corners[:, :2], corners[:, 2:]
    return np.hstack([(near + far) / 2, far - near]) / np.array([width, height] * 2, np.float32)


def _ratio_and_padding(sample: Sample) -> tuple[tuple[float, float], tuple[float, float]]:
    """The stored image's or the tile's scale in y and x, and its left and top in a letterbox."""
    across, _, left, _, down, top = sample.unedited().layers[0].geometry.terms
    x, y, _, _ = _window(sample)
    return (down, across), (left + x * across, top + y * down)


def _window(sample: Sample) -> tuple[int, int, int, int]:
    """What Ultralytics takes for the image: a tile's part of the stored one, or all of that."""
    return getattr(sample, "window", None) or (0, 0, sample.stored.width, sample.stored.height)


def _file_name(sample: Sample) -> str:
    """A tile's is as in an export, since saved predictions are filed by it."""
    if window := getattr(sample, "window", None):
        return "{}_{}_{}_{}_{}.png".format(posixpath.splitext(sample.file_name)[0], *window)
    return sample.file_name
