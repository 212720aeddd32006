"""Transforms that blur an image, remove its colour, or equalise its contrast."""

from typing import Annotated, Literal

from msgspec import Meta
from numpy.typing import NDArray

from workflow.dataset import Sample
from workflow.kernels.image.opencv import cv2
from workflow.training.transforms.settings import Fraction, Positive, Side
from workflow.training.transforms.steps import Augmentation, draw_one


class _Effect(Augmentation, frozen=True):
    """A change of the whole image, padding included, that is made with some probability."""

    probability: Fraction = 0.5

    def apply(self, sample: Sample) -> Sample:
        sample.require_rgb(type(self).__name__)
        if sample.random.random() >= self.probability:
            return sample
        return sample.replace(image=self._changed(sample))

    def _changed(self, sample: Sample) -> NDArray:
        raise NotImplementedError


class Blur(_Effect, frozen=True):
    """Replace each pixel by the mean or the median of a square. sizes: odd; one is drawn."""

    kind: Literal["mean", "median"] = "mean"
    sizes: Annotated[tuple[Annotated[int, Meta(ge=1, le=255)], ...], Meta(min_length=1)] = (3, 5, 7)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(size % 2 for size in self.sizes):
            raise self._error("sizes", "Give odd numbers, or the image would move off its masks.")

    def _changed(self, sample: Sample) -> NDArray:
        size = draw_one(self.sizes, sample)
        if self.kind == "median":
            return cv2.medianBlur(sample.image, size)
        return cv2.blur(sample.image, (size, size))


class Greyscale(_Effect, frozen=True):
    """Give all three channels the luma."""

    def _changed(self, sample: Sample) -> NDArray:
        return cv2.cvtColor(cv2.cvtColor(sample.image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


class Clahe(_Effect, frozen=True):
    """Contrast-limited adaptive histogram equalisation of the lightness.

    clip_limit: the range from which it is drawn. tiles: along each side.
    """

    clip_limit: tuple[Positive, Positive] = (1.0, 4.0)
    tiles: Side = 8

    def _changed(self, sample: Sample) -> NDArray:
        equaliser = cv2.createCLAHE(sample.random.uniform(*self.clip_limit), (self.tiles,) * 2)
        lab = cv2.cvtColor(sample.image, cv2.COLOR_RGB2LAB)
        lab[..., 0] = equaliser.apply(lab[..., 0])
        return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


class SwapChannels(Augmentation, frozen=True):
    """Swap red and blue."""

    probability: Fraction = 0.5

    def apply(self, sample: Sample) -> Sample:
        sample.require_rgb("SwapChannels")
        return sample.recolour(_swapped) if sample.random.random() < self.probability else sample


def _swapped(pixels: NDArray) -> NDArray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
