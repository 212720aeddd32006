"""Paint objects whose shapes have other objects between them, as a rider's legs have a horse."""

import numpy as np
from numpy.typing import NDArray

from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.drawings import Layers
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
    boxes, lowest, masks = spans.measure()[1], z_order.copy(), []
    lowest[rows] = [layers[row][0][0] for row in rows]
    for row, image in zip(rows, np.searchsorted(offsets, rows, "right").tolist(), strict=True):
        others = np.arange(offsets[image - 1], offsets[image])
        others = others[(z_order[others] > lowest[row]) & (lowest[others] <= z_order[row])]
        touch = (boxes[others, :2] < boxes[row, 2:]) & (boxes[others, 2:] > boxes[row, :2])
        stack = [(z, True, mask) for z, mask in layers[row]]
        for other in others[touch.all(axis=1) & kept[others] & (others != row)].tolist():
            table = spans.table[spans.start[other] : spans.stop[other]]
            whole = [(z_order.item(other), run_bounds.from_spans(table, sizes.item(row, 0)))]
            stack += [(z, False, m) for z, m in layers.get(other, whole) if z <= z_order[row]]
        shown = run_bounds.EMPTY
        for _, is_own, mask in sorted(stack, key=lambda each: each[:2]):
            shown = run_bounds.union([shown, mask]) if is_own else run_bounds.without(shown, mask)
        masks.append(run_bounds.as_lengths(shown, *sizes[row].tolist()))
    ends, heights = offsets_of(list(map(len, masks))), sizes[rows, 0]
    runs = Runs(np.concatenate(masks), ends[:-1], ends[1:])
    drawn = Spans.reserve(room := runs.measure(heights)[0])
    runs.rasterise(heights, drawn, room)
    start, stop = spans.start.copy(), spans.stop.copy()
    start[rows], stop[rows] = len(spans.table) + drawn.start, len(spans.table) + drawn.stop
    return Spans(np.concatenate([spans.table, drawn.table]), start, stop)
