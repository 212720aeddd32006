"""Transforms that draw one of several chains of steps, or a crop's size."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import force_setattr

from workflow.dataset import Sample
from workflow.training.transforms.settings import Side
from workflow.training.transforms.steps import Augmentation, Compose, Step, Transform, draw_one


class OneOf(Step, frozen=True):
    """Run one of the options, each as likely as the others. Validation runs the first.

    options: each a transform, or a list of them to run in order. An empty list does nothing.
    """

    options: Annotated[tuple[Any, ...], Meta(min_length=1)]

    def __post_init__(self) -> None:
        super().__post_init__()
        chains = (Compose(each if isinstance(each, list) else [each]) for each in self.options)
        force_setattr(self, "options", tuple(chains))

    @property
    def needs_batch_of_one(self) -> bool:
        return any(chain.needs_batch_of_one for chain in self.options)

    def for_validation(self) -> Transform:
        return OneOf((self.options[0].for_validation(),))

    def apply(self, sample: Sample) -> Sample:
        options = self.options
        return (draw_one(options, sample) if len(options) > 1 else options[0])(sample)


class RandomSizeCrop(Augmentation, frozen=True):
    """Crop anywhere to a height and a width that are drawn from `min_size` to `max_size`.

    Neither passes the image's own. It keeps any object whose box reaches into the window.
    square: draw one side for both.
    """

    min_size: Side
    max_size: Side
    square: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_size > self.max_size:
            raise self._error("min_size", f"Give at most max_size, which is {self.max_size}.")

    def apply(self, sample: Sample) -> Sample:
        if self.square:
            height = width = self._draw_side(min(sample.height, sample.width), sample)
        else:
            height, width = (self._draw_side(n, sample) for n in (sample.height, sample.width))
        left = draw_one(range(sample.width - width + 1), sample)
        top = draw_one(range(sample.height - height + 1), sample)
        return sample.crop(left, top, width, height)

    def _draw_side(self, most: int, sample: Sample) -> int:
        return draw_one(range(min(self.min_size, most), min(self.max_size, most) + 1), sample)
