"""Declare CUDA kernels: Python functions that say what one GPU thread does.

They never run as Python. scripts/generate_cuda.py translates each, with every function that it
calls, into kernels.cu. The first argument is the thread's number; the annotations below give the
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


class ArrayType(NamedTuple):
    """An array argument. With several dtypes, the kernel is compiled once for each in turn."""

    axes: int
    dtypes: str


Indices = Annotated[NDArray, ArrayType(1, "int64")]
IndexRows = Annotated[NDArray, ArrayType(2, "int64")]
IndexPlanes = Annotated[NDArray, ArrayType(3, "int64")]
Bytes = Annotated[NDArray, ArrayType(1, "uint8")]
Doubles = Annotated[NDArray, ArrayType(1, "float64")]
DoubleRows = Annotated[NDArray, ArrayType(2, "float64")]
Reals = Annotated[NDArray, ArrayType(1, "float32 float64")]
RealRows = Annotated[NDArray, ArrayType(2, "float32 float64")]
RealPlanes = Annotated[NDArray, ArrayType(3, "float32 float64")]
Rois = Annotated[NDArray, ArrayType(2, "float32")]
SpanTable = Annotated[NDArray, ArrayType(2, "uint16")]


class CudaKernel:
    """A kernel's signature.

    parameters: the types of those after the first. names: of its compiled variants, by dtypes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        _, *hints, _ = typing.get_type_hints(function, include_extras=True).values()
        self.parameters: list[Any] = [getattr(hint, "__metadata__", [hint])[0] for hint in hints]
        choices = [each.dtypes.split() for each in self.parameters if isinstance(each, ArrayType)]
        varying = max(choices, key=len)
        self.names = {
            tuple(np.dtype(dtypes[variant % len(dtypes)]) for dtypes in choices): (
                function.__name__.lstrip("_") + (f"_{label}" if len(varying) > 1 else "")
            )
            for variant, label in enumerate(varying)
        }
        self._axes = [getattr(each, "axes", 0) for each in self.parameters]
        codes = "".join(
            _SCALAR_CODES.get(each) or "q" * (1 + each.axes) for each in self.parameters
        )
        self._words = struct.Struct(f"<q{codes}{8 * (WORDS - 1 - len(codes))}x")

    def pack(
        self, threads: int, arguments: Sequence[Any], address: Callable[[NDArray], int]
    ) -> tuple[str, bytes]:
        """Returns the name of the variant that takes `arguments`, and those as launch words."""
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


CUDA_KERNELS: list[CudaKernel] = []


def cuda_kernel(function: Callable[..., None]) -> CudaKernel:
    CUDA_KERNELS.append(CudaKernel(function))
    return CUDA_KERNELS[-1]
