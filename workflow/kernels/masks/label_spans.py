"""Make spans from a label map, and cut other spans down to a mask."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.codecs.png_regions import spans_by_value
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import owners_of, take_ranges


def spans_of_labels(labels: NDArray) -> tuple[NDArray[np.int64], Spans]:
    """The V values that occur, rising, and the mask of each.

    labels: (H, W), bool or unsigned, of up to four bytes and below 2 ** 24.
    """
    height, width = labels.shape
    lines = np.zeros((height, 1 + width * labels.itemsize), np.uint8)  # a PNG's unfiltered rows
    lines[:, 1:] = np.ascontiguousarray(labels).view(np.uint8)
    lines.flags.writeable = False
    return spans_by_value(lines.ravel(), height, width)


def spans_within(spans: Spans, mask: NDArray[np.bool_]) -> Spans:
    """The part of each of M masks that lies within `mask` (H, W)."""
    values, both = spans_of_labels(mask)
    inside = both.table[both.start[-1] : both.stop[-1]] if values[-1] else both.table[:0]
    table, offsets = take_ranges(spans.table, spans.start, spans.stop)
    # Each span is repeated for every span of the mask that it meets, and is clipped to that.
    first = _places(inside, 2).searchsorted(_places(table, 1), "right")
    last = _places(inside, 1).searchsorted(_places(table, 2))
    parts, firsts = take_ranges(inside, first, last)
    whole = table[owners_of(firsts)]
    parts[:, 1] = np.maximum(parts[:, 1], whole[:, 1])
    parts[:, 2] = np.minimum(parts[:, 2], whole[:, 2])
    return Spans(parts, firsts[offsets[:-1]], firsts[offsets[1:]])


def _places(table: NDArray[np.uint16], end: int) -> NDArray[np.int64]:
    """(S,), numbers that order the spans' tops (end 1) or bottoms (end 2) column by column."""
    return table[:, 0].astype(np.int64) << 16 | table[:, end]
