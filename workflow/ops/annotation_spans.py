"""One image's segmentations, as Python holds them, to spans."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from workflow import limits
from workflow.annotations import forms
from workflow.annotations.segmentations import Segmentations
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Call

Annotations = Sequence[Mapping[str, Any]]


class _NotPlain(Exception):
    """A list holds something other than polygons of x, y, x, y, ..."""


def spans_of(call: Call, annotations: Annotations, height: int, width: int) -> Spans:
    height = call.integer("height", height, 1, limits.MAX_SIDE)
    width = call.integer("width", width, 1, min(limits.MAX_SIDE, limits.MAX_PIXELS // height))
    count = call.integer("len(annotations)", len(annotations), 0, limits.MAX_OBJECTS_PER_IMAGE)
    values = [annotation.get("segmentation") for annotation in annotations]
    try:
        bulk, others = _plain_polygons(values)
    except (_NotPlain, struct.error, OverflowError):
        bulk, others = _plain_polygons([None] * count)
    if not others and (spans := bulk.on_one_image(height, width)) is not None:
        return spans
    judge, read = _Strict(call, count), {}
    for row in others:
        try:
            read[row] = _read(values[row], height, width)
        except forms.Invalid as error:
            judge.reject([(row, str(error))])
    heights, widths = np.full(count, height), np.full(count, width)
    return Segmentations.gather(bulk, read, judge).rasterise(heights, widths, judge)[0]


def _plain_polygons(values: list[Any]) -> tuple[Polygons, list[int]]:
    """Of the segmentations that are lists, and the rows of the others."""
    numbers = bytearray()
    vertex_offsets, ring_offsets, others = [0], [0], []
    for rings in values:
        if type(rings) is list:
            for ring in rings:
                if type(ring) is not list:
                    raise _NotPlain
                numbers += _packer(len(ring))(*ring)
                vertex_offsets.append(len(numbers) // 16)
        else:
            others.append(len(ring_offsets) - 1)
        ring_offsets.append(len(vertex_offsets) - 1)
    vertices = np.ndarray((vertex_offsets[-1], 2), np.float64, numbers)
    return Polygons(vertices, np.array(vertex_offsets), np.array(ring_offsets)), others


@lru_cache(1024)
def _packer(count: int) -> Callable[..., bytes]:
    """Of a polygon with so many numbers, as float64. NumPy takes three times as long."""
    if count < 6 or count % 2:
        raise _NotPlain
    return struct.Struct(f"{count}d").pack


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


class _Strict:
    """Stands in for a job's findings: any invalid annotation is an error."""

    def __init__(self, call: Call, count: int) -> None:
        self._call = call
        self.kept = np.ones(count, np.bool_)

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None:
        for row, complaint in complaints:
            raise self._call.error(f"annotations[{row}]: {complaint}. Correct it, or leave it out.")
