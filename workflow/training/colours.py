"""Transforms of a sample's colours."""

from dataclasses import dataclass
from typing import Annotated, Literal

import cv2
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from workflow.training.picture import Pixels
from workflow.training.steps import THREE, Fraction, Positive, Step
from workflow.training.transformed import Normalisation, TransformedSample

_Factor = Annotated[float, Meta(ge=0)]
_LEVELS = np.arange(256, dtype=np.uint8)
_HUES = 180  # OpenCV's


class Distort(Step, frozen=True):
    """Caffe's photometric distortion. The defaults are SSD300's.

    brightness, hue: the most that is added or taken away. contrast, saturation: factors' ranges.
    """

    brightness: Annotated[float, Meta(ge=0, le=255)] = 32.0
    contrast: tuple[_Factor, _Factor] = (0.5, 1.5)
    saturation: tuple[_Factor, _Factor] = (0.5, 1.5)
    hue: Annotated[float, Meta(ge=0, le=_HUES)] = 18.0
    brightness_probability: Fraction = 0.5
    contrast_probability: Fraction = 0.5
    saturation_probability: Fraction = 0.5
    hue_probability: Fraction = 0.5
    shuffle_probability: Fraction = 0.0

    def apply(self, sample: TransformedSample) -> TransformedSample:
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

    def __call__(self, pixels: Pixels) -> Pixels:
        result: NDArray = pixels
        changes_hsv = self.saturation != 1 or self.hue != 0
        is_contrast_apart = changes_hsv and self.is_contrast_last
        contrast = 1 if is_contrast_apart else self.contrast
        if self.brightness != 0 or contrast != 1:
            result = cv2.LUT(result, _linear(_linear(_LEVELS, 1, self.brightness), contrast, 0))
        if changes_hsv:
            hues = _linear(_LEVELS, 1, self.hue) % _HUES  # As in Caffe, it stops at 0.
            table = np.stack([hues, _linear(_LEVELS, self.saturation, 0), _LEVELS], axis=1)
            result = cv2.LUT(cv2.cvtColor(result, cv2.COLOR_RGB2HSV), table[None])
            result = cv2.cvtColor(result, cv2.COLOR_HSV2RGB)
        if is_contrast_apart and self.contrast != 1:
            result = cv2.convertScaleAbs(result, alpha=self.contrast)
        return result.take(self.channels, axis=2) if self.channels else result


def _linear(levels: NDArray[np.uint8], factor: float, shift: float) -> NDArray[np.uint8]:
    return np.minimum(np.maximum(np.rint(levels * float(factor) + shift), 0), 255).astype(np.uint8)


class Normalise(Step, frozen=True):
    """Makes `planes`, and so a collation's images, (pixel - mean) * scale.

    mean, scale: for pixels in 0..255; one value, or three in the order of `channels`.
    """

    mean: float | Annotated[tuple[float, ...], THREE] = 0.0
    scale: Positive | Annotated[tuple[Positive, ...], THREE] = 1.0
    channels: Literal["rgb", "bgr"] = "rgb"

    def apply(self, sample: TransformedSample) -> TransformedSample:
        result = TransformedSample(sample)
        mean, scale = (np.full(3, values, np.float32) for values in (self.mean, self.scale))
        result.normalisation = Normalisation(mean, scale, self.channels)
        return result
