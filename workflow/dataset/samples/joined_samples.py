"""Join compositions of one size: side by side, or with one's objects pasted on the other."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from msgspec.structs import replace

from workflow.dataset.samples import fitted_boxes
from workflow.dataset.samples.affine_maps import AxisAligned
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.mask_layers import Cutout, Layer, Layers, count_objects
from workflow.dataset.samples.moved_keypoints import cover_keypoints
from workflow.dataset.samples.rendering.canvas import Canvas
from workflow.kernels.boxes.extents import has_area
from workflow.kernels.masks.span_regions import region_of, without
from workflow.kernels.masks.spans import Spans


def side_by_side(base: Composition, *others: Composition) -> Composition:
    """With the layers and objects of others of the same size, which show elsewhere."""
    canvas = reduce(Canvas.beside, [other.canvas for other in others], base.canvas)
    return _joined(base, others, [other.mask_layers for other in others], canvas)


def with_objects(base: Composition, source: Any) -> Composition:
    """With those of a source that lies on this frame, and has no pixels or merged masks."""
    layers = (Layer(source, AxisAligned.whole(*base.size)),)
    rows = np.arange(len(boxes := source.get("boxes")))
    table = {"boxes": boxes, "stored_objects": rows, "mask_objects": rows}
    added = Composition(base.size, layers, layers, base.canvas, table)
    return _joined(base, [added], [layers], base.canvas)


def pasted(base: Composition, other: Composition) -> Composition:
    """With the objects of another of the same size pasted on top."""
    top = other.spans()
    [rows] = (top.stop > top.start).nonzero()
    if not len(rows):
        return base
    other, top = other.selected(rows), top.select(rows)
    cutout, region = Cutout(other.mask_layers, other.objects["mask_objects"]), region_of(top)
    objects, had_mask = fitted_boxes.with_fitting(base.objects), base.had_masks()
    spans = without(before := base.spans(), region)
    changes = {"is_fitted": objects["is_fitted"] | (spans.measure()[0] < before.measure()[0])}
    is_shown = np.ones(len(spans), np.bool_)
    if not had_mask.all():
        changes["boxes"] = boxes = objects["boxes"].copy()
        boxes[~had_mask] = fitted_boxes.uncovered(boxes[~had_mask], region, base.size)
        is_shown = has_area(boxes) | ~has_area(objects["boxes"])
    if "keypoints" in objects:
        changes["keypoints"] = cover_keypoints(objects["keypoints"], region)
    objects, is_hidden = fitted_boxes.fitted(objects | changes, spans)
    below = replace(base, table=objects, known_spans=spans)
    below = below.selected((is_shown & ~is_hidden).nonzero()[0])
    joined = _joined(below, [other], [(cutout,)], base.canvas.beneath(other.canvas, cutout))
    return replace(joined, known_spans=Spans.join([below.spans(), top]))


def _joined(
    base: Composition, others: Sequence[Composition], mask_layers: list[Layers], canvas: Canvas
) -> Composition:
    """With the objects of others too. mask_layers: those that each one adds."""
    parts = [base, *others]
    if any("corners" in part.objects for part in parts):
        parts = [replace(p, table=fitted_boxes.with_fitting(p.objects)) for p in parts]
    names = dict.fromkeys([name for part in parts for name in part.objects])
    columns = {name: [part.column(name) for part in parts] for name in names}
    layers, masks = base.layers, base.mask_layers
    for index, (other, added) in enumerate(zip(others, mask_layers, strict=True), 1):
        columns["stored_objects"][index] += count_objects(layers)
        columns["mask_objects"][index] += count_objects(masks)
        is_unedited = masks is layers and added is other.layers
        layers += other.layers
        masks = layers if is_unedited else masks + added
    objects = {name: np.concatenate(each) for name, each in columns.items()}
    is_redrawn = any(part.is_redrawn for part in parts)
    return Composition(
        base.size, layers, masks, canvas, objects, base.normalisation, True, is_redrawn
    )
