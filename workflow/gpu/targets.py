"""Mask targets, with a thread for each value, or for a few of a bitmap's."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.gpu.cuda_kernels import ArrayType, Indices, Rois, SpanTable, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.compiler import f32, f64, i32, i64, u64
from workflow.kernels.masks import roi_align
from workflow.kernels.masks.merge import first_span_from
from workflow.kernels.masks.roi_align import cut_into_bins, place_sample, sample_weight
from workflow.kernels.masks.spans import Spans
from workflow.limits import MAX_SAMPLE_RATIO

_Quantised = Annotated[NDArray, ArrayType(3, "uint8 float32")]
_Masks = Annotated[NDArray, ArrayType(3, "uint8 float32 float64")]
_Targets = Annotated[NDArray, ArrayType(3, "float32 float32 float64")]

_Axis = tuple[float, float, int]  # from `cut_into_bins`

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
    gpu.launch(
        _span_targets, targets.size, spans.table, spans.start, spans.stop, heights, widths, rois,
        matches, sample_ratio, aligned, *roi_align.QUANTISERS[targets.dtype.char],
        targets.view(np.uint8) if targets.dtype == np.bool_ else targets,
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
    """`Backend.bitmap_targets`. Masks that are not contiguous bytes or floats are copied."""
    if masks.dtype.char in "?B":
        masks = gpu.contiguous(masks).view(np.uint8)
    else:
        masks = gpu.contiguous(masks, targets.dtype)
    *images, objects, height, width = masks.shape
    rows, columns = targets.shape[-2:]
    band = min(max(targets.size // _ENOUGH_THREADS, 1), rows)
    bands = -(-rows // band)
    is_ratio_2 = sample_ratio == 2 and min(height, width) > 1
    gpu.launch(
        _bitmap_targets_ratio_2 if is_ratio_2 else _bitmap_targets, matches.size * bands * columns,
        masks.reshape(math.prod(images) * objects, height, width), objects, matches.shape[-1],
        rois.reshape(-1, 4), matches.ravel(), sample_ratio, aligned, bands,
        targets.reshape(-1, rows, columns),
    )  # fmt: skip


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
        total += next_weight if pixel + 1 >= top and pixel + 1 < bottom else f32(0)
    return total


def _sum_spans(
    spans: NDArray, x: _Axis, y: _Axis, column: int, row: int, height: int, width: int
) -> float:
    """Sum one target value's samples, in the CPU's order."""
    total = f32(0)
    first, last = _samples_on_image(x, column, width)
    for sample in range(first, last):
        pixel, weight, next_weight = place_sample(*x, i32(column), sample, width)
        start = first_span_from(spans, 0, len(spans), i64(pixel))
        stop = start
        while stop < len(spans) and spans[stop, 0] < pixel + 2:
            stop += 1
        for one in range(start, stop, 2):
            a, other, b = roi_align.weigh_two_spans(
                spans, one, stop, i64(pixel), weight, next_weight
            )
            a *= _weight_on_rows(y, row, height, spans[u64(one), 1], spans[u64(one), 2])
            b *= _weight_on_rows(y, row, height, spans[other, 1], spans[other, 2])
            total += a + b
    return total


@cuda_kernel
def _span_targets(
    thread: int, table: SpanTable, start: Indices, stop: Indices, heights: Indices, widths: Indices,
    rois: Rois, matches: Indices, sample_ratio: int, aligned: bool, scale: float, bias: float,
    targets: _Quantised,
) -> None:  # fmt: skip
    rows, columns = targets.shape[1], targets.shape[2]
    # Neighbouring threads take one column, and so walk the same spans.
    index, column, row = thread // (rows * columns), thread // rows % columns, thread % rows
    match, roi = matches[index], rois[index]
    x = cut_into_bins(roi[0], roi[2], columns, sample_ratio, aligned)
    y = cut_into_bins(roi[1], roi[3], rows, sample_ratio, aligned)
    total = f32(0)
    if match >= 0:
        spans = table[start[match] : stop[match]]
        total = _sum_spans(spans, x, y, column, row, heights[match], widths[match])
    share = sample_weight(x[2], y[2])
    targets[index, row, column] = roi_align.quantise(total, share, f32(scale), f32(bias))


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
    sample_ratio: int, aligned: bool, bands: int, targets: NDArray, row_gap: int, column_gap: int,
) -> None:  # fmt: skip
    """Fill a band of rows in one column of one target."""
    height, width = masks.shape[1], masks.shape[2]
    rows, columns = targets.shape[1], targets.shape[2]
    index, band, column = thread // columns // bands, thread // columns % bands, thread % columns
    roi, target = rois[index], targets[index]
    if matches[index] < 0:
        for row in range(band, rows, bands):
            target[row, column] = 0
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
    sample_ratio: int, aligned: bool, bands: int, targets: _Targets,
) -> None:  # fmt: skip
    _blend_band(
        thread, masks, objects, rois_per_image, rois, matches, sample_ratio, aligned, bands,
        targets, int(masks.shape[1] > 1), int(masks.shape[2] > 1),
    )  # fmt: skip


@cuda_kernel
def _bitmap_targets_ratio_2(
    thread: int, masks: _Masks, objects: int, rois_per_image: int, rois: Rois, matches: Indices,
    sample_ratio: int, aligned: bool, bands: int, targets: _Targets,
) -> None:  # fmt: skip
    """With the ratio and the gaps as constants, this compiles to straight code."""
    _blend_band(
        thread, masks, objects, rois_per_image, rois, matches, 2, aligned, bands, targets, 1, 1
    )
