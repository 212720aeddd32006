"""Boxes to regression targets and back. Boxes are x1 y1 x2 y2, and a width is x2 - x1."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f64, i64, kernel, scalar, u64

# The area of any box within this range is finite in float32.
LARGEST_VALUE = 1e18
ALL_ENCODED = -1
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def count_outside(values: NDArray, limit: float) -> int:
    """How many of `values` (N,) are NaN or not within ±limit."""
    inside = 0
    for index in range(len(values)):
        inside += int(values[index] <= limit) & int(values[index] >= -limit)
    return len(values) - inside


@scalar
def _is_proper(low: float, high: float) -> bool:
    return (low < high) & (low >= -LARGEST_VALUE) & (high <= LARGEST_VALUE)


@scalar
def _within(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@scalar
def _encode_axis(
    roi_low: float, roi_high: float, low: float, high: float, means: NDArray, stds: NDArray,
    axis: int,
) -> tuple[float, float]:  # fmt: skip
    roi_size = f64(roi_high) - roi_low
    size = f64(high) - low
    shift = (low + 0.5 * size - (roi_low + 0.5 * roi_size)) / roi_size
    stretch = np.log(size / roi_size)
    return (
        _within((shift - means[axis]) / stds[axis], _FLOAT32_MAX),
        _within((stretch - means[axis + 2]) / stds[axis + 2], _FLOAT32_MAX),
    )


@kernel
def encode_boxes(
    samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, means: NDArray,
    stds: NDArray, encoded: NDArray,
) -> int:  # fmt: skip
    """Write the targets that take each sampled RoI to its matched box. `decode_boxes` undoes this.

    samples, matches: (B, N). A RoI is encoded if its sample is over a half and its match is not
        negative. rois: (B or 1, N, 4). boxes: (B, M, 4). means, stds: float64 (4,).
    encoded: zeros (2, B, N, 4), for the targets and for ones where there is a target.
    Returns ALL_ENCODED, or the flat index of a RoI whose match or boxes cannot be used.
    """
    for image in range(samples.shape[0]):
        own = u64(min(image, len(rois) - 1))
        for index in range(samples.shape[1]):
            if not samples[image, index] > 0.5 or matches[image, index] < 0:
                continue
            if not matches[image, index] < boxes.shape[1] or (
                i64(matches[image, index]) != matches[image, index]
            ):
                return image * samples.shape[1] + index
            match = u64(matches[image, index])
            for axis in range(2):
                roi_low, roi_high = rois[own, index, axis], rois[own, index, axis + 2]
                low, high = boxes[image, match, axis], boxes[image, match, axis + 2]
                if not (_is_proper(roi_low, roi_high) & _is_proper(low, high)):
                    return image * samples.shape[1] + index
                shift, stretch = _encode_axis(roi_low, roi_high, low, high, means, stds, axis)
                encoded[0, image, index, axis] = shift
                encoded[0, image, index, axis + 2] = stretch
                encoded[1, image, index, axis] = 1
                encoded[1, image, index, axis + 2] = 1
    return ALL_ENCODED


@kernel
def decode_boxes(
    deltas: NDArray, anchors: NDArray, centred: bool, stds: NDArray, clip: float, boxes: NDArray
) -> None:
    """Apply targets to anchors. Coordinates saturate at ±LARGEST_VALUE.

    deltas, boxes: (B, N, 4). anchors: (B or 1, N, 4), corners, or centre and size if `centred`.
    stds: float64 (4,). clip: the largest log of a change of size.
    """
    for image in range(deltas.shape[0]):
        own = u64(min(image, len(anchors) - 1))
        for index in range(deltas.shape[1]):
            for axis in range(2):
                centre, size = f64(anchors[own, index, axis]), f64(anchors[own, index, axis + 2])
                if not centred:
                    size -= centre
                    centre += 0.5 * size
                centre += deltas[image, index, axis] * stds[axis] * size
                half = (
                    0.5 * size * np.exp(min(deltas[image, index, axis + 2] * stds[axis + 2], clip))
                )
                boxes[image, index, axis] = _within(centre - half, LARGEST_VALUE)
                boxes[image, index, axis + 2] = _within(centre + half, LARGEST_VALUE)
