"""Encode merged masks and mask targets as zstd frames, so that no pixel leaves the GPU."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import (
    ArrayType,
    Bytes,
    IndexPlanes,
    IndexRows,
    Indices,
    SpanTable,
    cuda_kernel,
)
from workflow.gpu.device import Device
from workflow.kernels.backend import tile_groups
from workflow.kernels.codecs import zstd_frames
from workflow.kernels.codecs.zstd_tables import TABLE
from workflow.kernels.compiler import i64
from workflow.kernels.masks.coverage import Coverage
from workflow.kernels.masks.merge import (
    count_spans,
    covering_words,
    merge_tile,
    pack_change,
)
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, ranges_of, take_ranges

_Bits = Annotated[NDArray, ArrayType(1, "uint64")]
_Flags = Annotated[NDArray, ArrayType(1, "bool")]
_ByteRows = Annotated[NDArray, ArrayType(2, "uint8")]
_Words = Annotated[NDArray, ArrayType(1, "uint32")]
_WordRows = Annotated[NDArray, ArrayType(2, "uint32")]

_MAX_ROWS = 32_767  # of a tile, for a change's row to fit its packed integer
_COPIERS = 128  # threads that copy one frame
_SPANS, _RANKS, _WORDS = range(3)  # The columns of `places`: where a tile's part of each starts.


def mask_frames(
    gpu: Device,
    spans: Spans,
    order: NDArray[np.int64],
    object_offsets: NDArray[np.int64],
    tiles: NDArray[np.int64],
    tile_shape: tuple[int, int],
    ignore_overlaps: NDArray[np.bool_],
    palettes: Sequence[NDArray],
) -> tuple[list[list[bytes]], Coverage]:
    """`Backend.mask_frames`, with a thread for each tile and then for each frame."""
    height, width = tile_shape
    order, lists, counts = _nearby_objects(spans, order, object_offsets, tiles, tile_shape)
    objects = np.minimum(lists[:, 1] - lists[:, 0], counts)  # No more than these reach a tile.
    words = width * np.array(list(map(covering_words, objects.tolist())), np.int64)
    coverage = Coverage.empty(object_offsets)

    def encode(part: slice) -> list[bytes]:
        first, last = lists[part.start, 0], lists[part.stop - 1, 1]
        near, stop = order[first:last], spans.start.copy()
        stop[near] = spans.stop[near]  # The other objects' spans stay on the host.
        places = np.stack([offsets_of(each[part]) for each in (counts, objects + 2, words)], axis=1)
        count, (total, ranks, all_words) = len(places) - 1, places[-1].tolist()
        packed, ranges = gpu.empty(2 * total), gpu.empty((count, 2))
        owners, pixels = gpu.empty(ranks), gpu.empty(ranks)
        gpu.launch(
            _merge_tiles, count, *take_ranges(spans.table, spans.start, stop), near,
            lists[part] - first, tiles[part], ignore_overlaps, places,
            gpu.empty((count, height + 1)), gpu.empty((count, 3, width)), gpu.empty(total),
            gpu.empty(2 * total + count), gpu.empty(all_words, np.uint64), owners, packed, ranges,
            pixels,
        )  # fmt: skip
        frames = _encode(gpu, packed, ranges, 2 * counts[part], tile_shape, palettes)
        # Last, because a batch that runs out of memory is done again.
        starts = places[:-1, _RANKS].copy()
        coverage.add_tiles(tiles[part], starts, gpu.download(owners), gpu.download(pixels))
        return frames

    costs = 46 * counts + 8 * (height + 3 * width + words + 2 * objects)
    for palette in palettes:
        costs += 2 * zstd_frames.frame_bound(2 * counts, height, width, palette.itemsize)
        costs += np.dot([4, 8], zstd_frames.block_capacity(width))
    frames = [frame for batch in gpu.in_batches(costs, encode) for frame in batch]
    return [frames[index :: len(palettes)] for index in range(len(palettes))], coverage


def _nearby_objects(
    spans: Spans, order: NDArray, object_offsets: NDArray, tiles: NDArray, shape: tuple[int, int]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Join the `tile_groups`, so that one launch can take many.

    Returns their objects (K,), each tile's range of those (T, 2), and a bound on its spans (T,).
    """
    orders, lists, counts, before = [], [], [], 0
    for group, near, offsets in tile_groups(spans, order, object_offsets, tiles, shape[0]):
        orders.append(near)
        lists.append(ranges_of(offsets)[group[:, 0]] + before)
        counts.append(count_spans(spans, near, offsets, group, shape)[0])
        before += len(near)
    return np.concatenate(orders), np.concatenate(lists), np.concatenate(counts)


def chunk_frames(
    gpu: Device, targets: NDArray, length: int, compress: Callable[[NDArray], list[bytes]]
) -> list[bytes]:
    """`Backend.chunk_frames`. A chunk of one-byte targets is encoded as one tall tile."""
    count, height, width = targets.shape
    if targets.itemsize > 1 or length * height > _MAX_ROWS or count == 0:
        return compress(gpu.download(targets))
    rows, padded = targets.view(np.uint8).reshape(-1, width), -(-count // length) * length
    ends = gpu.xp.zeros(padded, np.int64)
    gpu.launch(_find_changes, padded, rows, height, length, ends, gpu.empty(0))
    offsets = offsets_of(gpu.download(ends))
    packed = gpu.empty(int(offsets[-1]))
    gpu.launch(_find_changes, padded, rows, height, length, offsets, packed)
    edges = offsets[::length]
    ranges, identity = ranges_of(edges), np.arange(256, dtype=np.uint8)
    return _encode(gpu, packed, ranges, np.diff(edges), (length * height, width), [identity])


def _encode(
    gpu: Device,
    packed: NDArray,
    ranges: NDArray,
    most_changes: NDArray[np.int64],
    tile_shape: tuple[int, int],
    palettes: Sequence[NDArray],
) -> list[bytes]:
    """Encode a frame for each tile and palette. ranges: (T, 2), each tile's part of `packed`."""
    height, width = tile_shape
    sizes = [palette.itemsize for palette in palettes]
    bounds = [zstd_frames.frame_bound(most_changes, height, width, size) for size in sizes]
    starts = offsets_of(np.stack(bounds, axis=1).ravel())
    count, (literals, sequences) = len(starts) - 1, zstd_frames.block_capacity(width)
    spaced = gpu.empty(int(starts[-1]), np.uint8)
    lengths = gpu.empty(count)
    gpu.launch(
        _encode_frames, count, packed, ranges, np.array(palettes, np.uint32), np.array(sizes),
        height, gpu.empty((count, width), np.uint32), gpu.empty((count, literals), np.uint32),
        gpu.empty((count, sequences)), gpu.constant(TABLE), starts, spaced, lengths,
    )  # fmt: skip
    offsets = offsets_of(gpu.download(lengths))
    content = gpu.empty(int(offsets[-1]), np.uint8)
    gpu.launch(_close_gaps, count * _COPIERS, spaced, starts, offsets, content)
    return zstd_frames.split_frames(gpu.download(content), offsets)


@cuda_kernel
def _merge_tiles(
    tile: int, table: SpanTable, offsets: Indices, order: Indices, lists: IndexRows,
    tiles: IndexRows, ignore_overlaps: _Flags, places: IndexRows, row_cursors: IndexRows,
    columns: IndexPlanes, by_column: Indices, ends: Indices, covering: _Bits, owners: Indices,
    packed: Indices, ranges: IndexRows, pixels: Indices,
) -> None:  # fmt: skip
    here, after = places[tile], places[tile + 1]
    first, last, words = here[_SPANS], after[_SPANS], covering[here[_WORDS] : after[_WORDS]]
    words[:] = 0
    ranges[tile, 0] = 2 * first
    ranges[tile, 1] = 2 * first + merge_tile(
        table, offsets, offsets[1:], order[lists[tile, 0] : lists[tile, 1]], tiles[tile, 1],
        tiles[tile, 2], ignore_overlaps, row_cursors[tile], columns[tile], by_column[first:last],
        ends[2 * first + tile : 2 * last + tile + 1], words, owners[here[_RANKS] : after[_RANKS]],
        pixels[here[_RANKS] : after[_RANKS]], packed[2 * first : 2 * last], 0,
    )  # fmt: skip


@cuda_kernel
def _find_changes(
    target: int, rows: _ByteRows, height: int, length: int, places: Indices, packed: Indices
) -> None:
    """List a target's changes from `places[target]` on; if `packed` is empty, count them there."""
    end = places[target]
    for row in range(target * height, (target + 1) * height):
        within = row - target // length * length * height
        for column in range(rows.shape[1]):
            value = i64(rows[row, column]) if row < len(rows) else 0
            above = i64(rows[row - 1, column]) if within > 0 and row <= len(rows) else 0
            if value != above and len(packed) > 0:
                packed[end] = pack_change(within, column, value)
            end += int(value != above)
    if len(packed) == 0:
        places[target] = end


@cuda_kernel
def _encode_frames(
    frame: int, packed: Indices, ranges: IndexRows, palettes: _WordRows, sizes: Indices,
    height: int, rows: _WordRows, literals: _WordRows, sequences: IndexRows, table: _Words,
    starts: Indices, spaced: Bytes, lengths: Indices,
) -> None:  # fmt: skip
    tile, palette = frame // len(palettes), frame % len(palettes)
    lengths[frame] = zstd_frames.encode_frame(
        packed, ranges[tile, 0], ranges[tile, 1], palettes[palette], palettes[palette],
        sizes[palette], height, rows[frame], literals[frame], sequences[frame], table,
        spaced[starts[frame] : starts[frame + 1]], spaced[0:0], 0,
    )  # fmt: skip


@cuda_kernel
def _close_gaps(
    thread: int, spaced: Bytes, starts: Indices, offsets: Indices, content: Bytes
) -> None:
    frame = thread // _COPIERS
    for byte in range(thread % _COPIERS, offsets[frame + 1] - offsets[frame], _COPIERS):
        content[offsets[frame] + byte] = spaced[starts[frame] + byte]
