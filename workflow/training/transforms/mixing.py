"""Transforms that take in other images of the sample's data set."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from workflow.dataset import Sample
from workflow.dataset.samples.joined_samples import side_by_side
from workflow.errors import InputError
from workflow.training.transforms.resizes import Resizing
from workflow.training.transforms.settings import GREY, Colour, Fraction, Positive, Side
from workflow.training.transforms.steps import Augmentation, is_function, outputs_of, transformable

# How the loader that is running a transform draws so many other images with a generator.
OTHER_IMAGES: ContextVar[Callable[[np.random.Generator, int], list[Sample]] | None] = ContextVar(
    "other_images", default=None
)
_MOST_DRAWS = 100


def draw_others(
    count: int, own: int, places: Sequence[int], random: np.random.Generator
) -> list[int]:
    """Draw `count` of `places`. They differ from `own` and from each other while any are left."""
    drawn: list[int] = []
    while len(drawn) < count:
        place = places[int(random.random() * len(places))]
        is_new = place != own and place not in drawn
        if is_new or len(drawn) + 1 >= len(places):
            drawn.append(place)
    return drawn


class Mixing(Augmentation, Resizing, frozen=True, kw_only=True):
    """A step that draws other images. others: a transform for each of them, before it is used."""

    others: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.others is not None and not is_function(self.others):
            raise self._error("others", "Give a transform, such as Mirror().")

    def _draw(self, sample: Sample, count: int) -> list[Sample]:
        """Other images, which draw from the sample's generator."""
        dataset, random = sample.dataset, sample.random
        found: list[Sample] = []
        for _ in range(_MOST_DRAWS):
            if from_loader := OTHER_IMAGES.get():
                stored = from_loader(random, count - len(found))
            else:
                indices = draw_others(count - len(found), sample.index, range(len(dataset)), random)
                stored = [dataset[index] for index in indices]
            for other in stored:
                other.random = random
                found += map(transformable, outputs_of(self.others or transformable, other)[:1])
            if len(found) == count:
                return found
        raise InputError(
            f"{type(self).__name__}: it found no other image. Check the image files, and that "
            "`others` returns a sample."
        )

    def _scaled(self, sample: Sample, scale: float) -> Sample:
        size = round(sample.height * scale), round(sample.width * scale)
        return sample if size == (sample.height, sample.width) else self._resize(sample, *size)


class Mosaic(Mixing, frozen=True):
    """Put the sample and three other images around a point, and show a window there.

    long_side: each image's is scaled to this; by default the output's. The point is within half
        of it from the output's centre.
    """

    height: Side
    width: Side
    probability: Fraction = 1.0
    long_side: Side | None = None
    fill: Colour = GREY

    def apply(self, sample: Sample) -> Sample:
        coin, first, across, down = sample.random.random(4).tolist()
        if coin >= self.probability:
            return sample
        side = self.long_side or max(self.height, self.width)
        x, y = (
            round(length / 2 + (share - 0.5) * min(side, length))
            for share, length in ((across, self.width), (down, self.height))
        )
        parts = []
        for number, each in enumerate([sample, *self._draw(sample, 3)], int(4 * first)):
            each = self._scaled(each, side / max(each.height, each.width))
            left, top = each.width * (number & 1) - x, each.height * (number >> 1 & 1) - y
            parts.append(
                each.composition().cropped(left, top, self.width, self.height, fill=self.fill)
            )
        return sample.derive(side_by_side(*parts))


class CopyPaste(Mixing, frozen=True):
    """Paste objects from another image, which is scaled to fit the sample and placed anywhere.

    share: each object's chance, though one is always taken. Crowds and stuff never are.
    scale: the range of a further factor on the other image's size.
    """

    probability: Fraction = 0.5
    share: Fraction = 0.5
    scale: tuple[Positive, Positive] = (1.0, 1.0)

    def apply(self, sample: Sample) -> Sample:
        coin, stretch, across, down = sample.random.random(4).tolist()
        if coin >= self.probability:
            return sample
        [other] = self._draw(sample, 1)
        scale = self.scale[0] + stretch * (self.scale[1] - self.scale[0])
        other = self._scaled(
            other, scale * min(sample.height / other.height, sample.width / other.width)
        )
        left, top = (
            round(across * (other.width - sample.width)),
            round(down * (other.height - sample.height)),
        )
        top_layer = other.composition().cropped(left, top, sample.width, sample.height)
        [things] = (~top_layer.column("is_crowd") & ~top_layer.column("is_stuff")).nonzero()
        draws = sample.random.random(len(things))
        chosen = things[draws <= max(self.share, draws.min(initial=1))]
        return sample.paste(other.derive(top_layer.selected(chosen)))
