"""Parse and check a batch's boxes and segmentations, and turn the segmentations into spans."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
import simdjson
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations import forms
from workflow.annotations.findings import Findings
from workflow.annotations.texts import Texts
from workflow.kernels.json_numbers import gather_plain_lists
from workflow.kernels.polygons import Polygons
from workflow.kernels.ragged import offsets_of, owners_of, take_lists
from workflow.kernels.rle import MALFORMED, Runs
from workflow.kernels.spans import Spans

Form = TypeVar("Form")
_OUT_OF_RANGE = f"a coordinate that is not within ±{limits.MAX_COORDINATE:,}"


class _Parsers(threading.local):
    """A parser keeps its buffers between batches, and serves one thread."""

    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_PARSERS = _Parsers()


class _NumberLists:
    """M JSON texts, with all the plain lists of numbers among them parsed in one call.

    numbers: float64, in order. lengths: (L,), of each list. owners: (L,), the text of each list.
    """

    def __init__(self, texts: Texts, shortest: int) -> None:
        plain, self.lengths, self.lists = gather_plain_lists(texts.content, texts.offsets, shortest)
        try:
            self.numbers = np.frombuffer(_PARSERS.parser.parse(plain.data).as_buffer(of_type="d"))
        except (ValueError, RuntimeError):  # a number too large; the slow path names its annotation
            self.numbers, self.lengths = np.empty(0), self.lengths[:0]
            self.lists[:] = 0
        self.owners = owners_of(offsets_of(self.lists))
        self._texts = texts

    def read_slowly(
        self, rows: NDArray[np.bool_], read: Callable[[Any, int], Form], findings: Findings
    ) -> Iterator[tuple[int, Form]]:
        """Decode the marked texts one by one, and `read(value, row)` each."""
        for row in np.flatnonzero(rows & findings.kept).tolist():
            try:
                yield row, read(self._texts.decode(row), row)
            except forms.Invalid as error:
                findings.reject([(row, str(error))])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                findings.reject([(row, f"its geometry cannot be read ({error})")])


def parse_boxes(texts: Texts, findings: Findings) -> NDArray[np.float64]:
    """Returns (M, 4) x y width height; NaN where a box is missing or cannot be used."""
    count = len(findings.kept)
    lists = _NumberLists(texts, 4)
    boxes = np.full((count, 4), np.nan)
    whole = (lists.lengths == 4) & (lists.lists[lists.owners] == 1)
    boxes[lists.owners[whole]] = lists.numbers[np.repeat(whole, lists.lengths)].reshape(-1, 4)
    unread = np.isnan(boxes[:, 0])
    for row, box in lists.read_slowly(unread, lambda value, _: forms.read_box(value), findings):
        boxes[row] = box
    boxes[~np.isfinite(boxes).all(axis=1)] = np.nan
    far = (np.abs(boxes) > limits.MAX_COORDINATE).any(axis=1)
    findings.reject((row, f"its bbox has {_OUT_OF_RANGE}") for row in np.flatnonzero(far))
    # Tools write all zeros for "no box".
    boxes[far | (boxes[:, 2:] < 0).any(axis=1) | ~boxes.any(axis=1)] = np.nan
    return boxes


@dataclass
class Segmentations:
    """The parsed segmentations of M annotations, each polygons, an RLE or neither.

    has_short_polygon: bool (M,), where a polygon of under three points was set aside.
    """

    polygons: Polygons
    runs: Runs
    has_short_polygon: NDArray[np.bool_]

    @property
    def present(self) -> NDArray[np.bool_]:
        return (np.diff(self.polygons.ring_offsets) > 0) | (self.runs.stop > self.runs.start)

    def add_rectangles(self, rows: NDArray[np.int64], corners: NDArray[np.float64]) -> None:
        """Give the annotations `rows` (K,) the polygons of `corners` (K, 4), x1 y1 x2 y2."""
        rings = corners[:, [0, 1, 0, 3, 2, 3, 2, 1]].ravel()
        self.polygons = _with_rings(self.polygons, rings, np.full(len(rows), 8), rows)

    def rasterise(
        self, heights: NDArray[np.int64], widths: NDArray[np.int64], findings: Findings
    ) -> tuple[Spans, NDArray[np.float64]]:
        """The kept annotations' masks, and the extents (M, 4) of those that are polygons.

        heights, widths: (M,), of each annotation's image.
        """
        polygon_room, extents = self.polygons.measure(widths)
        run_room, covered = self.runs.measure(heights)
        wrong = (self.runs.stop > self.runs.start) & (covered != heights * widths)
        findings.reject(
            (row, _describe_runs(covered[row], heights[row], widths[row]))
            for row in np.flatnonzero(wrong)
        )
        findings.reject(
            (row, f"its outline has over {limits.MAX_SPANS_PER_OBJECT:,} vertical runs, the limit")
            for row in np.flatnonzero(polygon_room + run_room > limits.MAX_SPANS_PER_OBJECT)
        )
        polygon_room *= findings.kept
        run_room *= findings.kept
        spans = Spans.reserve(polygon_room + run_room)
        if polygon_room.any():
            self.polygons.rasterise(heights, widths, spans, polygon_room)
        if run_room.any():
            self.runs.rasterise(heights, spans, run_room)
        return spans, extents


def parse_segmentations(
    texts: Texts, heights: NDArray[np.int64], widths: NDArray[np.int64], findings: Findings
) -> Segmentations:
    """heights, widths: (M,), of each annotation's image."""
    count = len(heights)
    lists = _NumberLists(texts, 6)
    has_short_polygon = np.zeros(count, np.bool_)
    rles: dict[int, forms.Rle] = {}
    numbers: list[float] = []
    lengths: list[int] = []
    owners: list[int] = []

    def read(value: Any, row: int) -> forms.Rle | list[list[float]]:
        return forms.read_segmentation(value, int(heights[row]), int(widths[row]))

    for row, form in lists.read_slowly(lists.lists == 0, read, findings):
        if isinstance(form, forms.Rle):
            rles[row] = form
            continue
        for ring in form:
            if len(ring) < 6:
                has_short_polygon[row] = True
            else:
                numbers += ring
                lengths.append(len(ring))
                owners.append(row)

    polygons = Polygons(
        lists.numbers.reshape(-1, 2), offsets_of(lists.lengths // 2), offsets_of(lists.lists)
    )
    if owners:
        polygons = _with_rings(polygons, np.array(numbers), np.array(lengths), np.array(owners))
    return Segmentations(_within_range(polygons, findings), _runs(rles, count), has_short_polygon)


def _with_rings(
    polygons: Polygons, numbers: NDArray, lengths: NDArray[np.int64], owners: NDArray[np.int64]
) -> Polygons:
    all_owners = np.concatenate([owners_of(polygons.ring_offsets), owners])
    vertices, vertex_offsets = take_lists(
        np.concatenate([polygons.vertices, numbers.reshape(-1, 2)]),
        offsets_of(np.concatenate([np.diff(polygons.vertex_offsets), lengths // 2])),
        np.argsort(all_owners, kind="stable"),
    )
    rings = np.bincount(all_owners, minlength=len(polygons.ring_offsets) - 1)
    return Polygons(vertices, vertex_offsets, offsets_of(rings))


def _within_range(polygons: Polygons, findings: Findings) -> Polygons:
    """Reject objects with a vertex out of range, and keep such vertices from the kernels."""
    vertices = polygons.vertices
    limit = limits.MAX_COORDINATE
    if vertices.min(initial=0) >= -limit and vertices.max(initial=0) <= limit:
        return polygons
    near = np.abs(vertices) <= limit
    rings = owners_of(polygons.vertex_offsets)[~near.all(axis=1)]
    rows = np.unique(owners_of(polygons.ring_offsets)[rings])
    findings.reject((row, f"its polygon has {_OUT_OF_RANGE}") for row in rows)
    return Polygons(np.where(near, vertices, 0), polygons.vertex_offsets, polygons.ring_offsets)


def _runs(rles: dict[int, forms.Rle], count: int) -> Runs:
    texts = {row: rle.counts for row, rle in rles.items() if isinstance(rle.counts, bytes)}
    sizes = np.zeros(count, np.int64)
    sizes[list(texts)] = [len(text) for text in texts.values()]
    runs = Runs.from_text(np.frombuffer(b"".join(texts.values()), np.uint8), offsets_of(sizes))

    listed = {row: rle.counts for row, rle in rles.items() if row not in texts}
    offsets = len(runs.lengths) + offsets_of([len(lengths) for lengths in listed.values()])
    runs.start[list(listed)] = offsets[:-1]
    runs.stop[list(listed)] = offsets[1:]
    lengths = np.append(runs.lengths, np.frombuffer(b"".join(listed.values()), np.int64))
    return Runs(lengths, runs.start, runs.stop)


def _describe_runs(covered: int, height: int, width: int) -> str:
    if covered == MALFORMED:
        return "its RLE counts are not valid run lengths, or not COCO's text for them"
    return (
        f"its RLE covers {covered:,} pixels, but its {height} x {width} image has "
        f"{height * width:,}"
    )
