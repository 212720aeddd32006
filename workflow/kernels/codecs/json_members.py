"""Find JSON's brackets, and the members of a list's objects, without parsing any value."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, scalar, trailing_zeros, u64, word_at

_OBJECTS_AT_ONCE = 8192  # Their text stays in the processor's cache while it is taken apart.
_USUAL_BYTES = 32  # Few objects are shorter, and those only take another block.
_SPACE, _QUOTE, _COMMA, _BACKSLASH = b' ",\\'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_EACH_BYTE = 0x0101010101010101
_UNUSUAL = -1


class UnusualList(Exception):
    """The list holds something other than objects, or a key with an escape."""


def find_members(
    text: NDArray[np.uint8], names: tuple[str, ...], has_plain_keys: bool, taken: int, rest: NDArray
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield blocks of B objects: the first one's number, and (len(names) + 1, B, 2), where each
    value starts and stops, and last the object's place in `rest`. What an object lacks is empty.

    text: a valid JSON list, read-only. has_plain_keys: no key with an escape is one of `names`.
    rest: uint8, as long as `text`. It gets each object without the first `taken` of `names`.
    """
    done, at = 0, 1
    while at < len(text):
        room = min((len(text) - at) // _USUAL_BYTES + 1, _OBJECTS_AT_ONCE)
        places = np.zeros((len(names) + 1, room, 2), np.int64)
        count, at = _find(text, at, *_key_table(names), has_plain_keys, taken, rest, places)
        if count == _UNUSUAL:
            raise UnusualList
        if count:
            yield done, np.ascontiguousarray(places[:, :count])
        done += count


def find_brackets(text: NDArray[np.uint8], is_escaped: bool) -> tuple[NDArray[np.int32], int]:
    """Find the brackets in any part of any text, whether or not it starts inside a string.

    is_escaped: its first byte follows a backslash that is not itself escaped.
    Returns (B,), twice each one's place, plus 1 if it follows an odd number of quotes; and 1 if
    the text has an odd number of them. Escaped bytes count as neither.
    """
    text, marks = text.view(), np.empty(len(text), np.int32)
    text.flags.writeable = False
    count, is_odd = _find_brackets(text, int(is_escaped), marks)
    return marks[:count], is_odd


@cache
def _key_table(names: tuple[str, ...]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The names' bytes (N, longest), and their lengths (N,)."""
    keys = np.array([name.encode() for name in names]).view(np.uint8).reshape(len(names), -1)
    return keys, np.count_nonzero(keys, axis=1)


@scalar
def _bytes_equal_to(word: int, code: int) -> int:
    """The top bit of the first such byte is set, and no bit below it."""
    differences = u64(word) ^ u64(code * _EACH_BYTE)
    return i64((differences - u64(_EACH_BYTE)) & ~differences & u64(_EACH_BYTE) << u64(7))


@scalar
def _next_mark(text: NDArray, at: int, in_string: bool) -> int:
    """Pass over what is neither quote nor backslash, nor outside a string a bracket or letter."""
    while at + 8 <= len(text):
        word = word_at(text, at)
        others = _bytes_equal_to(word, _BACKSLASH) if in_string else word & 0x40 * _EACH_BYTE
        marks = others | _bytes_equal_to(word, _QUOTE)
        if marks:
            return at + (trailing_zeros(marks) >> 3)
        at += 8
    return at


@scalar
def _end_of_string(text: NDArray, at: int) -> int:
    at += 1
    while True:
        at = _next_mark(text, at, True)
        if text[u64(at)] == _QUOTE:
            return at + 1
        at += 1 + int(text[u64(at)] == _BACKSLASH)


@scalar
def _end_of_value(text: NDArray, at: int) -> int:
    code = text[u64(at)]
    if code == _QUOTE:
        return _end_of_string(text, at)
    if code != _OPEN_LIST and code != _OPEN_OBJECT:
        while code > _SPACE and code != _COMMA and code != _CLOSE_OBJECT:
            at += 1
            code = text[u64(at)]
        return at
    depth = 0
    while True:
        code = text[u64(at)]
        depth += int(code | 32 == _OPEN_OBJECT) - int(code | 32 == _CLOSE_OBJECT)  # or a list's
        at = _end_of_string(text, at) if code == _QUOTE else at + 1
        if depth == 0:
            return at
        at = _next_mark(text, at, False)


@scalar
def _next_token(text: NDArray, at: int) -> int:
    while text[u64(at)] <= _SPACE or text[u64(at)] == _COMMA:
        at += 1
    return at


@scalar
def _which_key(text: NDArray, start: int, stop: int, keys: NDArray, lengths: NDArray) -> int:
    """Find a key's row in `keys`: len(keys) for any other, or _UNUSUAL if it has an escape."""
    for key in range(len(lengths)):
        if lengths[key] == stop - start:
            same = 0
            while same < stop - start and text[u64(start + same)] == keys[key, u64(same)]:
                same += 1
            if same == stop - start:
                return key
    for at in range(start, stop):
        if text[u64(at)] == _BACKSLASH:
            return _UNUSUAL
    return len(lengths)


@kernel
def _find_brackets(text: NDArray, at: int, marks: NDArray) -> tuple[int, int]:
    count = is_odd = 0
    while at < len(text):
        if at + 8 <= len(text):
            word = word_at(text, at)
            # Brackets and the backslash have the bits 0x58 set, as of letters only x, y and z do.
            found = _bytes_equal_to(word, _QUOTE) | _bytes_equal_to(word & 0x58 * _EACH_BYTE, 0x58)
            if not found:
                at += 8
                continue
            at += trailing_zeros(found) >> 3
        code = text[u64(at)]
        marks[u64(count)] = 2 * at + is_odd
        count += int(code | 32 == _OPEN_OBJECT) + int(code | 32 == _CLOSE_OBJECT)  # or a list's
        is_odd ^= int(code == _QUOTE)
        at += 1 + int(code == _BACKSLASH)
    return count, is_odd


@kernel
def _find(
    text: NDArray, at: int, keys: NDArray, lengths: NDArray, has_plain_keys: bool, taken: int,
    rest: NDArray, places: NDArray,
) -> tuple[int, int]:  # fmt: skip
    """Returns the number of objects done, and where to go on."""
    for count in range(places.shape[1]):
        at = _next_token(text, at)
        if text[at] != _OPEN_OBJECT:
            return count if text[at] == _CLOSE_LIST else _UNUSUAL, len(text)
        first = last = at
        at = _next_token(text, at + 1)
        while text[u64(at)] != _CLOSE_OBJECT:
            member, end = at, _end_of_string(text, at)
            key = _which_key(text, at + 1, end - 1, keys, lengths)
            if key == _UNUSUAL and not has_plain_keys:
                return _UNUSUAL, at
            start = _next_token(text, _next_token(text, end) + 1)  # past the colon
            at = _end_of_value(text, start)
            if 0 <= key < len(lengths):
                places[u64(key), count, 0] = start
                places[u64(key), count, 1] = at
            if not 0 <= key < taken:
                rest[u64(last)] = _COMMA
                copy, original = rest[last + 1 : last + 1 + at - member], text[member:]
                for byte in range(len(copy)):
                    copy[byte] = original[byte]
                last += 1 + len(copy)
            at = _next_token(text, at)
        if last > first:
            rest[first], rest[last] = _OPEN_OBJECT, _CLOSE_OBJECT
            places[len(lengths), count, 0] = first
            places[len(lengths), count, 1] = last + 1
        at += 1
    return places.shape[1], at
