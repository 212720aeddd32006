"""SSD's batch samplers: draw windows until they meet their constraints."""

import math

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel, scalar

# A sampler is a row of ranges, each a least and a greatest value, and then of two counts.
_SCALE, _ASPECT, _JACCARD, _SAMPLE_COVERAGE, _OBJECT_COVERAGE = range(0, 10, 2)
_TRIALS, _SUCCESSES, _IS_CONSTRAINED = range(10, 13)


def sample_windows(
    samplers: NDArray[np.float64],
    boxes: NDArray[np.float32],
    height: int,
    width: int,
    random: np.random.Generator,
) -> NDArray[np.int64]:
    """Every sampler's successes: (K, 4), left, top, width and height in whole pixels.

    samplers: (S, 13), rows as above. boxes: (M, 4), corners in pixels.
    """
    draws = random.random((int(samplers[:, _TRIALS].sum()), 4))
    windows = np.empty((len(draws), 4), np.int64)
    return windows[: _sample(samplers, boxes, height, width, draws, windows)]


@scalar
def _between(sampler: NDArray, bounds: int, draw: float) -> float:
    return sampler[bounds] + draw * (sampler[bounds + 1] - sampler[bounds])


@scalar
def _within(sampler: NDArray, bounds: int, part: float, whole: float) -> bool:
    return sampler[bounds] <= (part / whole if part > 0 else 0.0) <= sampler[bounds + 1]


@scalar
def _some_box_passes(sampler: NDArray, boxes: NDArray, window: NDArray) -> bool:
    left, top, width, height = window[0], window[1], window[2], window[3]
    for index in range(len(boxes)):
        x1, y1 = np.float64(boxes[index, 0]), np.float64(boxes[index, 1])
        x2, y2 = np.float64(boxes[index, 2]), np.float64(boxes[index, 3])
        across = max(min(x2, left + width) - max(x1, left), 0.0)
        shared = across * max(min(y2, top + height) - max(y1, top), 0.0)
        area = (x2 - x1) * (y2 - y1)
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
