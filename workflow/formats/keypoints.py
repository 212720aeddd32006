"""Read objects' keypoints, and keep them as bytes until their partition is written."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.texts import Texts
from workflow.kernels.ragged import copy_bytes

_POINT_BYTES = 12  # x, y and visibility, as float32
_MOST_VISIBILITY = 3  # COCO's go to 2, and some data sets have one more.
_MOST_BYTES = _POINT_BYTES * limits.MAX_KEYPOINTS


def read_keypoints(
    values: Sequence[Any], are_predicted: NDArray[np.bool_]
) -> tuple[Texts, list[int]]:
    """Convert M values, each None or x, y, visibility for each keypoint, flat or in rows.

    Returns each one's float32 bytes, and the rows of the values that have no such form.
    A keypoint with a missing number becomes 0, 0, 0.
    are_predicted: (M,), those that may have a model's scores, of any size, for visibilities.
    """
    texts, unusable = [b""] * len(values), []
    with np.errstate(over="ignore"):
        for row, value in enumerate(values):
            if value is None:
                continue
            text = _as_float32(value)
            if text is None or len(text) % _POINT_BYTES or len(text) > _MOST_BYTES:
                unusable.append(row)
            else:
                texts[row] = text
    joined = Texts.join(texts)
    # A flat list of pairs may divide into threes too, and then has coordinates for visibilities.
    thirds = as_keypoints(joined, most_keypoints(joined))[..., 2]
    pairs = np.flatnonzero((thirds > _MOST_VISIBILITY).any(axis=1) & ~are_predicted).tolist()
    return joined.replaced(dict.fromkeys(pairs, b"")) if pairs else joined, unusable + pairs


def _as_float32(value: Any) -> bytes | None:
    with suppress(TypeError, OverflowError):
        return array("f", value).tobytes()  # several times quicker than NumPy
    with suppress(TypeError, ValueError, OverflowError):
        points = np.array(value, np.float32)
        return points.tobytes() if points.shape[1:] in ((), (3,)) else None
    return None


def most_keypoints(texts: Texts) -> int:
    return int(np.diff(texts.offsets).max(initial=0)) // _POINT_BYTES


def as_keypoints(texts: Texts, count: int) -> NDArray[np.float32]:
    """The inverse of `read_keypoints`: (M, count, 3), padded with zeros."""
    points = np.zeros((len(texts), count, 3), np.float32)
    places = np.arange(len(texts)) * count * _POINT_BYTES
    sizes = np.minimum(np.diff(texts.offsets) - 1, count * _POINT_BYTES)
    copy_bytes(texts.content, texts.offsets[:-1], sizes, points, places)
    if not (is_near := np.abs(points) <= limits.MAX_COORDINATE).all():
        points[~is_near.all(axis=2)] = 0
    return points


def keypoint_extents(texts: Texts) -> NDArray[np.float64]:
    """The corners (M, 4) that enclose each object's labelled keypoints; NaN if it has none."""
    points = as_keypoints(texts, most_keypoints(texts) or 1)
    labelled = np.where(points[..., 2:] > 0, points[..., :2], np.nan)
    return np.hstack([np.fmin.reduce(labelled, 1), np.fmax.reduce(labelled, 1)]).astype(np.float64)
