"""The box operators' work on a whole batch, on the CPU. Their arguments are valid by now."""

import math

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.kernels.boxes import matching
from workflow.kernels.boxes.regression import ALL_ENCODED, encode_boxes


def box_ious(one: NDArray, other: NDArray, centred: bool) -> NDArray:
    """The IoUs (*A, *B) of boxes (*A, 4) and (*B, 4): corners, or centre and size if `centred`."""
    shape = one.shape[:-1] + other.shape[:-1]
    one, other = one.reshape(-1, 4), other.reshape(-1, 4)
    if centred:
        one, other = _corners(one), _corners(other)
    # IoU is symmetric, and the kernel is quick along its second argument.
    swap = len(one) > len(other)
    few, many = (other, one) if swap else (one, other)
    ious = np.empty((len(few), len(many)), one.dtype)
    matching.fill_ious(few, np.ascontiguousarray(many.T), ious)
    return np.ascontiguousarray(ious.T if swap else ious).reshape(shape)


def match_batch(
    boxes: NDArray, candidates: NDArray, shape: tuple[int, ...], low: float, high: float,
    rule: matching.Rule,
) -> NDArray[np.int64]:  # fmt: skip
    """`match_boxes` for boxes (..., M, 4), and candidates (..., N, 4) or N for all images.

    shape: the result's, (..., N).
    """
    images, each, count = range(math.prod(shape[:-1])), boxes.shape[-2], shape[-1]
    box_ranges = [(image * each, (image + 1) * each) for image in images]
    step = count if candidates.size > 4 * count else 0
    ranges = [(image * step, image * step + count) for image in images]
    both = np.array([box_ranges, ranges], np.int64).reshape(2, -1, 2)
    matches = matching.match_boxes(
        boxes.reshape(-1, 4), both[0], candidates.reshape(-1, 4), both[1], low, high, rule
    )
    return matches.reshape(shape)


def matched_boxes(
    matches: NDArray[np.int64], labels: NDArray[np.int64], anchors: NDArray, boxes: NDArray,
    norms: tuple | None,
) -> tuple[NDArray, NDArray[np.int64], int]:  # fmt: skip
    """DALI's encoding of each anchor's match.

    matches: (B, N). labels: (B, M). anchors: (B or 1, N, 4). boxes: (B, M, 4).
    norms: as for `encode_boxes`; or None, for the box or else the anchor as centre and size.
    Returns those (B, N, 4), the labels (B, N), and `encode_boxes`'s outcome.
    """
    is_matched = matches >= 0
    [places] = is_matched.ravel().nonzero()
    owners = matches.take(places) + places // matches.shape[1] * boxes.shape[1]
    matched_labels = np.zeros(matches.shape, np.int64)
    matched_labels.put(places, labels.take(owners))
    if norms:
        both, failed = encode_boxes(is_matched, matches, anchors, boxes, norms)
        return both[0], matched_labels, failed
    encoded = np.empty((*matches.shape, 4), boxes.dtype)
    encoded[...] = _centred(anchors)
    encoded.reshape(-1, 4)[places] = _centred(boxes.reshape(-1, 4).take(owners, 0))
    return encoded, matched_labels, ALL_ENCODED


def pair_by_keys(keys: NDArray, bound: float, most: int) -> tuple[NDArray, NDArray]:
    """Pair up to `most` rows and columns of each matrix of `keys` (..., N, M), lowest first.

    Only keys under `bound` count. Returns each row's column (..., N) and each column's row.
    """
    batch = keys.shape[:-2]
    column_of_row, row_of_column = (np.full((*batch, side), -1) for side in keys.shape[-2:])
    for index in np.ndindex(*batch):
        flat = keys[index].ravel()
        eligible = np.flatnonzero(flat < bound)
        order = eligible[np.argsort(flat[eligible], kind="stable")]
        matching.pair_in_order(order, most, column_of_row[index], row_of_column[index])
    return column_of_row, row_of_column


def one_hot(classes: NDArray[np.int64], count: int, dtype: DTypeLike) -> NDArray:
    """(..., count), 1 at each of `classes` (...), if that is from 0 and under `count`."""
    return (classes[..., None] == np.arange(count)).astype(dtype)


def _corners(centred: NDArray) -> NDArray:
    half = centred[:, 2:] / 2
    return np.hstack([centred[:, :2] - half, centred[:, :2] + half])


def _centred(corners: NDArray) -> NDArray:
    # Points are taken as complex numbers, because arithmetic on pairs of columns is slow in NumPy.
    low, high = corners.view(np.result_type(corners.dtype, np.complex64)).reshape(-1, 2).T
    centred = np.stack([(low + high) * 0.5, high - low], axis=1)
    return centred.view(corners.dtype).reshape(corners.shape)
