"""Transforms that scale a sample by its longer side, as YOLO's loaders do."""

import math

from workflow.dataset import Sample
from workflow.training.transforms.resizes import Resizing
from workflow.training.transforms.settings import GREY, Colour, Side


class LongestSide(Resizing, frozen=True):
    """Scale the longer side to `size`. The shorter is rounded up."""

    size: Side = 640

    def apply(self, sample: Sample) -> Sample:
        scale = self.size / max(sample.height, sample.width)
        sides = (min(math.ceil(side * scale), self.size) for side in (sample.height, sample.width))
        return self._resize(sample, *sides)


class Letterbox(Resizing, frozen=True):
    """Centre the image on a canvas of this size. It may be shrunk to fit, never enlarged."""

    height: Side = 640
    width: Side = 640
    fill: Colour = GREY

    def apply(self, sample: Sample) -> Sample:
        scale = min(self.height / sample.height, self.width / sample.width)
        if scale < 1:
            sample = self._resize(sample, round(sample.height * scale), round(sample.width * scale))
        left, top = (self.width - sample.width) // 2, (self.height - sample.height) // 2
        return sample.pad(left, top, self.width, self.height, self.fill)
