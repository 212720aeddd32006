"""SSD's random crops: Caffe's `batch_sampler` draws windows, and `emit_constraint` keeps boxes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f64, kernel, scalar

# A sampler is a row of ranges, each a least and a greatest value, then two counts and a flag.
_SCALE, _ASPECT, _JACCARD, _SAMPLE_COVERAGE, _OBJECT_COVERAGE = range(0, 10, 2)
_TRIALS, _SUCCESSES, _IS_CONSTRAINED = range(10, 13)


def sample_windows(
    samplers: NDArray[np.float64],
    boxes: NDArray[np.float32],
    height: int,
    width: int,
    random: np.random.Generator,
) -> NDArray[np.int64]:
    """Draw windows that meet the samplers' constraints: (K, 4), left, top, width and height.

    samplers: (S, 13), rows as above. boxes: (M, 4), corners in pixels.
    """
    draws = random.random((int(samplers[:, _TRIALS].sum()), 4))
    windows = np.empty((len(draws), 4), np.int64)
    return windows[: _sample(samplers, boxes, height, width, draws, windows)]


def emitted(
    boxes: NDArray[np.float32], window: tuple[int, int, int, int], min_overlap: float | None
) -> NDArray[np.bool_]:
    """Mark the boxes (M,) with over `min_overlap` of their area in the window; if None, the centre.

    boxes: (M, 4), corners. window: left, top, width and height.
    """
    keep = np.empty(len(boxes), np.bool_)
    _emit(boxes, window, min_overlap is None, min_overlap or 0.0, keep)
    return keep


@scalar
def _intersection_and_area(box: NDArray, window: NDArray) -> tuple[float, float]:
    x1, y1, x2, y2 = f64(box[0]), f64(box[1]), f64(box[2]), f64(box[3])
    across = max(min(x2, window[0] + window[2]) - max(x1, window[0]), 0.0)
    down = max(min(y2, window[1] + window[3]) - max(y1, window[1]), 0.0)
    return across * down, (x2 - x1) * (y2 - y1)


@kernel
def _emit(boxes: NDArray, window: Any, by_centre: bool, min_overlap: float, keep: NDArray) -> None:
    for index in range(len(boxes)):
        box = boxes[index]
        shared, area = _intersection_and_area(box, window)
        x, y = (f64(box[0]) + box[2]) / 2 - window[0], (f64(box[1]) + box[3]) / 2 - window[1]
        holds_centre = 0 <= x <= window[2] and 0 <= y <= window[3]
        keep[index] = holds_centre if by_centre else shared > min_overlap * area


@scalar
def _between(sampler: NDArray, bounds: int, draw: float) -> float:
    return sampler[bounds] + draw * (sampler[bounds + 1] - sampler[bounds])


@scalar
def _within(sampler: NDArray, bounds: int, part: float, whole: float) -> bool:
    return sampler[bounds] <= (part / whole if part > 0 else 0.0) <= sampler[bounds + 1]


@scalar
def _some_box_passes(sampler: NDArray, boxes: NDArray, window: NDArray) -> bool:
    width, height = window[2], window[3]
    for index in range(len(boxes)):
        shared, area = _intersection_and_area(boxes[index], window)
        if (
            _within(sampler, _JACCARD, shared, area + width * height - shared)
            and _within(sampler, _SAMPLE_COVERAGE, shared, width * height)
            and _within(sampler, _OBJECT_COVERAGE, shared, area)
        ):
            return True
    return False


@kernel
def _sample(
    samplers: NDArray, boxes: NDArray, height: int, width: int, draws: NDArray, windows: NDArray
) -> int:
    drawn = found = 0
    for sampler in samplers:
        enough = found + sampler[_SUCCESSES]
        for _ in range(int(sampler[_TRIALS])):
            if found >= enough:
                break
            draw, window = draws[drawn], windows[found]
            drawn += 1
            scale = _between(sampler, _SCALE, draw[0])
            root = min(max(math.sqrt(_between(sampler, _ASPECT, draw[1])), scale), 1 / scale)
            across, down = min(scale * root, 1.0), min(scale / root, 1.0)
            window[0] = min(int(draw[2] * (1 - across) * width), width - 1)
            window[1] = min(int(draw[3] * (1 - down) * height), height - 1)
            window[2] = max(int(across * width), 1)
            window[3] = max(int(down * height), 1)
            if not sampler[_IS_CONSTRAINED] or _some_box_passes(sampler, boxes, window):
                found += 1
    return found
