"""A column of byte strings in one buffer, which is cut and sent without touching each string."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.kernels.codecs.json_numbers import SEPARATOR
from workflow.kernels.ragged import offsets_of, take_lists, take_ranges

_JOINED_AT_ONCE = 4096


@dataclass(frozen=True)
class Texts:
    """content: uint8 (T,), M texts, each followed by SEPARATOR. offsets: int64 (M + 1,)."""

    content: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @classmethod
    def join(cls, texts: Sequence[Any]) -> Self:
        """texts: bytes-like."""
        offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
        content = np.empty(offsets[-1], np.uint8)
        for first in range(0, len(texts), _JOINED_AT_ONCE):
            joined = SEPARATOR.join([*texts[first : first + _JOINED_AT_ONCE], b""])
            content.data[offsets[first] : offsets[first] + len(joined)] = joined
        return cls(content, offsets)

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(np.full(count, ord(SEPARATOR), np.uint8), np.arange(count + 1))

    @classmethod
    def encode(cls, values: Sequence[Any]) -> Self:
        """Each value as JSON, which is how a store keeps ids."""
        lines = msgspec.json.Encoder().encode_lines(values).replace(b"\n", SEPARATOR)
        content = np.frombuffer(lines, np.uint8)
        return cls(content, np.append(0, np.flatnonzero(content == ord(SEPARATOR)) + 1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: NDArray[np.int64]) -> Self:
        return type(self)(*take_lists(self.content, self.offsets, rows))

    @property
    def places(self) -> NDArray[np.int64]:
        """(M, 2), where each text starts and stops."""
        return np.stack([self.offsets[:-1], self.offsets[1:] - 1], axis=1)

    def text(self, row: int) -> bytes:
        return self.content[self.offsets.item(row) : self.offsets.item(row + 1) - 1].tobytes()

    def split(self) -> list[bytes]:
        """Each of the texts, which must not contain SEPARATOR."""
        return self.content.tobytes().split(SEPARATOR)[:-1]

    def matching(self, pattern: re.Pattern[bytes]) -> list[int]:
        """The rows in whose texts the pattern is found."""
        places = [found.start() for found in pattern.finditer(self.content.data)]
        return np.unique(np.searchsorted(self.offsets, places, "right") - 1).tolist()

    def replaced(self, texts: dict[int, bytes]) -> Self:
        """With these texts in place of those in their rows."""
        new, rows = self.join(list(texts.values())), np.arange(len(self))
        rows[list(texts)] = len(self) + np.arange(len(new))
        offsets = np.append(self.offsets[:-1], len(self.content) + new.offsets)
        return type(self)(np.append(self.content, new.content), offsets)[rows]

    def as_list(self) -> bytes:
        """JSON texts, none of them empty, as one JSON list."""
        return b"[" + self.content[:-1].tobytes().replace(SEPARATOR, b",") + b"]"


@dataclass(frozen=True)
class JsonValues(Sequence[Any]):
    """A list that keeps its values as JSON texts, in a fifth of the memory of Python's objects."""

    texts: Texts

    @classmethod
    def of(cls, values: Sequence[Any]) -> Self:
        return values if isinstance(values, cls) else cls(Texts.encode(values))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, row: Any) -> Any:
        return msgspec.json.decode(self.texts.text(row))

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, len(self), _JOINED_AT_ONCE):
            rows = np.arange(first, min(first + _JOINED_AT_ONCE, len(self)))
            yield from msgspec.json.decode(self.texts[rows].as_list())


@dataclass(frozen=True)
class Excerpts:
    """Texts that still lie in their file's bytes. They are copied only as rows are taken.

    content: uint8 (T,). places: int64 (M, 2), where each starts and stops, before the last byte.
    """

    content: NDArray[np.uint8]
    places: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[memoryview]:
        content = self.content.data
        for first in range(0, len(self), _JOINED_AT_ONCE):
            for start, stop in self.places[first : first + _JOINED_AT_ONCE].tolist():
                yield content[start:stop]

    def __getitem__(self, rows: NDArray[np.int64] | slice) -> Texts:
        starts, stops = self.places[rows].T
        content, offsets = take_ranges(self.content, starts, stops + 1)
        content[offsets[1:] - 1] = ord(SEPARATOR)
        return Texts(content, offsets)
