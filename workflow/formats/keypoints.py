"""Read objects' keypoints, and keep them as bytes until their partition is written."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.formats.texts import Texts
from workflow.kernels.ragged import copy_bytes

_POINT_BYTES = 12  # x, y and visibility, as float32


def read_keypoints(values: Sequence[Any]) -> tuple[Texts, list[int]]:
    """Convert M values, each None or x, y, visibility for each keypoint, flat or in rows.

    Returns each one's float32 bytes, and the rows of the values that have no such form.
    A keypoint with a missing number becomes 0, 0, 0.
    """
    texts, unusable = [b""] * len(values), []
    with np.errstate(over="ignore"):
        for row, value in enumerate(values):
            if value is None:
                continue
            try:
                points = np.array(value, np.float32)
            except (TypeError, ValueError, OverflowError):
                points = np.zeros(1, np.float32)
            is_shaped = points.shape[1:] in ((), (3,)) and points.size % 3 == 0
            if is_shaped and points.size <= 3 * limits.MAX_KEYPOINTS:
                texts[row] = points.tobytes()
            else:
                unusable.append(row)
    return Texts.join(texts), unusable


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
