"""One image's COCO annotations to masks, without a store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations import forms
from workflow.annotations.segmentations import Segmentations
from workflow.kernels.merge import NO_RIVALS, merge
from workflow.kernels.spans import Spans
from workflow.ops.arrays import Array, Call
from workflow.ops.painting import OVERLAP_RULES, make_palette, painting_order
from workflow.store.layout import mask_dtype

Annotations = Sequence[Mapping[str, Any]]

_WHOLE_IMAGE = np.zeros((1, 3), np.int64)


def render_objects(annotations: Annotations, height: int, width: int) -> NDArray[np.bool_]:
    """Each annotation's whole mask: (M, H, W), empty where it has no segmentation."""
    return _spans(Call("render_objects"), annotations, height, width).to_bitmaps(height, width)


def render_semantic(
    annotations: Annotations,
    height: int,
    width: int,
    labels: Mapping[Any, int] | Array | None = None,
    *,
    overlap: str = "smallest",
) -> NDArray[np.unsignedinteger]:
    """The label of the object on top, or 0: (H, W, 1), of the smallest dtype, as in a store.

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
    """1 + the index of the object on top, or 0. `labels` matter only to "highest-label"."""
    call = Call("render_instance")
    numbers = np.arange(1, len(annotations) + 1)
    ranks = _labels(call, annotations, labels) if overlap == "highest-label" else numbers
    return _paint(call, annotations, height, width, ranks, numbers, overlap)


def _labels(call: Call, annotations: Annotations, labels: Any) -> NDArray[np.int64]:
    if labels is None or isinstance(labels, Mapping):
        ids = [annotation.get("category_id") for annotation in annotations]
        labels = ids if labels is None else [labels.get(category) for category in ids]
    if len(labels) != len(annotations):
        raise call.error(f"there are {len(labels)} labels for {len(annotations)} annotations.")
    if all(type(label) is int and 0 < label <= limits.MAX_LABEL for label in labels):
        return np.array(labels, np.int64)
    remedy = "each annotation's label (by default its category_id; 0 is background)"
    return np.array(
        [call.integer(remedy, label, 1, limits.MAX_LABEL) for label in labels], np.int64
    )


def _paint(
    call: Call, annotations: Annotations, height: int, width: int, labels: NDArray[np.int64],
    values: NDArray[np.int64], overlap: str,
) -> NDArray:  # fmt: skip
    call.choice("overlap", overlap, OVERLAP_RULES)
    spans = _spans(call, annotations, height, width)
    if overlap in ("last", "ignore"):  # which need no measuring
        order = np.arange(len(spans))
    else:
        crowds = [forms.FLAGS[entry.get("iscrowd")] > 0 for entry in annotations]
        order = painting_order(overlap, 0, labels, np.array(crowds, np.bool_), spans.measure()[0])
    size = (int(height), int(width))
    rivals = np.ones(len(order), np.bool_) if overlap == "ignore" else NO_RIVALS
    changes = merge(spans, order, np.array([0, len(order)]), _WHOLE_IMAGE, size, rivals)
    palette = make_palette(values, mask_dtype(max(values.tolist(), default=0)))
    return changes.to_pixels(0, size, palette)[..., None]


class _Strict:
    """Stands in for a job's findings: any invalid annotation is an error."""

    def __init__(self, call: Call, count: int) -> None:
        self._call = call
        self.kept = np.ones(count, np.bool_)

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None:
        for row, complaint in complaints:
            raise self._call.error(f"annotations[{row}]: {complaint}. Correct it, or leave it out.")


def _spans(call: Call, annotations: Annotations, height: int, width: int) -> Spans:
    height = call.integer("height", height, 1, limits.MAX_SIDE)
    width = call.integer("width", width, 1, min(limits.MAX_SIDE, limits.MAX_PIXELS // height))
    count = call.integer("len(annotations)", len(annotations), 0, limits.MAX_OBJECTS_PER_IMAGE)
    judge = _Strict(call, count)
    read = {}
    for row, annotation in enumerate(annotations):
        try:
            read[row] = _read(annotation.get("segmentation"), height, width)
        except forms.Invalid as error:
            judge.reject([(row, str(error))])
    segmentations = Segmentations.gather(count, read, judge)
    heights, widths = np.array([[height] * count, [width] * count], np.int64)
    return segmentations.rasterise(heights, widths, judge)[0]


def _read(segmentation: Any, height: int, width: int) -> forms.Form:
    try:
        return forms.read_segmentation(segmentation, height, width)
    except ValueError:  # Perhaps it holds arrays or tuples, which JSON never does.
        pass
    try:
        text = msgspec.json.encode(segmentation, enc_hook=lambda array: array.tolist())
    except (TypeError, AttributeError):
        raise forms.Invalid("its segmentation is neither polygons nor an RLE") from None
    plain = msgspec.json.decode(text)
    if isinstance(segmentation, Mapping) and isinstance(segmentation.get("counts"), bytes):
        plain["counts"] = segmentation["counts"]
    return forms.read_segmentation(plain, height, width)
