"""A partition's RoIs and their Mask R-CNN targets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects, has_area
from workflow.annotations.table import Batch
from workflow.config import Targets
from workflow.ids import canonical
from workflow.kernels.matching import BACKGROUND, ignore_false_background, match_boxes
from workflow.kernels.ragged import kept_offsets, offsets_of, owners_of
from workflow.kernels.roi_align import span_targets
from workflow.kernels.sampling import derive_seeds, sample_matches
from workflow.ops.boxes import box_encode
from workflow.tasks.candidates import each_images_candidates

_CANDIDATES_AT_ONCE = 50_000


@dataclass(frozen=True)
class _Boxes:
    """Some of a partition's objects. rows: (K,). boxes: (K, 4). offsets: (N + 1,), by image."""

    rows: NDArray[np.int64]
    boxes: NDArray[np.float32]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, objects: Objects, chosen: NDArray[np.bool_]) -> "_Boxes":
        rows = np.flatnonzero(chosen)
        return cls(rows, objects.boxes[rows], kept_offsets(objects.offsets, chosen))


def roi_columns(
    batch: Batch, objects: Objects, targets: Targets, background: int
) -> dict[str, NDArray]:
    """The `rois` table. Each image has its RoIs with a mask target, other positives, background.

    background: the label of RoIs that match no object.
    """
    learnable = _Boxes.of(objects, ~objects.is_crowd & has_area(objects.boxes))
    if targets.rois == "boxes":
        image, rois, matches = objects.image[learnable.rows], learnable.boxes, learnable.rows
    else:
        image, rois, matches = _sampled_rois(batch, objects, learnable, targets)
    # An extra last entry in a column of the objects serves the match -1.
    masked = np.append(objects.has_mask, False)[matches]
    order = np.argsort(3 * image + ~masked + (matches < 0), kind="stable")
    image, rois, matches, masked = image[order], rois.take(order, 0), matches[order], masked[order]
    offsets = offsets_of(np.bincount(image, minlength=len(batch.images)))
    positive = matches >= 0
    return {
        "rois/offsets": offsets,
        "rois/boxes": rois,
        "rois/matches": np.where(positive, matches - objects.offsets[image], BACKGROUND),
        "rois/labels": np.append(objects.labels, background)[matches],
        "rois/box_targets": box_encode(
            positive, matches, rois, objects.boxes, targets.box_means, targets.box_stds
        )[0],
        "rois/mask_offsets": kept_offsets(offsets, masked),
        "rois/mask_targets": span_targets(
            objects.spans,
            objects.heights,
            objects.widths,
            rois[masked],
            matches[masked],
            mask_size=targets.mask_size,
            sample_ratio=targets.sample_ratio,
            aligned=targets.aligned,
            dtype=targets.dtype,
        ),
    }


def _sampled_rois(
    batch: Batch, objects: Objects, learnable: _Boxes, targets: Targets
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
    """Each drawn RoI's image (R,), box (R, 4) and object's row in the partition (R,), or -1."""
    crowds = _Boxes.of(objects, objects.is_crowd)
    ids = [canonical(image_id) for image_id in batch.images.ids]
    seeds = derive_seeds(targets.seed, ids)
    jitter_seeds = derive_seeds(f"jitter {targets.seed}", ids)
    lists = each_images_candidates(batch, learnable.boxes, learnable.offsets, jitter_seeds, targets)
    own_boxes = np.split(learnable.boxes, learnable.offsets[1:-1])
    if targets.append_boxes:
        lists = map(np.concatenate, zip(lists, own_boxes, strict=True))

    drawn = []
    for first, candidates, offsets in _in_groups(lists):
        edges = slice(first, first + len(offsets))
        matches = match_boxes(
            learnable.boxes, _ranges(learnable.offsets[edges]), candidates, _ranges(offsets),
            targets.iou_low, targets.iou_high, targets.matcher,
        )  # fmt: skip
        ignore_false_background(crowds.boxes, crowds.offsets[edges], candidates, offsets, matches)
        samples = sample_matches(
            matches, offsets, seeds[edges][: len(offsets) - 1], targets.num_rois,
            targets.positive_fraction,
        )  # fmt: skip
        chosen = np.flatnonzero(samples != 0)
        image = first + owners_of(np.searchsorted(chosen, offsets))
        drawn.append((image, candidates.take(chosen, 0), matches[chosen]))
    image, rois, matches = map(np.concatenate, zip(*drawn, strict=True))
    positive = matches >= 0
    matches[positive] = learnable.rows[learnable.offsets[image[positive]] + matches[positive]]
    return image, rois, matches


def _ranges(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.stack([offsets[:-1], offsets[1:]], axis=1)


def _in_groups(lists: Iterable[NDArray]) -> Iterator[tuple[int, NDArray, NDArray[np.int64]]]:
    """Consecutive images together: the first one's index, their candidates, and the offsets."""
    first, group, offsets = 0, [], [0]
    for candidates in lists:
        group.append(candidates)
        offsets.append(offsets[-1] + len(candidates))
        if offsets[-1] >= _CANDIDATES_AT_ONCE:
            yield first, np.concatenate(group), np.array(offsets)
            first, group, offsets = first + len(group), [], [0]
    if group:
        yield first, np.concatenate(group), np.array(offsets)
