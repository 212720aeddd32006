"""Transforms of a sample's colours."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from workflow.dataset import Sample
from workflow.dataset.samples.rendering.planes import Normalisation
from workflow.dataset.samples.rendering.resampling import Rgb
from workflow.kernels.image.pixel_values import distort, shift_hsv
from workflow.training.transforms.settings import Fraction, Positive
from workflow.training.transforms.steps import Augmentation, Step

_Factor = Annotated[float, Meta(ge=0)]


class Distort(Augmentation, frozen=True):
    """Caffe's photometric distortion. The defaults are SSD300's.

    brightness, hue: the most that is added or taken away, of 255 levels and of 180 hues.
    contrast, saturation: the ranges of their factors.
    """

    brightness: Annotated[float, Meta(ge=0, le=255)] = 32.0
    contrast: tuple[_Factor, _Factor] = (0.5, 1.5)
    saturation: tuple[_Factor, _Factor] = (0.5, 1.5)
    hue: Annotated[float, Meta(ge=0, le=180)] = 18.0
    brightness_probability: Fraction = 0.5
    contrast_probability: Fraction = 0.5
    saturation_probability: Fraction = 0.5
    hue_probability: Fraction = 0.5
    shuffle_probability: Fraction = 0.0

    def apply(self, sample: Sample) -> Sample:
        sample.require_rgb("Distort")
        return sample.recolour(self.draw(sample.random))

    def draw(self, random: np.random.Generator) -> "Distortion":
        draws = iter(random.random(10).tolist())

        def maybe(probability: float, low: float, high: float, otherwise: float) -> float:
            value = low + next(draws) * (high - low)
            return value if next(draws) < probability else otherwise

        return Distortion(
            maybe(self.brightness_probability, -self.brightness, self.brightness, 0),
            maybe(self.contrast_probability, *self.contrast, 1),
            maybe(self.saturation_probability, *self.saturation, 1),
            maybe(self.hue_probability, -self.hue, self.hue, 0),
            next(draws) < 0.5,
            random.permutation(3).tolist() if next(draws) < self.shuffle_probability else None,
        )


@dataclass(frozen=True)
class Distortion:
    """One draw of `Distort`, as a function of RGB pixels. Each change rounds to bytes."""

    brightness: float
    contrast: float
    saturation: float
    hue: float
    is_contrast_last: bool
    channels: list[int] | None

    def __call__(self, pixels: Rgb) -> Rgb:
        first, last = (1.0, self.contrast) if self.is_contrast_last else (self.contrast, 1.0)
        result = distort(pixels, self.brightness, first, self.saturation, self.hue, last)
        return result.take(self.channels, axis=2) if self.channels else result


class Hsv(Augmentation, frozen=True):
    """Shift hues, and scale saturation and value. The defaults are YOLO's.

    hue: the most that is added or taken away, in turns of the colour wheel.
    saturation, value: each one's factor is drawn from 1 less this to 1 plus this.
    """

    hue: Fraction = 0.015
    saturation: Fraction = 0.7
    value: Fraction = 0.4

    def apply(self, sample: Sample) -> Sample:
        most = self.hue, self.saturation, self.value
        hue, saturation, value = (sample.random.uniform(-1, 1, 3) * most).tolist()
        change = partial(shift_hsv, hue=hue, saturation=1 + saturation, value=1 + value)
        if not any(most):
            return sample
        sample.require_rgb("Hsv")
        return sample.recolour(change)


class Normalise(Step, frozen=True):
    """Makes `planes`, and so a collation's images, (pixel - mean) * scale.

    mean, scale: one value, or one for each band in the order of `channels`.
    units: "levels", from 0 to 255 as in `image`; or "stored", as in `pixels`. By default they are
        levels if the image is grey or RGB and the values can be levels. Doubt is an error.
    """

    mean: float | Annotated[tuple[float, ...], Meta(min_length=1)] = 0.0
    scale: Positive | Annotated[tuple[Positive, ...], Meta(min_length=1)] = 1.0
    channels: Literal["rgb", "bgr"] = "rgb"
    units: Literal["levels", "stored"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._counts()) > 1:
            raise self._error("scale", "Give one value, or as many as mean has.")

    def _has_ranges(self) -> bool:
        return False

    def _counts(self) -> set[int]:
        return {len(each) for each in (self.mean, self.scale) if isinstance(each, tuple)}

    def apply(self, sample: Sample) -> Sample:
        return sample.normalise(_normalisation(self))


@lru_cache(64)
def _normalisation(step: Normalise) -> Normalisation:
    bands = next(iter(step._counts()), None)
    mean, scale = (np.full(bands or 3, values, np.float32) for values in (step.mean, step.scale))
    fits_levels = bands in (None, 3) and np.abs(mean).max() <= 255 and scale.min() >= 1 / 256
    units = step.units or (None if fits_levels else "stored")
    return Normalisation(mean, scale, step.channels, bands, units)
