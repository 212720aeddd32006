"""Device memory by its address, which is all that a kernel needs."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike


class Pointer:
    """A C-contiguous array on a device. Reshaping it calls no library.

    owner: what keeps its memory alive.
    """

    __slots__ = ("address", "dtype", "ndim", "owner", "shape", "size")

    def __init__(self, owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.owner = owner
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)
        self.size = math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> Self:
        """As NumPy's, but only the first axis may be -1."""
        if type(shape[0]) is tuple:
            [shape] = shape
        elif shape[0] < 0:
            shape = (self.size // -math.prod(shape), *shape[1:])
        return type(self)(self.owner, self.address, shape, self.dtype)

    def ravel(self) -> Self:
        return type(self)(self.owner, self.address, (self.size,), self.dtype)

    def view(self, dtype: DTypeLike) -> Self:
        """dtype: of the same size."""
        return type(self)(self.owner, self.address, self.shape, np.dtype(dtype))


def nothing(axes: int, dtype: DTypeLike = np.int64) -> Any:
    """An empty array, for a kernel's argument that is not used."""
    return Pointer(None, 0, (0,) * axes, np.dtype(dtype))


def places_of(arrays: Sequence[np.ndarray]) -> list[int]:
    """Where each array starts in one buffer, on a multiple of 16 bytes; and then its size."""
    places = [0]
    for array in arrays:
        places.append(places[-1] + (array.nbytes + 15 & ~15))
    return places
