"""Transforms that mirror, rotate, shear and shift a sample."""

import math
from functools import partial
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from workflow.dataset import Sample
from workflow.kernels.image.resample import Interpolation
from workflow.training.transforms.settings import GREY, TWO, Colour, Fraction, Positive, Side
from workflow.training.transforms.steps import (
    Augmentation,
    Compose,
    Step,
    Transform,
    draw_one,
    transformable,
)

_Turn = Annotated[float, Meta(ge=-360, le=360)]
_Shear = Annotated[float, Meta(gt=-90, lt=90)]


class Mirror(Step, frozen=True):
    """Swap left and right, or with direction="vertical" top and bottom."""

    probability: Fraction = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def for_validation(self) -> Transform:
        """Left out, unless it always mirrors."""
        mirror = partial(Sample.mirror, direction=self.direction)
        return Compose([transformable, mirror]) if self.probability == 1 else transformable

    def apply(self, sample: Sample) -> Sample:
        is_mirrored = sample.random.random() < self.probability
        return sample.mirror(self.direction) if is_mirrored else sample


class Rotate90(Augmentation, frozen=True):
    """Turn anticlockwise by a number of quarter turns, drawn from `turns`."""

    probability: Fraction = 0.5
    turns: Annotated[tuple[Annotated[int, Meta(ge=0, le=3)], ...], Meta(min_length=1)] = (1, 2, 3)

    def apply(self, sample: Sample) -> Sample:
        is_turned = sample.random.random() < self.probability
        turns = draw_one(self.turns, sample) if is_turned else 0
        if turns == 0:
            return sample
        height, width = sample.height, sample.width
        if turns == 2:
            return sample.mirror().mirror("vertical")
        matrix = [[0, 1, 0], [-1, 0, width]] if turns == 1 else [[0, -1, height], [1, 0, 0]]
        return sample.warp(matrix, width, height)


class Affine(Step, frozen=True):
    """Rotate, scale and shear about the centre, and then shift.

    degrees: anticlockwise. shear: in degrees, drawn for each axis. Each is a range, or the most
        either way. translate: the most either way, as a share of the output's sides.
    height, width: the output's, which has the same centre; by default the sample's.
    """

    degrees: Annotated[float, Meta(ge=0, le=360)] | Annotated[tuple[_Turn, ...], TWO] = 0.0
    translate: Fraction = 0.0
    scale: tuple[Positive, Positive] = (1.0, 1.0)
    shear: Annotated[float, Meta(ge=0, lt=90)] | Annotated[tuple[_Shear, ...], TWO] = 0.0
    height: Side | None = None
    width: Side | None = None
    fill: Colour = GREY
    interpolation: Interpolation | None = None

    def for_validation(self) -> Transform:
        """Only centre the sample in the output."""
        if self.height is self.width is None:
            return transformable
        return Compose([transformable, partial(self._warp, linear=np.eye(2), shift=[0, 0])])

    def apply(self, sample: Sample) -> Sample:
        ranges = self.degrees, self.shear, self.shear, self.scale, self.translate, self.translate
        degrees, across, down, scale, *shift = map(
            _within, ranges, sample.random.random(6).tolist()
        )
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.tan(math.radians(across)), math.tan(math.radians(down))
        # One shear after the other, since both at once could flatten the image.
        shear = np.array([[1 + across * down, across], [down, 1]])
        return self._warp(sample, shear @ [[cos, sin], [-sin, cos]] * scale, shift)

    def _warp(self, sample: Sample, linear: np.ndarray, shift: list[float]) -> Sample:
        height, width = self.height or sample.height, self.width or sample.width
        (a, b), (c, d) = linear.tolist()
        x = (0.5 + shift[0]) * width - (a * sample.width + b * sample.height) / 2
        y = (0.5 + shift[1]) * height - (c * sample.width + d * sample.height) / 2
        if (a, b, c, d) == (1, 0, 0, 1):  # Half a pixel would only blur it.
            x, y = round(x), round(y)
        matrix = [[a, b, x], [c, d, y]]
        return sample.warp(matrix, height, width, fill=self.fill, interpolation=self.interpolation)


def _within(bounds: float | tuple[float, ...], share: float) -> float:
    low, high = bounds if isinstance(bounds, tuple) else (-bounds, bounds)
    return low + share * (high - low)
