"""Box arithmetic. Boxes are x1 y1 x2 y2, and a width is x2 - x1."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workflow.kernels.compiler import kernel, scalar


def encode_boxes(
    rois: NDArray, boxes: NDArray, matches: NDArray[np.int64], means: ArrayLike, stds: ArrayLike
) -> NDArray:
    """The regression targets that take each RoI to its matched box.

    rois: float (R, 4). boxes: (M, 4), of the same dtype. means, stds: (4,).
    matches: (R,), below M; a negative one gives zeros. Matched boxes and RoIs must have an area.
    Returns (R, 4) of the RoIs' dtype.
    """
    targets = np.zeros_like(rois)
    _encode(rois, boxes, matches, np.array([means, stds], np.float64), targets)
    return targets


@scalar
def _encode_axis(
    roi_low: float, roi_high: float, low: float, high: float
) -> tuple[np.float64, np.float64]:
    roi_size = np.float64(roi_high) - roi_low
    size = np.float64(high) - low
    return (low + 0.5 * size - (roi_low + 0.5 * roi_size)) / roi_size, np.log(size / roi_size)


@kernel
def _encode(
    rois: NDArray, boxes: NDArray, matches: NDArray, scaling: NDArray, targets: NDArray
) -> None:
    for index in range(len(rois)):
        match = matches[index]
        if match < 0:
            continue
        for axis in range(2):
            shift, stretch = _encode_axis(
                rois[index, axis], rois[index, axis + 2], boxes[match, axis], boxes[match, axis + 2]
            )
            targets[index, axis] = (shift - scaling[0, axis]) / scaling[1, axis]
            targets[index, axis + 2] = (stretch - scaling[0, axis + 2]) / scaling[1, axis + 2]
