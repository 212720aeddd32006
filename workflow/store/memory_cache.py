"""What a reader keeps in memory, within a fixed number of bytes, and compact forms for it."""

import enum
import sys
from array import array
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

CACHE_BYTES = 96_000_000
_ENTRY_BYTES = 500  # its key, its array's header and its places in the containers
_LEAST_SHARE = 1 / 12  # of the cache, which no rank loses to a higher one


class Rank(enum.IntEnum):
    """The lowest is dropped first. The higher, the more images a byte serves."""

    BULK = 0  # outlines and RoIs
    OBJECT = 1
    LABEL = 2  # and flags, a byte or two for each object
    IMAGE = 3
    FOOTER = 4


class MemoryCache:
    """Drops the oldest entry of the lowest rank.

    Shuffled reads of a large store would flush an LRU cache with chunks that are not used again.
    Threads may share it. There is no lock, which a fork could keep.
    """

    def __init__(self) -> None:
        self.capacity = CACHE_BYTES
        self._values: dict[Hashable, Any] = {}
        self.get = self._values.get
        self._queues = [deque[tuple[Hashable, int]]() for _ in Rank]
        self._sizes = [0] * len(Rank)

    def put(self, key: Hashable, value: Any, size: int, rank: Rank) -> None:
        """size: the value's, in bytes."""
        sizes, size = self._sizes, size + _ENTRY_BYTES
        self._values[key] = value
        self._queues[rank].append((key, size))
        sizes[rank] += size
        for lowest, queue in enumerate(self._queues):
            while sizes[lowest] > self.capacity * _LEAST_SHARE and len(queue) > 1:
                if sum(sizes) <= self.capacity:
                    return
                try:
                    key, size = queue.popleft()
                except IndexError:  # Other threads have left none.
                    return
                sizes[lowest] -= size
                self._values.pop(key, None)


def compact_rows(rows: NDArray) -> tuple[NDArray, int]:
    """The same values, perhaps in a narrower dtype, and their size in bytes. rows: at least one."""
    if rows.dtype.kind in "bi":
        least, most = rows.min(), rows.max()
        if least == most:
            return np.broadcast_to(least, rows.shape), 0
        rows = rows.astype(np.min_scalar_type(most if least >= 0 else min(least, ~most)))
    return rows, (rows if rows.base is None else rows.base).nbytes


class CompactList:
    """A list of integers or of strings, without an object for each. Any other is kept as it is."""

    __slots__ = ("_edges", "_items", "size")

    def __init__(self, items: list[Any]) -> None:
        self._items: Any = items
        self._edges: array | None = None
        with suppress(TypeError, OverflowError):
            if items and isinstance(items[0], str):
                self._items = "".join(items)
                self._edges = _integers(list(accumulate(map(len, items), initial=0)))
            else:
                self._items = _integers(items)
        parts = [items, *items] if self._items is items else [self._items, self._edges]
        self.size = sum(map(sys.getsizeof, parts))

    def __getitem__(self, index: int) -> Any:
        if (edges := self._edges) is None:
            return self._items[index]
        return self._items[edges[index] : edges[index + 1]]

    def part(self, start: int, stop: int) -> list[Any]:
        """A new list, as a slice would give it."""
        if self._edges is None:
            return list(self._items[start:stop])
        return [self[index] for index in range(len(self._edges) - 1)[start:stop]]


def _integers(values: list[Any]) -> array:
    """Raises TypeError or OverflowError unless they all fit an int64."""
    for code in "HI":
        with suppress(OverflowError):
            return array(code, values)
    return array("q", values)
