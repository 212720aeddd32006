"""Rasterise one image's annotations, as Python holds them, into spans."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from workflow import limits
from workflow.formats.outlines import read_outlines
from workflow.formats.segmentations import Segmentations
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Call

Annotations = Sequence[Mapping[str, Any]]


def spans_of(call: Call, annotations: Annotations, height: int, width: int) -> Spans:
    height = call.integer("height", height, 1, limits.MAX_SIDE)
    width = call.integer("width", width, 1, min(limits.MAX_SIDE, limits.MAX_PIXELS // height))
    count = call.integer("len(annotations)", len(annotations), 0, limits.MAX_OBJECTS_PER_IMAGE)
    values = [annotation.get("segmentation") for annotation in annotations]
    outlines = read_outlines(values, lambda _: (height, width))
    is_polygons = not outlines.rles and not outlines.invalid
    if is_polygons and (spans := outlines.polygons.on_one_image(height, width)) is not None:
        return spans
    strict, heights, widths = _Strict(call, count), np.full(count, height), np.full(count, width)
    return Segmentations.of(outlines, strict).rasterise(heights, widths, strict)[0]


class _Strict:
    """Raises on any invalid annotation."""

    def __init__(self, call: Call, count: int) -> None:
        self._call = call
        self.kept = np.ones(count, np.bool_)

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None:
        for row, complaint in complaints:
            raise self._call.error(f"annotations[{row}]: {complaint}. Correct it, or leave it out.")
