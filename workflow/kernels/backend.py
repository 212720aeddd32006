"""The kernels that a job or an operator may run on either kind of device. These are the CPU's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes import matching, regression, sampling
from workflow.kernels.codecs.zstd_frames import encode_frames
from workflow.kernels.masks import roi_align
from workflow.kernels.masks.coverage import Coverage
from workflow.kernels.masks.merge import count_spans, merge
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import Runs
from workflow.kernels.masks.spans import Spans

Result = TypeVar("Result")
Kernel = Callable[..., Any]

# Their changes stay in the processor's cache, and yet a thread seldom has to wait for the GIL.
_SPANS_AT_ONCE = 200_000


def mask_frames(
    spans: Spans,
    order: NDArray[np.int64],
    object_offsets: NDArray[np.int64],
    tiles: NDArray[np.int64],
    tile_shape: tuple[int, int],
    rivals: NDArray[np.bool_],
    palettes: Sequence[NDArray],
) -> tuple[list[list[bytes]], Coverage]:
    """For each palette, a zstd frame of each tile. `merge` explains the other arguments."""
    coverage = Coverage.empty(object_offsets)
    frames: list[list[bytes]] = [[] for _ in palettes]
    counts, objects = count_spans(spans, order, object_offsets, tiles, tile_shape)
    for part in batches_of(counts + objects + tile_shape[1] // 8, _SPANS_AT_ONCE):
        some = tiles[part]
        changes = merge(spans, order, object_offsets, some, tile_shape, rivals)
        coverage.add_changes(changes, some)
        for earlier, new in zip(frames, encode_frames(changes, palettes), strict=True):
            earlier.extend(new)
    return frames, coverage


def chunk_frames(
    targets: NDArray, length: int, compress: Callable[[NDArray], list[bytes]]
) -> list[bytes]:
    """A zstd frame of every `length` targets (R, h, w). compress: does that on the host."""
    return compress(targets)


def next_batch(totals: NDArray[np.int64], done: int, budget: int) -> slice:
    """The items after `done` that fit the budget, or else one. totals: (N,), of their costs."""
    spent = totals[done - 1] if done else 0
    fitting = int(np.searchsorted(totals, spent + budget, side="right"))
    return slice(done, min(max(fitting, done + 1), len(totals)))


def batches_of(costs: NDArray[np.int64], budget: int) -> list[slice]:
    """Consecutive parts of N items, at least one. costs: (N,)."""
    totals = np.cumsum(costs)
    parts = [next_batch(totals, 0, budget)]
    while parts[-1].stop < len(costs):
        parts.append(next_batch(totals, parts[-1].stop, budget))
    return parts


class Backend:
    """`workflow.gpu` has a subclass with the same kernels.

    Arrays that a kernel returns or fills belong to its device; `download` makes them NumPy's.
    Spans and frames are always the host's.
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
    fill_ious: Kernel = staticmethod(matching.fill_ious)
    pair_in_order: Kernel = staticmethod(matching.pair_in_order)
    sample_matches: Kernel = staticmethod(sampling.sample_matches)
    encode_boxes: Kernel = staticmethod(regression.encode_boxes)
    decode_boxes: Kernel = staticmethod(regression.decode_boxes)
    span_targets: Kernel = staticmethod(roi_align.span_targets)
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
