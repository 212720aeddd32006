"""Decompress TIFF's LZW, in half of imagecodecs' time.

The table holds a string of up to eight bytes as one number, which one store writes. Of a longer
string it holds the start in the output.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, u64, word_at

_CLEAR, _END, _FIRST, _CODES = 256, 257, 258, 4096
_WORD = 8  # bytes


def decompress_lzw(content: bytes, size: int) -> NDArray[np.uint8] | None:
    """The first `size` bytes, or all if they are fewer. None unless it is LZW as TIFF 6 has it."""
    out = np.empty(size + _CODES + 2 * _WORD, np.uint8)  # The last string may overrun.
    strings, lengths = np.arange(_CODES + 1), np.ones(_CODES + 1, np.uint16)
    end = _decompress(np.frombuffer(content, np.uint8), out, size, strings, lengths)
    return out[: min(end, size)] if end >= 0 else None


@intrinsic
def _put_word(context: Any, array: Any, index: Any, word: Any) -> Any:
    """The inverse of `word_at`."""

    def store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        place = builder.bitcast(builder.gep(start, [arguments[1]]), arguments[2].type.as_pointer())
        builder.store(arguments[2], place, align=1)

    return numba.void(array, numba.int64, numba.int64), store


@kernel
def _decompress(
    content: NDArray, out: NDArray, size: int, strings: NDArray, lengths: NDArray
) -> int:
    """Returns where the output ends, or -1."""
    if len(content) < 2 or content[0] != _CLEAR >> 1 or content[1] >> 7:
        return -1
    last, end, bit, width, free = len(content) - 1, 0, 0, 9, _FIRST
    newest, earlier, earlier_length = _CODES, 0, _WORD
    while end < size and bit + width <= 8 * len(content):
        at = bit >> 3
        bits = i64(content[u64(at)]) << 16 | i64(content[u64(at + 1)]) << 8
        bits |= i64(content[u64(min(at + 2, last))])
        code = (bits >> (24 - width - (bit & 7))) & ((1 << width) - 1)
        bit += width
        if code == _END:
            break
        if code == _CLEAR:
            width, free, earlier_length = 9, _FIRST, _WORD
            continue
        if code >= free:
            return -1
        string, length = strings[u64(code)], i64(lengths[u64(code)])
        if length <= _WORD:
            if code == newest:  # It ends with its own first byte.
                string |= (string & 255) << 8 * earlier_length
            _put_word(out, end, string)
            first = string & 255
        else:
            for done in range(0, length - 1, _WORD):
                _put_word(out, end + done, word_at(out, string + done))
            out[u64(end + length - 1)] = out[u64(string + length - 1)]
            first = i64(out[u64(string)])
        # Each new code is a string and the first byte of the next one.
        if earlier_length < _WORD:
            strings[u64(newest)] = earlier | first << 8 * earlier_length
        newest, earlier, earlier_length = free, string, length
        strings[u64(free)] = string if length < _WORD else end
        lengths[u64(free)] = length + 1
        end += length
        free = min(free + 1, _CODES)
        if free == 1 << width and width < 12:
            width += 1
    return end
