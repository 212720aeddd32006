"""Array operators for Mask R-CNN and SSD, on NumPy arrays, CuPy arrays and torch tensors.

They keep MXNet's names and arguments where it has the operator. See docs/operators.md.
"""

from workflow.gpu.faults import synchronize
from workflow.ops.anchors import fpn_anchors, ssd300_priors, ssd_priors
from workflow.ops.boxes import box_decode, box_encode, box_iou
from workflow.ops.mask_runs import MaskRuns
from workflow.ops.matching import balanced_sample, bipartite_matching, box_encoder, match, ssd_match
from workflow.ops.rendering import render_instance, render_objects, render_semantic
from workflow.ops.targets import mask_targets, mrcnn_mask_target

__all__ = [
    "MaskRuns",
    "balanced_sample",
    "bipartite_matching",
    "box_decode",
    "box_encode",
    "box_encoder",
    "box_iou",
    "fpn_anchors",
    "mask_targets",
    "match",
    "mrcnn_mask_target",
    "render_instance",
    "render_objects",
    "render_semantic",
    "ssd300_priors",
    "ssd_match",
    "ssd_priors",
    "synchronize",
]
