"""One image's object masks as COCO's compressed RLE."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from workflow.kernels.masks.spans import Spans


def encode_spans(
    spans: "Spans", height: int, width: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Encode masks as compressed RLE. Returns the text (T,) and its offsets (M + 1,)."""
    from workflow.kernels.masks.rle import spans_to_text

    return spans_to_text(spans, np.full(len(spans), height), np.full(len(spans), width))


def as_rles(
    text: NDArray[np.uint8], offsets: NDArray[np.int64], height: int, width: int
) -> list[dict[str, Any]]:
    return [
        {"size": [height, width], "counts": text[start:stop].tobytes().decode("latin-1")}
        for start, stop in pairwise(offsets)
    ]
