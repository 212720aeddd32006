"""Reuse the memory of images and batches that nothing refers to any more.

The allocator would hand it back to the system, and faulting it in again costs more than filling it.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike, NDArray

_FEWEST_VALUES = 1 << 18  # Below a megabyte, reuse costs more than it saves.


class BufferPool:
    """Reuses up to two spare buffers. It is thread-safe, and pickles without them.

    slack: a buffer may be this many times the size that is needed.
    """

    def __init__(self, slack: float = 2) -> None:
        self._slack = slack
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=2)

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self), (self._slack,)

    def empty(self, *shape: int) -> NDArray[np.float32]:
        size, buffer = math.prod(shape), None
        if size < _FEWEST_VALUES:
            return np.empty(shape, np.float32)
        with suppress(IndexError):
            buffer = self._spare.pop()
        if buffer is None or not size <= len(buffer) <= self._slack * size:
            buffer = np.empty(size, np.float32)
        # Behind a memoryview, this array and not the buffer is the base that every view holds.
        array = np.frombuffer(buffer.data, np.float32, size)
        weakref.finalize(array, self._spare.append, buffer)
        return array.reshape(shape)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        if dtype is not np.float32:
            return np.zeros(shape, dtype)
        array = self.empty(*shape)
        array.view(np.uint8).fill(0)  # Bytes are filled by memset.
        return array
