"""Turn Ultralytics' settings into transforms, and refuse those that have none."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from workflow import training
from workflow.dataset import Sample
from workflow.dataset.samples.joined_samples import side_by_side
from workflow.errors import ConfigError
from workflow.kernels.image.opencv import cv2
from workflow.training.transforms.mixing import Mixing
from workflow.training.transforms.steps import Transform

_LEAST_SCALE = 0.01  # `scale=1` asks for factors from 0.


def refuse_unsupported(args: Any) -> None:
    """Raise ConfigError, naming every setting that would otherwise be ignored."""
    is_training = args.mode == "train"
    unsupported = {
        "cache": (args.cache, False),
        "rect": (is_training and args.rect, False),
        "perspective": (args.perspective, 0),
        "cutmix": (args.cutmix, 0),
        "copy_paste_mode": (args.copy_paste and args.copy_paste_mode != "flip", "flip"),
    }
    if refused := {name: usual for name, (is_set, usual) in unsupported.items() if is_set}:
        given = ", ".join(f"{name}={getattr(args, name)!r}" for name in refused)
        remedy = ", ".join(f"{name}={usual!r}" for name, usual in refused.items())
        raise ConfigError(
            f"mask-workflow's loader cannot follow {given}. Set {remedy}, or train with "
            "Ultralytics' own on what `mask-workflow export --format yolo` writes."
        )


def training_transform(args: Any, *, mixes_images: bool = True) -> training.Compose:
    """Ultralytics' augmentation. mixes_images: False for the last `close_mosaic` epochs."""
    side, scale = args.imgsz, args.scale
    low, high = scale if isinstance(scale, list | tuple) else (1 - scale, 1 + scale)
    steps: list[Transform] = [training.LongestSide(side, reduced_decoding=True)]
    if mixes_images and args.mosaic:
        canvas = 2 * side, 2 * side
        steps.append(training.Mosaic(*canvas, args.mosaic, long_side=side, reduced_decoding=True))
    if mixes_images and args.copy_paste:
        steps.append(training.MirrorPaste(args.copy_paste))
    scale = max(low, _LEAST_SCALE), high
    steps += [
        training.Affine(args.degrees, args.translate, scale, args.shear, height=side, width=side),
        training.FitBoxes(),
    ]
    if mixes_images and args.mixup:
        steps.append(_MixUp(args.mixup, others=training.Compose(steps)))
    steps += _effects(getattr(args, "augmentations", None))
    if args.hsv_h or args.hsv_s or args.hsv_v:
        steps.append(training.Hsv(args.hsv_h, args.hsv_s, args.hsv_v))
    if args.flipud:
        steps.append(training.Mirror(args.flipud, "vertical"))
    if args.fliplr:
        steps.append(training.Mirror(args.fliplr))
    if args.bgr:
        steps.append(training.SwapChannels(args.bgr))
    return training.Compose(steps)


def _effects(augmentations: list[Any] | None) -> list[Transform]:
    """The user's Albumentations transforms, or else Ultralytics' four rare effects."""
    if augmentations:
        import albumentations

        # The trainer turns them into dicts, to save them in its checkpoints.
        listed = [albumentations.from_dict(x) if isinstance(x, dict) else x for x in augmentations]
        return [_masks_only, training.Albumentations(albumentations.Compose(listed))]
    if augmentations is not None or not find_spec("albumentations"):  # as Ultralytics does
        return []
    return [
        training.Blur(0.01),
        training.Blur(0.01, "median"),
        training.Greyscale(0.01),
        training.Clahe(0.01),
    ]


def _masks_only(sample: Sample) -> Sample:
    """Drop the keypoints and bare boxes that no batch has, and that a pipeline could not move."""
    sample = sample.select(sample.has_mask)
    return sample.replace(keypoints=np.zeros_like(sample.keypoints))


class _MixUp(Mixing, frozen=True):
    """Blend the image about evenly with another of its size, and keep the objects of both.

    It is private because the result's `semantic` and `instance` mean nothing.
    """

    probability: float

    def apply(self, sample: Sample) -> Sample:
        if sample.random.random() >= self.probability:
            return sample
        [other], share = self._draw(sample, 1), sample.random.beta(32, 32)
        both = sample.derive(side_by_side(sample.composition(), other.composition()))
        return both.replace(image=cv2.addWeighted(sample.image, share, other.image, 1 - share, 0))
