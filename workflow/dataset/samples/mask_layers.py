"""The sources of a transformed sample's masks, and how later ones hide earlier ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.affine_maps import Axis, AxisAligned, Geometry, window_shown
from workflow.kernels.masks.span_regions import Region, region_of, region_window, without
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of

Rows = NDArray[np.int64]


class Layer(NamedTuple):
    """geometry: the source's affine map into the frame, and the part of the frame that shows it."""

    source: Any  # a Source, or anything with its `size` and `get`
    geometry: Geometry

    def moved(self, step: Geometry) -> "Layer":
        return Layer(self.source, self.geometry.then(step))

    def labels(self, name: str) -> tuple[NDArray, Geometry]:
        """Its "semantic" or "instance" (h, w, 1), or the part that shows, and that one's map."""
        if not getattr(self.source, "is_large", False):
            return self.source.get(name), self.geometry
        window = window_shown(self.geometry, self.source.size)
        axes = zip(self.source.size, window, strict=True)
        placed = AxisAligned(*(Axis(side, 1, at.start, at.start, at.stop) for side, at in axes))
        return self.source.labels_in(name, window), placed.then(self.geometry)

    def spans(self, rows: Rows) -> Spans:
        return self.geometry.move_spans(self.source.get("spans").select(rows), self.source.size)


class Cutout(NamedTuple):
    """Layers that show only within the masks of some of their `objects`, and hide what is there."""

    layers: "Layers"
    objects: Rows

    def moved(self, step: Geometry) -> "Cutout":
        return Cutout(moved(self.layers, step), self.objects)

    def spans(self, rows: Rows) -> Spans:
        return visible_spans(self.layers, rows)

    def region(self) -> Region:
        return region_of(self.spans(self.objects))


# From the bottom up. Only a cutout may overlap earlier layers.
Layers = tuple[Layer | Cutout, ...]


def moved(layers: Sequence[Any], step: Geometry) -> tuple[Any, ...]:
    return tuple([layer.moved(step) for layer in layers])


def flattened(layers: Layers) -> list[Layer]:
    """With those within cutouts, in the order in which their objects are numbered."""
    parts = ([each] if isinstance(each, Layer) else flattened(each.layers) for each in layers)
    return [layer for part in parts for layer in part]


def count_objects(layers: Layers) -> int:
    return sum([len(source.get("boxes")) for source, _ in flattened(layers)])


def visible_spans(layers: Layers, rows: Rows) -> Spans:
    """The masks of objects `rows` (M,) in the frame, less what is pasted over them."""
    if len(layers) == 1:
        return layers[0].spans(rows)
    firsts = offsets_of([count_objects((layer,)) for layer in layers])
    order = rows.argsort(kind="stable")
    edges = rows.searchsorted(firsts, sorter=order).tolist()
    parts: list[Spans] = []
    for index, layer in enumerate(layers):
        if isinstance(layer, Cutout) and edges[index]:
            parts = [without(Spans.join(parts), layer.region())]
        parts.append(layer.spans(rows[order[edges[index] : edges[index + 1]]] - firsts[index]))
    return Spans.join(parts).select(order.argsort())


def merged_labels(layers: Layers, labels: list[tuple[NDArray, Geometry]], padding: int) -> NDArray:
    """Merge the results of `Layer.labels`, which it takes out of their list, into a new mask."""
    frame: Any = None
    for layer in layers:
        if isinstance(layer, Layer):
            mask, geometry = labels.pop(0)
            frame = geometry.move_labels(mask, padding, frame)
            continue
        pasted, region = merged_labels(layer.layers, labels, padding), layer.region()
        if len(region):
            window, is_shown = region_window(region)
            np.copyto(frame[window], pasted[window], where=is_shown[..., None])
    return frame
