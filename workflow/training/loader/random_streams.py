"""Independent random streams, each a pure function of the seed, a purpose and a place."""

import hashlib

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import DTypeLike, NDArray

_ORDER, _AUGMENTATION, _REPLACEMENT = range(3)


def for_order(seed: int, epoch: int) -> np.random.Generator:
    """For an epoch's order. Saved states count positions in it, so it must never change."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch)))


def for_augmentation(seed: int, *place: int) -> np.random.Generator:
    """For a sample's transforms. place: such as an epoch and a position."""
    return _stream(seed, _AUGMENTATION, *place)


def for_replacement(seed: int, *place: int) -> np.random.Generator:
    """For the image that replaces an empty batch."""
    return _stream(seed, _REPLACEMENT, *place)


def _stream(*key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_HashedSeed(key)))  # type: ignore[arg-type]


class _HashedSeed(ISpawnableSeedSequence):
    """A quick seed sequence. NumPy's takes as long as decoding a small image."""

    def __init__(self, key: tuple[int, ...]) -> None:
        self._key, self._spawned = key, 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(repr(self._key).encode()).digest(size), dtype)

    def spawn(self, n_children: int) -> list["_HashedSeed"]:
        first, self._spawned = self._spawned, self._spawned + n_children
        # No place is negative, so a child's key is no other stream's.
        return [_HashedSeed((*self._key, -1, child)) for child in range(first, self._spawned)]
