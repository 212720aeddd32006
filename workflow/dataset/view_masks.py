"""Decode the masks of all of a view's objects at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.views import View
from workflow.kernels.masks.rle import Runs
from workflow.kernels.masks.spans import Spans


class ObjectMasks(NamedTuple):
    """M masks. heights, widths: (M,), of their images. text, offsets: their compressed RLEs."""

    spans: Spans
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]
    text: NDArray[np.uint8]
    offsets: NDArray[np.int64]


def object_masks(view: View) -> ObjectMasks:
    images = view.object_images()
    heights, widths = view.sizes()[images].T.copy()
    text, offsets = view.read("objects/rle"), view.read("objects/rle_offsets")
    runs = Runs.from_text(text, offsets)
    capacity, covered = runs.measure(heights)
    if len(bad := images[(covered != heights * widths) & (capacity > 0) | (covered < 0)]):
        raise view.damaged("objects/rle", bad.item(0), "a mask does not fit its image")
    runs.rasterise(heights, spans := Spans.reserve(capacity), capacity)
    return ObjectMasks(spans, heights, widths, text, offsets)
