"""Annotations field by field.

A Python object for each annotation is most of the cost of indexing a large file. So there, each
field's values are cut out of the text, and are parsed together.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.documents import Annotation
from workflow.annotations.texts import Excerpts, Texts
from workflow.kernels.codecs.json_members import Irregular, find_members
from workflow.kernels.codecs.json_numbers import SEPARATOR, read_floats, read_integers

Values = list[Any] | NDArray

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Annotation)}
_SCALARS = [name for name, kind in _TYPES.items() if kind is not msgspec.Raw]
_TEXTS = ("id", "bbox", "segmentation")


class Columns(Protocol):
    """Of A annotations."""

    def values(self, field: str) -> Values | None:
        """(A,); None if no annotation has the field."""

    def texts(self, field: str) -> Any:
        """As JSON: `Texts`, or what stands in for it."""


class FromObjects:
    def __init__(self, entries: Sequence[Annotation]) -> None:
        self._entries = entries

    def values(self, field: str) -> Values | None:
        values = list(map(attrgetter(field), self._entries))
        return None if values[:1] == [None] and values.count(None) == len(values) else values

    def texts(self, field: str) -> Texts:
        values = list(map(attrgetter(field), self._entries))
        return Texts.encode(values) if field in _SCALARS else Texts.join(values)


class FromText:
    """Raises Irregular or msgspec.DecodeError where the annotations must be decoded as objects."""

    def __init__(self, listed: msgspec.Raw) -> None:
        self._text = text = np.frombuffer(listed, np.uint8)
        self._values: dict[str, list[Any]] = {name: [] for name in _SCALARS}
        self._places: dict[str, list[NDArray]] = {name: [] for name in _TEXTS}
        self._counts = []
        for block in find_members(text, list(_TYPES)):
            self._counts.append(block.shape[1])
            for name, places in zip(_TYPES, block, strict=True):
                if name == "segments_info" and places.any():
                    raise Irregular
                if name in self._values:
                    self._values[name].append(_parse(Excerpts(text, places), name))
                if name in self._places:
                    self._places[name].append(places.copy())

    def __len__(self) -> int:
        return sum(self._counts)

    def values(self, field: str) -> Values | None:
        parts = self._values[field]
        if all(part is None for part in parts):
            return None
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts)
        lists = (
            [None] * count if part is None else part if isinstance(part, list) else part.tolist()
            for part, count in zip(parts, self._counts, strict=True)
        )
        return list(chain.from_iterable(lists))

    def texts(self, field: str) -> Any:
        if all(isinstance(part, np.ndarray) for part in self._values.get(field, [])):
            return Excerpts(self._text, np.concatenate(self._places[field]))
        return Texts.encode(list(self.values(field) or [None] * len(self)))


def _parse(excerpts: Excerpts, field: str) -> Values | None:
    if not excerpts.places.any():
        return None
    read = read_floats if _TYPES[field] is Any else read_integers
    if (numbers := read(excerpts.content, excerpts.places)) is not None:
        return numbers
    each = excerpts.whole().content[:-1].tobytes().split(SEPARATOR)
    listed = b"[" + b",".join([text or b"null" for text in each]) + b"]"
    return msgspec.json.decode(listed, type=list[_TYPES[field]])  # type: ignore[valid-type]
