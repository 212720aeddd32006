"""The transforms' settings: their types, and how they are checked."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from workflow import limits
from workflow.errors import ConfigError

Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Side = Annotated[int, Meta(ge=1, le=limits.MAX_SIDE)]
_Level = Annotated[int, Meta(ge=0, le=255)]
# Not a tuple of three types: msgspec 0.23 crashes on one in a union with a constrained type.
TWO = Meta(min_length=2, max_length=2)
THREE = Meta(min_length=3, max_length=3)
Colour = Annotated[tuple[_Level, ...], THREE]
GREY = (114, 114, 114)

_fields = cache(msgspec.structs.fields)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """Fields that are checked alike, from Python or from TOML. A pair of floats is a range."""

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            value = getattr(self, field.name)
            try:
                checked = msgspec.convert(_plain(value), field.type, strict=False)
            except msgspec.ValidationError as error:
                remedy = f"{error}.{_choices(field.type)}".replace("`array`", "a pair or a list")
                raise self._error(field.name, remedy) from None
            items = checked if isinstance(checked, tuple) else (checked,)
            floats = [item for item in items if isinstance(item, float)]
            if not all(map(math.isfinite, floats)):
                raise self._error(field.name, "Give finite numbers.")
            if len(floats) == 2 and floats[0] > floats[1] and self._has_ranges():
                raise self._error(field.name, "Give the lesser number first.")
            msgspec.structs.force_setattr(self, field.name, checked)

    def _has_ranges(self) -> bool:
        return True

    def _error(self, name: str, remedy: str) -> ConfigError:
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
