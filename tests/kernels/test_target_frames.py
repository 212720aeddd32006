import numpy as np
import pytest
import zstandard

from workflow.kernels.codecs.zstd_frames import LARGEST_CHUNK, encode_targets


def patterns(random, shape):
    """Targets with no matches, with those of each kind alone, and with every mixture."""
    yield random.integers(0, 256, shape)
    yield np.zeros(shape)
    yield np.broadcast_to(np.arange(shape[2]), shape)
    yield np.broadcast_to(np.arange(shape[1])[:, None], shape)
    for share in (0.01, 0.1, 0.3, 0.5):
        marks = random.random(shape) < share
        yield marks
        yield marks.cumsum(axis=1)
        yield marks.cumsum(axis=2)
        yield marks.cumsum(axis=1) + (random.random(shape) < share).cumsum(axis=2) // 2


@pytest.mark.parametrize(
    ("size", "length"),
    [
        ((28, 28), 41),
        ((1, 1), 1),
        ((1, 1), 700),
        ((1, 40), 1),
        ((70, 1), 3),
        ((3, 5), 2),
        ((8, 32), 2),
        ((7, 33), 5),
        ((LARGEST_CHUNK // 1024, 1024), 1),
    ],
)
def test_the_library_decodes_target_frames(size, length):
    random = np.random.default_rng(0)
    for count in (0, length, 2 * length + 1):
        for values in patterns(random, (count, *size)):
            targets = values.astype(np.uint8, order="C")
            padded = np.pad(targets, [(0, -count % length), (0, 0), (0, 0)])
            chunks = [chunk.tobytes() for chunk in padded.reshape(-1, length, *size)]
            frames = encode_targets(targets, length)
            assert list(map(zstandard.decompress, frames)) == chunks
            assert all(len(frame) < length * np.prod(size) + 40 for frame in frames)


def test_discs_take_no_more_room_than_with_the_library():
    x, y, radius = np.random.default_rng(0).uniform(8, 20, (3, 41, 1, 1))
    distance = np.hypot(np.arange(28) - x, np.arange(28)[:, None] - y)
    targets = (255 * (radius - distance).clip(0, 1)).astype(np.uint8)
    [frame] = encode_targets(targets, len(targets))
    assert len(frame) < 1.05 * len(zstandard.compress(targets.data, -1))
