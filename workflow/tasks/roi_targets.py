"""A partition's RoIs and their Mask R-CNN targets."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects
from workflow.annotations.table import Batch
from workflow.config import Targets
from workflow.formats.documents import Role
from workflow.ids import canonical
from workflow.kernels.backend import CPU, Backend, batches_of
from workflow.kernels.boxes.extents import has_area
from workflow.kernels.boxes.matching import BACKGROUND
from workflow.kernels.boxes.regression import ALL_ENCODED
from workflow.kernels.boxes.sampling import derive_seeds
from workflow.kernels.ragged import kept_offsets, offsets_of, owners_of, ranges_of
from workflow.store.layout import ArraySpec
from workflow.store.shards import column_frames
from workflow.tasks.candidates import each_images_candidates

# Working memory, for sizing batches.
_BYTES_A_CANDIDATE = 32
_BYTES_A_BOX_TARGET = 64
_BYTES_A_TARGET_BYTE = 10


class MaskedRois(NamedTuple):
    """The RoIs that get a mask target. boxes: (K, 4). objects: (K,), rows of the partition's."""

    boxes: NDArray[np.float32]
    objects: NDArray[np.int64]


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
    batch: Batch, objects: Objects, targets: Targets, background: int, backend: Backend
) -> tuple[dict[str, NDArray], MaskedRois]:
    """The `rois` table, but for the mask targets themselves.

    Each image has its RoIs with a mask target, then its other positives, then background.
    background: the label of RoIs that match no object.
    """
    is_thing = objects.roles == Role.THING
    trainable = _Boxes.of(objects, is_thing & ~objects.is_crowd & has_area(objects.boxes))
    if targets.rois == "boxes":
        image, rois, matches = objects.image[trainable.rows], trainable.boxes, trainable.rows
    else:
        image, rois, matches = _sampled_rois(batch, objects, trainable, targets, backend)
    # An extra last entry in a column of the objects serves the match -1.
    masked = np.append(objects.has_mask, False)[matches]
    order = np.argsort(3 * image + ~masked + (matches < 0), kind="stable")
    image, rois, matches, masked = image[order], rois.take(order, 0), matches[order], masked[order]
    offsets = offsets_of(np.bincount(image, minlength=len(batch.images)))
    positive = matches >= 0
    columns: dict[str, NDArray] = {
        "rois/offsets": offsets,
        "rois/boxes": rois,
        "rois/matches": np.where(positive, matches - objects.offsets[image], BACKGROUND),
        "rois/labels": np.append(objects.labels, background)[matches],
        "rois/box_targets": _box_targets(rois, matches, objects.boxes, targets),
        "rois/mask_offsets": kept_offsets(offsets, masked),
    }
    return columns, MaskedRois(rois.compress(masked, 0), matches[masked])


def mask_target_frames(
    objects: Objects, rois: MaskedRois, targets: Targets, spec: ArraySpec, backend: Backend
) -> list[bytes]:
    """The chunks of the column `spec`, each as a zstd frame."""
    length = spec.rows_chunk[0]

    def encode(chunks: slice) -> list[bytes]:
        boxes, owners = (each[chunks.start * length : chunks.stop * length] for each in rois)
        spans = objects.spans.window(
            owners.min(initial=len(objects.spans)), owners.max(initial=-1) + 1
        )
        values = backend.span_targets(
            spans, objects.heights, objects.widths, boxes, owners, mask_size=targets.mask_size,
            sample_ratio=targets.sample_ratio, aligned=targets.aligned, dtype=targets.dtype,
        )  # fmt: skip
        return backend.chunk_frames(values, length, partial(column_frames, spec))

    cost = _BYTES_A_TARGET_BYTE * math.prod(spec.rows_chunk) * np.dtype(spec.dtype).itemsize
    batches = backend.in_batches(np.full(-(-len(rois.boxes) // length), cost), encode)
    return [frame for frames in batches for frame in frames]


def _box_targets(
    rois: NDArray[np.float32],
    matches: NDArray[np.int64],
    boxes: NDArray[np.float32],
    targets: Targets,
) -> NDArray[np.float32]:
    """(R, 4), zeros for background. rois: (R, 4). matches: (R,), rows of `boxes` (M, 4), or -1.

    It is always the CPU's work, being less than that of sending the boxes to a GPU.
    """
    encoded, positives = np.zeros_like(rois), np.flatnonzero(matches >= 0)
    for part in batches_of(np.full(len(positives), _BYTES_A_BOX_TARGET), CPU.budget()):
        rows = positives[part]
        both, failed = CPU.encode_boxes(
            np.ones((1, len(rows)), np.bool_), matches[rows][None], rois.take(rows, 0)[None],
            boxes[None], targets.box_means + targets.box_stds,
        )  # fmt: skip
        assert failed == ALL_ENCODED, "positives and their objects have an area"
        encoded[rows] = both[0, 0]
    return encoded


def _sampled_rois(
    batch: Batch, objects: Objects, trainable: _Boxes, targets: Targets, backend: Backend
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
    """Each drawn RoI's image (R,), box (R, 4) and object's row in the partition (R,), or -1."""
    crowds = _Boxes.of(objects, objects.is_crowd)
    ids = [canonical(image_id) for image_id in batch.images.ids]
    seeds = derive_seeds(targets.seed, ids)
    jitter_seeds = derive_seeds(f"jitter {targets.seed}", ids)
    lists = each_images_candidates(batch, trainable.boxes, trainable.offsets, jitter_seeds, targets)
    if targets.append_boxes:
        own_boxes = np.split(trainable.boxes, trainable.offsets[1:-1])
        lists = map(np.concatenate, zip(lists, own_boxes, strict=True))

    def draw(first: int, group: list[NDArray], part: slice) -> tuple[NDArray, NDArray, NDArray]:
        candidates, offsets = np.concatenate(group[part]), offsets_of(list(map(len, group[part])))
        start, stop, held = first + part.start, first + part.stop, backend.upload(candidates)
        matches = backend.match_boxes(
            trainable.boxes, ranges_of(trainable.offsets[start : stop + 1]), held,
            ranges_of(offsets), targets.iou_low, targets.iou_high, targets.matcher,
        )  # fmt: skip
        backend.ignore_false_background(
            crowds.boxes, crowds.offsets[start : stop + 1], held, offsets, matches
        )
        samples = backend.sample_matches(
            matches, offsets, seeds[start:stop], targets.num_rois, targets.positive_fraction
        )
        chosen = np.flatnonzero(backend.download(samples) != 0)
        image = start + owners_of(np.searchsorted(chosen, offsets))
        return image, candidates.take(chosen, 0), backend.download(matches)[chosen]

    drawn = []
    for first, group in _in_groups(lists, backend.candidates_at_once):
        costs = _BYTES_A_CANDIDATE * np.array(list(map(len, group)))
        drawn += backend.in_batches(costs, partial(draw, first, group))
    image, rois, matches = map(np.concatenate, zip(*drawn, strict=True))
    positive = matches >= 0
    matches[positive] = trainable.rows[trainable.offsets[image[positive]] + matches[positive]]
    return image, rois, matches


def _in_groups(lists: Iterable[NDArray], most: int) -> Iterator[tuple[int, list[NDArray]]]:
    """Consecutive images with up to `most` candidates together, and the first one's index."""
    first = total = 0
    group: list[NDArray] = []
    for candidates in lists:
        if group and total + len(candidates) > most:
            yield first, group
            first, total, group = first + len(group), 0, []
        group.append(candidates)
        total += len(candidates)
    yield first, group
