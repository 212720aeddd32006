"""`Backend`'s kernels, implemented on a GPU."""

from workflow.gpu import boxes, checks, frames, matching, rasterising, targets
from workflow.gpu.device import Device

COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")  # A fused multiply-add would move pixels.


class Gpu(Device):
    rasterise_polygons = rasterising.rasterise_polygons
    rasterise_runs = rasterising.rasterise_runs
    mask_frames = frames.mask_frames
    chunk_frames = frames.chunk_frames
    match_boxes = matching.match_boxes
    ignore_false_background = matching.ignore_false_background
    fill_ious = matching.fill_ious
    pair_in_order = matching.pair_in_order
    sample_matches = matching.sample_matches
    encode_boxes = boxes.encode_boxes
    decode_boxes = boxes.decode_boxes
    span_targets = targets.span_targets
    bitmap_targets = targets.bitmap_targets
    flag_outside = checks.flag_outside
    flag_not_whole = checks.flag_not_whole
