"""Encode and decode box regression targets. Boxes are x1 y1 x2 y2, and a width is x2 - x1."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import (
    bits_of,
    by_precision,
    f32,
    f64,
    float_of,
    i32,
    i64,
    kernel,
    scalar,
    u64,
)

# The area of any box within this range is finite in float32.
LARGEST_VALUE = 1e18
ALL_ENCODED = -1
_SHORTEST_SIDE = 1e-18  # Shorter ones count as this, which keeps every ratio of sides finite.
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
_LOG_2 = float(np.log(2))

# Sampled RoIs are gathered a block at a time, so that the arithmetic on them vectorises.
_BLOCK = 128
_ROIS, _BOXES, _TARGETS, _PLACES = range(0, 16 * _BLOCK, 4 * _BLOCK)
_MEANS, _STDS = _PLACES + _BLOCK, _PLACES + _BLOCK + 4


def encode_boxes(
    samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, norms: tuple
) -> tuple[NDArray, int]:
    """The targets that take each sampled RoI to its matched box. `decode_boxes` undoes this.

    samples, matches: (B, N). rois: (B or 1, N, 4). boxes: (B, M, 4), of the same dtype.
    norms: eight floats, the means and then the stds.
    Returns (2, B, N, 4), the targets and ones where there is a target; then ALL_ENCODED, or the
    flat index of a RoI whose match or boxes cannot be used.
    """
    encoded = np.empty((2, *samples.shape, 4), rois.dtype)
    block = np.empty(_STDS + 4, rois.dtype)
    return encoded, _encode_boxes(samples, matches, rois, boxes, norms, block, encoded)


@scalar
def is_within(value: float, limit: float) -> bool:
    return (value <= limit) & (value >= -limit)


@kernel
def count_outside(values: NDArray, limit: float) -> int:
    """How many of `values` (N,) are NaN or not within ±limit."""
    inside = 0
    for index in range(len(values)):
        inside += int(is_within(values[index], limit))
    return len(values) - inside


@scalar
def _saturate(value: float, limit: float) -> float:
    value = value if value < limit else limit
    return value if value > -limit else -limit


def _log32(value: float) -> float:
    """The natural logarithm. Unlike libm's, it vectorises, and every device gives the same bits."""
    exponent = i32(i32(bits_of(value) - _SQRT_HALF_BITS) >> 23)
    near_one = float_of(i32(bits_of(value) - (exponent << 23)))
    odd = (near_one - f32(1)) / (near_one + f32(1))
    even = odd * odd
    series = f32(2) + even * f32(2 / 3) + even * even * (f32(2 / 5) + even * f32(2 / 7))
    return f32(exponent) * f32(_LOG_2) + odd * series


def _log64(value: float) -> float:
    return np.log(value)


_log = by_precision(_log32, _log64)


@scalar
def is_sampled(sample: float, match: float) -> bool:
    return sample > 0.5 and not match < 0


@scalar
def is_index(match: float, end: float) -> bool:
    """Whether a number that is not negative is whole, and under `end`."""
    return match < end and i64(match) == match


@scalar
def _is_valid(low: float, high: float) -> bool:
    return (low < high) & (low >= f32(-LARGEST_VALUE)) & (high <= f32(LARGEST_VALUE))


@scalar
def _side(low: float, high: float) -> float:
    return high - low if high - low > f32(_SHORTEST_SIDE) else f32(_SHORTEST_SIDE)


@scalar
def _encode_axis(
    roi_low: float, roi_high: float, low: float, high: float
) -> tuple[float, float, bool]:
    roi_side, side = _side(roi_low, roi_high), _side(low, high)
    shift = (low - roi_low + f32(0.5) * (side - roi_side)) / roi_side
    return shift, _log(side / roi_side), _is_valid(roi_low, roi_high) & _is_valid(low, high)


@scalar
def _normalise(value: float, mean: float, std: float) -> float:
    return _saturate((value - mean) * (f32(1) / std), f32(_FLOAT32_MAX))


@scalar
def encode_box(roi: tuple, box: tuple, means: tuple, stds: tuple) -> tuple[float, ...]:
    """Compute dx, dy, dw and dh. dx is NaN unless both boxes are finite and have an area."""
    dx, dw, wide = _encode_axis(roi[0], roi[2], box[0], box[2])
    dy, dh, high = _encode_axis(roi[1], roi[3], box[1], box[3])
    dx = _normalise(dx, means[0], stds[0])
    return (
        dx if wide & high else f32(np.nan),
        _normalise(dy, means[1], stds[1]),
        _normalise(dw, means[2], stds[2]),
        _normalise(dh, means[3], stds[3]),
    )


@scalar
def load_four(values: NDArray, at: int) -> tuple[float, float, float, float]:
    return values[u64(at)], values[u64(at + 1)], values[u64(at + 2)], values[u64(at + 3)]


@scalar
def store_four(values: NDArray, at: int, four: tuple) -> None:
    values[u64(at)], values[u64(at + 1)], values[u64(at + 2)], values[u64(at + 3)] = four


@kernel
def _encode_boxes(
    samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, norms: tuple,
    block: NDArray, encoded: NDArray,
) -> int:  # fmt: skip
    images, count = samples.shape
    for index in range(8):  # Passing through the block gives them the boxes' dtype.
        block[_MEANS + index] = norms[index]
    means, stds = load_four(block, _MEANS), load_four(block, _STDS)
    for image in range(images):
        own, refs = rois[min(image, len(rois) - 1)].reshape(-1), boxes[image].reshape(-1)
        targets, masks = encoded[0, image].reshape(-1), encoded[1, image].reshape(-1)
        for start in range(0, count, _BLOCK):
            size = 0
            for step in range(min(_BLOCK, count - start)):
                match = matches[image, u64(start + step)]
                if not is_sampled(samples[image, u64(start + step)], match):
                    continue
                if not is_index(match, boxes.shape[1]):
                    return image * count + start + step
                store_four(block, _ROIS + 4 * size, load_four(own, 4 * (start + step)))
                store_four(block, _BOXES + 4 * size, load_four(refs, 4 * i64(match)))
                block[u64(_PLACES + size)] = step
                size += 1
            stop = min(start + _BLOCK, count)
            if size < stop - start:
                targets[4 * start : 4 * stop] = 0
                masks[4 * start : 4 * stop] = 0
            for lane in range(size):
                roi, box = load_four(block, _ROIS + 4 * lane), load_four(block, _BOXES + 4 * lane)
                store_four(block, _TARGETS + 4 * lane, encode_box(roi, box, means, stds))
            for lane in range(size):
                index = start + i64(block[_PLACES + lane])
                if np.isnan(block[_TARGETS + 4 * lane]):
                    return image * count + index
                store_four(targets, 4 * index, load_four(block, _TARGETS + 4 * lane))
                store_four(masks, 4 * index, (1, 1, 1, 1))
    return ALL_ENCODED


@scalar
def _decode_axis(
    delta: NDArray, anchor: NDArray, axis: int, centred: bool, std: float, size_std: float,
    clip: float, box: NDArray,
) -> None:  # fmt: skip
    centre, size = f64(anchor[axis]), f64(anchor[axis + 2])
    if not centred:
        size -= centre
        centre += 0.5 * size
    centre += delta[axis] * std * size
    half = 0.5 * size * np.exp(min(delta[axis + 2] * size_std, clip))
    box[axis] = _saturate(centre - half, LARGEST_VALUE)
    box[axis + 2] = _saturate(centre + half, LARGEST_VALUE)


@scalar
def decode_box(
    delta: NDArray, anchor: NDArray, centred: bool, stds: tuple, clip: float, box: NDArray
) -> None:
    _decode_axis(delta, anchor, 0, centred, stds[0], stds[2], clip, box)
    _decode_axis(delta, anchor, 1, centred, stds[1], stds[3], clip, box)


@kernel
def decode_boxes(
    deltas: NDArray, anchors: NDArray, centred: bool, stds: tuple, clip: float, boxes: NDArray
) -> None:
    """Apply targets to anchors. Coordinates saturate at ±LARGEST_VALUE.

    deltas, boxes: (B, N, 4). anchors: (B or 1, N, 4), corners, or centre and size if `centred`.
    stds: four floats. clip: the largest log of a change of size.
    """
    for image in range(len(deltas)):
        own = anchors[min(image, len(anchors) - 1)]
        for index in range(len(own)):
            decode_box(deltas[image, index], own[index], centred, stds, clip, boxes[image, index])
