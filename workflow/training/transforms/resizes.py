"""Transforms that resize a sample."""

from functools import partial
from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from workflow.dataset import Sample
from workflow.kernels.image.resample import Interpolation
from workflow.training.transforms.settings import Colour, Positive, Side
from workflow.training.transforms.steps import Compose, Step, Transform, draw_one, transformable


class Resizing(Step, frozen=True, kw_only=True):
    """A step that resizes.

    interpolation: of the image; one is drawn from a list. Labels always take the nearest.
    reduced_decoding: a JPEG that shrinks to under a half is decoded at 1/2, 1/4 or 1/8 first.
    """

    interpolation: Interpolation | Annotated[tuple[Interpolation, ...], Meta(min_length=1)] = (
        "linear"
    )
    reduced_decoding: bool = False

    def for_validation(self) -> Transform:
        return self._with_one_interpolation()

    def _with_one_interpolation(self) -> Self:
        listed = self.interpolation
        if not isinstance(listed, tuple):
            return self
        return replace(self, interpolation="linear" if "linear" in listed else listed[0])

    def _resize(self, sample: Sample, height: int, width: int) -> Sample:
        chosen = self.interpolation
        if isinstance(chosen, tuple):
            chosen = draw_one(chosen, sample)
        size = max(height, 1), max(width, 1)
        return sample.resize(*size, chosen, reduced_decoding=self.reduced_decoding)


class Resize(Resizing, frozen=True):
    """Caffe's resize.

    mode: "warp" stretches to the size, and "fit-small-size" scales to cover it.
        "fit-large-size-and-pad" scales to fit within it, and pads both ends.
    padding: an RGB colour, or a way to continue the image.
    """

    height: Side
    width: Side
    mode: Literal["warp", "fit-small-size", "fit-large-size-and-pad"] = "warp"
    padding: Colour | Literal["reflect", "replicate"] = (0, 0, 0)

    @property
    def needs_batch_of_one(self) -> bool:
        return self.mode == "fit-small-size"

    def apply(self, sample: Sample) -> Sample:
        height, width = self.height, self.width
        if self.mode == "warp":
            return self._resize(sample, height, width)
        is_wider = sample.width * height > width * sample.height
        if is_wider == (self.mode == "fit-small-size"):
            sample = self._resize(sample, height, sample.width * height // sample.height)
        else:
            sample = self._resize(sample, sample.height * width // sample.width, width)
        if self.mode == "fit-small-size":
            return sample
        left, top = (width - sample.width) // 2, (height - sample.height) // 2
        return sample.pad(left, top, width, height, self.padding)


class ShortestSide(Resizing, frozen=True):
    """Scale the shorter side to `size`, or less if the longer would pass `max_size`.

    size: one is drawn from a list. multiple: each side is then stretched up to a multiple of it.
    """

    size: Side | Annotated[tuple[Side, ...], Meta(min_length=1)] = 800
    max_size: Side = 1333
    multiple: Side = 1

    def for_validation(self) -> Transform:
        size = max(self.size) if isinstance(self.size, tuple) else self.size
        return replace(self._with_one_interpolation(), size=size)

    def apply(self, sample: Sample) -> Sample:
        size, sides = self.size, (sample.height, sample.width)
        if isinstance(size, tuple):
            size = draw_one(size, sample)
        scale = min(size / min(sides), self.max_size / max(sides))
        height, width = (int(side * scale + 0.5) for side in sides)
        return self._resize(
            sample, height + -height % self.multiple, width + -width % self.multiple
        )


class LargeScaleJitter(Resizing, frozen=True):
    """Scale to fit a drawn multiple of the size, crop anywhere, and pad at the right and below."""

    height: Side = 1024
    width: Side = 1024
    scale: tuple[Positive, Positive] = (0.1, 2.0)
    fill: Colour = (128, 128, 128)

    def for_validation(self) -> Transform:
        """Scale by 1, or the nearest in `scale`, and crop from the centre."""
        scale = min(max(self.scale[0], 1.0), self.scale[1])
        place = partial(self._with_one_interpolation()._place, scale=scale, across=0.5, down=0.5)
        return Compose([transformable, place])

    def apply(self, sample: Sample) -> Sample:
        stretch, across, down = sample.random.random(3).tolist()
        scale = self.scale[0] + stretch * (self.scale[1] - self.scale[0])
        return self._place(sample, scale, across, down)

    def _place(self, sample: Sample, scale: float, across: float, down: float) -> Sample:
        """Scale, crop and pad. across, down: the crop's offset, from 0 to under 1 of its range."""
        scale *= min(self.height / sample.height, self.width / sample.width)
        sample = self._resize(sample, round(sample.height * scale), round(sample.width * scale))
        height, width = min(sample.height, self.height), min(sample.width, self.width)
        left, top = (
            int(across * (sample.width - width + 1)),
            int(down * (sample.height - height + 1)),
        )
        return sample.crop(left, top, width, height).pad(0, 0, self.width, self.height, self.fill)
