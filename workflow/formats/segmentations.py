"""Check polygons and RLEs against their images, and rasterise them into spans."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.outlines import Outlines, Rle
from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.drawings import Layers
from workflow.formats.shapes.rasterisers import draw_polygon
from workflow.formats.values import OUT_OF_RANGE, Invalid
from workflow.kernels.backend import CPU, Backend
from workflow.kernels.boxes.regression import count_outside
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import MALFORMED, Runs
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, owners_of


class Validator(Protocol):
    """Decides what becomes of invalid annotations. kept: bool (M,)."""

    kept: NDArray[np.bool_]

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None: ...


@dataclass
class Segmentations:
    """The segmentations of M annotations, each polygons, an RLE or neither.

    runs: None if there is no RLE. short: the rows that had a polygon of under three points.
    layers: by row, of those whose shapes may have other objects between them.
    """

    polygons: Polygons
    runs: Runs | None
    short: list[int]
    layers: dict[int, Layers] = field(default_factory=dict)

    @classmethod
    def of(cls, outlines: Outlines, validator: Validator) -> Self:
        validator.reject(outlines.invalid.items())
        runs = _runs(outlines.rles, len(validator.kept)) if outlines.rles else None
        return cls(_within_range(outlines.polygons, validator), runs, outlines.short)

    @property
    def present(self) -> NDArray[np.bool_]:
        present = np.diff(self.polygons.ring_offsets) > 0
        return present if self.runs is None else present | (self.runs.stop > self.runs.start)

    def add_rectangles(self, rows: NDArray[np.bool_], corners: NDArray[np.float64]) -> None:
        """Give each annotation that `rows` (M,) marks its box, from `corners` (M, 4), to fill."""
        vertices = corners[rows][:, [0, 1, 0, 3, 2, 3, 2, 1]].reshape(-1, 2)
        rectangles = Polygons(vertices, 4 * np.arange(rows.sum() + 1), offsets_of(rows))
        self.polygons = self.polygons.joined(rectangles)

    def rasterise(
        self,
        heights: NDArray[np.int64],
        widths: NDArray[np.int64],
        validator: Validator,
        backend: Backend = CPU,
        rasteriser: str = "pycocotools",
    ) -> tuple[Spans, NDArray[np.float64]]:
        """The kept annotations' masks, and the extents (M, 4) of those that are polygons.

        heights, widths: (M,), of each annotation's image.
        """
        polygon_room, extents = self.polygons.measure(widths)
        room, runs = polygon_room, self.runs
        if rasteriser != "pycocotools":
            drawn = _drawn(self.polygons, rasteriser, heights, widths, validator)
            runs, polygon_room[:] = _with_lengths(runs or _runs({}, len(heights)), drawn), 0
        if runs is not None:
            run_room, covered = runs.measure(heights)
            wrong = (runs.stop > runs.start) & (covered != heights * widths)
            validator.reject(
                (row, _describe_runs(covered[row], heights[row], widths[row]))
                for row in wrong.nonzero()[0]
            )
            room = room + run_room
        is_too_large = room > limits.MAX_SPANS_PER_OBJECT
        validator.reject((row, run_bounds.TOO_MANY_RUNS) for row in is_too_large.nonzero()[0])
        spans = Spans.reserve(room * validator.kept)
        if polygon_room.any():
            backend.rasterise_polygons(
                self.polygons, heights, widths, spans, polygon_room * validator.kept
            )
        if runs is not None:
            backend.rasterise_runs(runs, heights, spans, run_room * validator.kept)
        return spans, extents


def _drawn(
    polygons: Polygons, rasteriser: str, heights: NDArray, widths: NDArray, validator: Validator
) -> dict[int, NDArray[np.int64]]:
    """The run lengths of each kept object that has polygons, as a library draws them."""
    rings, starts = polygons.ring_offsets.tolist(), polygons.vertex_offsets.tolist()
    drawn, complaints = {}, []
    for row in np.flatnonzero(validator.kept & (np.diff(polygons.ring_offsets) > 0)).tolist():
        size, own = (heights.item(row), widths.item(row)), starts[rings[row] : rings[row + 1] + 1]
        try:
            masks = [
                draw_polygon(rasteriser, polygons.vertices[start:stop], *size)
                for start, stop in pairwise(own)
            ]
            drawn[row] = run_bounds.as_lengths(run_bounds.union(masks), *size)
        except Invalid as error:
            complaints.append((row, str(error)))
    validator.reject(complaints)
    return drawn


def _within_range(polygons: Polygons, validator: Validator) -> Polygons:
    """Reject objects with a vertex out of range, and keep such vertices from the kernels."""
    vertices = polygons.vertices
    if not count_outside(vertices.ravel(), float(limits.MAX_COORDINATE)):
        return polygons
    near = np.abs(vertices) <= limits.MAX_COORDINATE
    rings = owners_of(polygons.vertex_offsets)[~near.all(axis=1)]
    rows = np.unique(owners_of(polygons.ring_offsets)[rings])
    validator.reject((row, f"its polygon has {OUT_OF_RANGE}") for row in rows)
    return Polygons(np.where(near, vertices, 0), polygons.vertex_offsets, polygons.ring_offsets)


def _runs(rles: dict[int, Rle], count: int) -> Runs:
    texts = {row: rle.counts for row, rle in rles.items() if isinstance(rle.counts, bytes)}
    sizes = np.zeros(count, np.int64)
    sizes[list(texts)] = [len(text) for text in texts.values()]
    runs = Runs.from_text(np.frombuffer(b"".join(texts.values()), np.uint8), offsets_of(sizes))
    listed = {row: rle.counts for row, rle in rles.items() if not isinstance(rle.counts, bytes)}
    return _with_lengths(runs, listed)


def _with_lengths(runs: Runs, listed: dict[int, NDArray[np.int64]]) -> Runs:
    """Add the run lengths of some objects, by row. It uses `runs` up."""
    if not listed:
        return runs
    offsets = len(runs.lengths) + offsets_of([len(lengths) for lengths in listed.values()])
    runs.start[list(listed)] = offsets[:-1]
    runs.stop[list(listed)] = offsets[1:]
    return Runs(np.concatenate([runs.lengths, *listed.values()]), runs.start, runs.stop)


def _describe_runs(covered: int, height: int, width: int) -> str:
    if covered == MALFORMED:
        return "its RLE counts are not valid run lengths, or not COCO's text for them"
    return (
        f"its RLE covers {covered:,} pixels, but its {height} x {width} image has "
        f"{height * width:,}"
    )
