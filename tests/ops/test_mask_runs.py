import pickle

import numpy as np
import pytest
from documents import random_boxes, random_document
from numpy.testing import assert_allclose, assert_array_equal

from workflow import InputError, ops
from workflow.training import transformable


@pytest.fixture
def samples(build):
    return list(build(random_document(4, images=8, sides=(3, 17, 50, 90))))


def padded_masks(samples, size):
    masks = np.zeros((len(samples), max(len(s.boxes) for s in samples), *size), bool)
    for own, sample in zip(masks, samples, strict=True):
        own[: len(sample.boxes), : sample.height, : sample.width] = sample.masks
    return masks


@pytest.mark.parametrize("options", [{}, {"sample_ratio": 0, "aligned": True, "mask_size": (5, 9)}])
@pytest.mark.parametrize("size", [None, (96, 128)])
def test_runs_stand_for_the_padded_masks(samples, size, options):
    samples[1] = transformable(samples[1]).mirror()
    samples[1].masks[0, :2] ^= True
    runs, masks = ops.MaskRuns.of(samples, size), padded_masks(samples, size or (90, 90))
    random = np.random.default_rng(0)
    rois = random_boxes(random, len(samples), 60, extent=60) - 10
    matches = random.integers(-2, masks.shape[1], rois.shape[:-1])
    expected = ops.mask_targets(rois, masks, matches, **options)
    assert runs.shape == masks.shape and expected.any(axis=(1, 2, 3)).sum() > 4
    targets = ops.mask_targets(rois, pickle.loads(pickle.dumps(runs)), matches, **options)
    assert_allclose(targets, expected, atol=1e-5, strict=True)
    dense = {"num_rois": 60, "num_classes": 2, "mask_size": 28} | options
    assert_array_equal(
        ops.mrcnn_mask_target(rois, runs, matches, matches, **dense)[0][:, :, 1], targets
    )


def test_what_does_not_fit_the_runs_is_refused(samples):
    runs, rois = ops.MaskRuns.of(samples[:2]), np.ones((2, 1, 4))
    with pytest.raises(InputError, match=rf"matches\[1, 0\] .* under {runs.shape[1]}"):
        ops.mask_targets(rois, runs, [[0], [runs.shape[1]]])
    with pytest.raises(InputError, match="the same leading axes"):
        ops.mask_targets(rois[0], runs, [0])
    for arguments in ([[]], [samples[0]], [[samples[0].masks]], [samples, 90]):
        with pytest.raises(InputError, match="a list of one or more samples"):
            ops.MaskRuns.of(*arguments)
    for width in (89, 90.5):
        with pytest.raises(InputError, match="the width must be a whole number, at least 90"):
            ops.MaskRuns.of(samples, (90, width))
