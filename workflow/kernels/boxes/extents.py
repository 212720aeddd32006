"""Measure boxes with NumPy alone. All are x1 y1 x2 y2."""

import numpy as np
from numpy.typing import NDArray


def has_area(boxes: NDArray) -> NDArray[np.bool_]:
    """boxes: (M, 4). Returns (M,)."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def areas_of(boxes: NDArray) -> NDArray:
    """boxes: (..., 4). Returns (...), with 0 for a box whose corners are swapped."""
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def shared_areas(one: NDArray, other: NDArray) -> NDArray:
    """The area of each pair's intersection. one, other: (..., 4), broadcast. Returns (...)."""
    far, near = np.minimum(one[..., 2:], other[..., 2:]), np.maximum(one[..., :2], other[..., :2])
    sides = np.maximum(far - near, 0)
    return sides[..., 0] * sides[..., 1]


def paired_ious(one: NDArray, other: NDArray) -> NDArray:
    """The diagonal of `ops.box_iou`, with the same bits. one, other: float (..., 4)."""
    shared = shared_areas(one, other)
    union = areas_of(one) + areas_of(other) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
