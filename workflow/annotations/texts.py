"""A column of JSON texts in one buffer, which is cut and sent without touching each text."""

from collections.abc import Sequence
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
    def encode(cls, values: Sequence[Any]) -> Self:
        lines = msgspec.json.Encoder().encode_lines(values).replace(b"\n", SEPARATOR)
        content = np.frombuffer(lines, np.uint8)
        return cls(content, np.append(0, np.flatnonzero(content == ord(SEPARATOR)) + 1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def decode(self, row: int) -> Any:
        """One text's value; None if it is empty."""
        return msgspec.json.decode(text) if (text := self.text(row)) else None

    def text(self, row: int) -> bytes:
        return self.content[self.offsets.item(row) : self.offsets.item(row + 1) - 1].tobytes()

    def take(self, rows: NDArray[np.int64]) -> Self:
        return type(self)(*take_lists(self.content, self.offsets, rows))

    def as_list(self) -> bytes:
        """All the texts, none of them empty, as one JSON list."""
        return b"[" + self.content[:-1].tobytes().replace(SEPARATOR, b",") + b"]"


@dataclass(frozen=True)
class Excerpts:
    """Stands in for `Texts` where they still lie in their file, as far as some are taken.

    content: uint8 (T,). places: int64 (M, 2), where each starts and stops, before the last byte.
    """

    content: NDArray[np.uint8]
    places: NDArray[np.int64]

    def take(self, rows: NDArray[np.int64] | slice) -> Texts:
        starts, stops = self.places[rows].T
        content, offsets = take_ranges(self.content, starts, stops + 1)
        content[offsets[1:] - 1] = ord(SEPARATOR)
        return Texts(content, offsets)

    def whole(self) -> Texts:
        return self.take(slice(None))
