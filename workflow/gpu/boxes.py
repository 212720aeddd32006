"""Box targets and their inverse, with a thread for each box."""

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import DoubleRows, Doubles, Indices, RealPlanes, Reals, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.boxes import regression as arithmetic
from workflow.kernels.boxes.regression import load_four, store_four
from workflow.kernels.compiler import i64


def encode_boxes(
    gpu: Device, samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, norms: tuple
) -> tuple[NDArray, int]:
    """`Backend.encode_boxes`. If several RoIs are invalid, the index may be any one's."""
    encoded = gpu.xp.zeros((2, *samples.shape, 4), rois.dtype)
    failed = gpu.xp.zeros(1, np.int64)
    gpu.launch(
        _encode_boxes, samples.size, gpu.contiguous(samples, np.float64),
        gpu.contiguous(matches, np.float64), rois, boxes, np.array(norms, rois.dtype),
        encoded[0], encoded[1], failed,
    )  # fmt: skip
    return encoded, arithmetic.ALL_ENCODED + gpu.download(failed).item()


def decode_boxes(
    gpu: Device, deltas: NDArray, anchors: NDArray, centred: bool, stds: NDArray, clip: float,
    boxes: NDArray,
) -> None:  # fmt: skip
    anchors = gpu.contiguous(anchors, np.float64).reshape(-1, 4)
    gpu.launch(_decode_boxes, deltas.size // 4, deltas, anchors, centred, stds, clip, boxes)


@cuda_kernel
def _encode_boxes(
    thread: int, samples: DoubleRows, matches: DoubleRows, rois: RealPlanes, boxes: RealPlanes,
    norms: Reals, targets: RealPlanes, masks: RealPlanes, failed: Indices,
) -> None:  # fmt: skip
    image, index = thread // samples.shape[1], thread % samples.shape[1]
    match = matches[image, index]
    if not arithmetic.is_sampled(samples[image, index], match):
        return
    if arithmetic.is_index(match, boxes.shape[1]):
        roi = load_four(rois[min(image, len(rois) - 1), index], 0)
        box = load_four(boxes[image, i64(match)], 0)
        target = arithmetic.encode_box(roi, box, load_four(norms, 0), load_four(norms, 4))
        store_four(targets[image, index], 0, target)
        store_four(masks[image, index], 0, (1, 1, 1, 1))
        if not np.isnan(target[0]):
            return
    failed[0] = thread - arithmetic.ALL_ENCODED


@cuda_kernel
def _decode_boxes(
    thread: int, deltas: RealPlanes, anchors: DoubleRows, centred: bool, stds: Doubles, clip: float,
    boxes: RealPlanes,
) -> None:  # fmt: skip
    image, index = thread // deltas.shape[1], thread % deltas.shape[1]
    anchor = anchors[thread % len(anchors)]
    arithmetic.decode_box(deltas[image, index], anchor, centred, stds, clip, boxes[image, index])
