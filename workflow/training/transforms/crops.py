"""Transforms that choose a window: expansion, sampled crops, fixed crops and crops of objects."""

import math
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


class ObjectCrop(Step, frozen=True):
    """Draw one of the image's classes evenly, one of its objects, and a window that holds that.

    random_share: of the windows that are left to chance. fill: RGB, which pads a smaller image.
    min_overlap: it keeps the objects with more than this much of their box in the window.
    """

    height: Side
    width: Side
    random_share: Fraction = 0.0
    fill: Colour = (0, 0, 0)
    min_overlap: Fraction = 0.0

    def for_validation(self) -> Transform:
        return self._fixed().for_validation()

    def apply(self, sample: Sample) -> Sample:
        coin, kind, member, across, down, pixel = sample.random.random(6).tolist()
        value = sample.composition()
        objects, starts = value.by_class()
        if coin < self.random_share or not len(objects):
            return self._fixed().apply(sample)
        first, last = starts[int(kind * (len(starts) - 1)) :][:2].tolist()
        chosen = sample.derive(value.only(objects.item(first + int(member * (last - first)))))
        [[x1, y1, x2, y2]] = chosen.clipped_boxes().tolist()
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        if x2 - x1 > self.width or y2 - y1 > self.height:
            x, y = _point_on(chosen, pixel) or (x1 + pixel * (x2 - x1), y1 + kind * (y2 - y1))
        left = _start(x1, x2, x, self.width, sample.width, across)
        return self._fixed().at(sample, left, _start(y1, y2, y, self.height, sample.height, down))

    def _fixed(self) -> FixedCrop:
        size, rule = (self.height, self.width), self.min_overlap
        return _fixed_crop(*size, pad=True, fill=self.fill, emit="overlap", min_overlap=rule)


_fixed_crop = lru_cache(64)(FixedCrop)


def _point_on(sample: Sample, share: float) -> tuple[float, float] | None:
    """The centre of one of the first mask's pixels, if it has any. share: from 0 to under 1."""
    spans = sample.spans
    columns, tops, bottoms = spans.table[spans.start[0] : spans.stop[0]].astype(np.int64).T
    ends = np.cumsum(bottoms - tops)
    if not len(ends):
        return None
    span = ends.searchsorted(pixel := int(share * ends[-1]), "right")
    return columns[span] + 0.5, bottoms[span] - (ends[span] - pixel) + 0.5


def _start(low: float, high: float, point: float, length: int, side: int, share: float) -> int:
    """Draw where a window starts along one side. It holds low..high if it can, or else `point`."""
    least, most = math.ceil(high) - length, math.floor(low)
    if least > most:
        least, most = int(point) + 1 - length, int(point)
    least, most = (min(max(each, 0), max(side - length, 0)) for each in (least, most))
    return least + int(share * (most - least + 1))
