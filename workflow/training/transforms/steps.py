"""What a transform is, and how to run one after another."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from workflow.dataset import Sample
from workflow.errors import ConfigError, InputError
from workflow.training.transforms.settings import Settings

Transform = Callable[[Any], Any]
Option = TypeVar("Option")


def transformable(sample: Any, *, shares_image: bool = False) -> Sample:
    """A transformed sample as it is, or a stored one after a step that changes nothing."""
    if not isinstance(sample, Sample):
        raise InputError(
            f"Transforms and collations take samples, not a {type(sample).__name__}. Return "
            "samples from your transform, or give a collate function of your own."
        )
    if sample.is_transformed:
        return sample
    return sample.derive(sample.composition(shares_image=shares_image))


class Step(Settings, frozen=True):
    """A transform of one sample to one sample. It draws from `sample.random`."""

    def __call__(self, sample: Sample) -> Sample:
        return self.apply(transformable(sample))

    def apply(self, sample: Sample) -> Sample:
        raise NotImplementedError

    def for_validation(self) -> Transform:
        """The transform to run instead in validation. It must not use `sample.random`."""
        return self


class Augmentation(Step, frozen=True):
    """A step that validation leaves out."""

    def for_validation(self) -> Transform:
        return transformable  # Later steps get a transformed sample, as in training.


def for_validation(transform: Transform) -> Transform:
    """The transform with its built-in random steps left out or fixed."""
    return transform.for_validation() if hasattr(transform, "for_validation") else transform


def is_function(value: Any) -> bool:
    """Whether it is callable and not a class, such as `Mirror` in place of `Mirror()`."""
    if type(value).__module__.startswith("albumentations."):
        raise ConfigError("Wrap an Albumentations pipeline: training.Albumentations(compose).")
    return callable(value) and not isinstance(value, type)


def draw_one(options: Sequence[Option], sample: Sample) -> Option:
    """Choose one at random. `Generator.choice` takes ten times as long."""
    return options[int(sample.random.random() * len(options))]


def outputs_of(transform: Transform, sample: Any) -> list[Any]:
    """Run a transform, and list its results: none for None, and several for a list, an iterator
    or a tuple of samples.
    """
    try:
        result = transform(sample)
    except StopIteration as error:  # Any loop over batches would take it for the epoch's end.
        raise RuntimeError("A transform raised StopIteration.") from error
    if isinstance(result, Sample):
        return [result]
    if result is None:
        return []
    is_tuple = isinstance(result, tuple) and all(isinstance(item, Sample) for item in result)
    return list(result) if is_tuple or isinstance(result, list | Iterator) else [result]


class Compose:
    """Transforms in order. Any of them may be a function of your own."""

    def __init__(self, steps: Iterable[Transform]) -> None:
        self.steps = tuple(steps)
        for step in self.steps:
            if not is_function(step):
                raise ConfigError(f"Compose: {step!r} is not a transform, such as Mirror().")

    def __repr__(self) -> str:
        return f"Compose({list(self.steps)})"

    def __call__(self, sample: Sample) -> Any:
        """The resulting sample, or a list if there are none or several."""
        samples = [sample]
        for step in self.steps:
            given, samples = samples, []
            for each in given:
                samples += outputs_of(step, each)
        return samples[0] if len(samples) == 1 else samples

    def for_validation(self) -> "Compose":
        fixed = copy.copy(self)
        fixed.steps = tuple(map(for_validation, self.steps))
        return fixed

    @property
    def needs_batch_of_one(self) -> bool:
        return any(getattr(step, "needs_batch_of_one", False) for step in self.steps)
