"""A crop that looks for an object, so that rare classes are seen."""

import math
from functools import lru_cache

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset import Sample
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.mask_layers import Layer
from workflow.dataset.samples.nearby_objects import NearbyObjects
from workflow.kernels.boxes.extents import has_area
from workflow.training.transforms.crops import FixedCrop
from workflow.training.transforms.settings import Colour, Fraction, Side
from workflow.training.transforms.steps import Step, Transform


class ObjectCrop(Step, frozen=True):
    """Draw one of the image's classes evenly, one of its objects, and a window that holds that.

    random_share: of the windows that are left to chance. fill: RGB, which pads a smaller image.
    min_overlap: it keeps the objects with more than this much of their box in the window.
    """

    height: Side
    width: Side
    random_share: Fraction = 0.0
    fill: Colour = (0, 0, 0)
    min_overlap: Fraction = 0.0

    def for_validation(self) -> Transform:
        return self._fixed().for_validation()

    def apply(self, sample: Sample) -> Sample:
        coin, kind, member, across, down, pixel = sample.random.random(6).tolist()
        value = sample.composition()
        objects, starts = _by_class(value)
        if coin < self.random_share or not len(objects):
            return self._fixed().apply(sample)
        first, last = starts[int(kind * (len(starts) - 1)) :][:2].tolist()
        chosen = sample.derive(_only(value, objects.item(first + int(member * (last - first)))))
        [[x1, y1, x2, y2]] = chosen.clipped_boxes().tolist()
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        if x2 - x1 > self.width or y2 - y1 > self.height:
            x, y = _point_on(chosen, pixel) or (x1 + pixel * (x2 - x1), y1 + kind * (y2 - y1))
        left = _start(x1, x2, x, self.width, sample.width, across)
        return self._fixed().at(sample, left, _start(y1, y2, y, self.height, sample.height, down))

    def _fixed(self) -> FixedCrop:
        size, rule = (self.height, self.width), self.min_overlap
        return _fixed_crop(*size, pad=True, fill=self.fill, emit="overlap", min_overlap=rule)


_fixed_crop = lru_cache(64)(FixedCrop)


def _by_class(value: Composition) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The objects that show, less crowds, class by class; and where each class starts."""

    def group() -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        is_shown = has_area(value.clip_boxes(value.objects["boxes"])) & ~value.column("is_crowd")
        labels = value.column("labels")
        rows = np.flatnonzero(is_shown)[labels[is_shown].argsort(kind="stable")]
        return rows, np.append(np.unique(labels[rows], return_index=True)[1], len(rows))

    is_as_stored = value.table is None and not value.source.loaded.keys() & {"labels", "is_crowd"}
    return value.source.objects_by_place().kept("classes", group) if is_as_stored else group()


def _only(value: Composition, row: int) -> Composition:
    """With one of its objects, and without reading a crowded image's others."""
    rows = np.array([row])
    if value.table is not None:
        return value.selected(rows)
    layers = (Layer(NearbyObjects(value.source, rows), value.layers[0].geometry),)
    return replace(value, layers=layers, mask_layers=layers)


def _point_on(sample: Sample, share: float) -> tuple[float, float] | None:
    """The centre of one of the first mask's pixels, if it has any. share: from 0 to under 1."""
    spans = sample.spans
    columns, tops, bottoms = spans.table[spans.start[0] : spans.stop[0]].astype(np.int64).T
    ends = np.cumsum(bottoms - tops)
    if not len(ends):
        return None
    span = ends.searchsorted(pixel := int(share * ends[-1]), "right")
    return columns[span] + 0.5, bottoms[span] - (ends[span] - pixel) + 0.5


def _start(low: float, high: float, point: float, length: int, side: int, share: float) -> int:
    """Draw where a window starts along one side. It holds low..high if it can, or else `point`."""
    least, most = math.ceil(high) - length, math.floor(low)
    if least > most:
        least, most = int(point) + 1 - length, int(point)
    least, most = (min(max(each, 0), max(side - length, 0)) for each in (least, most))
    return least + int(share * (most - least + 1))
