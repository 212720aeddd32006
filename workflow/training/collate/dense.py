"""Batches for MXNet's Mask R-CNN, padded to one size."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.ops.arrays import Array, Call
from workflow.ops.mask_runs import MaskRuns, padded_spans
from workflow.training.collate.collation import PaddingCollation


class DenseBatch(NamedTuple):
    """B images, M objects, N RoIs and C classes. Padding is -1, or 0 in images, masks and targets.

    images: float32 (B, 3, H, W). sizes: (B, 2), heights and widths before padding.
    origins: int64 (B, 12), for `to_coco_results`.
    gt_boxes: (B, M, 4). gt_labels, gt_is_crowd: (B, M). gt_masks: bool (B, M, H, W).
    rois, box_targets: (B, N, 4). matches, cls_targets: (B, N).
    mask_targets, mask_cls: (B, N, C, h, w), as `ops.mrcnn_mask_target` gives them.
    The last six are None if the store has no RoIs.
    """

    images: Array
    sizes: Array
    origins: Array
    gt_boxes: Array
    gt_labels: Array
    gt_is_crowd: Array
    gt_masks: Array
    rois: Array = None
    matches: Array = None
    cls_targets: Array = None
    box_targets: Array = None
    mask_targets: Array = None
    mask_cls: Array = None


class DenseCollation(PaddingCollation):
    """MXNet's tensors. num_rois: N; by default the most that a sample has, and at least 1.

    masks: "runs" gives `gt_masks` as `ops.MaskRuns`, for the mask operators, and paints nothing.
    """

    def __init__(
        self,
        *,
        num_rois: int | None = None,
        masks: Literal["bitmaps", "runs"] = "bitmaps",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.masks = Call("DenseCollation").choice("masks", masks, ("bitmaps", "runs"))
        self.num_rois = num_rois

    def reads(self, dataset: Dataset) -> list[str]:
        return ["masks", "rois.boxes", "rois.matches", "rois.labels"]

    def collate(self, samples: list[Sample]) -> DenseBatch:
        dataset, (sizes, size) = samples[0].dataset, self._padded_size(samples)
        dataset.require_masks()
        images = self._images(samples, size)
        # Otherwise `select` would copy each image.
        samples = [sample.derive(sample.composition(shares_image=True)) for sample in samples]
        samples = [sample.select(self._included(sample, with_masks=True)) for sample in samples]
        masks = self._masks(samples, size)
        count = masks.shape[1]
        objects = [
            _padded([getattr(sample, name) for sample in samples], count, padding)
            for name, padding in (("boxes", -1), ("labels", -1), ("is_crowd", False))
        ]
        has_rois = dataset.reader.manifest.job.settings["targets.rois"] != "none"
        return DenseBatch(
            images,
            self._on_device(sizes),
            self._origins(samples),
            *[*map(self._on_device, objects), masks],
            *(self._rois(samples) if has_rois else []),
        )

    def _masks(self, samples: list[Sample], size: tuple[int, int]) -> Array:
        if self.masks == "runs":
            runs = MaskRuns.of(samples, size)
            return MaskRuns(self._on_device(runs.words), runs.shape)
        spans = padded_spans([sample.spans for sample in samples])
        return self._object_masks(spans, size, np.bool_).reshape(len(samples), -1, *size)

    def _rois(self, samples: list[Sample]) -> list[Array]:
        call, tables = Call("DenseCollation"), [sample.rois for sample in samples]
        count = max(1, *map(len, tables))
        if self.num_rois is not None:
            positives = max(int((rois.matches >= 0).sum()) for rois in tables)
            count = call.integer("num_rois, to hold every positive,", self.num_rois, positives)
        columns = [
            self._on_device(_padded([getattr(rois, name) for rois in tables], count, padding))
            for name, padding in (
                ("boxes", -1),
                ("matches", -1),
                ("labels", -1),
                ("box_targets", 0),
            )
        ]
        dense = samples[0].dataset.dense_mask_targets(samples, count)
        return [*columns, *map(self._view_on_device, dense)]

    def _view_on_device(self, view: NDArray) -> Array:
        """Move a broadcast view to the device, copying only its distinct values."""
        if self.device is None:
            return view
        distinct = view[tuple(slice(None if stride else 1) for stride in view.strides)]
        return self._on_device(distinct.copy()).expand(view.shape)


def _padded(arrays: list[NDArray], count: int, padding: Any) -> NDArray:
    """Stack the arrays, each cut or padded to `count` rows."""
    result = np.full((len(arrays), count, *arrays[0].shape[1:]), padding, arrays[0].dtype)
    for rows, array in zip(result, arrays, strict=True):
        rows[: len(array)] = array[:count]
    return result
