"""Check polygons and RLEs against their images, and rasterise them into spans."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.outlines import Outlines, Rle
from workflow.kernels.backend import CPU, Backend
from workflow.kernels.boxes.regression import count_outside
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import MALFORMED, Runs
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of, owners_of

OUT_OF_RANGE = f"a coordinate that is not within ±{limits.MAX_COORDINATE:,}"


class Validator(Protocol):
    """Decides what becomes of invalid annotations. kept: bool (M,)."""

    kept: NDArray[np.bool_]

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None: ...


@dataclass
class Segmentations:
    """The segmentations of M annotations, each polygons, an RLE or neither.

    runs: None if there is no RLE. short: the rows that had a polygon of under three points.
    """

    polygons: Polygons
    runs: Runs | None
    short: list[int]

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
    ) -> tuple[Spans, NDArray[np.float64]]:
        """The kept annotations' masks, and the extents (M, 4) of those that are polygons.

        heights, widths: (M,), of each annotation's image.
        """
        polygon_room, extents = self.polygons.measure(widths)
        room = polygon_room
        if self.runs is not None:
            run_room, covered = self.runs.measure(heights)
            wrong = (self.runs.stop > self.runs.start) & (covered != heights * widths)
            validator.reject(
                (row, _describe_runs(covered[row], heights[row], widths[row]))
                for row in wrong.nonzero()[0]
            )
            room = room + run_room
        validator.reject(
            (row, f"its outline has over {limits.MAX_SPANS_PER_OBJECT:,} vertical runs, the limit")
            for row in (room > limits.MAX_SPANS_PER_OBJECT).nonzero()[0]
        )
        spans = Spans.reserve(room * validator.kept)
        if len(self.polygons.vertices):
            backend.rasterise_polygons(
                self.polygons, heights, widths, spans, polygon_room * validator.kept
            )
        if self.runs is not None:
            backend.rasterise_runs(self.runs, heights, spans, run_room * validator.kept)
        return spans, extents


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

    if not (listed := {row: rle.counts for row, rle in rles.items() if row not in texts}):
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
