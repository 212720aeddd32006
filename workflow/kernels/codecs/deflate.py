"""A mask to the zlib stream of a PNG (RFC 1950 and 1951), without a compressor's search.

With PNG's Up filter a mask is zeros but for its outlines, so the stream is all runs. Each is one
literal and then matches at a distance of one, in a Huffman code that is fixed beforehand.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import i64, kernel, scalar, trailing_zeros, u64, word_at

_UP = 2
_SHORTEST_MATCH, _LONGEST_MATCH = 3, 258
_END_OF_BLOCK, _LAST_SYMBOL = 256, 285
_ADLER_MODULUS = 65_521
_ZLIB_HEADER = 0x0178
_LONGEST_CODE = 10  # bits to a byte
_ROOM_PER_STREAM = 256  # bytes, for its header and its end


def _code_lengths() -> list[int]:
    """Of each literal and length symbol. Their shares of the code space add up to exactly one."""
    near_zero = sorted(set(range(1, 256)) - {_UP}, key=lambda byte: min(byte, 256 - byte))[:97]
    lengths = [9 if byte in near_zero else _LONGEST_CODE for byte in range(_END_OF_BLOCK + 1)]
    lengths[0], lengths[_UP] = 2, 4
    return lengths + [7] * (_LAST_SYMBOL - _END_OF_BLOCK - 1) + [3]


def _reversed(code: int, length: int) -> int:
    """Huffman codes are packed from their highest bit on, and all else from the lowest."""
    return int(f"{code:0{length}b}"[::-1], 2)


def _tables() -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The stream's header, each symbol, and each length's match: all as bits << 8 | their count."""
    lengths = _code_lengths()
    symbols, code, previous = [0] * len(lengths), 0, 0
    for length, symbol in sorted((length, symbol) for symbol, length in enumerate(lengths)):
        code <<= length - previous
        symbols[symbol] = _reversed(code, length) << 8 | length
        code, previous = code + 1, length

    def match(length: int) -> int:
        excess = length - _SHORTEST_MATCH
        extra = 0 if length == _LONGEST_MATCH else max(excess.bit_length() - 3, 0)
        symbol = _END_OF_BLOCK + 1 + 4 * extra + (excess >> extra)
        bits, count = divmod(symbols[_LAST_SYMBOL if length == _LONGEST_MATCH else symbol], 256)
        # One more bit, a zero, is the distance.
        return (bits | excess % (1 << extra) << count) << 8 | count + extra + 1

    # One last block with its own codes, whose lengths are written plainly, four bits each.
    fields = [(_ZLIB_HEADER, 16), (0b101, 3), (len(lengths) - 257, 5), (1, 5), (15, 4)]
    fields += [(0, 3)] * 3 + [(4, 3)] * 16
    fields += [(_reversed(length, 4), 4) for length in (*lengths, 1, 1)]
    matches = [0] * _SHORTEST_MATCH + list(map(match, range(_SHORTEST_MATCH, _LONGEST_MATCH + 1)))
    header = [bits << 8 | count for bits, count in fields]
    return np.array(header, np.int64), np.array(symbols, np.int64), np.array(matches, np.int64)


_HEADER, _SYMBOLS, _MATCHES = _tables()


def deflate_images(images: Sequence[NDArray[np.uint8]]) -> list[memoryview]:
    """Each image's stream, with the Up filter. images: at least one, each (H, bytes in a row)."""
    heights, widths = shapes = tuple(zip(*(image.shape for image in images), strict=True))
    pixels = np.concatenate(images, axis=None) if len(images) > 1 else images[0].ravel()
    filtered = len(pixels) + sum(heights)
    out = np.empty(filtered * _LONGEST_CODE // 8 + _ROOM_PER_STREAM * len(images), np.uint8)
    zeros, edges = np.zeros(max(widths), np.uint8), np.zeros(len(images) + 1, np.int64)
    _deflate_images(pixels, np.array(shapes), zeros, _HEADER, _SYMBOLS, _MATCHES, out, edges)
    streams = out.data
    return [streams[start:stop] for start, stop in pairwise(edges.tolist())]


@scalar
def _put(code: int, bits: int, pending: int, out: NDArray, end: int) -> tuple[int, int, int]:
    """Add a code to the `pending` bits that follow out[:end]. Returns bits, pending and end anew.

    Eight bytes are written, which compiles to one store.
    """
    bits |= (code >> 8) << pending
    pending += code & 0xFF
    for byte in range(8):
        out[u64(end) + u64(byte)] = bits >> 8 * byte & 0xFF
    return bits >> (pending & ~7), pending & 7, end + (pending >> 3)


@scalar
def _run_end(row: NDArray, above: NDArray, start: int, value: int) -> int:
    """The first column after `start` that does not exceed the one above by `value`."""
    column = start + 1
    while value == 0 and column + 8 <= len(row):
        unequal = word_at(row, column) ^ word_at(above, column)
        if unequal:
            return column + (i64(trailing_zeros(unequal)) >> 3)
        column += 8
    while column < len(row) and (i64(row[u64(column)]) - i64(above[u64(column)])) & 0xFF == value:
        column += 1
    return column


@scalar
def _deflate(
    pixels: NDArray, above: NDArray, header: NDArray, symbols: NDArray, matches: NDArray,
    out: NDArray, end: int,
) -> int:  # fmt: skip
    """Write one image's stream from out[end] on, and return its end. above: a row of zeros."""
    width = len(above)
    height = len(pixels) // width
    bits = pending = 0
    for code in header:
        bits, pending, end = _put(code, bits, pending, out, end)
    # Adler-32 sums the bytes, and each byte times the number of bytes from there on.
    left = height * (width + 1)
    plain, weighted = 1, left
    for y in range(height):
        row = pixels[y * width : (y + 1) * width]
        bits, pending, end = _put(symbols[_UP], bits, pending, out, end)
        plain, weighted, left = plain + _UP, weighted + _UP * left, left - 1
        column = 0
        while column < len(row):
            value = (i64(row[u64(column)]) - i64(above[u64(column)])) & 0xFF
            count = _run_end(row, above, column, value) - column
            plain += value * count
            weighted += value * (count * left - (count * (count - 1) >> 1))
            column, left = column + count, left - count
            bits, pending, end = _put(symbols[u64(value)], bits, pending, out, end)
            count -= 1
            while count > 0:
                length = min(count, _LONGEST_MATCH) if count >= _SHORTEST_MATCH else 1
                code = matches[u64(length)] if length > 1 else symbols[u64(value)]
                bits, pending, end = _put(code, bits, pending, out, end)
                count -= length
        weighted %= _ADLER_MODULUS
        above = row
    bits, pending, end = _put(symbols[_END_OF_BLOCK], bits, pending, out, end)
    end += int(pending > 0)
    checksum = weighted << 16 | plain % _ADLER_MODULUS
    for byte in range(4):
        out[end + byte] = checksum >> 24 - 8 * byte & 0xFF
    return end + 4


@kernel
def _deflate_images(
    pixels: NDArray, shapes: NDArray, zeros: NDArray, header: NDArray, symbols: NDArray,
    matches: NDArray, out: NDArray, edges: NDArray,
) -> None:  # fmt: skip
    """pixels: uint8, image after image. shapes: (2, N). edges: (N + 1,), of the streams in out."""
    start = 0
    for image in range(shapes.shape[1]):
        width = shapes[1, image]
        stop = start + shapes[0, image] * width
        edges[image + 1] = _deflate(
            pixels[start:stop], zeros[:width], header, symbols, matches, out, edges[image]
        )
        start = stop
