"""Merge objects' spans into one mask, kept as its changes from each row to the next."""

from dataclasses import dataclass

import numpy as np
from numba.core.unsafe.bytes import memcpy_region
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, kernel, leading_zeros, scalar, u64
from workflow.kernels.masks.spans import Spans

# A pixel's owner is one of these, or FIRST_OBJECT plus the index of the object on top.
NO_OBJECT = 0
OVERLAP = 1
FIRST_OBJECT = 2
KEEP_OVERLAPS = np.zeros(0, np.bool_)
_MOST_SCANNED = 512  # objects, whose few words are quicker to scan than to summarise


@dataclass(frozen=True)
class Changes:
    """The merged masks of T tiles of one shape: every pixel whose owner is not the one above it.

    packed: int64 (C,), row << 48 | column << 32 | owner, in row-major order within each tile.
        Above the first row, and outside the image, the owner is NO_OBJECT.
    offsets: int64 (T + 1,), each tile's part of `packed`.
    owners: int64 (T, K), for each tile NO_OBJECT, the objects that reach it, and last OVERLAP.
    pixels: int64 (T, K), how many each of those has. NO_OBJECT's is less the whole tile's.
    """

    packed: NDArray[np.int64]
    offsets: NDArray[np.int64]
    owners: NDArray[np.int64]
    pixels: NDArray[np.int64]
    tile_shape: tuple[int, int]


def merge(
    spans: Spans,
    order: NDArray[np.int64],
    object_offsets: NDArray[np.int64],
    tiles: NDArray[np.int64],
    tile_shape: tuple[int, int],
    ignore_overlaps: NDArray[np.bool_],
) -> Changes:
    """Paint each image's objects over one another.

    order: (M,), the objects in painting order, image by image as in `object_offsets` (N + 1,).
    tiles: (T, 3), each an image and the row and column of the tile's corner.
    ignore_overlaps: (M,) or KEEP_OVERLAPS. Where two objects that it marks overlap, the owner is
        OVERLAP.
    """
    masks = spans.table, spans.start, spans.stop
    return Changes(
        *_merge(*masks, order, object_offsets, tiles, *tile_shape, ignore_overlaps, True),
        tile_shape,
    )


def merged_pixels(
    spans: Spans,
    order: NDArray[np.int64],
    size: tuple[int, int],
    ignore_overlaps: NDArray[np.bool_],
    palette: NDArray,
) -> NDArray:
    """Merge one whole image, and paint it: (H, W, 1), of the palette's dtype. palette: by owner."""
    pixels = np.empty((*size, 1), palette.dtype)
    _merge_and_paint(spans.table, spans.start, spans.stop, order, ignore_overlaps, palette, pixels)
    return pixels


def count_spans(
    spans: Spans,
    order: NDArray[np.int64],
    object_offsets: NDArray[np.int64],
    tiles: NDArray[np.int64],
    tile_shape: tuple[int, int],
) -> tuple[NDArray[np.int64], int]:
    """Returns an upper bound on each tile's spans (T,), and the most objects in a tile's image."""
    counts = np.empty(len(tiles), np.int64)
    return counts, _count_spans(
        spans.table, spans.start, spans.stop, order, object_offsets, tiles, *tile_shape, counts
    )


@scalar
def first_span_from(table: NDArray, start: int, stop: int, column: int) -> int:
    """Find the first of an object's spans that is not left of `column`."""
    if start == stop or table[start, 0] >= column:
        return start
    if table[stop - 1, 0] < column:
        return stop
    while start < stop:
        middle = (start + stop) >> 1
        if table[middle, 0] < column:
            start = middle + 1
        else:
            stop = middle
    return start


@scalar
def pack_change(row: int, column: int, owner: int) -> int:
    return row << 48 | column << 32 | owner


@scalar
def _to_starts(counts: NDArray) -> None:
    """Replace bucket sizes by their exclusive prefix sums."""
    total = 0
    for index in range(len(counts)):
        count = counts[index]
        counts[index] = total
        total += count


@scalar
def _next_slot(cursors: NDArray, bucket: int) -> int:
    slot = cursors[u64(bucket)]
    cursors[u64(bucket)] = slot + 1
    return slot


@scalar
def _sort_span_ends(
    table: NDArray, start: NDArray, stop: NDArray, objects: NDArray, tile_top: int, tile_left: int,
    row_cursors: NDArray, column_cursors: NDArray, by_column: NDArray, ends: NDArray,
    slots: NDArray, owner_of_rank: NDArray,
) -> tuple[int, int]:  # fmt: skip
    """Put both ends of every span in a tile into row-major order, by two counting sorts.

    An end is row << 32 | column << 16 | its object's rank among those that reach the tile.
    slots: scratch, for two numbers a span. owner_of_rank: gets those objects, from index 1 on.
    Returns the numbers of ends and of ranks.
    """
    height = len(row_cursors) - 1
    tile_right = tile_left + len(column_cursors)
    row_cursors[:] = 0
    column_cursors[:] = 0
    count = rank = 0
    for index in range(len(objects)):
        first = first_span_from(table, start[objects[index]], stop[objects[index]], tile_left)
        last = first_span_from(table, first, stop[objects[index]], tile_right)
        before = count
        for span in range(u64(first), u64(last)):
            column = i64(table[span, 0]) - tile_left
            top = max(i64(table[span, 1]) - tile_top, 0)
            bottom = min(i64(table[span, 2]) - tile_top, height)
            if top < bottom:
                ends[u64(count)] = top << 48 | bottom << 32 | column << 16 | rank
                count += 1
                column_cursors[u64(column)] += 1
                row_cursors[u64(top)] += 1
                row_cursors[u64(bottom)] += 1
        owner_of_rank[rank + 1] = FIRST_OBJECT + objects[index]
        rank += int(count > before)
    _to_starts(column_cursors)
    _to_starts(row_cursors)
    # Slots are found and filled in separate loops. In one, the processor would hold back each
    # cursor's load until it knew the slot before.
    for index in range(count):
        slots[index] = _next_slot(column_cursors, ends[index] >> 16 & 0xFFFF)
    for index in range(count):
        by_column[u64(slots[index])] = ends[index]
    for index in range(count):
        slots[2 * index] = _next_slot(row_cursors, by_column[index] >> 48 & 0xFFFF)
        slots[2 * index + 1] = _next_slot(row_cursors, by_column[index] >> 32 & 0xFFFF)
    for index in range(count):
        packed = by_column[index]
        ends[u64(slots[2 * index])] = (packed >> 48 & 0xFFFF) << 32 | packed & 0xFFFFFFFF
        ends[u64(slots[2 * index + 1])] = packed & 0xFFFFFFFFFFFF
    return 2 * count, rank


@scalar
def _summary_words(objects: int) -> int:
    return 2 + (objects >> 12) if objects > _MOST_SCANNED else 0


@scalar
def covering_words(objects: int) -> int:
    """How many words of `covering` a column needs for so many objects. See `_sweep`."""
    return _summary_words(objects) + (objects >> 6) + 1


@scalar
def _summarise(covering: NDArray, summary: int, number: int, word: int) -> None:
    """Set bit `number` of the words from `summary` on if `word` has any bit, or else clear it."""
    at, shift = u64(summary + (number >> 6)), u64(number & 63)
    was = covering[at] >> shift & u64(1)
    covering[at] ^= (was ^ u64(int(word != 0))) << shift


@scalar
def _highest_bit(word: int) -> int:
    """0 if it has none."""
    return 63 - i64(leading_zeros(word | u64(1)))


@scalar
def _sweep(
    ends: NDArray, count: int, height: int, objects: int, mark_overlaps: bool,
    ignore_overlaps: NDArray, owner_of_rank: NDArray, covering: NDArray, depths: NDArray,
    tops: NDArray, pixels: NDArray, packed: NDArray, end: int,
) -> int:  # fmt: skip
    """Go through sorted span ends, and append a change wherever a column's owner changes.

    objects: how many there are, or 0 for at most 64, whose bits are one word for each column.
    covering: uint64 (at least width * covering_words(objects),). A column has a bit for each
        object that covers it now. Where objects are many, those bits follow two summaries, which
        lead to the top one: a bit for each word of the next part that is not zero.
        Every span ends, so it is all zeros afterwards, as it was before.
    tops: scratch, for the index of each column's owner in `owner_of_rank` and `pixels`.
    """
    if mark_overlaps:
        depths[:] = 0
    tops[:] = 0
    pixels[:] = 0
    ends[count] = -1
    following = ends[0]
    stride = covering_words(objects)
    summaries = _summary_words(objects)
    for index in range(count):
        place = following >> 16
        rank = following & 0xFFFF if objects > 0 else following & 63
        following = ends[index + 1]
        column = place & 0xFFFF
        bit = u64(1) << u64(rank & 63)
        first = column * stride
        at = u64(first + summaries + (rank >> 6))
        covering[at] ^= bit
        word = objects >> 6
        if summaries > 0:
            _summarise(covering, first + 1, rank >> 6, covering[at])
            _summarise(covering, first, rank >> 12, covering[u64(first + 1 + (rank >> 12))])
            group = _highest_bit(covering[u64(first)])
            word = 64 * group + _highest_bit(covering[u64(first + 1 + group)])
        else:
            while word > 0 and covering[u64(first + word)] == 0:
                word -= 1
        unused = i64(leading_zeros(covering[u64(first + summaries + word)]))
        top = 64 * word + 64 - unused
        if mark_overlaps:
            if ignore_overlaps[owner_of_rank[rank + 1] - FIRST_OBJECT]:
                depths[column] += 1 if covering[at] & bit else -1
            if depths[column] > 1:
                top = len(owner_of_rank) - 1
        if following >> 16 != place and place >> 16 < height:
            above = tops[column]
            tops[column] = top
            if len(pixels) > 0:  # The rest of the column passes from one owner to the other.
                pixels[u64(above)] -= height - (place >> 16)
                pixels[u64(top)] += height - (place >> 16)
            packed[u64(end)] = pack_change(place >> 16, column, owner_of_rank[u64(top)])
            end += int(top != above)
    return end


@scalar
def merge_tile(
    table: NDArray, start: NDArray, stop: NDArray, objects: NDArray, top: int, left: int,
    ignore_overlaps: NDArray, row_cursors: NDArray, columns: NDArray, by_column: NDArray,
    ends: NDArray, covering: NDArray, owner_of_rank: NDArray, pixels: NDArray, packed: NDArray,
    end: int,
) -> int:  # fmt: skip
    """Append the changes of the tile at `top`, `left` to `packed`, and return their end.

    objects: those of its image, in painting order. `_merge` shows the sizes of the other arrays.
    owner_of_rank, pixels: get the tile's rows of those in `Changes`. pixels may be empty.
    """
    count, ranks = _sort_span_ends(
        table, start, stop, objects, top, left, row_cursors, columns[0], by_column, ends,
        packed[end:], owner_of_rank,
    )  # fmt: skip
    owner_of_rank[0], owner_of_rank[ranks + 1] = NO_OBJECT, OVERLAP
    owners = owner_of_rank[: ranks + 2]
    height = len(row_cursors) - 1
    mark_overlaps = len(ignore_overlaps) > 0
    state = (ignore_overlaps, owners, covering, columns[1], columns[2], pixels, packed, end)
    if ranks > 64:
        return _sweep(ends, count, height, ranks, mark_overlaps, *state)
    if mark_overlaps:
        return _sweep(ends, count, height, 0, True, *state)
    return _sweep(ends, count, height, 0, False, *state)  # The usual case has the tightest loop.


@allocating_kernel
def _merge(
    table: NDArray, start: NDArray, stop: NDArray, order: NDArray, object_offsets: NDArray,
    tiles: NDArray, height: int, width: int, ignore_overlaps: NDArray, is_counted: bool,
) -> tuple[NDArray, NDArray, NDArray, NDArray]:  # fmt: skip
    counts = np.empty(len(tiles), np.int64)
    objects = _count_spans(table, start, stop, order, object_offsets, tiles, height, width, counts)
    most = total = 0
    for count in counts:
        most, total = max(most, i64(count)), total + i64(count)
    packed, offsets = np.empty(2 * total, np.int64), np.empty(len(tiles) + 1, np.int64)
    owners = np.empty((len(tiles), objects + 2), np.int64)
    pixels = np.empty((len(tiles), (objects + 2) * is_counted), np.int64)
    _merge_tiles(
        table, start, stop, order, object_offsets, tiles, ignore_overlaps,
        np.empty(height + 1, np.int64), np.empty((3, width), np.int64), np.empty(most, np.int64),
        np.empty(2 * most + 1, np.int64), np.zeros(width * covering_words(objects), np.uint64),
        owners, pixels, packed, offsets,
    )  # fmt: skip
    return packed, offsets, owners, pixels


@kernel
def _merge_tiles(
    table: NDArray, start: NDArray, stop: NDArray, order: NDArray, object_offsets: NDArray,
    tiles: NDArray, ignore_overlaps: NDArray, row_cursors: NDArray, columns: NDArray,
    by_column: NDArray, ends: NDArray, covering: NDArray, owners: NDArray, pixels: NDArray,
    packed: NDArray, offsets: NDArray,
) -> None:  # fmt: skip
    offsets[0] = 0
    for tile in range(len(tiles)):
        image = tiles[tile, 0]
        offsets[tile + 1] = merge_tile(
            table, start, stop, order[object_offsets[image] : object_offsets[image + 1]],
            tiles[tile, 1], tiles[tile, 2], ignore_overlaps, row_cursors, columns, by_column, ends,
            covering, owners[tile], pixels[tile], packed, offsets[tile],
        )  # fmt: skip


@kernel
def _count_spans(
    table: NDArray, start: NDArray, stop: NDArray, order: NDArray, object_offsets: NDArray,
    tiles: NDArray, height: int, width: int, counts: NDArray,
) -> int:  # fmt: skip
    most_objects = 0
    for tile in range(len(tiles)):
        image = tiles[tile, 0]
        top = tiles[tile, 1]
        most_objects = max(most_objects, object_offsets[image + 1] - object_offsets[image])
        count = 0
        for place in range(object_offsets[image], object_offsets[image + 1]):
            first = first_span_from(table, start[order[place]], stop[order[place]], tiles[tile, 2])
            last = first_span_from(table, first, stop[order[place]], tiles[tile, 2] + width)
            if top == 0:  # Most images are one tile, and need no closer look.
                count += last - first
                continue
            for span in range(u64(first), u64(last)):
                count += int(table[span, 2] > top) & int(table[span, 1] < top + height)
        counts[tile] = count
    return most_objects


@scalar
def _copy_last_row(pixels: NDArray, start: int, stop: int) -> int:
    """Copy the last row to rows start..stop. LLVM would not make a loop over pixels a memcpy."""
    size = pixels.strides[0]
    address = pixels.ctypes.data
    while start < min(stop, len(pixels) - 1):
        memcpy_region(address, start * size, address, (len(pixels) - 1) * size, size, 1)
        start += 1
    return start


@kernel
def _paint(packed: NDArray, palette: NDArray, pixels: NDArray) -> None:
    """Keep the last row up to date with the changes, and copy it to each row in its turn."""
    values = pixels[len(pixels) - 1]
    values[:] = palette[NO_OBJECT]
    painted = 0
    for change in packed:
        painted = _copy_last_row(pixels, painted, change >> 48 & 0xFFFF)
        values[change >> 32 & 0xFFFF] = palette[change & 0xFFFFFFFF]
    _copy_last_row(pixels, painted, len(pixels))


@allocating_kernel
def _merge_and_paint(
    table: NDArray, start: NDArray, stop: NDArray, order: NDArray, ignore_overlaps: NDArray,
    palette: NDArray, pixels: NDArray,
) -> None:  # fmt: skip
    objects, whole = np.array([0, len(order)]), np.zeros((1, 3), np.int64)
    height, width, _ = pixels.shape
    packed, offsets, _, _ = _merge(
        table, start, stop, order, objects, whole, height, width, ignore_overlaps, False
    )
    _paint(packed[: offsets[1]], palette, pixels.reshape(height, width))
