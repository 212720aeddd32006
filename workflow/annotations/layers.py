"""Paint objects whose shapes have other objects between them, as a rider's legs have a horse."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.drawings import Layers
from workflow.formats.shapes.run_bounds import Bounds
from workflow.kernels.masks.rle import Runs
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of


def spans_to_paint(
    spans: Spans,
    layers: dict[int, Layers],
    z_order: NDArray[np.float32],
    kept: NDArray[np.bool_],
    offsets: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> Spans:
    """The masks of M objects, each without what other objects hide of its lower shapes.

    Painting these by `z_order` (M,), that of each one's top shape, equals painting every shape.
    layers: by row, of the objects that have several. kept: (M,), the objects that are painted.
    offsets: (N + 1,), each image's objects. sizes: (M, 2), the height and width of its image.
    """
    if not (rows := [row for row in layers if kept[row]]):
        return spans
    masks = []
    for image, own in groupby(rows, lambda row: np.searchsorted(offsets, row, "right")):
        objects = offsets[image - 1] + np.flatnonzero(kept[offsets[image - 1] : offsets[image]])
        height, width = sizes[objects[0]].tolist()
        shapes = []
        for row in objects.tolist():
            table = spans.table[spans.start[row] : spans.stop[row]]
            each = layers.get(row) or [(z_order.item(row), run_bounds.from_spans(table, height))]
            shapes += [(row, z, mask) for z, mask in each if len(mask)]
        stack = _Stack(shapes)
        for row in own:
            shown = [stack.shown(part, z_order.item(row)) for part in stack.parts_of(row)]
            masks.append(run_bounds.as_lengths(run_bounds.union(shown), height, width))
    ends, heights = offsets_of(list(map(len, masks))), sizes[rows, 0]
    runs = Runs(np.concatenate(masks), ends[:-1], ends[1:])
    drawn = Spans.reserve(room := runs.measure(heights)[0])
    runs.rasterise(heights, drawn, room)
    start, stop = spans.start.copy(), spans.stop.copy()
    start[rows], stop[rows] = len(spans.table) + drawn.start, len(spans.table) + drawn.stop
    return Spans(np.concatenate([spans.table, drawn.table]), start, stop)


class _Stack:
    """One image's shapes, each given as its object's row, its z_order and its mask."""

    def __init__(self, shapes: list[tuple[int, float, Bounds]]) -> None:
        self._masks = [mask for _, _, mask in shapes]
        self._owners, self._z = (np.array([each[k] for each in shapes]) for k in (0, 1))
        self._starts, self._stops = (np.array([mask[k] for mask in self._masks]) for k in (0, -1))

    def parts_of(self, row: int) -> list[int]:
        return np.flatnonzero(self._owners == row).tolist()

    def shown(self, part: int, top: float) -> Bounds:
        """What the other objects' shapes above a shape, up to the z_order `top`, leave of it."""
        covers = (self._z > self._z[part]) & (self._z <= top) & (self._owners != self._owners[part])
        covers &= (self._starts < self._stops[part]) & (self._stops > self._starts[part])
        above = [self._masks[k] for k in np.flatnonzero(covers).tolist()]
        return run_bounds.without(self._masks[part], run_bounds.union(above))
