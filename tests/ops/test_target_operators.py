import re

import numpy as np
import pytest
from documents import random_document
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden, roi_align

from workflow import InputError, ops

INPUTS = golden("inputs")
ROIS, MASKS, MATCHES, CLASSES = (
    INPUTS[key] for key in ("rois", "gt_masks", "matches", "cls_targets")
)
SHAPE = {"num_rois": 12, "num_classes": 4, "mask_size": (7, 11)}


@pytest.mark.parametrize("peer", ["mxnet_roialign", "torchvision_roialign"])
def test_golden_targets(peer):
    cases = {key: array for key, array in golden(peer).items() if "/" in key}
    assert len(cases) >= 12
    for key, expected in cases.items():
        suffix = "_degenerate" if key.startswith("degenerate") else ""
        height, width, aligned, ratio = map(int, re.findall(r"-?\d+", key))
        targets = ops.mask_targets(
            INPUTS[f"rois{suffix}"], MASKS, INPUTS[f"matches{suffix}"],
            mask_size=(height, width), sample_ratio=ratio, aligned=aligned,
        )  # fmt: skip
        assert_allclose(targets, expected, atol=1e-5, err_msg=key)


def test_golden_projection_and_gluoncv():
    expected = golden("torchvision_roialign")["project_masks_on_boxes"]
    assert_allclose(ops.mask_targets(ROIS, MASKS, MATCHES, sample_ratio=-1), expected, atol=1e-5)
    # GluonCV reads mask 0 for a negative match, and its classes start at 1.
    expected = golden("gluoncv_mask_target")
    matches = INPUTS["matches_neg"].clip(0)
    targets, weights = ops.mrcnn_mask_target(ROIS, MASKS, matches, CLASSES - 1, **SHAPE)
    assert_allclose(targets, expected["mask_targets"], atol=1e-5)
    assert_array_equal(weights, expected["mask_masks"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_mxnet_unit_test(dtype):
    targets, weights = ops.mrcnn_mask_target(
        np.float32([[[2.3, 4.3, 2.2, 3.3], [3.5, 5.5, 0.9, 2.4]]]),
        np.arange(4096, dtype=dtype).reshape(1, 4, 32, 32),
        np.float32([[2, 0]]),
        np.float32([[2, 1]]),
        num_rois=2,
        num_classes=4,
        mask_size=(3, 3),
    )
    assert targets.dtype == weights.dtype == (np.float32 if dtype == np.int32 else dtype)
    slope = np.arange(3) / 3 + np.arange(3)[:, None] * 32 / 3
    expected = np.reshape([2193.4, 185], (1, 2, 1, 1, 1)) + slope
    assert_allclose(targets, np.broadcast_to(expected, (1, 2, 4, 3, 3)), rtol=1e-6)
    assert_allclose(targets[:, :, 0], golden("mxnet_roialign")["upstream_unit_test"], rtol=1e-6)
    assert weights.mean(axis=(3, 4)).tolist() == [[[0, 0, 1, 0], [0, 1, 0, 0]]]


def test_the_class_axis_is_a_read_only_view_unless_copied():
    views = ops.mrcnn_mask_target(ROIS, MASKS.astype(np.float16), MATCHES, CLASSES, **SHAPE)
    copies = ops.mrcnn_mask_target(ROIS, MASKS, MATCHES, CLASSES, **SHAPE, copy=True)
    for view, copy in zip(views, copies, strict=True):
        assert view.dtype == np.float16 and not view.flags.writeable
        assert copy.flags.writeable and copy.flags.c_contiguous
        assert_allclose(view, copy, atol=1e-3)
    assert views[0].strides[2] == 0


def test_memory_orders_and_leading_axes():
    expected = ops.mask_targets(ROIS, MASKS, MATCHES)
    for masks in (np.asfortranarray(MASKS), MASKS[..., ::-1].copy()[..., ::-1], MASKS > 0):
        assert_array_equal(ops.mask_targets(np.asfortranarray(ROIS), masks, MATCHES), expected)
    assert_array_equal(ops.mask_targets(ROIS[1].tolist(), MASKS[1], MATCHES[1]), expected[1])
    assert_array_equal(ops.mask_targets(ROIS[None], MASKS[None], MATCHES[None]), expected[None])


@pytest.mark.parametrize("seed", range(6))
def test_bitmaps_and_stored_masks_follow_the_formula(build, seed):
    random = np.random.default_rng(seed)
    size, ratio = random.integers(1, 40, 2).tolist(), [2, -1, 1, 3, 0, 2][seed]
    options = {"mask_size": size, "sample_ratio": ratio, "aligned": seed > 2}
    for sample in build(random_document(seed, images=12)):
        rois = np.float32(random.uniform(-0.5, 1.5, (9, 4)) * ([sample.width, sample.height] * 2))
        matches = random.integers(-2, len(sample.masks), 9)
        targets = ops.mask_targets(rois, sample.masks, matches, **options)
        assert_allclose(sample.mask_targets(rois, matches, **options), targets, atol=1e-6)
        assert not targets[matches < 0].any()
        for index in np.flatnonzero(matches >= 0):
            expected = roi_align(sample.masks[matches[index]], rois[index], size, ratio, seed > 2)
            assert_allclose(targets[index], expected, atol=1e-4)


def test_empty_input():
    assert ops.mask_targets([], MASKS[0], []).shape == (0, 28, 28)
    assert not ops.mask_targets(ROIS[0], np.zeros((0, 5, 5)), [-1] * 12).any()
    assert ops.mask_targets(ROIS[:0], MASKS[:0], MATCHES[:0]).shape == (0, 12, 28, 28)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"matches": MATCHES + 1}, r"matches\[0, 0\] is 3.*under 3"),
        ({"matches": MATCHES[0]}, "matches has the shape"),
        ({"gt_masks": MASKS[0]}, "same leading axes"),
        ({"gt_masks": MASKS[..., :0]}, "gt_masks must have"),
        ({"rois": ROIS * np.nan}, r"rois\[0, 0, 0\] is nan"),
        ({"rois": ROIS * 1e9}, "within ±1e"),
        ({"cls_targets": CLASSES + 0.5}, "whole numbers"),
        ({"num_rois": 5}, "num_rois is 5"),
        ({"mask_size": (7, 0)}, "mask_size must"),
    ],
)
def test_mistakes(change, message):
    arguments = {"rois": ROIS, "gt_masks": MASKS, "matches": MATCHES, "cls_targets": CLASSES}
    with pytest.raises(InputError, match=message):
        ops.mrcnn_mask_target(**arguments | SHAPE | change)


def test_a_sample_refuses_a_match_past_its_objects(build):
    sample = build(random_document(0, images=1))[0]
    with pytest.raises(InputError, match="the number of objects"):
        sample.mask_targets([[0, 0, 1, 1]], [len(sample.boxes)])
