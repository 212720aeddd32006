"""Decode Label Studio's brush stream into the runs of its alpha channel.

The stream is bits, the highest first. Its header has the number of values (32 bits), a value's
size less one (5), and four sizes of a length, each less one (4). A packet has a flag for one
repeated value (1), which size its length has (2), the length less one, and its value or values.
The values are an image's R, G, B and A, pixel by pixel.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, scalar

_VALUE_SIZE_AT, _LENGTH_SIZES_AT, _PACKETS_AT = 32, 37, 53


@scalar
def _bits(stream: NDArray, at: int, count: int) -> int:
    """Up to 32 bits, from bit `at` on. Those past the end are 0."""
    word, end = 0, (at + count + 7) >> 3
    for byte in range(at >> 3, end):
        word = word << 8 | (i64(stream[byte]) if byte < len(stream) else 0)
    return word >> (8 * end - at - count) & (1 << count) - 1


@allocating_kernel
def alpha_runs(stream: NDArray) -> tuple[bool, NDArray]:
    """Find the pixels whose alpha is not 0. stream: uint8 (T,).

    Returns whether the stream is whole, and where each run starts and stops, row-major:
    int64 (2 R,).
    """
    values, value_size = _bits(stream, 0, 32), _bits(stream, _VALUE_SIZE_AT, 5) + 1
    bounds = np.empty(2 * len(stream) + 2, np.int64)  # A bound takes at least four bits.
    at, done, count = _PACKETS_AT, 0, 0
    while done < values and at < 8 * len(stream):
        flags = _bits(stream, at, 3)
        length_size = _bits(stream, _LENGTH_SIZES_AT + 4 * (flags & 3), 4) + 1
        stop = min(done + 1 + _bits(stream, at + 3, length_size), values)
        at += 3 + length_size
        step = 0 if flags & 4 else value_size
        for pixel in range(done >> 2, stop >> 2):  # those whose alpha is in this packet
            if (_bits(stream, at + step * (4 * pixel + 3 - done), value_size) > 0) != count & 1:
                bounds[count] = pixel
                count += 1
            if not step:
                break
        at += step * (stop - done) if step else value_size
        done = stop
    bounds[count] = values >> 2
    return done == values and at <= 8 * len(stream), bounds[: count + (count & 1)]
