"""MXNet's box operators."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.kernels.boxes.regression import ALL_ENCODED, encode_boxes
from workflow.ops.arrays import A_REF, FLOAT32, KERNEL_DTYPES, WITH_AREA, Array, Call, stacked
from workflow.ops.dispatch import begin
from workflow.ops.repeated_calls import replayed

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
        encoded, failed = encode_boxes(samples, matches, anchors, refs, box_norms(means, stds))
        if failed == ALL_ENCODED:
            return encoded[0], encoded[1]
    return _box_encode(samples, matches, anchors, refs, means, stds)


@replayed
def _box_encode(
    samples: Array, matches: Array, anchors: Array, refs: Array, means: Array, stds: Array
) -> tuple[Array, Array]:
    with begin("box_encode", samples, matches, anchors, refs) as call:
        rois, boxes = call.boxes("anchors", anchors), call.boxes("refs", refs)
        boxes, shape = boxes.astype(rois.dtype, copy=False), (*boxes.shape[:-2], rois.shape[-2])
        _check_anchors(call, rois, shape)
        samples = call.shaped("samples", samples, shape)
        matches = call.shaped("matches", matches, shape)
        if len(shape) != 2 or rois.ndim != 3:
            rois, boxes = stacked(rois), stacked(boxes)
            samples, matches = (each.reshape(len(boxes), shape[-1]) for each in (samples, matches))
        norms = box_norms(means, stds)
        call.will_encode(shape, boxes.shape[1])
        encoded, failed = call.backend.encode_boxes(samples, matches, rois, boxes, norms)
        if failed != ALL_ENCODED:
            raise explain_failure(call, failed, shape, matches, rois, boxes)
        if len(shape) != 2:
            encoded = encoded.reshape(2, *shape, 4)
        return call.result(encoded[0], anchors), call.result(encoded[1], anchors)


@replayed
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
        deltas, priors = call.boxes("data", data), call.boxes("anchors", anchors)
        call.both_finite(("data", "anchors"), deltas, priors)
        _check_anchors(call, priors, deltas.shape[:-1])
        centred = call.choice("format", format, _FORMATS) == "center"
        stds = call.four("std0 to std3", (std0, std1, std2, std3), _MIN_STD)
        clip = call.number("clip", clip)
        largest = min(clip, _LARGEST_EXPONENT) if clip > 0 else _LARGEST_EXPONENT
        boxes = call.xp.empty_like(deltas)
        call.backend.decode_boxes(
            stacked(deltas), stacked(priors), centred, stds, largest, stacked(boxes)
        )
        return call.result(boxes, data)


@replayed
def box_iou(lhs: Array, rhs: Array, format: Format = "corner") -> Array:
    """The IoU of every pair; 0 without a positive intersection.

    lhs: (*A, 4). rhs: (*B, 4). Returns (*A, *B).
    """
    with begin("box_iou", lhs, rhs) as call:
        one, other = call.box_pair(("lhs", "rhs"), lhs, rhs, least_axes=1)
        centred = call.choice("format", format, _FORMATS) == "center"
        return call.result(call.backend.box_ious(one, other, centred), lhs)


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


def box_norms(means: Array, stds: Array) -> tuple[float, ...]:
    """Check the means and the stds, and join them for `encode_boxes`."""
    if means is _MEANS and stds is _STDS:
        return means + stds
    call = Call("box_encode")
    return call.four("means", means) + call.four("stds", stds, _MIN_STD)


def _check_anchors(call: Call, anchors: NDArray, shape: tuple[int, ...]) -> None:
    given = anchors.shape[:-1]
    if given != shape and (given[-1] != shape[-1] or anchors.size != 4 * shape[-1]):
        raise call.error(
            f"anchors has the shape {anchors.shape}, but the other arguments need {(*shape, 4)}, "
            f"or {(shape[-1], 4)} for all images."
        )


def explain_failure(
    call: Call, flat: int, shape: tuple[int, ...], matches: NDArray, rois: NDArray, boxes: NDArray
) -> InputError:
    """The error for the `flat` index that `encode_boxes` gave, among samples of `shape`."""
    image, index = divmod(flat, shape[-1])
    place = list(map(int, np.unravel_index(flat, shape)))
    match = matches[image, index].item()
    if not (match < boxes.shape[1] and match == int(match)):
        return call.error(f"matches{place} is {match}. {A_REF.format(boxes.shape[1])}")
    return call.error(
        f"samples{place} is positive, but its anchor {rois[image % len(rois), index].tolist()} or "
        f"its matched box {boxes[image, int(match)].tolist()} is degenerate. {WITH_AREA}"
    )
