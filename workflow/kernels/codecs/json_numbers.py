"""Read JSON's numbers, and its plain lists of them, without a Python object for each.

A short decimal is a whole number over a power of ten, and one division of the two is correctly
rounded. A longer one is multiplied by a 64-bit power of ten, as in the Eisel-Lemire algorithm.
That leaves the rounding of about two in a thousand in doubt, and Python parses those.
"""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import (
    f64,
    high_product,
    i64,
    kernel,
    leading_zeros,
    scalar,
    trailing_zeros,
    u64,
    word_at,
)

SEPARATOR = b"\0"  # never part of valid JSON
_OPEN, _CLOSE, _COMMA, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE = b"[], +-.09"
_MISSING, _INTEGERS, _FLOATS, _OTHER = range(4)  # what a column holds
_EACH_BYTE = 0x0101010101010101
_POWERS_OF_TEN = 10.0 ** np.arange(8)

# Ten to the power of each exponent is a scale times a mantissa / 2**64, which is rounded down.
_MOST_EXPONENT = 64
_EXACT_POWERS = [Fraction(10) ** each for each in range(-_MOST_EXPONENT, _MOST_EXPONENT + 1)]
_SCALES = np.array([2.0 ** math.frexp(each)[1] for each in _EXACT_POWERS])
_MANTISSAS = np.array(
    [each * 2**64 // Fraction(scale) for each, scale in zip(_EXACT_POWERS, _SCALES, strict=True)],
    np.uint64,
)
_HALVINGS = 0.5 ** np.arange(64)


def read_numbers(text: NDArray[np.uint8], places: NDArray[np.int64]) -> list[NDArray | None]:
    """Read F columns of N values: each as int64 (N,) if it can be, or else as float64 (N,).

    text: valid JSON, read-only. places: (F, N, 2), where values in its objects start and stop.
    A column of only missing values is empty. One that holds anything else but numbers is None.
    """
    integers, floats = np.empty(places.shape[:2], np.int64), np.empty(places.shape[:2])
    kinds = np.empty(len(places), np.int64)
    _read_columns(text, places, integers, floats, kinds)
    for column, row in zip(
        *np.nonzero(np.isnan(floats) & (kinds == _FLOATS)[:, None]), strict=True
    ):
        floats[column, row] = float(text[slice(*places[column, row])].data)
    kinds[(kinds == _FLOATS) & np.isinf(floats).any(axis=1)] = _OTHER
    columns = integers[:, :0], integers, floats
    return [None if kind == _OTHER else columns[kind][n].copy() for n, kind in enumerate(kinds)]


def read_boxes(text: NDArray[np.uint8], places: NDArray[np.int64]) -> NDArray[np.float64]:
    """Read the values at `places` (N, 2) that are lists of four numbers: (N, 4), or else NaN."""
    boxes = np.empty((len(places), 4))
    _read_boxes(text, places, boxes)
    return boxes


def read_plain_lists(
    texts: NDArray[np.uint8], offsets: NDArray[np.int64], shortest: int
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Read the texts that are a list, or a list of lists, of at least `shortest` numbers each,
    and an even number of them. If a number is too large, no text is read.

    texts, offsets (M + 1,): valid or empty JSON texts, each ending in SEPARATOR. shortest: from 2.
    Returns their numbers, the lengths of their inner lists (L,), and how many of those each text
    has (M,), 0 if it was not read.
    """
    numbers, others = np.empty(len(texts) // 2), np.empty(len(texts), np.uint8)
    lengths = np.empty(len(texts) // (2 * shortest) + 1, np.int64)
    lists = np.zeros(len(offsets) - 1, np.int64)
    texts = texts.view()
    texts.flags.writeable = False  # One compiled form then serves, however Dask delivered them.
    count, size = _read(texts, np.array(offsets), shortest, numbers, others, lengths, lists)
    numbers = numbers[:count]
    if size:
        parsed = np.array(list(map(float, others[1:size].tobytes().split(b","))))
        if not np.isfinite(parsed).all():
            return numbers[:0], lengths[:0], np.zeros_like(lists)
        numbers[np.isnan(numbers)] = parsed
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
    # Of those, only a point has 0x02 and 0x04 set. The next number waits for the length alone.
    whole = min(trailing_zeros(others) >> 3, 7)
    length = trailing_zeros(others & ~(word << 3 & word << 2)) >> 3
    has_point = i64(whole < length)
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
def _starts_number(code: int) -> bool:
    return code == _MINUS or _ZERO <= code <= _NINE


@scalar
def _append_digits(text: NDArray, at: int, digits: int) -> tuple[int, int, int]:
    """Extend the uint64 `digits` to at most 19. Returns them, how many did not fit, and the end."""
    dropped = 0
    while _ZERO <= text[u64(at)] <= _NINE:
        if digits < u64(10**18):
            digits = digits * u64(10) + u64(text[u64(at)] - _ZERO)
        else:
            dropped += 1
        at += 1
    return digits, dropped, at


@scalar
def _rounded(digits: int, exponent: int, is_cut: bool) -> float:
    """The uint64 `digits` times ten to the `exponent`; NaN if the rounding is in doubt."""
    if digits == 0:
        return 0.0
    if abs(exponent) > _MOST_EXPONENT:
        return np.nan
    shift, row = u64(leading_zeros(digits)), u64(exponent + _MOST_EXPONENT)
    least = high_product(digits << shift, _MANTISSAS[row])
    # The mantissa and the product each lost less than 1, and so did digits that were cut.
    most = least + u64(2) + (u64(is_cut) << shift)
    return f64(least) * _SCALES[row] * _HALVINGS[shift] if f64(least) == f64(most) else np.nan


@scalar
def _any_number(text: NDArray, at: int) -> tuple[float, int]:
    """The number that starts there, or NaN if its rounding is in doubt; and its end."""
    is_negative = text[u64(at)] == _MINUS
    digits, dropped, at = _append_digits(text, at + is_negative, u64(0))
    exponent, whole_end = dropped, at
    if text[u64(at)] == _POINT:
        digits, unused, at = _append_digits(text, at + 1, digits)
        exponent, dropped = exponent - (at - whole_end - 1 - unused), dropped + unused
    if text[u64(at)] | 32 == ord("e"):
        sign = text[u64(at + 1)]
        stated, _, at = _append_digits(text, at + 1 + (sign in (_PLUS, _MINUS)), u64(0))
        exponent += i64(min(stated, u64(10**18))) * (-1 if sign == _MINUS else 1)
    value = _rounded(digits, exponent, dropped > 0)
    if is_negative:
        value = 0.0 - value if at == whole_end else -value  # The integer -0 has no sign.
    return value, at


@kernel
def _read_columns(
    text: NDArray, places: NDArray, integers: NDArray, floats: NDArray, kinds: NDArray
) -> None:
    for column in range(len(kinds)):
        kind, missing = _INTEGERS, 0
        for row in range(places.shape[1]):
            start, stop = places[column, row, 0], places[column, row, 1]
            missing += int(start == stop)
            if start == stop or not _starts_number(text[u64(start)]):
                kind = _OTHER
                continue
            digits, dropped, end = _append_digits(text, start, u64(0))
            integers[column, row], floats[column, row] = i64(digits), f64(digits)
            if end != stop or dropped or i64(digits) < 0:
                floats[column, row] = _any_number(text, start)[0]
                kind = max(kind, _FLOATS)
        kinds[column] = _MISSING if missing == places.shape[1] else kind


@kernel
def _read_boxes(text: NDArray, places: NDArray, boxes: NDArray) -> None:
    for row in range(len(boxes)):
        at = places[row, 0]
        is_box = at < places[row, 1] and text[u64(at)] == _OPEN
        for part in range(4):
            if is_box:
                at = _next_token(text, at + 1)
                is_box = _starts_number(text[u64(at)])
            if is_box:
                boxes[row, part], at = _any_number(text, at)
                at = _next_token(text, at)
                is_box = np.isfinite(boxes[row, part])
                is_box &= text[u64(at)] == (_CLOSE if part == 3 else _COMMA)
        if not is_box:
            boxes[row] = np.nan


@scalar
def _read_list(
    texts: NDArray, at: int, numbers: NDArray, count: int, others: NDArray, size: int
) -> tuple[int, int, int]:
    """From after a list's bracket. Returns the new `at`, `count` and `size`; `at` is 0 on failure.

    A number that is in doubt is NaN in `numbers`, and its text is appended to `others`.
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
            if not _starts_number(first):
                return 0, count, size
            start = at
            value, at = _any_number(texts, at)
            if np.isnan(value):
                others[u64(size)] = _COMMA
                for place in range(start, at):
                    size += 1
                    others[u64(size)] = texts[u64(place)]
                size += 1
        numbers[u64(count)] = value
        count += 1
        if texts[u64(at)] != _COMMA:
            at = _next_token(texts, at)
            if texts[u64(at)] == _CLOSE:
                return at + 1, count, size
        at += 1
        while texts[u64(at)] == _SPACE:
            at += 1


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
