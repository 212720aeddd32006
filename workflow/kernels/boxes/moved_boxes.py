"""Move and clip one image's boxes. NumPy would take several times as long over so few."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f32, kernel


def move_boxes(
    boxes: NDArray, x_scale: float, y_scale: float, x_offset: float, y_offset: float
) -> NDArray[np.float32]:
    """Scale and shift a copy of `boxes`, float (M, 4) corners. A negative scale mirrors."""
    moved = np.empty(boxes.shape, np.float32)
    _move(boxes, float(x_scale), float(y_scale), float(x_offset), float(y_offset), moved)
    return moved


def turn_boxes(
    boxes: NDArray, corners: NDArray, terms: Sequence[float]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Move `boxes` (M, 4) and `corners` (M, 4, 2) by an affine map's six terms.

    Each new box is the least that holds whatever was within both the old one and its corners.
    """
    moved = np.empty(boxes.shape, np.float32), np.empty(corners.shape, np.float32)
    _turn(boxes, corners, np.array(terms, np.float64), *moved)
    return moved


def clip_boxes(
    boxes: NDArray[np.float32], left: float, top: float, right: float, bottom: float
) -> NDArray[np.float32]:
    """Clip a copy of `boxes`, (M, 4) corners, to a rectangle."""
    clipped = np.empty(boxes.shape, np.float32)
    _clip(boxes, float(left), float(top), float(right), float(bottom), clipped)
    return clipped


@kernel
def _move(
    boxes: NDArray, x_scale: float, y_scale: float, x_offset: float, y_offset: float, moved: NDArray
) -> None:
    for index in range(len(boxes)):
        for x in (0, 2):
            moved[index, 2 - x if x_scale < 0 else x] = boxes[index, x] * x_scale + x_offset
            moved[index, 3 - x if y_scale < 0 else x + 1] = boxes[index, x + 1] * y_scale + y_offset


@kernel
def _turn(
    boxes: NDArray, corners: NDArray, terms: NDArray, moved: NDArray, turned: NDArray
) -> None:
    for index in range(len(boxes)):
        for axis in range(2):
            across, down, shift = terms[3 * axis], terms[3 * axis + 1], terms[3 * axis + 2]
            least, most = np.inf, -np.inf
            for corner in range(4):
                place = (
                    across * corners[index, corner, 0] + down * corners[index, corner, 1] + shift
                )
                turned[index, corner, axis], least, most = (
                    place,
                    min(least, place),
                    max(most, place),
                )
            left, right = across * boxes[index, 0], across * boxes[index, 2]
            top, bottom = down * boxes[index, 1], down * boxes[index, 3]
            low, high = min(left, right) + min(top, bottom), max(left, right) + max(top, bottom)
            moved[index, axis] = min(max(low + shift, least), most)
            moved[index, axis + 2] = min(max(high + shift, least), most)


@kernel
def _clip(
    boxes: NDArray, left: float, top: float, right: float, bottom: float, clipped: NDArray
) -> None:
    for index in range(len(boxes)):
        for x in (0, 2):
            clipped[index, x] = min(max(boxes[index, x], f32(left)), f32(right))
            clipped[index, x + 1] = min(max(boxes[index, x + 1], f32(top)), f32(bottom))
