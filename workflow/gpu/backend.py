"""`Backend`'s kernels, implemented on a GPU."""

from workflow.gpu import boxes, checks, frames, matching, painted_masks, rasterising, targets
from workflow.gpu.device import Device

COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")  # A fused multiply-add would move pixels.


class Gpu(Device):
    rasterise_polygons = rasterising.rasterise_polygons
    mask_frames = frames.mask_frames
    chunk_frames = frames.chunk_frames
    match_boxes = matching.match_boxes
    ignore_false_background = matching.ignore_false_background
    match_batch = matching.match_batch
    matched_boxes = boxes.matched_boxes
    box_ious = matching.box_ious
    pair_by_keys = matching.pair_by_keys
    one_hot = boxes.one_hot
    sample_matches = matching.sample_matches
    encode_boxes = boxes.encode_boxes
    decode_boxes = boxes.decode_boxes
    span_targets = targets.span_targets
    batch_targets = targets.batch_targets
    bitmap_targets = targets.bitmap_targets
    object_masks = painted_masks.object_masks
    index_maps = painted_masks.index_maps
    flag_outside = checks.flag_outside
    flag_not_whole = checks.flag_not_whole
