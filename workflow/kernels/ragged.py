"""Index arithmetic for lists of lists that are kept as one flat array with offsets."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def offsets_of(counts: ArrayLike) -> NDArray[np.int64]:
    """Where each list starts, then the total. counts: int (N,). Returns int64 (N + 1,)."""
    return np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))


def owners_of(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """The list that each element is in. offsets: (N + 1,). Returns int64 (offsets[-1],)."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def kept_offsets(offsets: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The offsets once elements are dropped. offsets: (N + 1,). keep: (offsets[-1],)."""
    return offsets_of(keep)[offsets]


def sums_of(values: NDArray, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each list's sum, 0 if it is empty. values: int (offsets[-1],). Returns int64 (N,)."""
    return np.diff(offsets_of(values)[offsets])


def take_lists(
    values: NDArray, offsets: NDArray[np.int64], chosen: NDArray[np.int64]
) -> tuple[NDArray, NDArray[np.int64]]:
    """The values and offsets of the `chosen` (K,) lists, in that order."""
    counts = offsets[chosen + 1] - offsets[chosen]
    taken = offsets_of(counts)
    rows = np.arange(taken[-1]) + np.repeat(offsets[chosen] - taken[:-1], counts)
    return values.take(rows, axis=0), taken
