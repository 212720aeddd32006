"""Mask targets, with a thread for some rows of one column of one target."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.gpu.checks import report
from workflow.gpu.cuda_kernels import ArrayType, Indices, Rois, SpanTable, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.boxes.regression import is_within
from workflow.kernels.compiler import f32, f64, i32, i64
from workflow.kernels.masks import roi_align
from workflow.kernels.masks.merge import first_span_from
from workflow.kernels.masks.roi_align import cut_into_bins, place_sample, sample_weight
from workflow.kernels.masks.spans import Spans
from workflow.limits import MAX_COORDINATE, MAX_SAMPLE_RATIO

_Quantised = Annotated[NDArray, ArrayType(3, "uint8 float32")]
_Floats = Annotated[NDArray, ArrayType(3, "float32")]
_Masks = Annotated[NDArray, ArrayType(3, "uint8 float32 float64")]
_Targets = Annotated[NDArray, ArrayType(3, "float32 float32 float64")]

_Axis = tuple[float, float, int]  # from `cut_into_bins`
# The pixel at or before a sample, its weight and the next one's, and their spans' start and stop.
_Sample = tuple[int, float, float, int, int]
_Pair = tuple[float, int, int, float, int, int]  # two spans: a sample's weight, top and bottom

# The rows of a column share their samples' x positions, so a thread takes as many rows as still
# leaves the GPU this many threads.
_ENOUGH_THREADS = 200_000
_SLACK = 16  # samples: more than float32 can misplace one by


def span_targets(
    gpu: Device,
    spans: Spans,
    heights: NDArray[np.int64],
    widths: NDArray[np.int64],
    rois: NDArray[np.float32],
    matches: NDArray[np.int64],
    *,
    mask_size: Sequence[int],
    sample_ratio: int,
    aligned: bool,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """`Backend.span_targets`, with the CPU's results bit for bit."""
    targets = gpu.empty((len(rois), *mask_size), dtype)
    bands, threads = _bands(*targets.shape)
    gpu.launch(
        _span_targets, threads, spans.table, spans.start, spans.stop, heights, widths, rois,
        matches, sample_ratio, aligned, *roi_align.QUANTISERS[targets.dtype.char], bands,
        targets.view(np.uint8) if targets.dtype == np.bool_ else targets,
    )  # fmt: skip
    return targets


def batch_targets(
    gpu: Device, spans: Spans, shape: tuple[int, int, int, int], rois: NDArray[np.float32],
    matches: NDArray[np.int64], mask_size: Sequence[int], sample_ratio: int, aligned: bool,
) -> NDArray[np.float32]:  # fmt: skip
    """`Backend.batch_targets`. The kernel checks the RoIs and matches: see `_is_usable`."""
    images, objects, height, width = shape
    targets, faults = gpu.empty((*matches.shape, *mask_size), np.float32), gpu.faults
    bands, threads = _bands(matches.size, *mask_size)
    gpu.launch(
        _batch_targets, threads, spans.table, spans.start, spans.stop, objects, height, width,
        matches.size // images, rois, matches, sample_ratio, aligned, bands, targets,
        faults.pointer, faults.launch.ticket,
    )  # fmt: skip
    return targets


def bitmap_targets(
    gpu: Device,
    masks: NDArray,
    rois: NDArray[np.float32],
    matches: NDArray[np.int64],
    sample_ratio: int,
    aligned: bool,
    targets: NDArray,
) -> None:
    """`Backend.bitmap_targets`. The kernel checks the RoIs and matches: see `_is_usable`.

    Masks that are not contiguous bytes or floats are copied.
    """
    if masks.dtype.char in "?B":
        masks = gpu.contiguous(masks).view(np.uint8)
    else:
        masks = gpu.contiguous(masks, targets.dtype)
    objects, height, width = masks.shape[-3:]
    rows, columns = targets.shape[-2:]
    bands, threads = _bands(matches.size, rows, columns)
    is_ratio_2, faults = sample_ratio == 2 and height > 1 and width > 1, gpu.faults
    gpu.launch(
        _bitmap_targets_ratio_2 if is_ratio_2 else _bitmap_targets, threads, masks, objects,
        matches.shape[-1], rois, matches, sample_ratio, aligned, bands, targets, faults.pointer,
        faults.launch.ticket,
    )  # fmt: skip


def _bands(count: int, rows: int, columns: int) -> tuple[int, int]:
    """How many threads share a column of each of `count` targets, and how many there are."""
    bands = -(-rows // (count * rows * columns // _ENOUGH_THREADS or 1))
    return bands, count * bands * columns


def _place_thread(thread: int, bands: int, targets: NDArray) -> tuple[int, int, int]:
    """A thread's target, first row and column. It takes every `bands`th row from there."""
    line, column = thread // targets.shape[2], thread % targets.shape[2]
    return line // bands, line % bands, column


def _fill_band(target: NDArray, band: int, bands: int, column: int, value: float) -> None:
    for row in range(band, len(target), bands):
        target[row, column] = value


def _is_usable(
    rois: NDArray, matches: NDArray, index: int, objects: int, faults: NDArray, ticket: int
) -> bool:
    """Whether a RoI and its match are valid. If not, that is reported, and the target is NaN."""
    for corner in range(4):
        if not is_within(rois[index, corner], f32(MAX_COORDINATE)):
            report(faults, ticket, 0, 4 * index + corner)
            return False
    if matches[index] >= objects:
        report(faults, ticket, 1, index)
    return matches[index] < objects


def _samples_on_image(axis: _Axis, bin_index: int, size: int) -> tuple[int, int]:
    """Bound the range of a bin's samples that lie on the image. A huge RoI has millions off it."""
    start, step, samples = axis
    if samples <= MAX_SAMPLE_RATIO:
        return 0, samples
    edge, spacing = f64(start) + f64(step) * bin_index, f64(step) / samples
    return max(i64(-edge / spacing) - _SLACK, 0), min(
        i64((size - edge) / spacing) + _SLACK, samples
    )


def _weight_on_rows(axis: _Axis, row: int, height: int, top: int, bottom: int) -> float:
    """A target row's weight on the mask's rows top..bottom."""
    total = f32(0)
    first, last = _samples_on_image(axis, row, height)
    for sample in range(first, last):
        pixel, weight, next_weight = place_sample(*axis, i32(row), sample, height)
        total += weight if pixel >= top and pixel < bottom else f32(0)
        total += next_weight if i32(pixel + 1) >= top and i32(pixel + 1) < bottom else f32(0)
    return total


def _find_sample(spans: NDArray, x: _Axis, column: int, sample: int, width: int) -> _Sample:
    pixel, weight, next_weight = place_sample(*x, i32(column), sample, width)
    start = first_span_from(spans, 0, len(spans), i64(pixel))
    stop = start
    while stop < len(spans) and spans[stop, 0] < pixel + 2:
        stop += 1
    return pixel, weight, next_weight, start, stop


def _two_spans(spans: NDArray, sample: _Sample, one: int) -> _Pair:
    pixel, weight, next_weight, stop = sample[0], sample[1], sample[2], sample[4]
    if one >= stop:
        return f32(0), i32(0), i32(0), f32(0), i32(0), i32(0)
    a, other, b = roi_align.weigh_two_spans(spans, one, stop, i64(pixel), weight, next_weight)
    return a, i32(spans[one, 1]), i32(spans[one, 2]), b, i32(spans[other, 1]), i32(spans[other, 2])


def _weigh(pair: _Pair, y: _Axis, row: int, height: int) -> float:
    a, top, bottom, b, other_top, other_bottom = pair
    a *= _weight_on_rows(y, row, height, top, bottom)
    return a + b * _weight_on_rows(y, row, height, other_top, other_bottom)


def _add_spans(
    total: float, spans: NDArray, sample: _Sample, skipped: int, y: _Axis, row: int, height: int
) -> float:
    """Add a sample's spans, after the first `skipped`, to a target's value in the CPU's order."""
    for one in range(sample[3] + skipped, sample[4], 2):
        total += _weigh(_two_spans(spans, sample, one), y, row, height)
    return total


def _sum_band(
    spans: NDArray, height: int, width: int, roi: NDArray, sample_ratio: int, aligned: bool,
    scale: float, bias: float, target: NDArray, band: int, bands: int, column: int,
) -> None:  # fmt: skip
    """Fill a band of rows in one column of one target, from one object's spans."""
    rows, columns = target.shape[0], target.shape[1]
    if sample_ratio == 2:  # As a constant, it unrolls loops, and rows share the spans' loads.
        x = cut_into_bins(roi[0], roi[2], columns, 2, aligned)
        y = cut_into_bins(roi[1], roi[3], rows, 2, aligned)
        left = _find_sample(spans, x, column, 0, width)
        right = _find_sample(spans, x, column, 1, width)
        on_left, on_right = _two_spans(spans, left, left[3]), _two_spans(spans, right, right[3])
        has_more = left[4] - left[3] > 2 or right[4] - right[3] > 2
        for row in range(band, rows, bands):
            total, later = _weigh(on_left, y, row, height), _weigh(on_right, y, row, height)
            if has_more:
                total = _add_spans(total, spans, left, 2, y, row, height) + later
                total = _add_spans(total, spans, right, 2, y, row, height)
            else:
                total += later
            target[row, column] = roi_align.quantise(total, sample_weight(2, 2), scale, bias)
        return
    x = cut_into_bins(roi[0], roi[2], columns, sample_ratio, aligned)
    y = cut_into_bins(roi[1], roi[3], rows, sample_ratio, aligned)
    first, last = _samples_on_image(x, column, width)
    for row in range(band, rows, bands):
        total = f32(0)
        for sample in range(first, last):
            found = _find_sample(spans, x, column, sample, width)
            total = _add_spans(total, spans, found, 0, y, row, height)
        target[row, column] = roi_align.quantise(total, sample_weight(x[2], y[2]), scale, bias)


@cuda_kernel
def _span_targets(
    thread: int, table: SpanTable, start: Indices, stop: Indices, heights: Indices, widths: Indices,
    rois: Rois, matches: Indices, sample_ratio: int, aligned: bool, scale: float, bias: float,
    bands: int, targets: _Quantised,
) -> None:  # fmt: skip
    index, band, column = _place_thread(thread, bands, targets)
    match = matches[index]
    if match < 0:
        _fill_band(targets[index], band, bands, column, f32(0))
        return
    _sum_band(
        table[start[match] : stop[match]], heights[match], widths[match], rois[index], sample_ratio,
        aligned, f32(scale), f32(bias), targets[index], band, bands, column,
    )  # fmt: skip


@cuda_kernel
def _batch_targets(
    thread: int, table: SpanTable, start: Indices, stop: Indices, objects: int, height: int,
    width: int, rois_per_image: int, rois: Rois, matches: Indices, sample_ratio: int, aligned: bool,
    bands: int, targets: _Floats, faults: Indices, ticket: int,
) -> None:  # fmt: skip
    index, band, column = _place_thread(thread, bands, targets)
    is_usable = _is_usable(rois, matches, index, objects, faults, ticket)
    if not is_usable or matches[index] < 0:
        _fill_band(targets[index], band, bands, column, f32(0 if is_usable else np.nan))
        return
    mask = index // rois_per_image * objects + matches[index]
    _sum_band(
        table[start[mask] : stop[mask]], height, width, rois[index], sample_ratio, aligned, f32(0),
        f32(0), targets[index], band, bands, column,
    )  # fmt: skip


def _place_pair(
    axis: _Axis, bin_index: int, sample: int, size: int, gap: int
) -> tuple[int, float, float]:
    """As `place_sample`, but the pixel that is `gap` further on, 1 or 0, is on the image too."""
    pixel, weight, next_weight = place_sample(*axis, i32(bin_index), sample, size)
    if pixel >= i32(size - gap):
        return i32(pixel - 1), next_weight, weight
    return pixel, weight, next_weight


def _blend_band(
    thread: int, masks: NDArray, objects: int, rois_per_image: int, rois: NDArray, matches: NDArray,
    sample_ratio: int, aligned: bool, bands: int, targets: NDArray, faults: NDArray, ticket: int,
    row_gap: int, column_gap: int,
) -> None:  # fmt: skip
    """Fill a band of rows in one column of one target."""
    height, width = masks.shape[1], masks.shape[2]
    rows, columns = targets.shape[1], targets.shape[2]
    index, band, column = _place_thread(thread, bands, targets)
    roi, target = rois[index], targets[index]
    is_usable = _is_usable(rois, matches, index, objects, faults, ticket)
    if not is_usable or matches[index] < 0:
        _fill_band(target, band, bands, column, f32(0 if is_usable else np.nan))
        return
    mask = masks[index // rois_per_image * objects + matches[index]]
    x = cut_into_bins(roi[0], roi[2], columns, sample_ratio, aligned)
    y = cut_into_bins(roi[1], roi[3], rows, sample_ratio, aligned)
    first_across, last_across = _samples_on_image(x, column, width)
    for row in range(band, rows, bands):
        total = target.dtype.type(0)
        first_down, last_down = _samples_on_image(y, row, height)
        for down in range(first_down, last_down):
            top, on_top, on_bottom = _place_pair(y, row, down, height, row_gap)
            upper, lower = mask[top], mask[top + row_gap]
            for across in range(first_across, last_across):
                left, on_left, on_right = _place_pair(x, column, across, width, column_gap)
                total += on_top * (on_left * upper[left] + on_right * upper[left + column_gap])
                total += on_bottom * (on_left * lower[left] + on_right * lower[left + column_gap])
        target[row, column] = total * sample_weight(x[2], y[2])


@cuda_kernel
def _bitmap_targets(
    thread: int, masks: _Masks, objects: int, rois_per_image: int, rois: Rois, matches: Indices,
    sample_ratio: int, aligned: bool, bands: int, targets: _Targets, faults: Indices, ticket: int,
) -> None:  # fmt: skip
    _blend_band(
        thread, masks, objects, rois_per_image, rois, matches, sample_ratio, aligned, bands,
        targets, faults, ticket, int(masks.shape[1] > 1), int(masks.shape[2] > 1),
    )  # fmt: skip


@cuda_kernel
def _bitmap_targets_ratio_2(
    thread: int, masks: _Masks, objects: int, rois_per_image: int, rois: Rois, matches: Indices,
    sample_ratio: int, aligned: bool, bands: int, targets: _Targets, faults: Indices, ticket: int,
) -> None:  # fmt: skip
    """With the ratio and the gaps as constants, this compiles to straight code."""
    _blend_band(
        thread, masks, objects, rois_per_image, rois, matches, 2, aligned, bands, targets, faults,
        ticket, 1, 1,
    )  # fmt: skip
