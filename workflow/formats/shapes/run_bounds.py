"""One mask as the bounds of its runs, in which form masks are joined and cut without a bitmap.

Bounds are int64 (2 R,), never falling: where each run starts and stops, as column-major indices
of the image's pixels.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.values import Invalid
from workflow.kernels.masks.row_runs import transpose_runs

Bounds = NDArray[np.int64]

EMPTY: Bounds = np.zeros(0, np.int64)
TOO_MANY_RUNS = f"its outline has over {limits.MAX_SPANS_PER_OBJECT:,} vertical runs, the limit"


def from_rows(rows: Bounds, stride: int, left: int, top: int, height: int, width: int) -> Bounds:
    """rows: bounds that are row-major, in a box `stride` wide whose corner is at left, top."""
    most = limits.MAX_SPANS_PER_OBJECT
    is_done, bounds = transpose_runs(rows, stride, left, top, height, width, most)
    if not is_done:
        raise Invalid(TOO_MANY_RUNS)
    return bounds


def from_bitmap(bitmap: NDArray, left: int, top: int, height: int, width: int) -> Bounds:
    """bitmap: (h, w), of 0 and 1, whose corner is at left, top. It may leave the image."""
    padded = np.zeros(bitmap.size + 2, np.bool_)
    padded[1:-1].reshape(bitmap.shape)[:] = bitmap.view(np.bool_)
    rows = (padded[1:] != padded[:-1]).nonzero()[0]
    return from_rows(rows, bitmap.shape[1], left, top, height, width)


def from_spans(table: NDArray[np.uint16], height: int) -> Bounds:
    """table: (S, 3), one object's rows of `Spans.table`."""
    return (table[:, :1].astype(np.int64) * height + table[:, 1:]).ravel()


def union(masks: Sequence[Bounds]) -> Bounds:
    if len(masks) == 1:
        return masks[0]
    runs = np.concatenate([EMPTY, *masks]).reshape(-1, 2)
    bounds = np.sort(runs, axis=0).ravel()
    # Starts and stops were sorted apart, so a stop past the next start is within a run.
    is_kept = np.ones(len(bounds), np.bool_)
    is_kept[1:-1] = np.repeat(bounds[1:-1:2] < bounds[2::2], 2)
    return bounds[is_kept]


def without(mask: Bounds, cut: Bounds) -> Bounds:
    """The pixels of `mask` that are not in `cut`."""
    outside = np.concatenate([[-1], mask, [limits.MAX_PIXELS + 1]])
    return union([outside, cut])[1:-1]


def as_lengths(mask: Bounds, height: int, width: int) -> NDArray[np.int64]:
    """The run lengths of COCO's RLE."""
    lengths = np.empty(len(mask) + 1, np.int64)
    lengths[:-1], lengths[-1] = mask, height * width
    lengths[1:] -= mask
    return lengths
