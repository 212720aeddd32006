"""Keep what neighbouring windows of large images share: headers and decoded pixels."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from workflow.store.memory_cache import MemoryCache, Rank

Value = TypeVar("Value")

_LEAST_BYTES, _MOST_BYTES = 32_000_000, 512_000_000


class PixelCache(MemoryCache):
    """It grows to what one row of windows needs, within a bound. The newest entry always stays.

    Threads may share it, a forked child has locks of its own, and a pickled copy is empty.
    """

    def __init__(self) -> None:
        super().__init__()
        self.capacity = _LEAST_BYTES
        self._locks: dict[int, tuple[threading.Lock, WeakValueDictionary]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def make_room(self, size: int) -> None:
        """Grow, so that this many bytes stay while their successors arrive."""
        self.capacity = max(self.capacity, min(size * 3 // 2, _MOST_BYTES))

    def keep(self, key: Hashable, pixels: Any, size: int) -> None:
        self.put(key, pixels, size, Rank.BULK)

    def lock(self, name: Hashable) -> threading.RLock:
        """The lock of this name."""
        guard, locks = self._locks.setdefault(
            os.getpid(), (threading.Lock(), WeakValueDictionary())
        )
        with guard:
            return locks.setdefault(name, threading.RLock())

    def once(
        self, key: Hashable, make: Callable[[], tuple[Value, int]], rank: Rank, lock: Hashable
    ) -> Value:
        """The entry, which one thread makes while the others wait. make: also gives its size."""
        if (value := self.get(key)) is None:
            with self.lock(lock):
                if (value := self.get(key)) is None:
                    value, size = make()
                    self.put(key, value, size, rank)
        return value
