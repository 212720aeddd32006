import numpy as np
import oracles
import pytest
from documents import random_boxes
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden

from workflow import InputError, ops

INPUTS, MXNET, TORCHVISION = map(golden, ["inputs", "mxnet_boxes", "torchvision_boxes"])
ENCODED = [INPUTS[f"enc_{name}"] for name in ("samples", "matches", "anchors", "refs")]
STDS = (0.1, 0.15, 0.2, 0.25)


@pytest.mark.parametrize(
    ("name", "means", "stds"),
    [
        ("unit", np.zeros(4), np.ones(4)),
        ("rcnn", [0] * 4, [0.1, 0.1, 0.2, 0.2]),
        ("means", (0.01, -0.02, 0.03, -0.04), STDS),
    ],
)
def test_golden_encode(name, means, stds):
    targets, masks = ops.box_encode(*ENCODED, means, stds)
    assert targets.dtype == masks.dtype == np.float32
    assert_allclose(targets, MXNET[f"encode/{name}/targets"], rtol=1e-5, atol=2e-5)
    assert_array_equal(masks, MXNET[f"encode/{name}/masks"])


@pytest.mark.parametrize("format", ["corner", "center"])
@pytest.mark.parametrize("clip", [-1, 0, 0.5, 4.135])
def test_golden_decode(format, clip):
    boxes = ops.box_decode(INPUTS["dec_data"], INPUTS[f"dec_anchors_{format}"], *STDS, clip, format)
    assert_allclose(boxes, MXNET[f"decode/{format}/clip{clip}"], rtol=1e-5, atol=1e-4)


def test_golden_defaults_and_torchvision_coder():
    boxes = ops.box_decode(INPUTS["dec_data"].clip(-2, 2), INPUTS["dec_anchors_center"])
    assert_allclose(boxes, MXNET["decode/defaults"], rtol=1e-5, atol=1e-4)
    targets, _ = ops.box_encode(np.ones(40), *(array[0] for array in ENCODED[1:]))
    assert_allclose(targets, TORCHVISION["coder/encode"], rtol=1e-5, atol=2e-5)
    data, anchors = INPUTS["dec_data"][0], INPUTS["dec_anchors_corner"][0]
    boxes = ops.box_decode(data, anchors, 0.1, 0.1, 0.2, 0.2, np.log(1000 / 16), "corner")
    assert_allclose(boxes, TORCHVISION["coder/decode"], rtol=1e-5, atol=1e-4)


def test_golden_iou():
    assert_allclose(
        ops.box_iou(INPUTS["iou_lhs"], INPUTS["iou_rhs"]), MXNET["iou/corner"], atol=1e-6
    )
    centred = ops.box_iou(INPUTS["iou_lhs_center"], INPUTS["iou_rhs_center"], format="center")
    assert_allclose(centred, MXNET["iou/center"], atol=1e-6)
    for name in ("match_gt", "match_gt_far"):
        ious = ops.box_iou(INPUTS[name], INPUTS["match_proposals"])
        assert_array_equal(ious, TORCHVISION[f"{name}/iou"])


@pytest.mark.parametrize("seed", range(10))
def test_decode_undoes_encode(seed):
    random = np.random.default_rng(seed)
    batch = tuple(random.integers(1, 4, seed % 3))
    anchors = random_boxes(random, *batch * (seed % 2), 50)
    refs = random_boxes(random, *batch, 6)
    matches = random.integers(0, 6, (*batch, 50))
    means, stds = random.normal(size=4), random.uniform(0.05, 2, 4)
    targets, masks = ops.box_encode(np.ones(matches.shape), matches, anchors, refs, means, stds)
    decoded = ops.box_decode(targets + means / stds, anchors, *stds, format="corner")
    assert masks.all()
    assert_allclose(decoded, np.take_along_axis(refs, matches[..., None], -2), atol=1e-3)


def test_iou_takes_all_pairs_of_leading_axes():
    random = np.random.default_rng(0)
    one, other = random_boxes(random, 2, 3), random_boxes(random, 4, 1, 5).astype(float)
    expected = oracles.iou(one.reshape(-1, 4).astype(float), other.reshape(-1, 4))
    assert_allclose(ops.box_iou(np.asfortranarray(one), other), expected.reshape(2, 3, 4, 1, 5))
    assert ops.box_iou([0, 0, 2, 2], [1, 0, 2, 2]) == 0.5


def test_empty_input():
    nothing, some = np.zeros((0, 4)), np.ones((3, 4))
    assert ops.box_iou(nothing, some).shape == (0, 3)
    assert ops.box_decode(nothing, nothing).shape == (0, 4)
    assert ops.box_encode([], [], nothing, some)[0].shape == (0, 4)
    targets, masks = ops.box_encode([1, 0, -1], [-1, 0, -2], some, nothing)
    assert not targets.any() and not masks.any()


def test_valid_input_gives_finite_results():
    flat = np.float32(
        [[1, 1, 1, 1], [5, 5, 2, 2], [0, 0, 1e-44, 1e-44], [-1e18, -1e18, 1e18, 1e18]]
    )
    assert_array_equal(ops.box_iou(flat, flat), np.diag([0, 0, 0, 1]))
    assert np.isfinite(ops.box_decode(np.full((4, 4), 1e9, np.float32), flat)).all()
    assert np.isfinite(ops.box_encode([1, 1], [0, 0], flat[2:], np.float32([[5, 5, 9, 9]]))).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"matches": [0, 1]}, r"matches\[1\] is 1.*under 1"),
        ({"matches": [0, 0.5]}, r"matches\[1\] is 0.5"),
        ({"matches": [0, np.nan]}, r"matches\[1\] is nan"),
        ({"anchors": [[0, 0, 1, 1], [2, 0, 2, 1]]}, r"samples\[1\] is positive.*degenerate"),
        ({"refs": [[0, 0, np.inf, 1]]}, "degenerate"),
        ({"samples": [1]}, r"samples has the shape \(1,\)"),
        ({"refs": [0, 0, 1, 1]}, "refs must have the shape"),
        ({"anchors": np.ones((3, 2, 4))}, "anchors has the shape"),
        ({"stds": [1, 1, 0, 1]}, "four positive"),
        ({"means": [0, 0, np.nan, 0]}, "four finite"),
        ({"samples": ["a", "b"]}, "must hold numbers"),
    ],
)
def test_encode_mistakes(change, message):
    box = [0, 0, 1, 1]
    arguments = {"samples": [1, 1], "matches": [0, 0], "anchors": [box, box], "refs": [box]}
    with pytest.raises(InputError, match=f"box_encode: .*{message}"):
        ops.box_encode(**arguments | change)


def test_other_mistakes():
    with pytest.raises(InputError, match=r"rhs\[0, 2\] is nan"):
        ops.box_iou([[0, 0, 1, 1]], [[0, 0, np.nan, 1]])
    with pytest.raises(InputError, match="corner, center"):
        ops.box_decode(np.ones((1, 4)), np.ones((1, 4)), format="xywh")
    with pytest.raises(InputError, match="anchors has the shape"):
        ops.box_decode(np.ones((2, 3, 4)), np.ones((1, 2, 4)))
