import numpy as np
import oracles
import pytest
from documents import random_boxes
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden

from workflow import InputError, ops

INPUTS, MXNET, TORCHVISION = map(golden, ["inputs", "mxnet_boxes", "torchvision_boxes"])
PROPOSALS = INPUTS["match_proposals"]


@pytest.mark.parametrize("boxes", ["match_gt", "match_gt_far"])
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("roi", (0.5, 0.5, False)),
        ("rpn", (0.3, 0.7, True)),
        ("rpn_strict", (0.3, 0.7, False)),
        ("retina", (0.4, 0.5, True)),
        ("ssd", None),
    ],
)
def test_golden_matches(boxes, name, rule):
    if rule:
        matches = ops.match(INPUTS[boxes], PROPOSALS, *rule)
    else:
        matches = ops.ssd_match(INPUTS[boxes], PROPOSALS, method="torchvision")
    assert matches.dtype == np.int64
    # The extra box overlaps nothing, so it must change nothing. In torchvision it can.
    assert_array_equal(matches, TORCHVISION[f"match_gt/{name}"])
    if rule and not rule[2]:
        assert_array_equal(matches, TORCHVISION[f"{boxes}/{name}"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(12))
def test_random_matches(seed, dtype):
    random = np.random.default_rng(seed)
    count = random.choice([1, 5, 256, 257, 1500])
    boxes = random_boxes(random, 3, random.integers(30), extent=12, whole=seed % 2).astype(dtype)
    candidates = random_boxes(random, 3, count, extent=12, whole=seed % 2).astype(dtype)
    for given in (candidates, candidates[0], np.asfortranarray(candidates)):
        pairs = list(zip(boxes, np.broadcast_to(given, candidates.shape), strict=True))
        for low_quality in (False, True):
            expected = [oracles.match(*pair, 0.3, 0.7, low_quality) for pair in pairs]
            assert_array_equal(ops.match(boxes, given, 0.3, 0.7, low_quality), expected)
        expected = [oracles.caffe_match(*pair) for pair in pairs]
        assert_array_equal(ops.ssd_match(boxes, given), expected)


def test_empty_matches_and_mistakes():
    assert ops.match([], PROPOSALS, 0.3, 0.7, True).tolist() == [-1] * len(PROPOSALS)
    assert ops.match(PROPOSALS, []).shape == (0,)
    assert ops.match(np.zeros((0, 2, 4)), PROPOSALS).shape == (0, len(PROPOSALS))
    with pytest.raises(InputError, match="thresholds"):
        ops.match(PROPOSALS, PROPOSALS, 0.7, 0.3)
    with pytest.raises(InputError, match="leading axes"):
        ops.match(np.ones((2, 1, 4)), np.ones((3, 1, 4)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {}),
        ("criteria03", {"criteria": 0.3}),
        ("offset", {"offset": True, "scale": 300, "stds": (0.1, 0.1, 0.2, 0.2)}),
        (
            "offset_means",
            {"offset": True, "stds": (0.1, 0.1, 0.2, 0.2), "means": (0.01, -0.02, 0.03, -0.04)},
        ),
    ],
)
def test_golden_box_encoder(name, options):
    expected = golden("dali_box_encoder")
    boxes, labels = np.zeros((4, 12, 4), np.float32), np.zeros((4, 12), int)
    for image in range(4):
        own_boxes, own_labels = INPUTS[f"ssd_boxes{image}"], INPUTS[f"ssd_labels{image}"]
        boxes[image, : len(own_boxes)], labels[image, : len(own_labels)] = own_boxes, own_labels
        encoded, matched = ops.box_encoder(own_boxes, own_labels, INPUTS["ssd_anchors"], **options)
        assert_allclose(encoded, expected[f"{name}/boxes"][image], atol=2e-5)
        assert_array_equal(matched, expected[f"{name}/labels"][image])
    encoded, matched = ops.box_encoder(boxes, labels, INPUTS["ssd_anchors"], **options)
    assert_allclose(encoded, expected[f"{name}/boxes"], atol=2e-5)
    assert_array_equal(matched, expected[f"{name}/labels"])


@pytest.mark.parametrize("scores", ["bip_scores", "bip_scores_ties"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("desc_1em12", {"threshold": 1e-12}),
        ("desc_075", {"threshold": 0.75}),
        ("asc_025", {"threshold": 0.25, "is_ascend": True}),
        ("topk2", {"threshold": 1e-12, "topk": 3}),  # MXNet's 2 allows three.
    ],
)
def test_golden_bipartite_matching(scores, name, options):
    rows, columns = ops.bipartite_matching(INPUTS[scores], **options)
    assert rows.dtype == columns.dtype == np.int64
    assert_array_equal(rows, MXNET[f"{scores}/{name}/rows"])
    assert_array_equal(columns, MXNET[f"{scores}/{name}/cols"])


def test_bipartite_edges():
    rows, _ = ops.bipartite_matching(INPUTS["bip_scores"], threshold=1e-12, topk=2)
    assert (rows >= 0).sum(axis=1).tolist() == [2, 2, 2]
    rows, columns = ops.bipartite_matching(np.zeros((3, 0)), threshold=0)
    assert (rows.tolist(), columns.tolist()) == ([-1] * 3, [])
    with pytest.raises(InputError, match="is nan"):
        ops.bipartite_matching([[np.nan]], threshold=0)


@pytest.mark.parametrize(
    ("available", "drawn"),
    [((50, 90), (8, 24)), ((3, 90), (3, 29)), ((50, 5), (8, 5)), ((0, 0), (0, 0))],
)
def test_sample_counts(available, drawn):
    matches = np.random.default_rng(0).permutation(
        [4] * available[0] + [-1] * available[1] + [-2] * 9
    )
    samples = ops.balanced_sample(matches, 32, 0.25, seed=1)
    assert ((samples == 1).sum(), (samples == -1).sum()) == drawn
    assert (matches[samples == 1] == 4).all() and (matches[samples == -1] == -1).all()


def test_samples_are_seeded_and_uniform():
    matches = np.tile([0] * 10 + [-1] * 20, (4000, 1))
    samples = ops.balanced_sample(matches, 8, 0.5, seed=(3, 7))
    assert_array_equal(samples, ops.balanced_sample(matches, 8, 0.5, seed=(3, 7)))
    assert (samples != ops.balanced_sample(matches, 8, 0.5, seed=(3, 8))).any()
    assert_allclose(samples.mean(axis=0), [0.4] * 10 + [-0.2] * 20, atol=0.03)


def test_a_seed_counts_by_its_value():
    matches = np.full(200, -1)
    due = ops.balanced_sample(matches, 8, seed=(1, 2))
    for seed in [(1, np.int64(2)), [1, 2], np.array([1, 2]), (np.array(1), 2)]:
        assert_array_equal(ops.balanced_sample(matches, 8, seed=seed), due)
    for seed in [None, (1, np.random.default_rng(0))]:
        with pytest.raises(InputError, match="seed must be a number"):
            ops.balanced_sample(matches, 8, seed=seed)


@pytest.mark.parametrize("value", [None, np.nan, "1"])
def test_options_that_are_not_numbers(value):
    boxes = np.float32([[0, 0, 1, 1]])
    for name, call in {
        "clip": lambda: ops.box_decode(boxes, boxes, clip=value),
        "criteria": lambda: ops.box_encoder(boxes, [1], boxes, value),
        "positive_fraction": lambda: ops.balanced_sample([0], 1, value, seed=0),
    }.items():
        with pytest.raises(InputError, match=f"{name} must be a number"):
            call()
