"""ROIAlign of object masks: Mask R-CNN's mask targets.

The operator is separable: target = Wy @ mask @ Wx.T. With Wy summed down the rows, a span adds the
difference of two rows of that table to the bins that sample its column, whatever its length. A
bitmap is blended down its rows first, and then along the one line that remains.

Sample positions are float32 and computed in MXNet's and torchvision's order, so that a sample on
the edge of the image, or a box on the edge of another adaptive ratio, falls as it does there.
Weights are rounded so that sums of them are exact. The order of adding them then makes no
difference, and a GPU, which keeps no table, gets the same bits.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.kernels.compiler import f32, i32, i64, kernel, scalar, u64
from workflow.kernels.masks.spans import Spans
from workflow.kernels.vectors import LANES, SQUARE, broadcast, load, store, transpose

_X, _Y = 0, 1
_ZERO = f32(-0.0)  # Adding to this zero compiles to no instruction.

# The stored value is floor(target * scale + bias); float32 keeps the target itself. A target of
# exactly a half can be computed a little under it.
QUANTISERS = {"f": (0.0, 0.0), "B": (255.0, 0.5), "?": (1.0, 0.5 + 1e-6)}


class _Taps(NamedTuple):
    """One RoI's samples along each axis. Sample s of bin b is entry s * bins + b.

    pixels: uint32 (2, T), the pixel at or before each sample.
    weights, next_weights: float32 (2, T), that pixel's weight, and the next pixel's.
    """

    pixels: NDArray[np.uint32]
    weights: NDArray[np.float32]
    next_weights: NDArray[np.float32]


def _reserve_taps(rois: NDArray[np.float32], bins: int, sample_ratio: int) -> _Taps:
    count = bins * sample_ratio
    if sample_ratio <= 0:
        count = int((rois[:, 2:] - rois[:, :2]).max(initial=1) * 1.001) + 2 * bins
    shape = (2, count + LANES)
    return _Taps(
        np.empty(shape, np.uint32), np.empty(shape, np.float32), np.empty(shape, np.float32)
    )


def span_targets(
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
    """Crop each RoI's matched mask to a target.

    heights, widths: (M,), of each object's image.
    rois: (R, 4), x1 y1 x2 y2, finite. matches: (R,), below M; a negative one gives zeros.
    Returns (R, *mask_size): float32 in 0..1, uint8 in 0..255, or bool (at least a half).
    """
    shape = (len(rois), *mask_size)
    # Whole squares are written, so the last target needs room after it.
    room = np.empty(math.prod(shape) + SQUARE * (mask_size[1] + 1), dtype)
    scale, bias = QUANTISERS[room.dtype.char]
    values = room.view(np.uint8) if room.dtype == np.bool_ else room
    rows, columns = heights.max(initial=0) + 2, mask_size[1] + SQUARE
    _span_targets(
        spans.table, spans.start, spans.stop, heights, widths, rois, matches, mask_size[0],
        mask_size[1], sample_ratio, aligned, f32(scale), f32(bias),
        *_reserve_taps(rois, max(mask_size), sample_ratio), np.empty(rows * LANES, np.float32),
        np.empty(rows, np.uint32), np.empty(widths.max(initial=0) + 2, np.uint32),
        np.empty(columns * LANES, np.float32), np.empty(columns * LANES, values.dtype), values,
    )  # fmt: skip
    return np.ndarray(shape, dtype, room)


def batch_targets(
    spans: Spans, shape: tuple[int, int, int, int], rois: NDArray[np.float32],
    matches: NDArray[np.int64], mask_size: Sequence[int], sample_ratio: int, aligned: bool,
) -> NDArray[np.float32]:  # fmt: skip
    """As `span_targets`, for masks of `shape`: B images of M each, then their height and width.

    rois: (..., 4). matches: (...), below M; flattened, both go image by image, in equal shares.
    Returns (..., *mask_size).
    """
    images, objects, height, width = shape
    masks = matches.reshape(images, -1)
    if images > 1:
        masks = np.where(masks < 0, -1, masks + objects * np.arange(images)[:, None])
    targets = span_targets(
        spans, np.full(len(spans), height), np.full(len(spans), width), rois.reshape(-1, 4),
        masks.ravel(), mask_size=mask_size, sample_ratio=sample_ratio, aligned=aligned,
    )  # fmt: skip
    return targets.reshape(*matches.shape, *mask_size)


def bitmap_targets(
    masks: NDArray,
    rois: NDArray[np.float32],
    matches: NDArray[np.int64],
    sample_ratio: int,
    aligned: bool,
    targets: NDArray,
) -> None:
    """As `span_targets`, for masks (..., M, H, W) of any numbers.

    rois: (..., R, 4). matches: (..., R). targets: float (..., R, h, w), to be filled.
    """
    masks = masks.view(np.uint8) if masks.dtype == np.bool_ else masks
    taps = _reserve_taps(rois.reshape(-1, 4), max(targets.shape[-2:]), sample_ratio)
    lines = np.empty((4, masks.shape[-1] + 1), targets.dtype)
    for image in product(*map(range, matches.shape[:-1])):
        _bitmap_targets(
            masks[image], rois[image], matches[image], sample_ratio, aligned, *taps, lines,
            targets[image],
        )  # fmt: skip


@scalar
def cut_into_bins(
    low: float, high: float, bins: int, sample_ratio: int, aligned: bool
) -> tuple[float, float, int]:
    """Divide one axis of a RoI. Returns where its bins start, their length, and their samples."""
    shift = f32(0.5) if aligned else f32(0)
    start = low - shift
    length = high - shift - start
    if not aligned:
        length = max(length, f32(1))
    step = length / f32(bins)
    return start, step, sample_ratio if sample_ratio > 0 else max(i64(np.ceil(step)), 0)


@scalar
def place_sample(
    start: float, step: float, samples: int, bin_index: int, sample: int, size: int
) -> tuple[int, float, float]:
    """The pixel at or before a sample, its weight and the next one's; 0 off the image."""
    position = start + f32(bin_index) * step + (f32(sample) + f32(0.5)) * step / f32(samples)
    whole = f32(1) if (position >= f32(-1)) & (position <= f32(size)) else f32(0)
    position = min(max(position, f32(0)), f32(size - 1))
    # Adding and subtracting the largest possible sum rounds the weight.
    next_weight = (position - np.floor(position) + f32(samples) - f32(samples)) * whole
    return i32(position), whole - next_weight, next_weight


@scalar
def sample_weight(across: int, down: int) -> float:
    return f32(1) / f32(max(across * down, 1))


@scalar
def quantise(total: float, share: float, scale: float, bias: float) -> float:
    """Convert a bin's summed samples to the value that is stored. See QUANTISERS."""
    value = min(total * share, f32(1))
    return np.floor(value * scale + bias) if scale else value


@scalar
def weigh_two_spans(
    spans: NDArray, one: int, stop: int, column: int, weight: float, next_weight: float
) -> tuple[float, int, float]:
    """A sample's weight on span `one`; then the next span before `stop` and the weight on that.

    Spans are added two at a time, because most samples have one in each of their two columns.
    """
    other = u64(min(one + 1, stop - 1))
    on_one = weight if spans[u64(one), 0] == column else next_weight
    on_other = weight if spans[other, 0] == column else next_weight
    return on_one, other, on_other if one + 1 < stop else f32(0)


@scalar
def _place_samples(
    roi: NDArray, axis: int, bins: int, size: int, sample_ratio: int, aligned: bool, taps: _Taps
) -> tuple[int, int, int]:
    """Fill one axis of `taps`.

    Returns the samples in each bin, and the half-open range within 0..size + 1 that they read.
    """
    start, step, samples = cut_into_bins(roi[axis], roi[axis + 2], bins, sample_ratio, aligned)
    if samples == 0:
        return 0, 0, 0
    for sample in range(samples):
        for bin_index in range(-(-bins // LANES) * LANES):
            pixel, weight, next_weight = place_sample(
                start, step, samples, i32(bin_index), sample, size
            )
            tap = u64(sample * bins) + u64(bin_index)
            taps.pixels[axis, tap] = pixel
            taps.weights[axis, tap] = weight
            taps.next_weights[axis, tap] = next_weight
    first, last = i64(taps.pixels[axis, 0]), i64(taps.pixels[axis, samples * bins - 1])
    # One more on each side, as rounding can put a sample a little out of order.
    return samples, max(min(first, last) - 1, 0), min(max(first, last) + 3, size + 1)


@scalar
def _sum_row_weights(
    taps: _Taps, samples: int, bins: int, first_bin: int, top: int, bottom: int,
    place_of_row: NDArray, summed: NDArray,
) -> None:  # fmt: skip
    """Tabulate the weights of LANES bins on the rows above y, for top <= y <= bottom.

    They are the vector at place_of_row[y] in `summed`. Rows that no sample reads share a vector, so
    a tall RoI costs little more than a short one.
    """
    for row in range(u64(top), u64(bottom + 1)):
        place_of_row[row] = 0
    for tap in range(samples * bins):
        place_of_row[taps.pixels[_Y, tap] + u64(1)] = LANES
        place_of_row[taps.pixels[_Y, tap] + u64(2)] = LANES
    last = 0
    for row in range(u64(top), u64(bottom + 1)):
        last += place_of_row[row]
        place_of_row[row] = last
    summed[: last + LANES] = 0
    for sample in range(samples):
        for lane in range(min(bins - first_bin, LANES)):
            tap = u64(sample * bins + first_bin + lane)
            place = place_of_row[taps.pixels[_Y, tap] + u64(1)] + u64(lane)
            summed[place] += taps.weights[_Y, tap]
            summed[place + u64(LANES)] += taps.next_weights[_Y, tap]
    total = broadcast(f32(0))
    for start in range(0, last + 1, LANES):
        total = total + load(summed, start)
        store(summed, start, total)


@scalar
def _index_columns(table: NDArray, start: int, stop: int, width: int, first_span: NDArray) -> None:
    """Make start + first_span[x] the object's first span that is not left of column x."""
    for column in range(width + 2):
        first_span[column] = stop - start
    if start == stop:
        return
    for span in range(stop - 1, start - 1, -1):
        first_span[table[u64(span), 0]] = span - start
    following = first_span[width]
    for column in range(i64(table[stop - 1, 0]), i64(table[start, 0]), -1):
        following = min(following, first_span[u64(column)])
        first_span[u64(column)] = following
    for column in range(table[start, 0]):
        first_span[column] = 0


@scalar
def _weights_on_span(
    spans: NDArray, span: int, top: int, bottom: int, place_of_row: NDArray, summed: NDArray
) -> Any:
    """The vector of the bins' weights on a span's rows."""
    start = place_of_row[u64(min(max(i64(spans[u64(span), 1]), top), bottom))]
    stop = place_of_row[u64(min(max(i64(spans[u64(span), 2]), top), bottom))]
    return load(summed, stop) - load(summed, start)


@scalar
def _add_spans(
    spans: NDArray, first_span: NDArray, taps: _Taps, samples: int, bins: int, top: int,
    bottom: int, place_of_row: NDArray, summed: NDArray, totals: NDArray,
) -> None:  # fmt: skip
    """Sum one object's `spans` into `totals`: a vector of rows for each of the target's columns."""
    for bin_index in range(bins):
        total = broadcast(f32(0))
        for sample in range(samples):
            tap = u64(sample * bins + bin_index)
            column = taps.pixels[_X, tap]
            weight, next_weight = taps.weights[_X, tap], taps.next_weights[_X, tap]
            one, stop = i64(first_span[column]), i64(first_span[column + u64(2)])
            while one < stop:
                a, other, b = weigh_two_spans(spans, one, stop, column, weight, next_weight)
                on_one = _weights_on_span(spans, one, top, bottom, place_of_row, summed)
                on_other = _weights_on_span(spans, other, top, bottom, place_of_row, summed)
                total = total + (broadcast(a) * on_one + broadcast(b) * on_other)
                one += 2
        store(totals, bin_index * LANES, total)


@scalar
def _store_rows(values: NDArray, rows: int, columns: int, targets: NDArray, place: int) -> None:
    """Transpose a vector for each column into `rows` rows from `place` on.

    Squares spill to the right and downwards, onto what is written later.
    """
    for row in range(0, rows, SQUARE):
        for column in range((columns - 1) // SQUARE * SQUARE, -1, -SQUARE):
            corner = place + row * columns + column
            transpose(values, column * LANES + row, LANES, targets, corner, columns)


@kernel
def _span_targets(
    table: NDArray, start: NDArray, stop: NDArray, heights: NDArray, widths: NDArray, rois: NDArray,
    matches: NDArray, rows: int, columns: int, sample_ratio: int, aligned: bool, scale: float,
    bias: float, pixels: NDArray, weights: NDArray, next_weights: NDArray, summed: NDArray,
    place_of_row: NDArray, first_span: NDArray, totals: NDArray, values: NDArray, targets: NDArray,
) -> None:  # fmt: skip
    taps = _Taps(pixels, weights, next_weights)
    indexed = -1
    for index in range(len(rois)):
        match, roi, place = matches[index], rois[index], index * rows * columns
        if match < 0:
            targets[place : place + rows * columns] = 0
            continue
        across, _, _ = _place_samples(roi, _X, columns, widths[match], sample_ratio, aligned, taps)
        down, top, bottom = _place_samples(
            roi, _Y, rows, heights[match], sample_ratio, aligned, taps
        )
        share = sample_weight(across, down)
        if match != indexed:
            _index_columns(table, start[match], stop[match], widths[match], first_span)
            indexed = match
        for row in range(0, rows, LANES):
            _sum_row_weights(taps, down, rows, row, top, bottom, place_of_row, summed)
            _add_spans(
                table[start[match] :], first_span, taps, across, columns, top, bottom,
                place_of_row, summed, totals,
            )  # fmt: skip
            for each in range(columns * LANES):
                values[each] = quantise(totals[each], share, scale, bias)
            _store_rows(values, min(rows - row, LANES), columns, targets, place + row * columns)


@scalar
def _blend_rows(
    mask: NDArray,
    left: int,
    taps: _Taps,
    samples: int,
    share: float,
    bins: int,
    bin_index: int,
    line: NDArray,
) -> None:
    """Set `line` to one bin's weighted sum of the mask's rows, from column `left` on."""
    last = len(mask) - 1
    for sample in range(0, samples, 2):  # Two samples at a time halve the traffic through `line`.
        one = u64(sample * bins + bin_index)
        other = u64(min(sample + 1, samples - 1) * bins + bin_index)
        other_share = share * f32(sample + 1 < samples)
        w0, w1 = taps.weights[_Y, one] * share, taps.next_weights[_Y, one] * share
        w2, w3 = taps.weights[_Y, other] * other_share, taps.next_weights[_Y, other] * other_share
        r0, r2 = taps.pixels[_Y, one], taps.pixels[_Y, other]
        r1, r3 = u64(min(i64(r0) + 1, last)), u64(min(i64(r2) + 1, last))
        for x in range(len(line)):
            column = u64(left) + u64(x)
            from_one = w0 * mask[r0, column] + w1 * mask[r1, column]
            from_other = w2 * mask[r2, column] + w3 * mask[r3, column]
            line[x] = (line[x] if sample > 0 else _ZERO) + (from_one + from_other)


@scalar
def _blend_columns(
    lines: NDArray, taps: _Taps, samples: int, first_row: int, target: NDArray
) -> None:
    """Fill four rows from four lines, reading each tap once. Extra lines go to the last row."""
    last, bins = len(target) - 1, target.shape[1]
    row0, row1 = target[u64(first_row)], target[u64(min(first_row + 1, last))]
    row2, row3 = target[u64(min(first_row + 2, last))], target[u64(min(first_row + 3, last))]
    for bin_index in range(bins):
        total0 = total1 = total2 = total3 = _ZERO
        for sample in range(samples):
            tap = u64(sample * bins + bin_index)
            left, right = taps.pixels[_X, tap], taps.pixels[_X, tap] + u64(1)
            weight, next_weight = taps.weights[_X, tap], taps.next_weights[_X, tap]
            total0 += weight * lines[0, left] + next_weight * lines[0, right]
            total1 += weight * lines[1, left] + next_weight * lines[1, right]
            total2 += weight * lines[2, left] + next_weight * lines[2, right]
            total3 += weight * lines[3, left] + next_weight * lines[3, right]
        row0[bin_index], row1[bin_index] = total0, total1
        row2[bin_index], row3[bin_index] = total2, total3


@kernel
def _bitmap_targets(
    masks: NDArray, rois: NDArray, matches: NDArray, sample_ratio: int, aligned: bool,
    pixels: NDArray, weights: NDArray, next_weights: NDArray, lines: NDArray, targets: NDArray,
) -> None:  # fmt: skip
    _, height, width = masks.shape
    _, rows, columns = targets.shape
    taps = _Taps(pixels, weights, next_weights)
    lines[:, width] = 0
    for index in range(len(rois)):
        roi = rois[index]
        across, left, right = _place_samples(roi, _X, columns, width, sample_ratio, aligned, taps)
        down, _, _ = _place_samples(roi, _Y, rows, height, sample_ratio, aligned, taps)
        if matches[index] < 0 or across == 0 or down == 0:
            targets[index].reshape(-1)[:] = 0
            continue
        length = min(-((left - min(right, width)) // LANES) * LANES, width)
        left = min(left, width - length)
        mask, share = masks[matches[index]], sample_weight(across, down)
        is_ratio_2 = across == 2 and down == 2  # It compiles to tighter loops.
        for first_row in range(0, rows, 4):
            for step in range(4):
                row, line = min(first_row + step, rows - 1), lines[step, left : left + length]
                if is_ratio_2:
                    _blend_rows(mask, left, taps, 2, share, rows, row, line)
                else:
                    _blend_rows(mask, left, taps, down, share, rows, row, line)
            if is_ratio_2:
                _blend_columns(lines, taps, 2, first_row, targets[index])
            else:
                _blend_columns(lines, taps, across, first_row, targets[index])
