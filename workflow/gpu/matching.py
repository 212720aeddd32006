"""Matching with a thread for each candidate, and sampling with one for each image."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.device import Device
from workflow.gpu.entries import IndexPlanes, IndexRows, Indices, Kind, RealRows, Rois, entry
from workflow.kernels.boxes import matching
from workflow.kernels.boxes.matching import BACKGROUND, IGNORED, LAST_BEST, LOW_QUALITY, THRESHOLD
from workflow.kernels.boxes.sampling import sample_image

_Pool = Annotated[NDArray, Kind(1, "int32")]
_Samples = Annotated[NDArray, Kind(1, "int8")]
_Seeds = Annotated[NDArray, Kind(1, "uint64")]

# The rows of `images`, (4, B + 1): where each image's boxes and candidates start in their arrays,
# and the running totals of both.
_BOX_STARTS, _CANDIDATE_STARTS, _BOX_TOTALS, _CANDIDATE_TOTALS = range(4)


def match_boxes(
    gpu: Device,
    boxes: NDArray,
    box_ranges: NDArray[np.int64],
    candidates: NDArray,
    candidate_ranges: NDArray[np.int64],
    low: float,
    high: float,
    rule: matching.Rule,
) -> NDArray[np.int64]:
    """As the CPU's. Each box's best IoU is found in parts, since threads cannot share a maximum."""
    ranges = np.stack([box_ranges, candidate_ranges])
    counts = ranges[..., 1] - ranges[..., 0]
    table = np.zeros((4, counts.shape[1] + 1), np.int64)
    table[:2, :-1], table[2:, 1:] = ranges[..., 0], counts.cumsum(axis=1)
    box_count, total = table[2:, -1].tolist()
    inputs = (gpu.contiguous(boxes), gpu.contiguous(candidates), gpu.upload(table))
    number, real = matching.RULE_NUMBERS[rule], candidates.dtype.type
    parts = int(counts[1].max(initial=0) ** 0.5) + 1 if number != THRESHOLD else 0
    records, holders = gpu.empty((parts, box_count), real), gpu.empty((parts, box_count, 2))
    if parts:
        gpu.launch(_find_records, box_count * parts, *inputs, records, holders)
        gpu.launch(_join_records, box_count, records, holders)
    matches = gpu.empty(total)
    gpu.launch(_match_candidates, total, *inputs, real(low), real(high), number, records, matches)
    if number > LOW_QUALITY:
        gpu.launch(_serve_boxes, counts.shape[1], *inputs, number, records, holders, matches)
    return matches


def ignore_false_background(
    gpu: Device,
    crowds: NDArray[np.float32],
    crowd_offsets: NDArray[np.int64],
    candidates: NDArray[np.float32],
    offsets: NDArray[np.int64],
    matches: NDArray[np.int64],
) -> None:
    gpu.launch(
        _ignore_candidates, len(matches), crowds, crowd_offsets, candidates, offsets, matches
    )


def fill_ious(gpu: Device, boxes: NDArray, others: NDArray, ious: NDArray) -> None:
    gpu.launch(_fill_ious, ious.size, gpu.contiguous(boxes), others, ious)


def pair_in_order(
    gpu: Device, order: NDArray, most: int, column_of_row: NDArray, row_of_column: NDArray
) -> None:
    gpu.launch(_pair_in_order, 1, order, most, column_of_row, row_of_column)


def sample_matches(
    gpu: Device,
    matches: NDArray[np.int64],
    offsets: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    count: int,
    positive_fraction: float,
) -> NDArray[np.int8]:
    samples = gpu.xp.zeros(len(matches), np.int8)
    gpu.launch(
        _sample_images, len(seeds), matches, offsets, seeds, count, int(count * positive_fraction),
        gpu.empty(len(matches) + len(seeds), np.int32), samples,
    )  # fmt: skip
    return samples


def _image_of(offsets: NDArray, index: int) -> int:
    """The list that holds element `index`. offsets: (B + 1,)."""
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if offsets[middle] <= index:
            low = middle
        else:
            high = middle
    return low


def _own(values: NDArray, images: NDArray, starts: int, totals: int, image: int) -> NDArray:
    count = images[totals, image + 1] - images[totals, image]
    return values[images[starts, image] : images[starts, image] + count]


def _note_record(
    iou: float, first: int, last: int, record: float, holder: int, last_holder: int
) -> tuple[float, int, int]:
    if iou > record:
        return iou, first, last
    if iou == record:
        return record, min(holder, first), max(last_holder, last)
    return record, holder, last_holder


@entry
def _find_records(
    thread: int, boxes: RealRows, candidates: RealRows, images: IndexRows, records: RealRows,
    holders: IndexPlanes,
) -> None:  # fmt: skip
    index, part = thread // len(records), thread % len(records)
    image = _image_of(images[_BOX_TOTALS], index)
    box = matching.corners_of(
        boxes, images[_BOX_STARTS, image] + index - images[_BOX_TOTALS, image]
    )
    others = _own(candidates, images, _CANDIDATE_STARTS, _CANDIDATE_TOTALS, image)
    record, first, last = records.dtype.type(0), 0, 0
    for other in range(part, len(others), len(records)):
        iou = matching.iou_of(box, matching.corners_of(others, other))
        record, first, last = _note_record(iou, other, other, record, first, last)
    records[part, index], holders[part, index, 0], holders[part, index, 1] = record, first, last


@entry
def _join_records(index: int, records: RealRows, holders: IndexPlanes) -> None:
    """Leave a box's best IoU over all parts, and its first and last holder, in part 0."""
    record, first, last = records.dtype.type(0), 0, 0
    for part in range(len(records)):
        one, other = holders[part, index, 0], holders[part, index, 1]
        record, first, last = _note_record(records[part, index], one, other, record, first, last)
    records[0, index], holders[0, index, 0], holders[0, index, 1] = record, first, last


@entry
def _match_candidates(
    index: int, boxes: RealRows, candidates: RealRows, images: IndexRows, low: float, high: float,
    rule: int, records: RealRows, matches: Indices,
) -> None:  # fmt: skip
    image = _image_of(images[_CANDIDATE_TOTALS], index)
    place = images[_CANDIDATE_STARTS, image] + index - images[_CANDIDATE_TOTALS, image]
    candidate = matching.corners_of(candidates, place)
    own = _own(boxes, images, _BOX_STARTS, _BOX_TOTALS, image)
    best, nearest, holds_a_record = boxes.dtype.type(-1), BACKGROUND, False
    for box in range(len(own)):
        iou = matching.iou_of(matching.corners_of(own, box), candidate)
        if matching.beats(iou, best, rule == LAST_BEST):
            best, nearest = iou, box
        if rule == LOW_QUALITY and iou > 0:
            holds_a_record |= iou == records[0, images[_BOX_TOTALS, image] + box]
    matches[index] = nearest if holds_a_record else matching.verdict(best, nearest, low, high)


@entry
def _serve_boxes(
    image: int, boxes: RealRows, candidates: RealRows, images: IndexRows, rule: int,
    records: RealRows, holders: IndexPlanes, matches: Indices,
) -> None:  # fmt: skip
    own = _own(boxes, images, _BOX_STARTS, _BOX_TOTALS, image)
    if len(own) > 0:
        matching.give_each_box_a_candidate(
            own,
            _own(candidates, images, _CANDIDATE_STARTS, _CANDIDATE_TOTALS, image),
            rule,
            _own(records[0], images, _BOX_TOTALS, _BOX_TOTALS, image),
            _own(holders[0], images, _BOX_TOTALS, _BOX_TOTALS, image),
            _own(matches, images, _CANDIDATE_TOTALS, _CANDIDATE_TOTALS, image),
        )


@entry
def _ignore_candidates(
    index: int, crowds: Rois, crowd_offsets: Indices, candidates: Rois, offsets: Indices,
    matches: Indices,
) -> None:  # fmt: skip
    image = _image_of(offsets, index)
    own = crowds[crowd_offsets[image] : crowd_offsets[image + 1]]
    if matching.is_false_background(matching.corners_of(candidates, index), matches[index], own):
        matches[index] = IGNORED


@entry
def _fill_ious(thread: int, boxes: RealRows, others: RealRows, ious: RealRows) -> None:
    index, other = thread // others.shape[1], thread % others.shape[1]
    corners = (others[0, other], others[1, other], others[2, other], others[3, other])
    ious[index, other] = matching.iou_of(matching.corners_of(boxes, index), corners)


@entry
def _pair_in_order(
    thread: int, order: Indices, most: int, column_of_row: Indices, row_of_column: Indices
) -> None:
    matching.pair_matrix(order, most, column_of_row, row_of_column)


@entry
def _sample_images(
    image: int, matches: Indices, offsets: Indices, seeds: _Seeds, count: int, positives: int,
    pool: _Pool, samples: _Samples,
) -> None:  # fmt: skip
    start, stop = offsets[image], offsets[image + 1]
    own = pool[start + image : stop + image + 1]
    sample_image(matches, start, stop, seeds[image], count, positives, own, samples)
