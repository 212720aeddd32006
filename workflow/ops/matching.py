"""Match candidates to ground truth, and sample the matches."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes.matching import Rule
from workflow.kernels.boxes.regression import ALL_ENCODED
from workflow.kernels.boxes.sampling import derive_seeds
from workflow.ops.arrays import Array, Call, stacked
from workflow.ops.boxes import box_norms, explain_failure
from workflow.ops.dispatch import begin
from workflow.ops.repeated_calls import replayed

_SSD_RULES: dict[str, Rule] = {"caffe": "bipartite", "torchvision": "first-best"}


@replayed
def match(
    gt_boxes: Array,
    candidates: Array,
    low: float = 0.5,
    high: float = 0.5,
    allow_low_quality: bool = False,
) -> Array:
    """Each candidate's best ground truth, the first on ties, as in Faster R-CNN.

    gt_boxes: (..., M, 4). candidates: (..., N, 4), or (N, 4) for all images. Both are corners.
    allow_low_quality: also match every candidate that ties for some ground truth's best IoU, if
        that is above 0. So boxes without area can pad a batch.
    Returns int64 (..., N): the index if the IoU is at least `high`, -1 under `low`, -2 between.
    """
    with begin("match", gt_boxes, candidates) as call:
        boxes, others = call.box_pair(("gt_boxes", "candidates"), gt_boxes, candidates)
        rule: Rule = "low-quality" if allow_low_quality else "threshold"
        return call.result(_match(call, boxes, others, low, high, rule))


@replayed
def ssd_match(
    gt_boxes: Array,
    priors: Array,
    threshold: float = 0.5,
    method: Literal["caffe", "torchvision"] = "caffe",
) -> Array:
    """SSD's matching: give each box a prior, then each prior its best box with IoU >= `threshold`.

    method: Caffe pairs boxes with priors greedily, so each box gets a prior of its own. In
        torchvision each box takes its best prior, and the later box wins a shared one.
    Shapes are as for `match`. Returns int64 (..., N): the index, or -1.
    """
    with begin("ssd_match", gt_boxes, priors) as call:
        boxes, others = call.box_pair(("gt_boxes", "priors"), gt_boxes, priors)
        rule = _SSD_RULES[call.choice("method", method, list(_SSD_RULES))]
        return call.result(_match(call, boxes, others, threshold, threshold, rule))


@replayed
def box_encoder(
    boxes: Array,
    labels: Array,
    anchors: Array,
    criteria: float = 0.5,
    offset: bool = False,
    scale: float = 1.0,
    means: Array = (0.0, 0.0, 0.0, 0.0),
    stds: Array = (1.0, 1.0, 1.0, 1.0),
) -> tuple[Array, Array]:
    """DALI's `box_encoder`. An anchor matches above `criteria`, or as some box's best anchor.

    boxes: (..., M, 4). labels: (..., M). anchors: (N, 4). Both kinds of box are corners.
    scale: has no effect; in DALI too it cancels out.
    Returns (..., N, 4) and int64 labels (..., N), 0 where unmatched. The first is the matched box,
    or else the anchor, as centre and size; with `offset`, it is `box_encode`'s targets.
    """
    with begin("box_encoder", boxes, labels, anchors) as call:
        refs, priors = call.box_pair(("boxes", "anchors"), boxes, anchors)
        labels = call.whole("labels", call.shaped("labels", labels, refs.shape[:-1]))
        criteria = call.number("criteria", criteria, 0, 1)
        above = float(np.nextafter(refs.dtype.type(criteria), refs.dtype.type(1)))
        matches = _match(call, refs, priors, above, above, "last-best")
        refs, priors, shape = stacked(refs), stacked(priors), matches.shape
        if len(shape) != 2:
            matches, labels = matches.reshape(len(refs), shape[-1]), labels.reshape(refs.shape[:2])
        call.will_encode(shape, refs.shape[1])
        encoded, matched_labels, failed = call.backend.matched_boxes(
            matches, labels, priors, refs, box_norms(means, stds) if offset else None
        )
        if failed != ALL_ENCODED:
            raise explain_failure(call, failed, shape, matches, priors, refs)
        if len(shape) != 2:
            encoded, matched_labels = encoded.reshape(*shape, 4), matched_labels.reshape(shape)
        return call.result(encoded, boxes), call.result(matched_labels)


def bipartite_matching(
    data: Array, is_ascend: bool = False, threshold: float | None = None, topk: int = -1
) -> tuple[Array, Array]:
    """Pair rows with columns greedily: best score first, ties in row-major order.

    data: (..., N, M). threshold: a pair's score must be above it, or below with `is_ascend`.
    topk: if positive, the most pairs in each matrix.
    Returns int64 (..., N), each row's column, and (..., M), each column's row; -1 if unmatched.
    """
    with begin("bipartite_matching", data) as call:
        scores = call.array("data", data)
        if scores.ndim < 2:
            raise call.error(f"data must have the shape (..., N, M), not {scores.shape}.")
        if threshold is None or math.isnan(threshold):
            raise call.error("give a threshold, such as 1e-12.")
        if scores.dtype.kind != "f":
            scores = scores.astype(np.float64)
        call.finite("data", scores, math.inf)
        most = topk if call.integer("topk", topk, -math.inf) > 0 else min(scores.shape[-2:])
        keys, bound = (scores, float(threshold)) if is_ascend else (-scores, -float(threshold))
        column_of_row, row_of_column = call.backend.pair_by_keys(keys, bound, most)
        return call.result(column_of_row), call.result(row_of_column)


def balanced_sample(
    matches: Array, num_samples: int = 512, positive_fraction: float = 0.25, *, seed: object
) -> Array:
    """Draw up to ⌊num_samples * positive_fraction⌋ positives, and fill up with background.

    matches: (..., N), from `match`; -2 is never drawn.
    seed: a number, text, or a tuple such as (epoch, step). Each image gets its own stream of it.
    Returns int8 (..., N), `box_encode`'s samples: 1 positive, -1 negative, 0 not drawn.
    """
    with begin("balanced_sample", matches) as call:
        given = call.array("matches", matches)
        if given.ndim == 0:
            raise call.error("give matches of the shape (..., N).")
        images = math.prod(given.shape[:-1])
        flat = call.whole("matches", given).ravel()
        samples = call.backend.sample_matches(
            flat,
            np.arange(images + 1) * given.shape[-1],
            derive_seeds(_plain_seed(call, seed), range(images)),
            call.integer("num_samples", num_samples, 0, 2**31),
            call.number("positive_fraction", positive_fraction, 0, 1),
        )
        return call.result(samples.reshape(given.shape))


def _plain_seed(call: Call, seed: Any) -> Any:
    """Convert to Python's types: seeds are hashed as text, and NumPy's have another repr."""
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if isinstance(seed, tuple | list):
        return tuple([_plain_seed(call, part) for part in seed])
    if not isinstance(seed, int | float | str):
        raise call.error(f"seed must be a number, text, or a tuple of those, not {seed!r}.")
    return seed


def _match(
    call: Call, boxes: NDArray, candidates: NDArray, low: float, high: float, rule: Rule
) -> NDArray[np.int64]:
    batch, count = boxes.shape[:-2], candidates.shape[-2]
    shared = candidates.size == 4 * count and candidates.ndim <= boxes.ndim
    if candidates.shape[:-2] != batch and not shared:
        raise call.error(
            f"the boxes have the shapes {boxes.shape} and {candidates.shape}. Give both the same "
            "leading axes, or one list of candidates for all images."
        )
    if not 0 <= low <= high <= 1:
        raise call.error(f"IoU thresholds must rise within 0..1, not be {low} and {high}.")
    return call.backend.match_batch(boxes, candidates, (*batch, count), low, high, rule)
