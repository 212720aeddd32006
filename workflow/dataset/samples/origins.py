"""A sample's origin: its store, its index and its geometry, as an array to put in a batch.

It is int64 (12,): the bits of `Source.identity`, and of two `Axis` as float64. Apple's MPS has no
float64, and trainers cast floating tensors to half precision, but every device and trainer keeps
integers as they are.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ORIGIN_SHAPE = (12,)
_FIELDS = struct.Struct("=q2I10d")


def pack_origin(
    identity: tuple[int, int, int], y: Sequence[float], x: Sequence[float]
) -> NDArray[np.int64]:
    """Returns (12,). y, x: each the five numbers of an `Axis`."""
    origin: Any = np.empty(ORIGIN_SHAPE, np.int64)
    _FIELDS.pack_into(origin, 0, *identity, *y, *x)
    return origin


def unpack_origin(
    origin: NDArray[np.int64],
) -> tuple[tuple[int, int, int], list[float], list[float]]:
    """The exact inverse of `pack_origin`."""
    fingerprint, stored, index, *axes = _FIELDS.unpack(origin.tobytes())
    return (fingerprint, stored, index), axes[:5], axes[5:]
