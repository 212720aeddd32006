"""Encode merged masks as standard zstd frames (RFC 8878), without painting a pixel.

A compressor would spend most of the job searching a mask for repeats that are already known: all
but its changes is a copy of the row above. So changed pixels become literals, and the stretches
between them become matches at a distance of one row. Two masks of the same changes, such as the
semantic and the instance mask, then differ only in their literals, and are encoded in one pass.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.codecs import zstd_tables
from workflow.kernels.compiler import i64, kernel, scalar, u64
from workflow.kernels.masks.merge import Changes

_FRAME_START = 0x38_80_FD2FB528  # magic number; a four-byte content size follows; 128 KiB window
_BLOCK_BYTES = 1 << 17
_BLOCK_LITERALS = 8192  # pixels; keeps the noisiest block's encoded size under _BLOCK_BYTES
_SHORTEST_MATCH = 3
_RUN_BLOCK = 1
_COMPRESSED_BLOCK = 2
_STATE_BITS = zstd_tables.STATE_BITS
_REPEAT_OFFSET = 1
TABLES = (
    zstd_tables.LITERAL_CODES,
    zstd_tables.MATCH_CODES,
    zstd_tables.LITERAL_STATES,
    zstd_tables.MATCH_STATES,
)


def encode_frames(changes: Changes, palettes: Sequence[NDArray]) -> list[list[bytes]]:
    """Encode each tile's little-endian pixels as a frame, for each of one or two palettes.

    A palette has each owner's value, in the pixels' dtype. NO_OBJECT's is 0 or the dtype's maximum.
    Tiles are at most 4,096 pixels wide.
    """
    height, width = changes.tile_shape
    size = palettes[0].itemsize
    if size != palettes[-1].itemsize:
        return [encode_frames(changes, [palette])[0] for palette in palettes]
    capacity = frame_bound(np.diff(changes.offsets), height, width, size).sum()
    frames, frames2 = (
        np.empty(capacity, np.uint8),
        np.empty(capacity * (len(palettes) - 1), np.uint8),
    )
    offsets, block = np.zeros_like(changes.offsets), block_capacity(width)
    _encode_frames(
        changes.packed, changes.offsets, palettes[0].astype(np.uint32),
        palettes[-1].astype(np.uint32), size, height, np.empty(width, np.uint32),
        np.empty(block, np.uint32), np.empty((block, 2), np.uint32), TABLES, frames, frames2,
        offsets,
    )  # fmt: skip
    return [split_frames(content, offsets) for content in (frames, frames2)[: len(palettes)]]


def frame_bound(
    changes: NDArray[np.int64], height: int, width: int, size: int
) -> NDArray[np.int64]:
    """Bound the bytes in the frames of tiles with `changes` (T,) changes. size: of a pixel."""
    blocks = height * width * size // _BLOCK_BYTES + 2
    return 64 + width * size + 64 * blocks + changes * (3 * size + 8)


def block_capacity(width: int) -> int:
    """The length of `encode_frame`'s `literals` and `sequences`."""
    return _BLOCK_LITERALS + width + 2 * _SHORTEST_MATCH


def split_frames(content: NDArray[np.uint8], offsets: NDArray[np.int64]) -> list[bytes]:
    view = content.data
    return [view[start:stop].tobytes() for start, stop in pairwise(offsets.tolist())]


@scalar
def _put(out: NDArray, end: int, value: int, size: int) -> int:
    """Append `size` little-endian bytes. Eight are written, which compiles to one store."""
    for byte in range(8):
        out[u64(end) + u64(byte)] = value >> 8 * byte & 0xFF
    return end + size


@scalar
def _put_block_header(out: NDArray, at: int, kind: int, size: int, last: bool) -> None:
    header = size << 3 | kind << 1 | int(last)
    for byte in range(3):
        out[at + byte] = header >> 8 * byte & 0xFF


@scalar
def _append_code(bits: int, count: int, code: int) -> tuple[int, int]:
    return bits | (code >> 16) << count, count + (code >> 8 & 0xFF)


@scalar
def _put_sequences(
    sequences: NDArray, count: int, offset: int, tables: tuple, out: NDArray, end: int
) -> int:
    """Append a sequences section. sequences: (count, 2), literal and match lengths in bytes.

    offset: zstd's offset value for all of them; only _REPEAT_OFFSET can serve more than one.
    """
    if count == 0:
        return _put(out, end, 0, 1)
    if count < 128:
        end = _put(out, end, count, 1)
    else:
        end = _put(out, end, 128 + (count >> 8) | (count & 0xFF) << 8, 2)
    offset_bits = 0
    while offset >> offset_bits > 1:
        offset_bits += 1
    end = _put(out, end, 0x10 | offset_bits << 8, 2)  # predefined length codes; one offset code

    literal_codes, match_codes, literal_states, match_states = tables
    bits = pending = literal_state = match_state = 0
    for index in range(count - 1, -1, -1):
        literal = i64(literal_codes[sequences[u64(index), 0]])
        match = i64(match_codes[sequences[u64(index), 1]])
        literal_step = i64(literal_states[literal & 0xFF, literal_state & 0xFF])
        match_step = i64(match_states[match & 0xFF, match_state & 0xFF])
        literal_state = literal_step & 0xFF
        match_state = match_step & 0xFF
        if index < count - 1:
            bits, pending = _append_code(bits, pending, match_step)
            bits, pending = _append_code(bits, pending, literal_step)
        bits, pending = _append_code(bits, pending, literal)
        bits, pending = _append_code(bits, pending, match)
        end = _put(out, end, bits, pending >> 3)
        bits >>= pending & ~7
        pending &= 7
    closing = (1 << _STATE_BITS | literal_state) << _STATE_BITS | match_state
    bits |= (closing << offset_bits | offset - (1 << offset_bits)) << pending
    return _put(out, end, bits, (pending + offset_bits + 2 * _STATE_BITS + 8) >> 3)


@scalar
def _put_literals(
    literals: NDArray, count: int, palette: NDArray, size: int, out: NDArray, end: int
) -> int:
    """Append a literals section. literals: the pixels' owners."""
    end = _put(out, end, count * size << 4 | 0b1100, 3)  # raw, with a 20-bit size
    if size == 1:
        for index in range(count):
            out[u64(end) + u64(index)] = palette[literals[index]]
        return end + count
    for index in range(count):
        end = _put(out, end, i64(palette[literals[index]]), size)
    return end


@scalar
def _put_frame_header(total: int, blank: int, fill: int, out: NDArray, end: int) -> int:
    """Append the header of a frame of `total` bytes, and its first `blank` bytes, all `fill`."""
    end = _put(out, end, _FRAME_START, 6)
    end = _put(out, end, total, 4)
    if blank == 0:
        return end
    _put_block_header(out, end, _RUN_BLOCK, blank, blank == total)
    return _put(out, end + 3, fill, 1)


@scalar
def _position(change: int, width: int) -> int:
    return (change >> 48) * width + (change >> 32 & 0xFFFF)


@scalar
def _next_column(column: int, width: int) -> int:
    return (column + 1) * (column + 1 < width)


@scalar
def encode_frame(
    packed: NDArray, change: int, last_change: int, palette: NDArray, palette2: NDArray,
    size: int, height: int, row: NDArray, literals: NDArray, sequences: NDArray, tables: tuple,
    out: NDArray, out2: NDArray, end: int,
) -> int:  # fmt: skip
    """Append one tile's frame to `out`, and return its end.

    out2: unless it is empty, gets the frame in `palette2`, at the same offsets.
    row: scratch, for each column's current owner.
    """
    width = len(row)
    total = height * width
    row[:] = 0

    # The first row has nothing to copy. Until its first change it is one repeated byte.
    done = width
    if change < last_change:
        done = min(done, _position(packed[change], width))
    if len(out2) > 0:
        _put_frame_header(total * size, done * size, i64(palette2[0]), out2, end)
    end = _put_frame_header(total * size, done * size, i64(palette[0]), out, end)

    offset = width * size + 3
    while done < total:
        block_end = min(done + _BLOCK_BYTES // size, total)
        # A block opens with a literal, changed or not, or with the rest of the first row.
        column = done % width
        literal_count = max(width - done, 1)
        for index in range(literal_count):
            if change < last_change and _position(packed[change], width) == done:
                row[column] = packed[change] & 0xFFFFFFFF
                change += 1
            literals[index] = row[column]
            column = _next_column(column, width)
            done += 1

        most_sequences = _BLOCK_LITERALS if offset == _REPEAT_OFFSET else 1
        sequence_count = matched_literals = 0
        while literal_count < _BLOCK_LITERALS and sequence_count < most_sequences:
            upcoming = packed[u64(change)] if change < last_change else height << 48
            gap = min(_position(upcoming, width), block_end) - done
            sequences[u64(sequence_count), 0] = (literal_count - matched_literals) * size
            sequences[u64(sequence_count), 1] = gap * size
            is_match = gap >= _SHORTEST_MATCH
            if done + gap == block_end:
                sequence_count += int(is_match)
                done += gap * is_match
                break
            change += 1
            # Short gaps become literals. Which gaps are short is too random to branch on.
            sequence_count += int(is_match)
            matched_literals += (literal_count - matched_literals) * is_match
            literals[u64(literal_count)] = row[u64(column)]
            literals[u64(literal_count + 1)] = row[u64(_next_column(column, width))]
            literal_count += gap * (1 - is_match)
            literals[u64(literal_count)] = upcoming & 0xFFFFFFFF
            literal_count += 1
            row[upcoming >> 32 & 0xFFFF] = upcoming & 0xFFFFFFFF
            column = _next_column(upcoming >> 32 & 0xFFFF, width)
            done += gap + 1

        header = end
        middle = _put_literals(literals, literal_count, palette, size, out, header + 3)
        end = _put_sequences(sequences, sequence_count, offset, tables, out, middle)
        _put_block_header(out, header, _COMPRESSED_BLOCK, end - header - 3, done == total)
        if len(out2) > 0:
            _put_block_header(out2, header, _COMPRESSED_BLOCK, end - header - 3, done == total)
            _put_literals(literals, literal_count, palette2, size, out2, header + 3)
            for byte in range(u64(middle), u64(end)):
                out2[byte] = out[byte]
        if sequence_count > 0:
            offset = _REPEAT_OFFSET
    return end


@kernel
def _encode_frames(
    packed: NDArray, change_offsets: NDArray, palette: NDArray, palette2: NDArray, size: int,
    height: int, row: NDArray, literals: NDArray, sequences: NDArray, tables: tuple, out: NDArray,
    out2: NDArray, offsets: NDArray,
) -> None:  # fmt: skip
    for tile in range(len(offsets) - 1):
        offsets[tile + 1] = encode_frame(
            packed, change_offsets[tile], change_offsets[tile + 1], palette, palette2, size,
            height, row, literals, sequences, tables, out, out2, offsets[tile],
        )  # fmt: skip
