"""Read a JSON list of counts, such as an uncompressed RLE's, without a Python object for each."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, u64

_COMMA, _CLOSE, _SPACE, _ZERO = b",] 0"


def read_counts(text: bytes, start: int) -> tuple[NDArray[np.int64], int] | None:
    """Read a list in valid JSON from its first digit on. Returns it and its last bracket's place.

    None if it holds a huge number, or anything but digits, commas and white space.
    """
    counts = np.empty(len(text) // 2, np.int64)
    count, end = _read(np.frombuffer(text, np.uint8), start, counts)
    return (counts[:count].copy(), end) if count else None


@kernel
def _read(text: NDArray, start: int, counts: NDArray) -> tuple[int, int]:
    count = value = 0
    for at in range(u64(start), u64(len(text))):
        code = i64(text[at])
        if code > _SPACE:
            # The lengths of numbers are too random to branch on.
            is_digit = i64(u64(code - _ZERO) < u64(10))
            counts[u64(count)] = value
            if is_digit + i64(code == _COMMA) == 0 or value > 2**40:
                return (count + 1) * (code == _CLOSE), i64(at)
            count += 1 - is_digit
            value = (10 * value + code - _ZERO) & -is_digit
    return 0, 0
