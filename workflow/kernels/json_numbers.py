"""Read the JSON texts that are plain lists of numbers.

A short decimal is a whole number over a power of ten, and one division of the two is correctly
rounded. Any other number is left to simdjson, which is slower and holds the GIL.
"""

import threading

import numpy as np
import simdjson
from numpy.typing import NDArray

from workflow.kernels.compiler import f64, i64, kernel, scalar, trailing_zeros, u64, word_at

SEPARATOR = b"\0"  # never part of valid JSON
_OPEN, _CLOSE, _COMMA, _SPACE, _MINUS, _POINT, _ZERO, _NINE = b"[], -.09"
_EACH_BYTE = 0x0101010101010101
_POWERS_OF_TEN = 10.0 ** np.arange(8)


class _Parsers(threading.local):
    """A parser keeps its buffers between batches, and serves one thread."""

    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_PARSERS = _Parsers()


def read_plain_lists(
    texts: NDArray[np.uint8], offsets: NDArray[np.int64], shortest: int
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Read the texts that are a list, or a list of lists, of at least `shortest` numbers each,
    and an even number of them. If a number is too large, no text is read.

    texts, offsets (M + 1,): valid or empty JSON texts, each ending in SEPARATOR. shortest: from 2.
    Returns their numbers, the lengths of their inner lists (L,), and how many of those each text
    has (M,), 0 if it was not read.
    """
    numbers, others = np.empty(len(texts) // 2), np.empty(len(texts) + 2, np.uint8)
    lengths = np.empty(len(texts) // (2 * shortest) + 1, np.int64)
    lists = np.zeros(len(offsets) - 1, np.int64)
    texts = texts.view()
    texts.flags.writeable = False  # One compiled form then serves, however Dask delivered them.
    count, size = _read(texts, np.array(offsets), shortest, numbers, others, lengths, lists)
    numbers = numbers[:count]
    if size:
        others[0], others[size] = _OPEN, _CLOSE
        try:
            parsed = _PARSERS.parser.parse(others[: size + 1].data).as_buffer(of_type="d")
        except (ValueError, RuntimeError):
            return numbers[:0], lengths[:0], np.zeros_like(lists)
        numbers[np.isnan(numbers)] = np.frombuffer(parsed)
    return numbers, lengths[: lists.sum()], lists


@scalar
def _next_token(texts: NDArray, at: int) -> int:
    while 0 < texts[u64(at)] <= _SPACE:
        at += 1
    return at


@scalar
def _short_decimal(word: int) -> tuple[float, int]:
    """The unsigned number at the start of eight bytes, and its length; 0 unless it ends there."""
    # Of all that can follow a digit, only a digit has 0x10 set and 0x40 clear.
    others = (~word | word >> 2) & 0x10 * _EACH_BYTE
    whole = min(trailing_zeros(others) >> 3, 7)
    has_point = i64(word >> 8 * whole & 0xFF == _POINT)
    length = trailing_zeros(others & others - has_point) >> 3
    if whole == 0 or length == 8 or word >> 8 * length & 0xFF | 32 == ord("e"):
        return 0.0, 0
    low = (1 << 8 * whole) - 1
    digits = u64(word & low | word >> 8 & ~low) << u64(64 - 8 * (length - has_point))
    # Neighbours are joined: eight digits to four pairs, two fours, and one number.
    digits = (digits & u64(0x0F0F0F0F0F0F0F0F)) * u64(10 << 8 | 1) >> u64(8)
    digits = (digits & u64(0x00FF00FF00FF00FF)) * u64(100 << 16 | 1) >> u64(16)
    digits = (digits & u64(0x0000FFFF0000FFFF)) * u64(10_000 << 32 | 1) >> u64(32)
    return f64(i64(digits)) / _POWERS_OF_TEN[u64(length - has_point - whole)], length


@scalar
def _read_list(
    texts: NDArray, at: int, numbers: NDArray, count: int, others: NDArray, size: int
) -> tuple[int, int, int]:
    """From after a list's bracket. Returns the new `at`, `count` and `size`; `at` is 0 on failure.

    A number that is not short is NaN in `numbers`, and its text is appended to `others`.
    """
    while True:
        value, length = 0.0, 0
        if at + 8 <= len(texts):
            value, length = _short_decimal(word_at(texts, at))
        at += length
        if length == 0:
            first = texts[u64(at)]
            if 0 < first <= _SPACE:
                at = _next_token(texts, at)
                continue
            if first != _MINUS and not _ZERO <= first <= _NINE:
                return 0, count, size
            value, others[u64(size)] = np.nan, _COMMA
            size += 1
            while texts[u64(at)] != _COMMA and texts[u64(at)] != _CLOSE:
                others[u64(size)] = texts[u64(at)]
                at, size = at + 1, size + 1
        numbers[u64(count)] = value
        count += 1
        if texts[u64(at)] != _COMMA:
            at = _next_token(texts, at)
            if texts[u64(at)] == _CLOSE:
                return at + 1, count, size
        at += 1 + int(texts[u64(at + 1)] == _SPACE)


@kernel
def _read(
    texts: NDArray, offsets: NDArray, shortest: int, numbers: NDArray, others: NDArray,
    lengths: NDArray, lists: NDArray,
) -> tuple[int, int]:  # fmt: skip
    """Returns the counts of `numbers` and of the bytes in `others`."""
    count = size = total = 0
    for index in range(len(lists)):
        at = _next_token(texts, offsets[index])
        is_nested = texts[at] == _OPEN and texts[_next_token(texts, at + 1)] == _OPEN
        own, new_count, new_size = 0, count, size
        while True:
            at = _next_token(texts, at + is_nested)  # past the outer bracket, or a comma
            if texts[at] != _OPEN:
                break
            before = new_count
            at, new_count, new_size = _read_list(
                texts, at + 1, numbers, new_count, others, new_size
            )
            if at == 0 or new_count - before < shortest or (new_count - before) % 2:
                break
            lengths[total + own] = new_count - before
            own += 1
            at = _next_token(texts, at)
            if texts[at] != _COMMA:
                lists[index], count, size, total = own, new_count, new_size, total + own
                break
    return count, size
