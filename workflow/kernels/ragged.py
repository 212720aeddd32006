"""Index arithmetic for ragged arrays: lists of lists, kept as one flat array with offsets."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel


def offsets_of(counts: NDArray | Sequence[int]) -> NDArray[np.int64]:
    """Where each list starts, then the total. counts: int (N,). Returns int64 (N + 1,)."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    return np.add.accumulate(offsets, out=offsets)


def owners_of(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """The list that each element is in. offsets: (N + 1,). Returns int64 (offsets[-1],)."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def ranges_of(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each list's start and stop. offsets: (N + 1,). Returns int64 (N, 2)."""
    return np.stack([offsets[:-1], offsets[1:]], axis=1)


def kept_offsets(offsets: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The offsets once elements are dropped. offsets: (N + 1,). keep: (offsets[-1],)."""
    return offsets_of(keep)[offsets]


def stable_order(keys: NDArray[np.int32]) -> NDArray[np.int32]:
    """A stable argsort of keys (N,). Sorting key and row as one number is several times faster."""
    pairs = keys.astype(np.int64)
    pairs <<= 32
    pairs |= np.arange(len(keys), dtype=np.int32)
    pairs.sort()
    return pairs.astype(np.int32)


def take_lists(
    values: NDArray, offsets: NDArray[np.int64], chosen: NDArray[np.int64]
) -> tuple[NDArray, NDArray[np.int64]]:
    """Gather the `chosen` (K,) lists, in that order. Returns their values and offsets."""
    return take_ranges(values, offsets[chosen], offsets[chosen + 1])


def take_ranges(
    values: NDArray, starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> tuple[NDArray, NDArray[np.int64]]:
    """Concatenate K ranges of rows. Returns the values and their offsets (K + 1,)."""
    taken = offsets_of(stops - starts)
    copies = np.empty((taken[-1], *values.shape[1:]), values.dtype)
    row_bytes = values.itemsize * math.prod(values.shape[1:])
    sizes = (stops - starts) * row_bytes
    copy_bytes(values, starts * row_bytes, sizes, copies, taken[:-1] * row_bytes)
    return copies, taken


def copy_bytes(
    source: NDArray, starts: NDArray, sizes: NDArray, target: NDArray, places: NDArray
) -> None:
    """Copy K ranges of bytes into the contiguous `target`. starts, sizes, places: int (K,)."""
    source = np.ascontiguousarray(source).reshape(-1).view(np.uint8)
    source.flags.writeable = False  # Otherwise Numba compiles again for read-only input.
    _copy(source, np.array([starts, sizes, places], np.int64), target.reshape(-1).view(np.uint8))


@kernel
def _copy(source: NDArray, ranges: NDArray, target: NDArray) -> None:
    for index in range(ranges.shape[1]):
        copy = target[ranges[2, index] : ranges[2, index] + ranges[1, index]]
        original = source[ranges[0, index] :]
        for byte in range(len(copy)):
            copy[byte] = original[byte]
