"""Render one image's COCO annotations to masks, without a store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.values import FLAGS
from workflow.kernels.masks.merge import KEEP_OVERLAPS, merged_pixels
from workflow.ops.annotation_spans import Annotations, spans_of
from workflow.ops.arrays import Array, Call
from workflow.ops.painting import OVERLAP_RULES, make_palette, painting_order
from workflow.store.layout import mask_dtype


def render_objects(annotations: Annotations, height: int, width: int) -> NDArray[np.bool_]:
    """Render each annotation's whole mask: (M, H, W), empty where it has no segmentation."""
    return spans_of(Call("render_objects"), annotations, height, width).to_bitmaps(height, width)


def render_semantic(
    annotations: Annotations,
    height: int,
    width: int,
    labels: Mapping[Any, int] | Array | None = None,
    *,
    overlap: str = "smallest",
) -> NDArray[np.unsignedinteger]:
    """Render the top object's label, or 0: (H, W, 1), of the smallest dtype, as in a store.

    labels: from 1 on; by category id, or one for each annotation. By default the category id.
    overlap: as the setting `masks.overlap`.
    """
    call = Call("render_semantic")
    values = _labels(call, annotations, labels)
    return _paint(call, annotations, height, width, values, values, overlap)


def render_instance(
    annotations: Annotations,
    height: int,
    width: int,
    labels: Mapping[Any, int] | Array | None = None,
    *,
    overlap: str = "smallest",
) -> NDArray[np.unsignedinteger]:
    """Render 1 + the index of the object on top, or 0. `labels` matter only to "highest-label"."""
    call = Call("render_instance")
    numbers = range(1, len(annotations) + 1)
    ranks = _labels(call, annotations, labels) if overlap == "highest-label" else numbers
    return _paint(call, annotations, height, width, ranks, numbers, overlap)


def _labels(call: Call, annotations: Annotations, labels: Any) -> list[int]:
    if labels is None:
        labels = [annotation.get("category_id") for annotation in annotations]
    elif isinstance(labels, Mapping):
        labels = [labels.get(annotation.get("category_id")) for annotation in annotations]
    if len(labels) != len(annotations):
        raise call.error(f"there are {len(labels)} labels for {len(annotations)} annotations.")
    for label in labels:
        if type(label) is not int or not 0 < label <= limits.MAX_LABEL:
            argument = "each annotation's label (by default its category_id; 0 is background)"
            return [call.integer(argument, label, 1, limits.MAX_LABEL) for label in labels]
    return labels


def _paint(
    call: Call, annotations: Annotations, height: int, width: int, labels: Sequence[int],
    values: Sequence[int], overlap: str,
) -> NDArray:  # fmt: skip
    call.choice("overlap", overlap, OVERLAP_RULES)
    spans = spans_of(call, annotations, height, width)
    if overlap in ("last", "ignore"):  # which need no measuring
        order = np.arange(len(values))
    else:
        crowds = np.array([FLAGS[entry.get("iscrowd")] > 0 for entry in annotations], np.bool_)
        order = painting_order(overlap, 0, np.array(labels, np.int64), crowds, spans.measure()[0])
    ignore_overlaps = np.ones(len(order), np.bool_) if overlap == "ignore" else KEEP_OVERLAPS
    palette = make_palette(values, mask_dtype(max(values) if len(values) else 0))
    return merged_pixels(spans, order, (height, width), ignore_overlaps, palette)
