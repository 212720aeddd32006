"""These run where torch is installed; the package does not need it."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden

from workflow import InputError, ops

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
INPUTS = golden("inputs")
SHAPE = {"num_rois": 12, "num_classes": 4, "mask_size": 7}


@pytest.mark.parametrize(
    ("operator", "names", "options"),
    [
        (ops.mrcnn_mask_target, "rois gt_masks matches cls_targets", SHAPE),
        (ops.mask_targets, "rois gt_masks matches", {}),
        (ops.box_encode, "enc_samples enc_matches enc_anchors enc_refs", {}),
        (ops.box_decode, "dec_data dec_anchors_center", {}),
        (ops.box_iou, "iou_lhs iou_rhs", {}),
        (ops.bipartite_matching, "bip_scores", {"threshold": 0.1}),
        (ops.match, "match_gt match_proposals", {}),
        (ops.ssd_match, "match_gt match_proposals", {}),
        (ops.box_encoder, "ssd_boxes1 ssd_labels1 ssd_anchors", {"offset": True}),
        (ops.balanced_sample, "matches_neg", {"num_samples": 4, "seed": 0}),
    ],
)
def test_tensors_in_tensors_out(operator, names, options):
    arrays = [INPUTS[name] for name in names.split()]
    tensors = [
        torch.tensor(np.asfortranarray(a), requires_grad=a.dtype.kind == "f") for a in arrays
    ]
    results, expected = operator(*tensors, **options), operator(*arrays, **options)
    if not isinstance(results, tuple):
        results, expected = [results], [expected]
    for tensor, array in zip(results, expected, strict=True):
        assert isinstance(tensor, torch.Tensor)
        assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_float_masks_keep_their_dtype(dtype):
    masks = torch.tensor(INPUTS["gt_masks"]).to(dtype)
    targets = ops.mask_targets(INPUTS["rois"], masks, INPUTS["matches"])
    assert targets.dtype == dtype
    expected = ops.mask_targets(INPUTS["rois"], INPUTS["gt_masks"], INPUTS["matches"])
    assert_allclose(targets.float().numpy(), expected, atol=5e-3)


def test_masks_are_not_copied():
    masks = torch.ones(2000, 2000, 3, dtype=torch.bool).permute(2, 0, 1)
    ops.mask_targets([[0, 0, 50, 50]], masks, [1])
    tracemalloc.start()
    assert ops.mask_targets([[0, 0, 50, 50]], masks, [1]).min() == pytest.approx(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_another_device_is_refused():
    with pytest.raises(InputError, match="Move it to the CPU"):
        ops.box_iou(torch.ones(1, 4, device="meta"), torch.ones(1, 4))
