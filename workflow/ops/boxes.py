"""MXNet's box operators."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.kernels.boxes.regression import ALL_ENCODED, encode_boxes
from workflow.ops.arrays import FLOAT32, KERNEL_DTYPES, Array, Call, stacked
from workflow.ops.dispatch import begin

Format = Literal["corner", "center"]
_FORMATS = ("corner", "center")
_MEANS: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
_STDS: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2)
_MIN_STD = 1e-36
_LARGEST_EXPONENT = 200.0  # Past it a box has saturated anyway, and float64 would soon overflow.


def box_encode(
    samples: Array,
    matches: Array,
    anchors: Array,
    refs: Array,
    means: Array = _MEANS,
    stds: Array = _STDS,
) -> tuple[Array, Array]:
    """The regression targets that take each sampled anchor to its matched box.

    samples: (..., N), over 0.5 for a positive. matches: (..., N), indices into `refs`.
    anchors: (..., N, 4), or (N, 4) for all images. refs: (..., M, 4). Both are corners.
    Returns the targets and their masks, both (..., N, 4): zeros, except at positives whose match
    is not negative. `box_decode` undoes this, once the means are added back.
    """
    if _fit_the_kernel(samples, matches, anchors, refs):  # `Call` would double the time.
        encoded, failed = encode_boxes(samples, matches, anchors, refs, _norms(means, stds))
        if failed == ALL_ENCODED:
            return encoded[0], encoded[1]
    with begin("box_encode", samples, matches, anchors, refs) as call:
        rois, boxes = call.boxes("anchors", anchors), call.boxes("refs", refs)
        boxes, shape = boxes.astype(rois.dtype, copy=False), (*boxes.shape[:-2], rois.shape[-2])
        _check_anchors(call, rois, shape)
        samples = call.shaped("samples", samples, shape)
        matches = call.shaped("matches", matches, shape)
        if len(shape) != 2 or rois.ndim != 3:
            rois, boxes = stacked(rois), stacked(boxes)
            samples, matches = (each.reshape(len(boxes), shape[-1]) for each in (samples, matches))
        norms = _norms(means, stds)
        encoded, failed = call.backend.encode_boxes(samples, matches, rois, boxes, norms)
        if failed != ALL_ENCODED:
            raise _explain_failure(call, failed, shape, matches, rois, boxes)
        if len(shape) != 2:
            encoded = encoded.reshape(2, *shape, 4)
        return call.result(encoded[0], anchors), call.result(encoded[1], anchors)


def box_decode(
    data: Array,
    anchors: Array,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: Format = "center",
) -> Array:
    """Apply regression targets to anchors.

    data: (..., N, 4). anchors: (..., N, 4), or (N, 4) or (1, N, 4) for all images, in `format`.
    clip: if positive, the most that dw and dh can be once they are multiplied by their stds.
    Returns corners (..., N, 4), not clipped to any image. They saturate at ±1e18.
    """
    with begin("box_decode", data, anchors) as call:
        deltas = call.finite("data", call.boxes("data", data))
        priors = call.finite("anchors", call.boxes("anchors", anchors))
        _check_anchors(call, priors, deltas.shape[:-1])
        centred = call.choice("format", format, _FORMATS) == "center"
        stds = np.array(call.four("std0 to std3", (std0, std1, std2, std3), _MIN_STD))
        clip = call.number("clip", clip)
        largest = min(clip, _LARGEST_EXPONENT) if clip > 0 else _LARGEST_EXPONENT
        boxes = call.xp.empty_like(deltas)
        call.backend.decode_boxes(
            stacked(deltas), stacked(priors), centred, stds, largest, stacked(boxes)
        )
        return call.result(boxes, data)


def box_iou(lhs: Array, rhs: Array, format: Format = "corner") -> Array:
    """The IoU of every pair; 0 without a positive intersection.

    lhs: (*A, 4). rhs: (*B, 4). Returns (*A, *B).
    """
    with begin("box_iou", lhs, rhs) as call:
        one, other = call.box_pair(("lhs", "rhs"), lhs, rhs, least_axes=1)
        shape = one.shape[:-1] + other.shape[:-1]
        one, other = one.reshape(-1, 4), other.reshape(-1, 4)
        if call.choice("format", format, _FORMATS) == "center":
            one, other = _corners(call, one), _corners(call, other)
        # IoU is symmetric, and the kernel is quick along its second argument.
        swap = len(one) > len(other)
        few, many = (other, one) if swap else (one, other)
        ious = call.xp.empty((len(few), len(many)), one.dtype)
        call.backend.fill_ious(few, call.xp.ascontiguousarray(many.T), ious)
        return call.result(call.xp.ascontiguousarray(ious.T if swap else ious).reshape(shape), lhs)


def _fit_the_kernel(samples: Array, matches: Array, anchors: Array, refs: Array) -> bool:
    """Whether `box_encode`'s arrays are a NumPy batch exactly as its kernel takes."""
    if not (type(samples) is type(matches) is type(anchors) is type(refs) is np.ndarray):
        return False
    shape, refs_shape = samples.shape, refs.shape
    return (
        len(shape) == 2
        and matches.shape == shape
        and anchors.shape == (*shape, 4)
        and len(refs_shape) == 3
        and refs_shape[::2] == (shape[0], 4)
        and anchors.dtype is refs.dtype is FLOAT32
        and samples.dtype in KERNEL_DTYPES
        and matches.dtype in KERNEL_DTYPES
        and anchors.flags.c_contiguous
        and refs.flags.c_contiguous
    )


def _norms(means: Array, stds: Array) -> tuple[float, ...]:
    if means is _MEANS and stds is _STDS:
        return means + stds
    call = Call("box_encode")
    return call.four("means", means) + call.four("stds", stds, _MIN_STD)


def _corners(call: Call, centred: NDArray) -> NDArray:
    half = centred[:, 2:] / 2
    return call.xp.hstack([centred[:, :2] - half, centred[:, :2] + half])


def _check_anchors(call: Call, anchors: NDArray, shape: tuple[int, ...]) -> None:
    given = anchors.shape[:-1]
    if given != shape and (given[-1] != shape[-1] or anchors.size != 4 * shape[-1]):
        raise call.error(
            f"anchors has the shape {anchors.shape}, but the other arguments need {(*shape, 4)}, "
            f"or {(shape[-1], 4)} for all images."
        )


def _explain_failure(
    call: Call, flat: int, shape: tuple[int, ...], matches: NDArray, rois: NDArray, boxes: NDArray
) -> InputError:
    image, index = divmod(flat, shape[-1])
    place = list(map(int, np.unravel_index(flat, shape)))
    match = matches[image, index].item()
    if not (match < boxes.shape[1] and match == int(match)):
        return call.error(
            f"matches{place} is {match}. Give whole numbers under {boxes.shape[1]}, the number of "
            "refs."
        )
    return call.error(
        f"samples{place} is positive, but its anchor {rois[image % len(rois), index].tolist()} or "
        f"its matched box {boxes[image, int(match)].tolist()} is degenerate. Sample only finite "
        "boxes that have a positive width and height."
    )
