"""Random sampling as a pure function of a seed, so that no worker or order changes it."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import f64, i64, kernel, scalar, u64

POSITIVE = 1
NEGATIVE = -1


def derive_seeds(seed: object, keys: Iterable[object]) -> NDArray[np.uint64]:
    """Hash the text of `seed` with that of each key, to give each an independent seed."""
    hashes = (hashlib.blake2b(f"{seed}/{key}".encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(hashes), "<u8")


def sample_matches(
    matches: NDArray[np.int64],
    offsets: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    count: int,
    positive_fraction: float,
) -> NDArray[np.int8]:
    """Draw up to `count` of each image's candidates: its share of positives, then background.

    matches: (N,), an index, -1 for background, or lower to be ignored.
    offsets: (B + 1,), by image. seeds: (B,). Returns (N,): POSITIVE, NEGATIVE, or 0 if not drawn.
    """
    samples = np.zeros(len(matches), np.int8)
    pool = np.empty(np.diff(offsets).max(initial=0) + 1, np.int32)
    _sample(matches, offsets, seeds, count, int(count * positive_fraction), pool, samples)
    return samples


def jitter_boxes(
    boxes: NDArray[np.float32], size: NDArray[np.int64], seed: int, copies: int, scale: float
) -> NDArray[np.float32]:
    """Perturb each box `copies` times, and clip the results to its image.

    The centre moves by up to `scale` of the size, and the log of each side changes by as much.
    boxes: (M, 4). size: (2,), the image's width and height. Returns (M * copies, 4).
    """
    jittered = np.empty((len(boxes), copies, 4), np.float32)
    _jitter(boxes, size, u64(seed), scale, jittered)
    return jittered.reshape(-1, 4)


@scalar
def _uniform(seed: int, draw: int) -> float:
    """Draw number `draw` of SplitMix64, in [0, 1)."""
    bits = seed + u64(draw + 1) * u64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> u64(27)) * u64(0x94D049BB133111EB)
    return f64((bits ^ bits >> u64(31)) >> u64(11)) / 9007199254740992.0


@scalar
def _draw(
    matches: NDArray, start: int, stop: int, sign: int, wanted: int, seed: int, first_draw: int,
    pool: NDArray, samples: NDArray,
) -> int:  # fmt: skip
    """Mark up to `wanted` candidates of one kind, without replacement, and return how many."""
    available = 0
    for index in range(start, stop):
        pool[u64(available)] = index - start
        match = matches[u64(index)]
        available += int(match >= 0 if sign == POSITIVE else match == -1)
    wanted = min(wanted, available)
    for draw in range(wanted):
        chosen = draw + i64(_uniform(seed, first_draw + draw) * (available - draw))
        samples[start + pool[chosen]] = sign
        pool[chosen] = pool[draw]
    return wanted


@scalar
def sample_image(
    matches: NDArray, start: int, stop: int, seed: int, count: int, positives: int, pool: NDArray,
    samples: NDArray,
) -> None:  # fmt: skip
    """Draw from candidates start..stop. pool: int32, with room for one more than those."""
    drawn = _draw(matches, start, stop, POSITIVE, positives, seed, 0, pool, samples)
    _draw(matches, start, stop, NEGATIVE, count - drawn, seed, drawn, pool, samples)


@kernel
def _sample(
    matches: NDArray, offsets: NDArray, seeds: NDArray, count: int, positives: int, pool: NDArray,
    samples: NDArray,
) -> None:  # fmt: skip
    for image in range(len(seeds)):
        start, stop = offsets[image], offsets[image + 1]
        sample_image(matches, start, stop, seeds[image], count, positives, pool, samples)


@kernel
def _jitter(boxes: NDArray, limits: NDArray, seed: int, scale: float, jittered: NDArray) -> None:
    draw = 0
    for index in range(len(boxes)):
        for copy in range(jittered.shape[1]):
            for axis in range(2):
                size = f64(boxes[index, axis + 2]) - boxes[index, axis]
                centre = boxes[index, axis] + (0.5 + scale * (2 * _uniform(seed, draw) - 1)) * size
                half = 0.5 * size * np.exp(scale * (2 * _uniform(seed, draw + 1) - 1))
                jittered[index, copy, axis] = min(max(centre - half, 0), limits[axis])
                jittered[index, copy, axis + 2] = min(max(centre + half, 0), limits[axis])
                draw += 2
