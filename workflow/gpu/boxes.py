"""Box targets and their inverse, with a thread for each box."""

from typing import Annotated

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.gpu.checks import report
from workflow.gpu.cuda_kernels import (
    ArrayType,
    IndexRows,
    Indices,
    RealPlanes,
    RealRows,
    cuda_kernel,
)
from workflow.gpu.device import Device
from workflow.gpu.pointers import nothing
from workflow.kernels.boxes import regression as arithmetic
from workflow.kernels.boxes.regression import ALL_ENCODED, load_four, store_four
from workflow.kernels.compiler import f32, i64

# As this package's operators give samples and matches, as MXNet does, and any others converted.
_Samples = Annotated[NDArray, ArrayType(2, "int8 float32 float64 int8 float64")]
_Matches = Annotated[NDArray, ArrayType(2, "int64 float32 float64 int64 float64")]
_Boxes = Annotated[NDArray, ArrayType(3, "float32 float32 float32 float64 float64")]
_Encoded = Annotated[NDArray, ArrayType(4, "float32 float32 float32 float64 float64")]
_Deltas = Annotated[NDArray, ArrayType(3, "float32 float32 float64")]
_Anchors = Annotated[NDArray, ArrayType(3, "float32 float64 float64")]

_ALL_SAMPLED = nothing(2, np.int8)


def encode_boxes(
    gpu: Device, samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, norms: tuple
) -> tuple[NDArray, int]:
    """`Backend.encode_boxes`, but an invalid RoI's targets are NaN, and it is reported later.

    The kernel's first check is of the matches, and its second of the sampled boxes.
    """
    if samples.dtype.char in "?b" and matches.dtype == np.int64:
        samples, matches = gpu.contiguous(samples).view(np.int8), gpu.contiguous(matches)
    else:
        real = rois.dtype if samples.dtype == matches.dtype == rois.dtype else np.float64
        samples, matches = gpu.contiguous(samples, real), gpu.contiguous(matches, real)
    return _encode(gpu, samples, matches, rois, boxes, norms), ALL_ENCODED


def _encode(
    gpu: Device, samples: NDArray, matches: NDArray, rois: NDArray, boxes: NDArray, norms: tuple
) -> NDArray:
    encoded, faults = gpu.empty((2, *matches.shape, 4), rois.dtype), gpu.faults
    gpu.launch(
        _encode_boxes, matches.size, samples, matches, rois, boxes, *norms, encoded, faults.pointer,
        faults.launch.ticket,
    )  # fmt: skip
    return encoded


def decode_boxes(
    gpu: Device, deltas: NDArray, anchors: NDArray, centred: bool, stds: tuple, clip: float,
    boxes: NDArray,
) -> None:  # fmt: skip
    if anchors.dtype != deltas.dtype:
        anchors = gpu.contiguous(anchors, np.float64)
    gpu.launch(_decode_boxes, deltas.size // 4, deltas, anchors, centred, *stds, clip, boxes)


def matched_boxes(
    gpu: Device, matches: NDArray, labels: NDArray, anchors: NDArray, boxes: NDArray,
    norms: tuple | None,
) -> tuple[NDArray, NDArray, int]:  # fmt: skip
    if norms:
        encoded = _encode(gpu, _ALL_SAMPLED, matches, anchors, boxes, norms)[0]
    else:
        encoded = gpu.empty((*matches.shape, 4), boxes.dtype)
    matched_labels = gpu.empty(matches.shape)
    gpu.launch(
        _take_matched, matches.size, matches, labels, anchors, boxes, not norms, encoded,
        matched_labels,
    )  # fmt: skip
    return encoded, matched_labels, ALL_ENCODED


def one_hot(gpu: Device, classes: NDArray, count: int, dtype: DTypeLike) -> NDArray:
    weights = gpu.empty((*classes.shape, count), dtype)
    gpu.launch(_one_hot, weights.size, classes, weights)
    return weights


def _like(array: NDArray, x: float, y: float, w: float, h: float) -> tuple:
    return array.dtype.type(x), array.dtype.type(y), array.dtype.type(w), array.dtype.type(h)


@cuda_kernel
def _encode_boxes(
    thread: int, samples: _Samples, matches: _Matches, rois: _Boxes, boxes: _Boxes, mean0: float,
    mean1: float, mean2: float, mean3: float, std0: float, std1: float, std2: float, std3: float,
    encoded: _Encoded, faults: Indices, ticket: int,
) -> None:  # fmt: skip
    """samples: empty if all are positive."""
    image, index = thread // matches.shape[1], thread % matches.shape[1]
    match, target, mask = matches[image, index], encoded[0, image, index], encoded[1, image, index]
    if not arithmetic.is_sampled(samples[image, index] if len(samples) > 0 else 1, match):
        target[:] = mask[:] = 0
        return
    mask[:] = 1
    if not arithmetic.is_index(match, boxes.shape[1]):
        target[:] = np.nan
        report(faults, ticket, 0, thread)
        return
    roi = load_four(rois[min(image, len(rois) - 1), index], 0)
    box = load_four(boxes[image, i64(match)], 0)
    means, stds = _like(rois, mean0, mean1, mean2, mean3), _like(rois, std0, std1, std2, std3)
    store_four(target, 0, arithmetic.encode_box(roi, box, means, stds))
    if np.isnan(target[0]):
        report(faults, ticket, 1, thread)


@cuda_kernel
def _decode_boxes(
    thread: int, deltas: _Deltas, anchors: _Anchors, centred: bool, std0: float, std1: float,
    std2: float, std3: float, clip: float, boxes: _Deltas,
) -> None:  # fmt: skip
    image, index = thread // deltas.shape[1], thread % deltas.shape[1]
    anchor, stds = anchors[min(image, len(anchors) - 1), index], (std0, std1, std2, std3)
    arithmetic.decode_box(deltas[image, index], anchor, centred, stds, clip, boxes[image, index])


@cuda_kernel
def _take_matched(
    thread: int, matches: IndexRows, labels: IndexRows, anchors: RealPlanes, boxes: RealPlanes,
    centres: bool, encoded: RealPlanes, matched_labels: IndexRows,
) -> None:  # fmt: skip
    image, index = thread // matches.shape[1], thread % matches.shape[1]
    match = matches[image, index]
    matched_labels[image, index] = labels[image, match] if match >= 0 else 0
    if centres:
        box = boxes[image, match] if match >= 0 else anchors[min(image, len(anchors) - 1), index]
        for axis in range(2):
            encoded[image, index, axis] = (box[axis] + box[axis + 2]) * f32(0.5)
            encoded[image, index, axis + 2] = box[axis + 2] - box[axis]


@cuda_kernel
def _one_hot(thread: int, classes: Indices, weights: RealRows) -> None:
    index, label = thread // weights.shape[1], thread % weights.shape[1]
    weights[index, label] = int(classes[index] == label)
