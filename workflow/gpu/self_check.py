"""Run every kernel on a small input full of edge cases, and compare the GPU with the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import zstandard
from numpy.typing import NDArray

from workflow.errors import DeviceError
from workflow.gpu.backend import Gpu
from workflow.kernels.backend import CPU, Backend
from workflow.kernels.boxes.matching import Rule
from workflow.kernels.masks.merge import KEEP_OVERLAPS
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import Runs
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, ranges_of

Results = Iterator[tuple[str, Any]]

_HEIGHT, _WIDTH = 61, 83
_OBJECTS = 70  # more than the 64 that one word of the merge holds
_APPROXIMATE = ("bitmap targets", "box decoding")  # Everything that is stored must be equal.


def self_check(gpu: Gpu) -> None:
    with gpu.on_own_stream():
        flags = _flags(gpu)
        pairs = zip(_results(gpu), _results(CPU), strict=True)
        # Lazily: after one wrong result, the kernels that take it would be given invalid input.
        wrong = next((name for (name, got), (_, cpu) in pairs if not _agree(name, got, cpu)), None)
    if wrong or flags != [0, 1, 0, 1]:
        raise DeviceError(
            f"{gpu.name} failed the self-check: its {wrong or 'value checks'} and the CPU's "
            "differ. Run with --device cpu, and report this with the driver's and CuPy's versions."
        )


def _agree(name: str, got: Any, cpu: Any) -> bool:
    if isinstance(cpu, list):
        return got == cpu
    return np.allclose(got, cpu, 1e-5, 1e-5) if name in _APPROXIMATE else np.array_equal(got, cpu)


def _results(backend: Backend) -> Results:
    random = np.random.default_rng(0)
    sizes = np.full(_OBJECTS, _HEIGHT), np.full(_OBJECTS, _WIDTH)
    spans = _render(backend, random, *sizes)
    yield (
        "outlines",
        [spans.table[a:b].tolist() for a, b in zip(spans.start, spans.stop, strict=True)],
    )
    yield from _merged_masks(backend, random, spans)
    # Whole coordinates make IoUs tie, and some boxes are off the image.
    corners = random.integers(-20, _WIDTH, (300, 2))
    boxes = np.hstack([corners, corners + random.integers(1, 50, (300, 2))]).astype(np.float32)
    yield from _matches(backend, boxes)
    yield from _box_targets(backend, boxes * np.float32(1.01))
    yield from _mask_targets(backend, spans, sizes, boxes[:_OBJECTS] * np.float32(0.99))


def _render(
    backend: Backend, random: np.random.Generator, heights: NDArray, widths: NDArray
) -> Spans:
    """Self-crossing polygons on the fine grid's rounding edges; the last object is an RLE."""
    ring_offsets = offsets_of(np.append(random.integers(1, 4, _OBJECTS - 1), 0))
    vertex_offsets = offsets_of(random.choice([3, 4, 40], ring_offsets[-1]))
    vertices = random.integers(-300, 1100, (vertex_offsets[-1], 2)) / 10
    polygons = Polygons(vertices, vertex_offsets, ring_offsets)
    edges = np.sort(random.integers(0, _HEIGHT * _WIDTH, 40))
    lengths, stop = np.diff(edges, prepend=0, append=_HEIGHT * _WIDTH), np.zeros(_OBJECTS, np.int64)
    stop[-1] = len(lengths)
    runs = Runs(lengths, np.zeros_like(stop), stop)
    polygon_capacity, run_capacity = polygons.measure(widths)[0], runs.measure(heights)[0]
    spans = Spans.reserve(polygon_capacity + run_capacity)
    backend.rasterise_polygons(polygons, heights, widths, spans, polygon_capacity)
    backend.rasterise_runs(runs, heights, spans, run_capacity)
    return spans


def _merged_masks(backend: Backend, random: np.random.Generator, spans: Spans) -> Results:
    tiles = np.array(
        [[image, top, left] for image in range(3) for top in (0, 40) for left in (0, 50)]
    )
    labels = np.append(0, random.integers(1, 60_000, _OBJECTS + 1))
    palettes = [labels.astype(np.uint8), labels.astype(np.uint16)]
    offsets = np.array([0, 3, 3, _OBJECTS])
    for ignore_overlaps in (KEEP_OVERLAPS, np.arange(_OBJECTS) % 3 > 0):
        frames, coverage = backend.mask_frames(
            spans, np.arange(_OBJECTS), offsets, tiles, (40, 50), ignore_overlaps, palettes
        )
        yield "merged masks", frames
        yield "pixel counts", np.append(coverage.visible, coverage.covered)


def _matches(backend: Backend, boxes: NDArray[np.float32]) -> Results:
    truth, offsets = boxes[::25].copy(), np.array([0, 100, 110, 300])
    truth_offsets, candidates = np.array([0, 5, 5, 12]), backend.upload(boxes + np.float32(2))
    ranges = ranges_of(truth_offsets), ranges_of(offsets)
    for rule in get_args(Rule):
        matches = backend.match_boxes(truth, ranges[0], candidates, ranges[1], 0.3, 0.9, rule)
        yield "matches", backend.download(matches)
    backend.ignore_false_background(truth, truth_offsets, candidates, offsets, matches)
    yield "crowd matches", backend.download(matches)
    seeds = np.array([1, 2**63, 2**64 - 1], np.uint64)
    yield "samples", backend.download(backend.sample_matches(matches, offsets, seeds, 16, 0.25))
    ious = backend.xp.empty((len(truth), len(boxes)), np.float32)
    backend.fill_ious(truth, backend.upload(boxes.T.copy()), ious)
    yield "IoUs", backend.download(ious)
    pairs = backend.upload(np.full(5, -1)), backend.upload(np.full(7, -1))
    backend.pair_in_order(backend.upload(np.arange(35) * 11 % 35), 4, *pairs)
    yield "pairs", backend.download(pairs[0])


def _box_targets(backend: Backend, boxes: NDArray[np.float32]) -> Results:
    matches = np.arange(len(boxes))[None] % 9 - 1
    norms = (0.0, 0.1, 0.0, -0.1, 0.1, 0.1, 0.2, 0.2)
    encoded, _ = backend.encode_boxes(matches >= 0, matches, boxes[None], boxes[None], norms)
    yield "box targets", backend.download(encoded)
    decoded = backend.xp.empty_like(encoded[0])
    backend.decode_boxes(encoded[0], boxes[None], False, np.array(norms[4:]), 2.0, decoded)
    yield "box decoding", backend.download(decoded)


def _mask_targets(backend: Backend, spans: Spans, sizes: tuple, rois: NDArray) -> Results:
    matches = np.arange(_OBJECTS) - 1
    bitmaps = spans.to_bitmaps(_HEIGHT, _WIDTH)
    for ratio, aligned, dtype in ((2, False, np.float32), (0, True, np.uint8)):
        targets = backend.span_targets(
            spans, *sizes, rois, matches, mask_size=(9, 7), sample_ratio=ratio, aligned=aligned,
            dtype=dtype,
        )  # fmt: skip
        yield "mask targets", backend.download(targets)
        blended = backend.xp.empty(targets.shape, np.float32)
        backend.bitmap_targets(bitmaps, rois, matches, ratio, aligned, blended)
        yield "bitmap targets", backend.download(blended)
    frames = backend.chunk_frames(targets, 10, partial(_compress, length=10))
    yield "compressed targets", list(map(_decompress, frames))


def _compress(targets: NDArray, length: int) -> list[bytes]:
    return [zstandard.compress(chunk.data) for chunk in np.split(targets, len(targets) // length)]


def _decompress(frame: bytes) -> bytes | None:
    try:
        return zstandard.decompress(frame)
    except zstandard.ZstdError:
        return None


def _flags(gpu: Gpu) -> list[int]:
    flags = gpu.xp.zeros((4, 1), np.int64)
    gpu.flag_outside(gpu.upload(np.array([-2, 2], np.float32)), 2, flags[0])
    gpu.flag_outside(gpu.upload(np.array([0, np.nan], np.float32)), 2, flags[1])
    gpu.flag_not_whole(gpu.upload(np.array([-1, 2])), 3, flags[2])
    gpu.flag_not_whole(gpu.upload(np.array([0, 1.5])), 3, flags[3])
    return gpu.download(flags).ravel().tolist()
