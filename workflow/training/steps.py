"""What the transforms share: checked settings, and running one after another."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from workflow import limits
from workflow.dataset import Sample
from workflow.errors import ConfigError
from workflow.training.transformed import TransformedSample, transformable

Transform = Callable[[Any], Any]

Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Side = Annotated[int, Meta(ge=1, le=limits.MAX_SIDE)]
_Level = Annotated[int, Meta(ge=0, le=255)]
# Not a tuple of three types: msgspec 0.23 crashes on one in a union with a constrained type.
THREE = Meta(min_length=3, max_length=3)
Colour = Annotated[tuple[_Level, ...], THREE]

_fields = cache(msgspec.structs.fields)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """Checked alike, whether they come from Python or from TOML. A pair of floats is a range."""

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            value = getattr(self, field.name)
            try:
                checked = msgspec.convert(_plain(value), field.type, strict=False)
            except msgspec.ValidationError as error:
                remedy = f"{error}.{_choices(field.type)}"
                raise self._refusal(field.name, remedy) from None
            items = checked if isinstance(checked, tuple) else (checked,)
            floats = [item for item in items if isinstance(item, float)]
            if not all(map(math.isfinite, floats)):
                raise self._refusal(field.name, "Give finite numbers.")
            if len(floats) == 2 and floats[0] > floats[1]:
                raise self._refusal(field.name, "Give the lesser number first.")
            msgspec.structs.force_setattr(self, field.name, checked)

    def _refusal(self, name: str, remedy: str) -> ConfigError:
        value = getattr(self, name)
        return ConfigError(f"{type(self).__name__}: {name} cannot be {value!r}. {remedy}")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _choices(annotation: Any) -> str:
    def words(kind: Any) -> Iterator[str]:
        yield from getattr(kind, "values", ())
        for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None)):
            yield from words(inner) if inner else ()

    known = dict.fromkeys(words(msgspec.inspect.type_info(annotation)))
    return f" Choose from: {', '.join(known)}." if known else ""


class Step(Settings, frozen=True):
    """A transform of one sample to one sample. It draws from `sample.random`."""

    def __call__(self, sample: Sample) -> TransformedSample:
        return self.apply(transformable(sample))

    def apply(self, sample: TransformedSample) -> TransformedSample:
        raise NotImplementedError


def outputs_of(transform: Transform, sample: Any) -> list[Any]:
    """None is no sample, and a list, an iterator or a tuple of samples is several."""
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
            if not callable(step) or isinstance(step, type):
                raise ConfigError(f"Compose: {step!r} is not a transform, such as Mirror().")

    def __repr__(self) -> str:
        return f"Compose({list(self.steps)})"

    def __call__(self, sample: Sample) -> Any:
        """The resulting sample, or a list if there are none or several."""
        samples = [sample]
        for step in self.steps:
            samples = [result for each in samples for result in outputs_of(step, each)]
        return samples[0] if len(samples) == 1 else samples

    @property
    def needs_batch_of_one(self) -> bool:
        return any(getattr(step, "needs_batch_of_one", False) for step in self.steps)
