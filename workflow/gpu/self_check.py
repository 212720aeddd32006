"""Run the kernels on small inputs full of edge cases, and compare the GPU with the CPU."""

import copy
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import zstandard
from numpy.typing import NDArray

from workflow.errors import DeviceError
from workflow.gpu.backend import Gpu
from workflow.kernels.backend import CPU, Backend
from workflow.kernels.boxes.matching import Rule
from workflow.kernels.masks.merge import FIRST_OBJECT, KEEP_OVERLAPS, merged_pixels
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, ranges_of

Results = Iterator[tuple[str, Any]]

_HEIGHT, _WIDTH = 61, 83
_OBJECTS = 70  # more than the 64 that one word of the merge holds
_NORMS = (0.0, 0.1, 0.0, -0.1, 0.1, 0.1, 0.2, 0.2)
_APPROXIMATE = ("bitmap targets", "box decoding")  # Everything that is stored must be equal.
_ONE_AT_A_TIME = threading.Lock()


def check_once(gpu: Gpu, part: str) -> None:
    """Raise `DeviceError` unless one of PARTS gives the CPU's results. It waits for the GPU."""
    if part in gpu.checked:
        return
    with _ONE_AT_A_TIME, gpu.on_own_stream() if part == "job" else gpu.on_device():
        if part in gpu.checked:
            return
        pairs = zip(
            *(PARTS[part](each, np.random.default_rng(0)) for each in (gpu, CPU)), strict=True
        )
        # Lazily: after one wrong result, the kernels that take it would be given invalid input.
        wrong = next((name for (name, got), (_, cpu) in pairs if not _agree(name, got, cpu)), None)
        if wrong is None and part in ("boxes", "targets") and not _reports_faults(gpu):
            wrong = "value checks"
        if wrong:
            remedy = "Run with --device cpu" if part == "job" else "Work on the CPU"
            raise DeviceError(
                f"{gpu.name} failed the self-check: its {wrong} and the CPU's differ. {remedy}, "
                "and report this with the driver's and CuPy's versions."
            )
        gpu.checked.add(part)


def _agree(name: str, got: Any, cpu: Any) -> bool:
    if isinstance(cpu, list):
        return got == cpu
    if name in _APPROXIMATE or cpu.dtype == np.float64:  # Its logarithm is the device's own.
        return np.allclose(got, cpu, 1e-5, 1e-5)
    return np.array_equal(got, cpu)


def _job(backend: Backend, random: np.random.Generator) -> Results:
    sizes = np.full(_OBJECTS, _HEIGHT), np.full(_OBJECTS, _WIDTH)
    spans = _render(backend, random, *sizes)
    yield (
        "outlines",
        [spans.table[a:b].tolist() for a, b in zip(spans.start, spans.stop, strict=True)],
    )
    yield from _merged_masks(backend, random, spans)
    boxes = _boxes(random)
    yield from _matches(backend, boxes)
    yield from _stored_targets(backend, spans, sizes, boxes[:_OBJECTS] * np.float32(0.99))


def _box_operators(backend: Backend, random: np.random.Generator) -> Results:
    for real in (np.float32, np.float64):
        yield from _on_boxes(backend, _boxes(random).reshape(3, 100, 4).astype(real))


def _on_boxes(backend: Backend, boxes: NDArray) -> Results:
    up, down = backend.upload, backend.download
    truth, candidates = up(boxes[:, ::25].copy()), up(boxes + np.float32(2))
    for rule in get_args(Rule):
        for lists in (up(boxes[:1] + np.float32(1)), candidates):
            matches = backend.match_batch(truth, lists, (3, 100), 0.3, 0.9, rule)
            yield "matches", down(matches)
    yield from _samples(backend, matches.ravel(), np.arange(4) * 100)
    for norms in (None, _NORMS):
        labels = up(np.arange(12).reshape(3, 4) + 1)
        for result in backend.matched_boxes(matches, labels, candidates, truth, norms)[:2]:
            yield "matched boxes", down(result)
    yield from _box_targets(backend, boxes * np.float32(1.01))
    for deltas in (boxes.astype(np.float32) / 9, boxes / 9):
        decoded = backend.xp.empty(boxes.shape, deltas.dtype)
        backend.decode_boxes(up(deltas), candidates, False, _NORMS[4:], 2.0, decoded)
        yield "box decoding", down(decoded)
    for centred in (False, True):
        ious = backend.box_ious(truth, candidates, centred)
        yield "IoUs", down(ious)
    for pairs in backend.pair_by_keys(-ious.reshape(2, 6, 300), -0.2, 5):
        yield "pairs", down(pairs)


def _target_operators(backend: Backend, random: np.random.Generator) -> Results:
    spans, shape = _ragged_spans(random), (2, _OBJECTS // 2, _HEIGHT, _WIDTH)
    rois = backend.upload(_boxes(random).reshape(2, -1, 4) * np.float32(0.99))
    matches = backend.upload(random.integers(-1, shape[1], rois.shape[:-1]))
    bitmaps = spans.to_bitmaps(_HEIGHT, _WIDTH).reshape(shape)
    for ratio, aligned in ((2, False), (0, True)):
        targets = backend.batch_targets(spans, shape, rois, matches, (9, 7), ratio, aligned)
        yield "mask targets", backend.download(targets)
        for stored, real in (("?", "f4"), ("f4", "f4"), ("f8", "f8")):
            masks = backend.upload(bitmaps.astype(stored))
            blended = backend.xp.empty(targets.shape, np.dtype(real))
            backend.bitmap_targets(masks, rois, matches, ratio, aligned, blended)
            yield "bitmap targets", backend.download(blended)
    for dtype in (np.float32, np.float64):
        yield "class weights", backend.download(backend.one_hot(matches, 3, dtype))


def _painting(backend: Backend, random: np.random.Generator) -> Results:
    spans, sizes = _ragged_spans(random), [(_HEIGHT, _WIDTH), (5, 9), (_HEIGHT + 3, _WIDTH + 1)]
    masks = [spans.select(np.arange(*ends)) for ends in ((0, 3), (0, 0), (3, 9))]
    for dtype in (np.uint8, np.int16, np.float32, np.int64):
        palettes = [
            random.integers(-(2**40), 2**40, len(m) + FIRST_OBJECT).astype(dtype) for m in masks
        ]
        if isinstance(backend, Gpu):
            yield "object masks", backend.download(backend.object_masks(masks, sizes, dtype))
            yield "index maps", backend.download(backend.index_maps(masks, sizes[2], palettes))
            continue
        bitmaps = [each.to_bitmaps(*size) for each, size in zip(masks, sizes, strict=True)]
        yield "object masks", np.concatenate(bitmaps, axis=None).astype(dtype)
        owners = [
            merged_pixels(
                m, np.arange(len(m)), sizes[2], KEEP_OVERLAPS, np.arange(len(p), dtype=np.uint8)
            )
            for m, p in zip(masks, palettes, strict=True)
        ]
        yield "index maps", np.stack(list(map(np.take, palettes, owners)))[..., 0]


PARTS: dict[str, Callable[[Backend, np.random.Generator], Results]] = {
    "job": _job,
    "boxes": _box_operators,
    "targets": _target_operators,
    "painting": _painting,
}


def _boxes(random: np.random.Generator) -> NDArray[np.float32]:
    """(300, 4). Whole coordinates make IoUs tie, and some boxes are off the image."""
    corners = random.integers(-20, _WIDTH, (300, 2))
    return np.hstack([corners, corners + random.integers(1, 50, (300, 2))]).astype(np.float32)


def _ragged_spans(random: np.random.Generator) -> Spans:
    """Masks with up to three spans in a column, from edge to edge. The second is empty."""
    shape = (_OBJECTS, _WIDTH, 3)
    rows = np.sort(random.random((*shape[:2], _HEIGHT + 1)).argsort()[..., :6]).reshape(*shape, 2)
    kept = random.random(shape) < 0.5
    kept[1] = False
    offsets = offsets_of(kept.sum(axis=(1, 2)))
    table = np.column_stack([kept.nonzero()[1], rows[kept]]).astype(np.uint16)
    return Spans(table, offsets[:-1], offsets[1:])


def _render(
    backend: Backend, random: np.random.Generator, heights: NDArray, widths: NDArray
) -> Spans:
    """Self-crossing polygons on the fine grid's rounding edges. The last object has none."""
    ring_offsets = offsets_of(np.append(random.integers(1, 4, _OBJECTS - 1), 0))
    vertex_offsets = offsets_of(random.choice([3, 4, 40], ring_offsets[-1]))
    vertices = random.integers(-300, 1100, (vertex_offsets[-1], 2)) / 10
    polygons = Polygons(vertices, vertex_offsets, ring_offsets)
    capacity = polygons.measure(widths)[0]
    spans = Spans.reserve(capacity)
    backend.rasterise_polygons(polygons, heights, widths, spans, capacity)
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
    yield from _samples(backend, matches, offsets)


def _samples(backend: Backend, matches: NDArray, offsets: NDArray[np.int64]) -> Results:
    seeds = np.array([1, 2**63, 2**64 - 1], np.uint64)
    yield "samples", backend.download(backend.sample_matches(matches, offsets, seeds, 16, 0.25))


def _box_targets(backend: Backend, boxes: NDArray) -> Results:
    """boxes: (B, N, 4)."""
    matches = np.arange(boxes.size // 4).reshape(boxes.shape[:2]) % 9 - 1
    for sample_type, match_type in (("?", "i8"), ("f4", "f4"), ("f8", "f8")):
        given = (matches != 3).astype(sample_type), matches.astype(match_type)
        encoded, _ = backend.encode_boxes(*given, boxes, boxes, _NORMS)
        yield "box targets", backend.download(encoded)


def _stored_targets(backend: Backend, spans: Spans, sizes: tuple, rois: NDArray) -> Results:
    for ratio, aligned, dtype in ((2, False, np.float32), (0, True, np.uint8), (2, True, np.uint8)):
        targets = backend.span_targets(
            spans, *sizes, rois, np.arange(_OBJECTS) - 1, mask_size=(9, 7), sample_ratio=ratio,
            aligned=aligned, dtype=dtype,
        )  # fmt: skip
        yield "mask targets", backend.download(targets)
    frames = backend.chunk_frames(targets, 10, partial(_compress, length=10))
    yield "compressed targets", list(map(_decompress, frames))


def _compress(targets: NDArray, length: int) -> list[bytes]:
    return [zstandard.compress(chunk.data) for chunk in np.split(targets, len(targets) // length)]


def _decompress(frame: bytes) -> bytes | None:
    try:
        return zstandard.decompress(frame)
    except zstandard.ZstdError:
        return None


def _reports_faults(gpu: Gpu) -> bool:
    """Whether the host hears of each kind of invalid value, and of its place."""
    gpu = copy.copy(gpu)
    gpu.faults = gpu.faults.apart()
    rois, up = gpu.upload(np.zeros((1, 3, 4), np.float32)), gpu.upload
    spans = Spans.reserve(np.ones(1, np.int64))
    cases: list[tuple[int, Callable[[], object]]] = [
        (3, lambda: gpu.flag_outside(rois, up(np.array([-2, np.nan, 2], np.float32)), 2)),
        (2, lambda: gpu.flag_outside(up(np.array([2, -2.5])), up(np.zeros(3)), 2)),
        (4, lambda: gpu.flag_not_whole(up(np.array([-1, 2, 1.5])), 3)),
        (2, lambda: gpu.flag_not_whole(up(np.array([-1, 3, 2])), 3)),
        (
            5,
            lambda: gpu.batch_targets(
                spans, (1, 1, 1, 1), rois, up(np.arange(3) - 1), (1, 1), 2, True
            ),
        ),
    ]
    for place, launch in cases:
        gpu.faults.expect("self-check")
        launch()
        if gpu.faults.take() != gpu.faults.launch.ticket + place:
            return False
    return True
