"""Rasterise polygons and RLEs to spans, with a thread for each object."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import DoubleRows, Indices, SpanTable, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.masks import polygons, rle
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of

_BYTES_PER_SPAN = 6


def rasterise_polygons(
    gpu: Device,
    shapes: polygons.Polygons,
    heights: NDArray[np.int64],
    widths: NDArray[np.int64],
    into: Spans,
    capacity: NDArray[np.int64],
) -> None:
    """As `Polygons.rasterise`."""
    work = np.where(capacity > 0, widths + 2 + 2 * capacity, 0)
    first_vertices = shapes.vertex_offsets[shapes.ring_offsets]

    def launch(part: slice, *spans: NDArray) -> None:
        rings = shapes.ring_offsets[part.start : part.stop + 1]
        vertices = shapes.vertex_offsets[rings[0] : rings[-1] + 1]
        work_offsets = offsets_of(work[part])
        gpu.launch(
            _rasterise_polygons, len(rings) - 1, shapes.vertices[vertices[0] : vertices[-1]],
            vertices - vertices[0], rings - rings[0], heights[part], widths[part], work_offsets,
            gpu.empty(int(work_offsets[-1])), *spans,
        )  # fmt: skip

    _fill(gpu, into, capacity, 8 * work + 16 * np.diff(first_vertices), launch)


def rasterise_runs(
    gpu: Device,
    runs: rle.Runs,
    heights: NDArray[np.int64],
    into: Spans,
    capacity: NDArray[np.int64],
) -> None:
    """As `Runs.rasterise`."""

    def launch(part: slice, *spans: NDArray) -> None:
        wanted = capacity[part] > 0
        starts, stops = runs.start[part], np.where(wanted, runs.stop[part], runs.start[part])
        first, last = starts[wanted].min(), stops[wanted].max()
        gpu.launch(
            _rasterise_runs, len(starts), runs.lengths[first:last], starts - first, stops - first,
            heights[part], *spans,
        )  # fmt: skip

    _fill(gpu, into, capacity, 8 * (runs.stop - runs.start), launch)


def _fill(
    gpu: Device, into: Spans, capacity: NDArray, costs: NDArray, launch: Callable[..., None]
) -> None:
    """Call `launch(part, table, start, stop)` with each batch's part of `into` on the device."""

    def fill(part: slice) -> None:
        if not capacity[part].any():
            return
        first = into.start[part.start]
        rows = into.table[first : (into.start[part] + capacity[part]).max()]
        table, stop = gpu.upload(rows), gpu.upload(into.stop[part] - first)
        launch(part, table, into.start[part] - first, stop)
        rows[:], into.stop[part] = gpu.download(table), gpu.download(stop) + first

    gpu.in_batches(costs + _BYTES_PER_SPAN * np.maximum(capacity, into.stop - into.start), fill)


@cuda_kernel
def _rasterise_polygons(
    index: int, vertices: DoubleRows, vertex_offsets: Indices, ring_offsets: Indices,
    heights: Indices, widths: Indices, work_offsets: Indices, work: Indices, table: SpanTable,
    start: Indices, stop: Indices,
) -> None:  # fmt: skip
    own = work[work_offsets[index] : work_offsets[index + 1]]
    if len(own) > 0:
        cursors, crossings = own[: widths[index] + 2], own[widths[index] + 2 :]
        stop[index] = start[index] + polygons.rasterise_rings(
            vertices, vertex_offsets, ring_offsets[index], ring_offsets[index + 1], heights[index],
            widths[index], cursors, crossings,
            table[start[index] : start[index] + len(crossings) // 2], 0,
        )  # fmt: skip


@cuda_kernel
def _rasterise_runs(
    index: int, lengths: Indices, first: Indices, last: Indices, heights: Indices,
    table: SpanTable, start: Indices, stop: Indices,
) -> None:  # fmt: skip
    if last[index] > first[index]:
        stop[index] = rle.rasterise_runs(
            lengths, first[index], last[index], heights[index], table, start[index]
        )
