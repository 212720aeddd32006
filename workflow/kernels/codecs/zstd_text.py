"""Encode COCO's RLE text as zstd frames of literals alone, in a fixed Huffman code (RFC 8878).

Outlines seldom repeat, but most of their steps are small. So this code saves about as much as a
search for repeats does, in a fifth of the time.
"""

import struct
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.codecs.zstd_frames import COMPRESSED_BLOCK, FRAME_START
from workflow.kernels.compiler import i64, kernel, scalar, u64

_STREAMS = 4  # of a block, each with a quarter of its literals
_LONGEST = 8  # bits
_AT_ONCE = 7  # characters, whose codes and a byte's leftover bits fit a word
_STRAIGHT = 4  # bits a character; under that, the text is mostly the zeros of straight edges

# The characters from "0" on end a step of 0 to 15, or of -16 to -1. The next 32 are not the last.
_LENGTHS = [2, 3, 5, 6] + [7] * 7 + [8] * 10 + [7] * 8 + [6, 5, 3] + [7] * 32
_WEIGHTS = np.array([0] * ord("0") + [_LONGEST + 1 - length for length in _LENGTHS], np.uint8)
# The last weight is not stated, as it follows from the others.
_TREE = bytes([126 + len(_WEIGHTS), *(_WEIGHTS[::2] << 4 | np.append(_WEIGHTS[1:-1:2], 0))])


def _codes() -> NDArray[np.uint8]:
    """(256, 2): each character's code and its length. The longest codes are the lowest."""
    codes, taken = np.zeros((256, 2), np.uint8), 0
    for weight, character in sorted((w, c) for c, w in enumerate(_WEIGHTS.tolist()) if w):
        codes[character] = taken >> weight - 1, _LONGEST + 1 - weight
        taken += 1 << weight - 1
    return codes


_CODES = _codes().ravel()


def encode_rle_text(
    text: NDArray[np.uint8], length: int, compress: Callable[[NDArray], list[bytes]]
) -> list[bytes]:
    """Encode every `length` characters as a frame. length: a multiple of 4, from 1,024 to 65,536.

    compress: does the same with the library, for a short last chunk and for straight edges.
    """
    whole = len(text) // length
    out = np.empty(whole * (length + _STREAMS) + 8, np.uint8)
    offsets = np.zeros(whole * _STREAMS + 1, np.int64)
    _encode_streams(text[: whole * length].reshape(-1, length // _STREAMS), _CODES, out, offsets)
    frames = []
    for chunk in range(whole):
        edges = offsets[chunk * _STREAMS : (chunk + 1) * _STREAMS + 1].tolist()
        if 8 * (edges[-1] - edges[0]) < _STRAIGHT * length:
            frames += compress(text[chunk * length : (chunk + 1) * length])
        else:
            frames.append(_frame(length, edges, out))
    return frames + compress(text[whole * length :])


def _frame(length: int, edges: list[int], out: NDArray[np.uint8]) -> bytes:
    """A frame of one block without sequences. edges: of its streams in `out`."""
    jumps = struct.pack("<3H", *(stop - start for start, stop in pairwise(edges[:-1])))
    size = len(_TREE) + len(jumps) + edges[-1] - edges[0]
    headers = [
        (FRAME_START, 6),
        (length, 4),
        (5 + size + 1 << 3 | COMPRESSED_BLOCK << 1 | 1, 3),
        (size << 22 | length << 4 | 0b1110, 5),  # Huffman-coded literals, with 18-bit sizes
    ]
    start = [value.to_bytes(count, "little") for value, count in headers]
    return b"".join([*start, _TREE, jumps, out.data[edges[0] : edges[-1]], b"\0"])


@scalar
def _append(
    text: NDArray, stop: int, count: int, codes: NDArray, bits: int, pending: int
) -> tuple[int, int]:
    """Append the codes of the `count` characters before `stop`, last to first."""
    new = size = 0
    for index in range(count):
        entry = 2 * i64(text[u64(stop - count + index)])
        new = new << codes[entry + 1] | codes[entry]
        size += codes[entry + 1]
    return bits | new << pending, pending + size


@scalar
def _flush(bits: int, pending: int, out: NDArray, end: int) -> tuple[int, int, int]:
    for byte in range(8):  # This compiles to one store.
        out[u64(end) + u64(byte)] = bits >> 8 * byte & 0xFF
    return bits >> (pending & ~7), pending & 7, end + (pending >> 3)


@kernel
def _encode_streams(texts: NDArray, codes: NDArray, out: NDArray, offsets: NDArray) -> None:
    for stream in range(len(texts)):
        text, end = texts[stream], offsets[stream]
        bits = pending = 0
        for stop in range(len(text), _AT_ONCE - 1, -_AT_ONCE):
            bits, pending = _append(text, stop, _AT_ONCE, codes, bits, pending)
            bits, pending, end = _flush(bits, pending, out, end)
        rest = len(text) % _AT_ONCE
        bits, pending = _append(text, rest, rest, codes, bits, pending)
        offsets[stream + 1] = _flush(bits | 1 << pending, pending + 8, out, end)[2]
