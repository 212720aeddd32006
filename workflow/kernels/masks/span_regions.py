"""Join masks into one region, and take it away from other masks, without painting them.

A region is int64 (R, 2): where each of its runs starts and stops, as column << 16 | row, rising.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import allocating_kernel, i64, u64
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import take_ranges

Region = NDArray[np.int64]


def region_of(spans: Spans) -> Region:
    """The pixels that any of the masks has."""
    table = take_ranges(spans.table, spans.start, spans.stop)[0].astype(np.int64)
    # Sorted apart, the starts and the stops still bound the same pixels.
    starts, stops = np.sort(table[:, 0] << 16 | table[:, 1:].T)
    is_first = np.ones(len(starts) + 1, np.bool_)
    is_first[1:-1] = starts[1:] > stops[:-1]
    return np.stack([starts[is_first[:-1]], stops[is_first[1:]]], axis=1)


def region_window(region: Region) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """The rows and the columns that a region with some pixels spans, and its bitmap there."""
    table = np.column_stack([region[:, 0] >> 16, region & 0xFFFF])
    left, right = table.item(0, 0), table.item(-1, 0) + 1
    top, bottom = int(table[:, 1].min()), int(table[:, 2].max())
    table -= left, top, top
    mask = Spans(table.astype(np.uint16), np.array([0]), np.array([len(table)]))
    return np.s_[top:bottom, left:right], mask.to_bitmaps(bottom - top, right - left)[0]


def without(spans: Spans, region: Region) -> Spans:
    """The masks less a region."""
    table, edges = _subtract(spans.table, spans.start, spans.stop, *region.T.copy())
    return Spans(table, edges[:-1], edges[1:])


@allocating_kernel
def _subtract(
    table: NDArray, start: NDArray, stop: NDArray, starts: NDArray, stops: NDArray
) -> tuple[NDArray, NDArray]:
    edges, kept = np.zeros(len(start) + 1, np.int64), table[:0]
    for is_writing in range(2):  # Count the spans, and then write them.
        kept, end = np.empty((edges[-1], 3), np.uint16), 0
        for index in range(len(start)):
            run = 0
            for span in range(start[index], stop[index]):
                base = i64(table[u64(span), 0]) << 16
                top, bottom = base + table[u64(span), 1], base + table[u64(span), 2]
                if span == start[index]:
                    run = np.searchsorted(stops, top)
                while top < bottom:
                    while run < len(stops) and stops[u64(run)] <= top:
                        run += 1
                    hidden = min(starts[u64(run)], bottom) if run < len(stops) else bottom
                    if top < hidden:
                        if is_writing:
                            kept[end, 0], kept[end, 1] = base >> 16, top - base
                            kept[end, 2] = hidden - base
                        end += 1
                    top = stops[u64(run)] if hidden < bottom else bottom
            edges[index + 1] = end
    return kept, edges
