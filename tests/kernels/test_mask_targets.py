import re

import numpy as np
import pytest
from documents import compressed_rle, document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden, roi_align, scenes

from workflow import StoreError
from workflow.kernels.masks.rle import spans_from_text
from workflow.kernels.masks.roi_align import span_targets

INPUTS = golden("inputs")
PEER_CASES = [
    (peer, key)
    for peer in ("mxnet_roialign", "torchvision_roialign")
    for key in golden(peer)
    if "/" in key
]


@pytest.mark.parametrize(("peer", "key"), PEER_CASES)
def test_golden_targets(build, peer, key):
    kind, *numbers = re.fullmatch(r"(\w+)/(\d+)x(\d+)/aligned(\d)/ratio(-?\d)", key).groups()
    height, width, aligned, ratio = map(int, numbers)
    settings = {"mask_size": [height, width], "aligned": bool(aligned), "sample_ratio": ratio}
    suffix = "_degenerate" if kind == "degenerate" else ""
    rois, matches = INPUTS[f"rois{suffix}"], INPUTS[f"matches{suffix}"]
    masks, expected = INPUTS["gt_masks"], golden(peer)[key]

    # Live, from the stored masks; and stored, with each RoI as an object's own box.
    whole = [[{"segmentation": compressed_rle(mask)} for mask in image] for image in masks]
    boxed = [
        [
            whole[image][match] | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for (x1, y1, x2, y2), match in zip(rois[image].tolist(), matches[image], strict=True)
        ]
        for image in range(2)
    ]
    source = document(*[(masks.shape[2:], entries) for entries in whole + boxed])
    dataset = build(source, {"targets": settings | {"dtype": "float32"}})
    for image in range(2):
        live = dataset[image].mask_targets(rois[image], matches[image])
        assert_allclose(live, expected[image], atol=1e-5)
        if kind == "rois":
            assert_allclose(dataset[2 + image].rois.mask_targets, expected[image], atol=1e-5)


@pytest.mark.parametrize(
    ("size", "ratio", "aligned"),
    [((28, 28), 2, False), ((5, 40), 3, True), ((70, 1), -1, True), ((3, 4), 0, False)],
)
def test_random_targets_follow_the_formula(build, size, ratio, aligned):
    source = random_document(7)
    settings = {"mask_size": size, "sample_ratio": ratio, "aligned": aligned, "dtype": "float32"}
    dataset = build(source, {"targets": settings})
    for sample, (_, entries, masks) in zip(dataset, scenes(source), strict=True):
        rois = sample.rois
        wanted = [index for index, entry in enumerate(entries) if not entry["iscrowd"]]
        assert rois.matches.tolist() == wanted
        assert_array_equal(rois.boxes, sample.boxes[wanted])
        assert_array_equal(rois.labels, sample.labels[wanted])
        assert_array_equal(rois.box_targets, np.zeros((len(wanted), 4)))
        assert rois.mask_targets.shape == (len(wanted), *size)
        for target, box, match in zip(rois.mask_targets, rois.boxes, wanted, strict=True):
            assert_allclose(target, roi_align(masks[match], box, size, ratio, aligned), atol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (15, 17), (16, 16), (17, 2), (32, 33), (33, 48), (65, 7)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_no_target_spills_onto_its_neighbours(size, dtype):
    mask = np.random.default_rng(0).random((30, 40)) < 0.5
    text = np.frombuffer(compressed_rle(mask)["counts"].encode(), np.uint8).copy()
    spans = spans_from_text(text, np.array([0, len(text)]), 30, 40)
    boxes = np.array([[0, 0, 40, 30], [1, 2, 3, 4], [5.5, -3, 44, 9.25], [3, 4, 9, 8]], np.float32)
    matches = np.array([0, -1, 0, 0])
    targets = span_targets(
        spans, np.array([30]), np.array([40]), boxes, matches, mask_size=size, sample_ratio=2,
        aligned=True, dtype=dtype,
    )  # fmt: skip
    for target, box, match in zip(targets, boxes, matches, strict=True):
        expected = roi_align(mask, box, size, 2, True) * (match >= 0)
        assert_allclose(target / (255 if dtype == "uint8" else 1), expected, atol=0.002)


def test_stored_dtypes(build):
    source = random_document(8, images=15)
    exact, soft, hard = (
        np.concatenate([s.rois.mask_targets for s in build(source, {"targets.dtype": dtype})])
        for dtype in ("float32", "uint8", "bool")
    )
    assert exact.dtype == soft.dtype == hard.dtype == np.float32
    assert (exact.min(), exact.max()) == (0, 1)
    assert np.abs(soft - exact).max() <= 0.5 / 255 + 1e-6
    assert_allclose(soft * 255, np.round(soft * 255), atol=1e-4)
    clear = (np.abs(exact - 0.5) > 2e-6) | (exact == 0.5)
    assert_array_equal(hard[clear], exact[clear] >= 0.5)


def test_box_targets_use_the_means_and_stds(build):
    settings = {"box_means": [0.1, 0.2, 0.3, 0.4], "box_stds": [1, 2, 3, 8]}
    rois = build(document(((9, 7), [rectangle(1, 1, 4, 5)])), {"targets": settings})[0].rois
    assert_allclose(rois.box_targets, [[-0.1, -0.1, -0.1, -0.05]])


def test_rois_can_be_left_out(build):
    dataset = build(document(((9, 7), [rectangle(1, 1, 4, 5)])), {"targets.rois": "none"})
    assert dataset.summary.rois == 0
    assert dataset[0].mask_targets([[2, 2, 3, 4]], [0]).min() == pytest.approx(1)
    with pytest.raises(StoreError, match=r"targets\.rois"):
        _ = dataset[0].rois
