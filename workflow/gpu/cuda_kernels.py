"""Declare CUDA kernels: Python functions that say what one GPU thread does.

They never run as Python. scripts/generate_cuda.py translates each, with every function that it
calls, into kernels.cu. The first argument is the thread's number; the annotations below give the
types of the others. Arrays are C-contiguous, and indices are never negative.
"""

import math
import struct
import typing
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WORDS = 64  # A launch's arguments travel as this many 8-byte words, the thread count first.
_SCALAR_CODES = {int: "q", bool: "q", float: "d"}


class ArrayType(NamedTuple):
    """An array argument. With several dtypes, the kernel is compiled once for each in turn.

    axes: as the kernel sees it. An array that has more is given with its leading ones joined.
    """

    axes: int
    dtypes: str


Indices = Annotated[NDArray, ArrayType(1, "int64")]
IndexRows = Annotated[NDArray, ArrayType(2, "int64")]
IndexPlanes = Annotated[NDArray, ArrayType(3, "int64")]
Bytes = Annotated[NDArray, ArrayType(1, "uint8")]
DoubleRows = Annotated[NDArray, ArrayType(2, "float64")]
Reals = Annotated[NDArray, ArrayType(1, "float32 float64")]
RealRows = Annotated[NDArray, ArrayType(2, "float32 float64")]
RealPlanes = Annotated[NDArray, ArrayType(3, "float32 float64")]
Rois = Annotated[NDArray, ArrayType(2, "float32")]
SpanTable = Annotated[NDArray, ArrayType(2, "uint16")]


class CudaKernel:
    """A kernel's signature.

    parameters: the types of those after the first. names: of its compiled variants, by dtypes.
    first_words: where each parameter starts in a launch's words.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        _, *hints, _ = typing.get_type_hints(function, include_extras=True).values()
        self.parameters: list[Any] = [getattr(hint, "__metadata__", [hint])[0] for hint in hints]
        choices = [each.dtypes.split() for each in self.parameters if isinstance(each, ArrayType)]
        sizes = [1 + getattr(each, "axes", 0) for each in self.parameters]
        self.first_words = list(accumulate(sizes, initial=1))[:-1]
        self.names = {}
        for variant in range(max(map(len, choices))):
            chosen = [dtypes[variant % len(dtypes)] for dtypes in choices]
            labels = [name for name, dtypes in zip(chosen, choices, strict=True) if dtypes[1:]]
            parts = [function.__name__.lstrip("_"), *dict.fromkeys(labels)]
            self.names[tuple(map(np.dtype, chosen))] = "_".join(parts)

    @cached_property
    def pack(self) -> Callable[..., tuple[str, bytes]]:
        """A function of `address`, the thread count and the arguments. It returns the name of the
        variant that takes those, and them as launch words.

        It is written out for this kernel, since a loop over the arguments takes twice as long.
        """
        names, words, dtypes, codes = [], ["threads"], [], "q"
        for number, parameter in enumerate(self.parameters):
            names.append(name := f"a{number}")
            if not isinstance(parameter, ArrayType):
                words.append(name)
                codes += _SCALAR_CODES[parameter]
                continue
            rest = parameter.axes - 1
            shape = f"prod({name}.shape[:-{rest}])" if rest else f"{name}.size"
            words += [f"address({name})", shape, *(f"{name}.shape[{k}]" for k in range(-rest, 0))]
            dtypes.append(f"{name}.dtype")
            codes += "q" * (2 + rest)
        as_bytes = struct.Struct(f"<{codes}{8 * (WORDS - len(codes))}x").pack
        return eval(
            f"lambda address, threads, {', '.join(names)}: "
            f"(variants[{', '.join(dtypes)},], as_bytes({', '.join(words)}))",
            {"variants": self.names, "as_bytes": as_bytes, "prod": math.prod},
        )


CUDA_KERNELS: list[CudaKernel] = []


def cuda_kernel(function: Callable[..., None]) -> CudaKernel:
    CUDA_KERNELS.append(CudaKernel(function))
    return CUDA_KERNELS[-1]
