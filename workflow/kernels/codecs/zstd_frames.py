"""Encode merged masks and mask targets as standard zstd frames (RFC 8878).

A compressor would spend most of the job searching a mask for repeats that are already known: all
but its changes is a copy of the row above. So changed pixels become literals, and the stretches
between them become matches at a distance of one row. Two masks of the same changes, such as the
semantic and the instance mask, then differ only in their literals, and are encoded in one pass.

Merged masks come as their changes, so no pixel is painted. Mask targets come as bytes. Their edges
are soft, so they also get matches at a distance of one byte.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.codecs.zstd_tables import (
    LITERAL_CODES,
    LITERAL_STATES,
    MATCH_CODES,
    MATCH_STATES,
    NO_STATE,
    OFFSET_DESCRIPTION,
    OFFSET_STATES,
    ROW,
    STATE_BITS,
    TABLE,
)
from workflow.kernels.compiler import i64, kernel, scalar, trailing_zeros, u64
from workflow.kernels.masks.merge import Changes
from workflow.kernels.vectors import LANES, differences, load, store

FRAME_START = 0x38_80_FD2FB528  # magic number; a four-byte content size follows; 128 KiB window
_BLOCK_BYTES = 1 << 17
# These two keep the noisiest block's encoded size under _BLOCK_BYTES.
_BLOCK_CHANGES = 4096
LARGEST_CHUNK = 1 << 16  # bytes of targets
_SHORTEST_MATCH = 3
_RUN_BLOCK = 1
COMPRESSED_BLOCK = 2
_REPEAT_OFFSET = 1
_SWITCH = 31  # the bit of a sequence that takes the offset before the last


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
    offsets, (literals, sequences) = np.zeros_like(changes.offsets), block_capacity(width)
    _encode_frames(
        changes.packed, changes.offsets, palettes[0].astype(np.uint32),
        palettes[-1].astype(np.uint32), size, height, np.empty(width, np.uint32),
        np.empty(literals, np.uint32), np.empty(sequences, np.int64), TABLE, frames, frames2,
        offsets,
    )  # fmt: skip
    return [split_frames(content, offsets) for content in (frames, frames2)[: len(palettes)]]


def encode_targets(targets: NDArray[np.uint8], length: int) -> list[bytes]:
    """Encode every `length` targets (R, h, w) as a frame, of at most LARGEST_CHUNK bytes.

    Zeros fill the last one.
    """
    count, height, width = targets.shape
    size, frames = length * height * width, -(-count // length)
    out, offsets = np.empty(frames * (size + 128), np.uint8), np.zeros(frames + 1, np.int64)
    starts, stops = np.empty((2, size // 4 + 1), np.int64)
    _encode_targets(
        targets.reshape(-1), size, width, np.empty(width + size + 3 * LANES, np.uint8),
        starts, stops, TABLE, out, offsets,
    )  # fmt: skip
    return split_frames(out, offsets)


def frame_bound(
    changes: NDArray[np.int64], height: int, width: int, size: int
) -> NDArray[np.int64]:
    """Bound the bytes in the frames of tiles with `changes` (T,) changes. size: of a pixel."""
    blocks = height * width * size // _BLOCK_BYTES + 2
    return 64 + width * size + 64 * blocks + changes * (3 * size + 8)


def block_capacity(width: int) -> tuple[int, int]:
    """The lengths of `encode_frame`'s `literals` and `sequences`."""
    return _SHORTEST_MATCH * _BLOCK_CHANGES + width, _BLOCK_CHANGES + 1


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
def _put_three(out: NDArray, at: int, value: int) -> int:
    """Write three bytes, and leave those after them alone."""
    for byte in range(3):
        out[at + byte] = value >> 8 * byte & 0xFF
    return at + 3


@scalar
def _put_block_header(out: NDArray, at: int, kind: int, size: int, last: bool) -> None:
    _put_three(out, at, size << 3 | kind << 1 | int(last))


@scalar
def _append_code(bits: int, count: int, code: int) -> tuple[int, int]:
    return bits | (code >> 16) << count, count + (code >> 8 & 0xFF)


@scalar
def _put_sequences(
    sequences: NDArray, count: int, offset: int, switches: bool, table: NDArray, out: NDArray,
    end: int,
) -> int:  # fmt: skip
    """Append a sequences section. sequences: (count,), literal length << 32 | match length.

    offset: zstd's offset value for all of them; only _REPEAT_OFFSET can serve more than one.
    switches: whether each sequence has its own offset code instead, in the bit _SWITCH.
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
    # The length codes are the predefined ones. Offset codes have a table, or are all the same.
    if switches:
        end = _put(out, end, 0x20 | OFFSET_DESCRIPTION << 8, 3)
    else:
        end = _put(out, end, 0x10 | offset_bits << 8, 2)

    bits = pending = 0
    literal_state = match_state = offset_state = NO_STATE
    for index in range(count - 1, -1, -1):
        lengths = sequences[u64(index)]
        literal = i64(table[u64(LITERAL_CODES + (lengths >> 32))])
        match = i64(table[u64(MATCH_CODES + (lengths & (1 << _SWITCH) - 1))])
        literal_step = i64(table[u64(LITERAL_STATES + (literal & 0xFF) * ROW + literal_state)])
        match_step = i64(table[u64(MATCH_STATES + (match & 0xFF) * ROW + match_state)])
        literal_state = literal_step & 0xFF
        match_state = match_step & 0xFF
        swap = lengths >> _SWITCH & int(switches)
        if switches:
            offset_step = i64(table[u64(OFFSET_STATES + swap * ROW + offset_state)])
            offset_state = offset_step & 0xFF
            bits, pending = _append_code(bits, pending, offset_step)
        bits, pending = _append_code(bits, pending, match_step)
        bits, pending = _append_code(bits, pending, literal_step)
        bits, pending = _append_code(bits, pending, literal)
        bits, pending = _append_code(bits, pending, match)
        pending += swap  # Code 1 has an extra bit, which is 0 here.
        end = _put(out, end, bits, pending >> 3)
        bits >>= pending & ~7
        pending &= 7
    bits |= offset - (1 << offset_bits) << pending
    bits, pending = _append_code(bits, pending + offset_bits, match_state << 16 | STATE_BITS << 8)
    if switches:
        bits, pending = _append_code(bits, pending, offset_state << 16 | STATE_BITS << 8)
    bits |= (1 << STATE_BITS | literal_state) << pending
    return _put(out, end, bits, pending + STATE_BITS + 8 >> 3)


@scalar
def _put_literals_header(out: NDArray, at: int, size: int) -> int:
    return _put_three(out, at, size << 4 | 0b1100)  # raw, with a 20-bit size


@scalar
def _put_literals(
    literals: NDArray, count: int, palette: NDArray, size: int, out: NDArray, end: int
) -> int:
    """Append a literals section. literals: the pixels' owners."""
    end = _put_literals_header(out, end, count * size)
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
    end = _put(out, end, FRAME_START, 6)
    end = _put(out, end, total, 4)
    if blank == 0:
        return end
    _put_block_header(out, end, _RUN_BLOCK, blank, blank == total)
    return _put(out, end + 3, fill, 1)


@scalar
def _position(change: int, width: int) -> int:
    return (change >> 48) * width + (change >> 32 & 0xFFFF)


@scalar
def _copy_pixels(row: NDArray, column: int, count: int, literals: NDArray, end: int) -> int:
    """Append the `count` unchanged pixels from `column` on to `literals`."""
    for index in range(count):
        column -= len(row) * int(column >= len(row))
        literals[u64(end + index)] = row[u64(column)]
        column += 1
    return end + count


@scalar
def encode_frame(
    packed: NDArray, change: int, last_change: int, palette: NDArray, palette2: NDArray,
    size: int, height: int, row: NDArray, literals: NDArray, sequences: NDArray, table: NDArray,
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
            column += 1
            done += 1

        # The first sequence states the offset, in a block of its own. The others repeat it.
        most_sequences = _BLOCK_CHANGES if offset == _REPEAT_OFFSET else 1
        limit = min(change + _BLOCK_CHANGES, last_change)
        sequence_count = matched = 0
        while change < limit and sequence_count < most_sequences:
            upcoming = packed[u64(change)]
            position, column = _position(upcoming, width), upcoming >> 32 & 0xFFFF
            if position >= block_end:
                break
            gap = position - done
            if u64(gap - 1) < u64(_SHORTEST_MATCH - 1):
                literal_count = _copy_pixels(row, done % width, gap, literals, literal_count)
                gap = 0
            # Which changes follow a gap is too random to branch on.
            sequences[u64(sequence_count)] = (literal_count - matched << 32 | gap) * size
            sequence_count += int(gap > 0)
            matched += (literal_count - matched) * int(gap > 0)
            literals[u64(literal_count)] = row[u64(column)] = upcoming & 0xFFFFFFFF
            literal_count += 1
            done = position + 1
            change += 1
        is_rest = change == last_change or _position(packed[change], width) >= block_end
        if is_rest and sequence_count < most_sequences and block_end - done >= _SHORTEST_MATCH:
            sequences[sequence_count] = (literal_count - matched << 32 | block_end - done) * size
            sequence_count += 1
            done = block_end

        header = end
        middle = _put_literals(literals, literal_count, palette, size, out, header + 3)
        end = _put_sequences(sequences, sequence_count, offset, False, table, out, middle)
        _put_block_header(out, header, COMPRESSED_BLOCK, end - header - 3, done == total)
        if len(out2) > 0:
            _put_block_header(out2, header, COMPRESSED_BLOCK, end - header - 3, done == total)
            _put_literals(literals, literal_count, palette2, size, out2, header + 3)
            for byte in range(u64(middle), u64(end)):
                out2[byte] = out[byte]
        if sequence_count > 0:
            offset = _REPEAT_OFFSET
    return end


@kernel
def _encode_frames(
    packed: NDArray, change_offsets: NDArray, palette: NDArray, palette2: NDArray, size: int,
    height: int, row: NDArray, literals: NDArray, sequences: NDArray, table: NDArray, out: NDArray,
    out2: NDArray, offsets: NDArray,
) -> None:  # fmt: skip
    for tile in range(len(offsets) - 1):
        offsets[tile + 1] = encode_frame(
            packed, change_offsets[tile], change_offsets[tile + 1], palette, palette2, size,
            height, row, literals, sequences, table, out, out2, offsets[tile],
        )  # fmt: skip


@scalar
def _in_runs(bits: int) -> int:
    """Keep the runs of four or more set bits."""
    bits &= bits >> 1
    bits &= bits >> 2
    bits |= bits << 1
    return bits | bits << 2


@scalar
def _find_matches(window: NDArray, size: int, width: int, starts: NDArray, stops: NDArray) -> int:
    """List the runs of bytes that equal those above, or else the byte before. Returns how many.

    window: `width` bytes of padding, and then `size`. A start is doubled, and odd for the latter.
    """
    count = above = before = 0
    for at in range(0, size + LANES, LANES):
        here, inside = load(window, width + at), (1 << min(max(size - at, 0), LANES)) - 1
        inside &= -1 << min(max(width - at, 0), LANES)
        # A bit for each byte of two vectors. Those of the middle half have all their neighbours.
        above = i64(u64(above) >> u64(LANES))
        above |= (inside & ~differences(here, load(window, at))) << LANES
        before = i64(u64(before) >> u64(LANES))
        before |= (inside & ~differences(here, load(window, width + at - 1))) << LANES
        down = _in_runs(above)
        along = _in_runs(before & ~down)
        turns = (down ^ down << 1 | along ^ along << 1) & 0xFFFFFFFF << LANES // 2
        while turns:
            bit = trailing_zeros(turns)
            stops[u64(count)] = at - LANES + bit
            count += (down | along) << 1 >> bit & 1
            starts[u64(count)] = 2 * (at - LANES + bit) + (along >> bit & 1)
            turns &= turns - 1
    return count


@scalar
def _copy_bytes(source: NDArray, start: int, stop: int, out: NDArray, end: int) -> int:
    """Append source[start:stop], in whole vectors."""
    store(out, end, load(source, start))
    done = LANES
    while done < stop - start:
        store(out, end + done, load(source, start + done))
        done += LANES
    return end + stop - start


@kernel
def _encode_targets(
    values: NDArray, size: int, width: int, window: NDArray, starts: NDArray, stops: NDArray,
    table: NDArray, out: NDArray, offsets: NDArray,
) -> None:  # fmt: skip
    content = window[width:]
    for frame in range(len(offsets) - 1):
        held = values[frame * size : (frame + 1) * size]
        for index in range(len(held)):
            content[index] = held[index]
        content[len(held) :] = 0
        count = _find_matches(window, size, width, starts, stops)
        # The first block ends with the first match one row back, and states that offset. It and 1
        # are then the two that the decoder remembers, and the second block switches between them.
        first = done = was_along = 0
        while first < count and starts[first] & 1:
            first += 1
        last, offset = min(first + 1, count), width + 3
        end = _put_frame_header(size, 0, 0, out, offsets[frame])
        while done < size:
            header, end = end, end + 6
            for match in range(u64(first), u64(last)):
                start, is_along, stop = starts[match] >> 1, starts[match] & 1, stops[match]
                end = _copy_bytes(content, done, start, out, end)
                # After no literals, offset code 0 switches by itself.
                swap = (is_along ^ was_along) & int(start > done)
                starts[match] = start - done << 32 | swap << _SWITCH | stop - start
                done, was_along = stop, is_along
            if last == count:
                end, done = _copy_bytes(content, done, size, out, end), size
            _put_literals_header(out, header + 3, end - header - 6)
            switches = offset == _REPEAT_OFFSET
            end = _put_sequences(starts[first:], last - first, offset, switches, table, out, end)
            _put_block_header(out, header, COMPRESSED_BLOCK, end - header - 3, done == size)
            first, last, offset = last, count, _REPEAT_OFFSET
        offsets[frame + 1] = end
