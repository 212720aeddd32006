"""Declare what one GPU thread does.

An entry is never run as Python. scripts/generate_cuda.py translates it, with every function that it
calls, into kernels.cu. Its first argument is the thread's number; the annotations below give the
types of the others. Arrays are C-contiguous, and indices are never negative.
"""

import struct
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WORDS = 64  # A launch's arguments travel as this many 8-byte words, the thread count first.
_SCALAR_CODES = {int: "q", bool: "q", float: "d"}


class Kind(NamedTuple):
    """An array argument. With several dtypes, the entry is compiled once for each in turn."""

    axes: int
    dtypes: str


Indices = Annotated[NDArray, Kind(1, "int64")]
IndexRows = Annotated[NDArray, Kind(2, "int64")]
IndexPlanes = Annotated[NDArray, Kind(3, "int64")]
Bytes = Annotated[NDArray, Kind(1, "uint8")]
Doubles = Annotated[NDArray, Kind(1, "float64")]
DoubleRows = Annotated[NDArray, Kind(2, "float64")]
Reals = Annotated[NDArray, Kind(1, "float32 float64")]
RealRows = Annotated[NDArray, Kind(2, "float32 float64")]
RealPlanes = Annotated[NDArray, Kind(3, "float32 float64")]
Rois = Annotated[NDArray, Kind(2, "float32")]
SpanTable = Annotated[NDArray, Kind(2, "uint16")]


class Entry:
    """kinds: of the arguments after the first. names: each compiled form's, by its dtypes."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        _, *hints, _ = typing.get_type_hints(function, include_extras=True).values()
        self.kinds: list[Any] = [getattr(hint, "__metadata__", [hint])[0] for hint in hints]
        choices = [kind.dtypes.split() for kind in self.kinds if isinstance(kind, Kind)]
        varying = max(choices, key=len)
        self.names = {
            tuple(np.dtype(dtypes[form % len(dtypes)]) for dtypes in choices): (
                function.__name__.lstrip("_") + (f"_{label}" if len(varying) > 1 else "")
            )
            for form, label in enumerate(varying)
        }
        self._axes = [getattr(kind, "axes", 0) for kind in self.kinds]
        codes = "".join(_SCALAR_CODES.get(kind) or "q" * (1 + kind.axes) for kind in self.kinds)
        self._words = struct.Struct(f"<q{codes}{8 * (WORDS - 1 - len(codes))}x")

    def pack(
        self, threads: int, arguments: Sequence[Any], address: Callable[[NDArray], int]
    ) -> tuple[str, bytes]:
        """The compiled form that takes these arguments, and the words to launch it with."""
        words, dtypes = [threads], []
        for axes, value in zip(self._axes, arguments, strict=True):
            if not axes:
                words.append(value)
                continue
            shape = value.shape
            if len(shape) != axes or not value.flags.c_contiguous:
                raise TypeError(f"{self.function.__name__} was given a misshapen array")
            words.append(address(value))
            words += shape
            dtypes.append(value.dtype)
        return self.names[tuple(dtypes)], self._words.pack(*words)


ENTRIES: list[Entry] = []


def entry(function: Callable[..., None]) -> Entry:
    ENTRIES.append(Entry(function))
    return ENTRIES[-1]
