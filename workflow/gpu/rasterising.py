"""Rasterise polygons to spans, with a thread for each object.

RLEs stay on the host, which turns one into spans about as quickly as it could send it.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import DoubleRows, Indices, SpanTable, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.masks import polygons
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
    """As `Polygons.rasterise`, into masks that are all empty."""
    work = np.where(capacity > 0, widths + 2 + 2 * capacity, 0)
    first_vertices = shapes.vertex_offsets[shapes.ring_offsets]

    def fill(part: slice) -> None:
        if not capacity[part].any():
            return
        rings = shapes.ring_offsets[part.start : part.stop + 1]
        vertices = shapes.vertex_offsets[rings[0] : rings[-1] + 1]
        first, work_offsets = into.start[part.start], offsets_of(work[part])
        rows = into.table[first : (into.start[part] + capacity[part]).max()]
        table, stop = gpu.empty(rows.shape, rows.dtype), gpu.empty(len(rings) - 1)
        gpu.launch(
            _rasterise_polygons, len(stop), shapes.vertices[vertices[0] : vertices[-1]],
            vertices - vertices[0], rings - rings[0], heights[part], widths[part], work_offsets,
            gpu.empty(int(work_offsets[-1])), table, into.start[part] - first, stop,
        )  # fmt: skip
        rows[:], into.stop[part] = gpu.download(table), gpu.download(stop) + first

    room = np.diff(into.start, append=len(into.table))
    gpu.in_batches(8 * work + 16 * np.diff(first_vertices) + _BYTES_PER_SPAN * room, fill)


@cuda_kernel
def _rasterise_polygons(
    index: int, vertices: DoubleRows, vertex_offsets: Indices, ring_offsets: Indices,
    heights: Indices, widths: Indices, work_offsets: Indices, work: Indices, table: SpanTable,
    start: Indices, stop: Indices,
) -> None:  # fmt: skip
    own = work[work_offsets[index] : work_offsets[index + 1]]
    stop[index] = start[index]
    if len(own) > 0:
        cursors, crossings = own[: widths[index] + 2], own[widths[index] + 2 :]
        stop[index] += polygons.rasterise_rings(
            vertices, vertex_offsets, ring_offsets[index], ring_offsets[index + 1], heights[index],
            widths[index], cursors, crossings,
            table[start[index] : start[index] + len(crossings) // 2], 0,
        )  # fmt: skip
