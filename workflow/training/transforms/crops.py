"""Transforms that choose a window: expansion, sampled crops and fixed crops."""

from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset import Sample
from workflow.errors import InputError
from workflow.kernels.boxes.crop_windows import emitted, sample_windows
from workflow.training.transforms.settings import Colour, Fraction, Positive, Settings, Side
from workflow.training.transforms.steps import (
    Augmentation,
    Step,
    Transform,
    draw_one,
)

_Scale = Annotated[float, Meta(gt=0, le=1)]
_Count = Annotated[int, Meta(ge=1, le=100_000)]
_Bounds = tuple[Fraction, Fraction] | None


class Expand(Augmentation, frozen=True):
    """Put the image anywhere on a canvas of up to `max_ratio` times its sides.

    fill: RGB. The default is SSD's mean.
    """

    probability: Fraction = 0.5
    max_ratio: Annotated[float, Meta(ge=1)] = 4.0
    fill: Colour = (123, 117, 104)

    def apply(self, sample: Sample) -> Sample:
        coin, stretch, across, down = sample.random.random(4).tolist()
        if coin >= self.probability:
            return sample
        ratio = 1 + stretch * (self.max_ratio - 1)
        height, width = int(ratio * sample.height), int(ratio * sample.width)
        left, top = int(across * (width - sample.width)), int(down * (height - sample.height))
        return sample.pad(left, top, width, height, self.fill)


class Sampler(Settings, frozen=True):
    """One of Caffe's batch samplers. Scale and aspect are relative to the image's sides.

    jaccard, sample_coverage, object_coverage: inclusive bounds on what a window shares with an
        object's box, over their union, the window and the box. One object must meet them all.
    max_samples: the windows to stop at; by default there is one try for each of `max_trials`.
    """

    scale: tuple[_Scale, _Scale] = (1.0, 1.0)
    aspect: tuple[Positive, Positive] = (1.0, 1.0)
    jaccard: _Bounds = None
    sample_coverage: _Bounds = None
    object_coverage: _Bounds = None
    max_trials: _Count = 100
    max_samples: _Count | None = None


@lru_cache(64)
def _table(samplers: tuple[Sampler, ...]) -> NDArray[np.float64]:
    """The samplers as the table (S, 13) that `sample_windows` takes."""

    def row(sampler: Sampler) -> list[float]:
        bounds = sampler.jaccard, sampler.sample_coverage, sampler.object_coverage
        ranges = sampler.scale, sampler.aspect, *(each or (0, np.inf) for each in bounds)
        counts = sampler.max_trials, sampler.max_samples or sampler.max_trials
        return [*(end for ends in ranges for end in ends), *counts, any(bounds)]

    return np.array([row(sampler) for sampler in samplers], np.float64)


class _Emitting(Step, frozen=True, kw_only=True):
    """A crop with Caffe's emit constraint.

    emit: which objects it keeps. "centre": those whose box's centre it holds.
        "overlap": those with more than `min_overlap` of their box in it.
    """

    emit: Literal["centre", "overlap"] = "centre"
    min_overlap: Fraction = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_overlap and self.emit != "overlap":
            raise self._error("min_overlap", 'It needs emit = "overlap".')

    def _crop(self, sample: Sample, left: int, top: int, width: int, height: int) -> Sample:
        window, overlap = (left, top, width, height), self.min_overlap
        sample = sample.near(*window)
        keep = emitted(sample.boxes, window, overlap if self.emit == "overlap" else None)
        return sample.crop(*window, keep)


class SampledCrop(_Emitting, Augmentation, frozen=True):
    """Crop to one of all the windows that the samplers find; if they find none, do nothing."""

    samplers: Annotated[tuple[Sampler, ...], Meta(min_length=1)]

    def apply(self, sample: Sample) -> Sample:
        boxes = sample.boxes.compress(~sample.is_stuff, axis=0)
        size = sample.height, sample.width
        windows = sample_windows(_table(self.samplers), boxes, *size, sample.random).tolist()
        return self._crop(sample, *draw_one(windows, sample)) if windows else sample


class FixedCrop(_Emitting, frozen=True):
    """Crop to a size, anywhere for training or from the centre for testing.

    pad: fill a smaller image up at the right and below. fill: RGB.
    """

    height: Side
    width: Side
    position: Literal["random", "centre"] = "random"
    pad: bool = False
    fill: Colour = (0, 0, 0)

    def for_validation(self) -> Transform:
        return replace(self, position="centre")

    def apply(self, sample: Sample) -> Sample:
        spare = sample.width - self.width, sample.height - self.height
        if min(spare) < 0 and not self.pad:
            raise InputError(
                f"FixedCrop: image {sample.image_id!r} is {sample.height} x {sample.width}, and "
                f"cannot give {self.height} x {self.width}. Resize it first, or give pad=True."
            )
        left, top = (
            int(sample.random.integers(each + 1)) if self.position == "random" else each // 2
            for each in (max(spare[0], 0), max(spare[1], 0))
        )
        return self.at(sample, left, top)

    def at(self, sample: Sample, left: int, top: int) -> Sample:
        height, width = min(self.height, sample.height), min(self.width, sample.width)
        cropped = self._crop(sample, left, top, width, height)
        is_whole = (height, width) == (self.height, self.width)
        return cropped if is_whole else cropped.pad(0, 0, self.width, self.height, self.fill)
