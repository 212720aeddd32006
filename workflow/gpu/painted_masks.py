"""Paint a batch's masks from their spans, in one upload and one launch with a thread a column."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.gpu.cuda_kernels import ArrayType, IndexRows, Indices, SpanTable, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.compiler import i64
from workflow.kernels.masks.bitmaps import as_bits, bits_of_one, paint_mask
from workflow.kernels.masks.merge import FIRST_OBJECT, NO_OBJECT, first_span_from
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, take_ranges

_Bits = Annotated[NDArray, ArrayType(1, "uint8 uint16 uint32 uint64")]
_Maps = Annotated[NDArray, ArrayType(3, "uint8 uint16 uint32 uint64")]


def object_masks(
    gpu: Device, masks: Sequence[Spans], sizes: Sequence[tuple[int, int]], dtype: DTypeLike
) -> NDArray:
    """Each of B images' masks as zeros and ones, (M, H, W), flattened and joined."""
    spans = Spans.join(masks)
    shapes = np.repeat(np.array(sizes, np.int64), list(map(len, masks)), axis=0)
    places, widest = offsets_of(shapes.prod(axis=1)), int(shapes[:, 1].max(initial=0))
    pixels = gpu.xp.zeros(places.item(-1), dtype)
    gpu.launch(
        _paint_objects, len(spans) * widest, *take_ranges(spans.table, spans.start, spans.stop),
        shapes, places, widest, bits_of_one(pixels.dtype), as_bits(pixels),
    )  # fmt: skip
    return pixels


def index_maps(
    gpu: Device, masks: Sequence[Spans], size: tuple[int, int], palettes: Sequence[NDArray]
) -> NDArray:
    """`merged_pixels` for B images, with later masks on top: (B, *size), in the palettes' dtype."""
    spans, palette = Spans.join(masks), np.concatenate(palettes)
    maps = gpu.empty((len(masks), *size), palette.dtype)
    gpu.launch(
        _paint_maps, len(masks) * size[1], *take_ranges(spans.table, spans.start, spans.stop),
        offsets_of(list(map(len, masks))), as_bits(palette), as_bits(maps),
    )  # fmt: skip
    return maps


def _in_column(table: NDArray, offsets: NDArray, mask: int, column: int) -> NDArray:
    first = last = first_span_from(table, offsets[mask], offsets[mask + 1], column)
    while last < offsets[mask + 1] and table[last, 0] == column:
        last += 1
    return table[first:last]


@cuda_kernel
def _paint_objects(
    thread: int, table: SpanTable, offsets: Indices, shapes: IndexRows, places: Indices,
    widest: int, one: int, pixels: _Bits,
) -> None:  # fmt: skip
    mask = thread // widest
    spans = _in_column(table, offsets, mask, thread % widest)
    paint_mask(
        spans, one, shapes[mask, 0], shapes[mask, 1], pixels[places[mask] : places[mask + 1]]
    )


@cuda_kernel
def _paint_maps(
    thread: int, table: SpanTable, offsets: Indices, first_masks: Indices, palettes: _Bits,
    maps: _Maps,
) -> None:  # fmt: skip
    image, column = thread // maps.shape[2], thread % maps.shape[2]
    first, pixels = first_masks[image], maps[image]
    palette = palettes[first + FIRST_OBJECT * image :]
    value = palette[NO_OBJECT]
    for row in range(len(pixels)):
        pixels[row, column] = value
    for mask in range(first, first_masks[image + 1]):
        spans, value = (
            _in_column(table, offsets, mask, column),
            palette[FIRST_OBJECT + mask - first],
        )
        for span in range(len(spans)):
            for row in range(i64(spans[span, 1]), i64(spans[span, 2])):
                pixels[row, column] = value
