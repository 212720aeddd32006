"""The interface through which jobs and operators call kernels, and its CPU implementation."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes import batch_operators, matching, regression, sampling
from workflow.kernels.codecs.zstd_frames import LARGEST_CHUNK, encode_frames, encode_targets
from workflow.kernels.masks import roi_align
from workflow.kernels.masks.coverage import Coverage
from workflow.kernels.masks.merge import count_spans, merge
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import Runs
from workflow.kernels.masks.spans import Spans

Result = TypeVar("Result")
Kernel = Callable[..., Any]

# Few enough to stay in the processor's cache, and enough that a thread seldom waits for the GIL.
_LOOKS_A_TILE = 2000  # objects, on average, up to which it is not worth choosing among them
_SPANS_AT_ONCE = 200_000


def mask_frames(
    spans: Spans,
    order: NDArray[np.int64],
    object_offsets: NDArray[np.int64],
    tiles: NDArray[np.int64],
    tile_shape: tuple[int, int],
    ignore_overlaps: NDArray[np.bool_],
    palettes: Sequence[NDArray],
) -> tuple[list[list[bytes]], Coverage]:
    """Merge masks, and encode each tile as a zstd frame for each palette. See `merge`."""
    coverage = Coverage.empty(object_offsets)
    frames: list[list[bytes]] = [[] for _ in palettes]
    for group, near, offsets in tile_groups(spans, order, object_offsets, tiles, tile_shape[0]):
        counts, objects = count_spans(spans, near, offsets, group, tile_shape)
        for part in batches_of(counts + objects + tile_shape[1] // 8, _SPANS_AT_ONCE):
            some = group[part]
            changes = merge(spans, near, offsets, some, tile_shape, ignore_overlaps)
            starts = np.arange(len(some)) * changes.owners.shape[1]
            coverage.add_tiles(some, starts, changes.owners.ravel(), changes.pixels.ravel())
            for earlier, new in zip(frames, encode_frames(changes, palettes), strict=True):
                earlier.extend(new)
    return frames, coverage


def tile_groups(
    spans: Spans, order: NDArray, object_offsets: NDArray, tiles: NDArray, height: int
) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Runs of `tiles`, each with the `order` and `object_offsets` of objects that may reach it.

    Each tile looks at all of those, so large, crowded images go a row of tiles at a time.
    """
    if (
        np.diff(object_offsets)[tiles[:, 0]].sum() <= _LOOKS_A_TILE * len(tiles)
        or tiles[:, 1].max() == 0
    ):
        yield tiles, order, object_offsets
        return
    _, tops, _, bottoms = spans.measure()[1][order].T.copy()
    for row in np.split(tiles, np.flatnonzero(np.diff(tiles[:, :2], axis=0).any(axis=1)) + 1):
        image, top, _ = row[0].tolist()
        own = slice(*object_offsets[image : image + 2])
        near = order[own][(tops[own] < top + height) & (bottoms[own] > top)]
        yield row, near, np.where(np.arange(len(object_offsets)) > image, len(near), 0)


def chunk_frames(
    targets: NDArray, length: int, compress: Callable[[NDArray], list[bytes]]
) -> list[bytes]:
    """Encode every `length` targets (R, h, w) as a zstd frame.

    compress: does the same with the library, for floats and for very large targets.
    """
    if targets.itemsize > 1 or length * math.prod(targets.shape[1:]) > LARGEST_CHUNK:
        return compress(targets)
    return encode_targets(targets.view(np.uint8), length)


def next_batch(totals: NDArray[np.int64], done: int, budget: int) -> slice:
    """Take the items after `done` that fit the budget, at least one. totals: (N,), summed costs."""
    spent = totals[done - 1] if done else 0
    fitting = int(np.searchsorted(totals, spent + budget, side="right"))
    return slice(done, min(max(fitting, done + 1), len(totals)))


def batches_of(costs: NDArray[np.int64], budget: int) -> list[slice]:
    """Split N items into one or more consecutive batches within `budget`. costs: (N,)."""
    totals = np.cumsum(costs)
    parts = [next_batch(totals, 0, budget)]
    while parts[-1].stop < len(costs):
        parts.append(next_batch(totals, parts[-1].stop, budget))
    return parts


class Backend:
    """The kernels on the CPU. `workflow.gpu` has a subclass with the same methods.

    Arrays that a kernel returns or fills are on its device; `download` gives NumPy arrays.
    Spans and frames are always on the host.
    """

    name = "CPU"
    xp: Any = np
    candidates_at_once = 50_000

    rasterise_polygons: Kernel = staticmethod(Polygons.rasterise)
    rasterise_runs: Kernel = staticmethod(Runs.rasterise)
    mask_frames: Kernel = staticmethod(mask_frames)
    chunk_frames: Kernel = staticmethod(chunk_frames)
    match_boxes: Kernel = staticmethod(matching.match_boxes)
    ignore_false_background: Kernel = staticmethod(matching.ignore_false_background)
    match_batch: Kernel = staticmethod(batch_operators.match_batch)
    matched_boxes: Kernel = staticmethod(batch_operators.matched_boxes)
    box_ious: Kernel = staticmethod(batch_operators.box_ious)
    pair_by_keys: Kernel = staticmethod(batch_operators.pair_by_keys)
    one_hot: Kernel = staticmethod(batch_operators.one_hot)
    sample_matches: Kernel = staticmethod(sampling.sample_matches)
    encode_boxes: Kernel = staticmethod(regression.encode_boxes)
    decode_boxes: Kernel = staticmethod(regression.decode_boxes)
    span_targets: Kernel = staticmethod(roi_align.span_targets)
    batch_targets: Kernel = staticmethod(roi_align.batch_targets)
    bitmap_targets: Kernel = staticmethod(roi_align.bitmap_targets)

    def upload(self, array: NDArray) -> NDArray:
        return array

    def download(self, array: NDArray) -> NDArray:
        return array

    def budget(self) -> int:
        """The bytes that one batch may take."""
        return 8 << 20

    def in_batches(self, costs: NDArray[np.int64], work: Callable[[slice], Result]) -> list[Result]:
        """Do `work` on consecutive parts of N items, at least once. costs: (N,), in bytes."""
        return list(map(work, batches_of(costs, self.budget())))


CPU = Backend()
