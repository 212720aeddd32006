"""Give torchvision's Mask R-CNN its mask targets from runs, without painting any mask."""

from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.integrations.hooks import TrainerPackage
from workflow.integrations.training_checks import require_instances
from workflow.kernels.masks.moved_spans import move_spans
from workflow.kernels.masks.spans import Spans
from workflow.ops.targets import targets_from_spans
from workflow.training.collate.collation import import_torch
from workflow.training.collate.pytorch import DetectionBatch, DetectionCollation

Model = TypeVar("Model")

_TORCHVISION = TrainerPackage("torchvision", "torchvision", "0.29.1")
_RoIHeads: Any = _TORCHVISION.hook(
    "models.detection.roi_heads.RoIHeads", "forward", "has_mask", "select_training_samples"
)
torch = import_torch()
_HAVE_INSTANCES: WeakSet[Dataset] = WeakSet()


class ObjectRuns:
    """The masks of an image's objects, as runs. size: the image's height and width."""

    def __init__(self, spans: Spans, size: tuple[int, int]) -> None:
        self.spans, self.size = spans, size

    def targets(self, size: tuple[int, int], rois: Any, matches: Any, side: int) -> Any:
        """What torchvision makes of the bitmaps: float32 (R, side, side), on the CPU.

        size: the image's after the model's own resize. rois: (R, 4), in it. matches: (R,).
        """
        rows, columns = map(_nearest, self.size, size)
        spans = move_spans(self.spans, self.size, rows, columns, (0, 0))
        return targets_from_spans(spans, size, rois.cpu(), matches.cpu(), side, 0, False)


class MaskRunsCollation(DetectionCollation):
    """`DetectionCollation` with `mask_runs` in place of `masks`, for `use_mask_runs`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(masks=False, **options)

    def collate(self, samples: list[Sample]) -> DetectionBatch:
        dataset = samples[0].dataset
        dataset.require_masks()
        chosen = []
        for sample in samples:
            [objects] = self._included(sample, with_masks=True).nonzero()
            chosen.append(sample.derive(sample.composition(shares_image=True).selected(objects)))
        is_empty = not any(len(sample.labels) for sample in chosen)
        if is_empty and self.training is not False and dataset not in _HAVE_INSTANCES:
            require_instances(dataset)
            _HAVE_INSTANCES.add(dataset)
        batch = super().collate(chosen)
        for sample, target in zip(chosen, batch.targets, strict=True):
            # Not "masks", which the model would resize.
            target["mask_runs"] = ObjectRuns(sample.spans, (sample.height, sample.width))
        return batch


class MaskRunsRoIHeads(_RoIHeads):
    """torchvision's RoI heads, which in training leave the mask loss to `_mask_loss`."""

    def has_mask(self) -> bool:
        return not self.training

    def select_training_samples(self, proposals: list, targets: list) -> tuple:
        self._sampled = super().select_training_samples(proposals, targets)
        return self._sampled

    def forward(self, features: Any, proposals: list, sizes: list, targets: Any = None) -> tuple:
        detections, losses = super().forward(features, proposals, sizes, targets)
        if self.training:
            losses["loss_mask"] = self._mask_loss(features, sizes, targets)
        return detections, losses

    def _mask_loss(self, features: Any, sizes: list, targets: list[dict[str, Any]]) -> Any:
        if not all("mask_runs" in target for target in targets):
            raise InputError(
                "use_mask_runs: a target has no mask_runs. Collate with MaskRunsCollation()."
            )
        sampled = self._sampled
        del self._sampled  # A saved model must not hold its last batch.
        rois, matches, labels = (
            [values[own > 0] for values, own in zip(column, sampled[2], strict=True)]
            for column in sampled[:3]
        )
        logits = self.mask_predictor(self.mask_head(self.mask_roi_pool(features, rois, sizes)))
        if not len(logits):
            return logits.sum()  # 0, and every parameter still gets a gradient.
        wanted = [
            target["mask_runs"].targets(size, boxes.float(), matched, logits.shape[-1])
            for target, size, boxes, matched in zip(targets, sizes, rois, matches, strict=True)
        ]
        of_own_class = logits[torch.arange(len(logits)), torch.cat(labels)]
        return torch.nn.functional.binary_cross_entropy_with_logits(
            of_own_class, torch.cat(wanted).to(logits.device, rois[0].dtype)
        )


def use_mask_runs(model: Model) -> Model:
    """Make this Mask R-CNN train on the targets of `MaskRunsCollation`, and return it.

    Its losses, its predictions and its `state_dict` stay the same. No other model is affected.
    """
    heads: Any = getattr(model, "roi_heads", None)
    if type(heads) not in (_RoIHeads, MaskRunsRoIHeads) or not _RoIHeads.has_mask(heads):
        raise ConfigError(
            f"use_mask_runs: this {type(model).__name__} lacks torchvision's own RoIHeads with a "
            "mask head. Give it a MaskRCNN, before wrapping or compiling that."
        )
    heads.__class__ = MaskRunsRoIHeads
    return model


def _nearest(old: int, new: int) -> NDArray[np.int64]:
    """(new,), the old pixel that each new one takes when the model resizes a mask."""
    places = torch.arange(old, dtype=torch.float32, device="cpu").view(1, 1, old, 1)
    return torch.nn.functional.interpolate(places, (new, 1)).long().numpy().ravel()
