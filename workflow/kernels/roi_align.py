"""ROIAlign of object masks: Mask R-CNN's mask targets.

The operator is separable: target = Wy @ mask @ Wx.T. With Wy summed down the rows, a span adds the
difference of two rows of that table to the bins that sample its column, whatever its length. A
bitmap is blended down its rows first, and then along the one line that remains.

Sample positions are float32 and computed in MXNet's and torchvision's order, so that a sample on
the edge of the image, or a box on the edge of another adaptive ratio, falls as it does there.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.kernels.compiler import f32, i64, kernel, scalar, u64
from workflow.kernels.spans import Spans

_LANES = 32  # Bins are padded to whole vectors, which spares each short loop its scalar tail.

# The stored value is floor(target * scale + bias); float32 keeps the target itself. A target of
# exactly a half can be computed a little under it.
_QUANTISERS = {"float32": (0.0, 0.0), "uint8": (255.0, 0.5), "bool": (1.0, 0.5 + 1e-6)}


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
    dtype = np.dtype(dtype)
    targets = np.empty((len(rois), *mask_size), dtype)
    lanes = -(-mask_size[0] // _LANES) * _LANES
    rows = heights.max(initial=0) + 2
    scale, bias = _QUANTISERS[dtype.name]
    _span_targets(
        spans.table, spans.start, spans.stop, heights, widths, rois, matches, sample_ratio, aligned,
        f32(scale), f32(bias), np.empty((rows, lanes), np.float32),
        np.empty(rows, np.uint32), np.empty(widths.max(initial=0) + 2, np.uint64),
        np.empty((mask_size[1], lanes), np.float32),
        targets.view(np.uint8) if dtype == np.bool_ else targets,
    )  # fmt: skip
    return targets


def bitmap_targets(
    masks: NDArray,
    rois: NDArray[np.float32],
    matches: NDArray[np.int64],
    sample_ratio: int,
    aligned: bool,
    targets: NDArray,
) -> None:
    """As `span_targets`, for masks (M, H, W) of any numbers, into `targets`: float (R, h, w)."""
    columns = targets.shape[2]
    taps = columns * sample_ratio
    if sample_ratio <= 0:
        taps = int((rois[:, 2] - rois[:, 0]).max(initial=1) * 1.001) + 2 * columns
    _bitmap_targets(
        masks.view(np.uint8) if masks.dtype == np.bool_ else masks, rois, matches, sample_ratio,
        aligned, np.empty(masks.shape[2] + 1, targets.dtype), np.empty(taps, np.uint32),
        np.empty(2 * taps, np.float32), targets,
    )  # fmt: skip


@scalar
def _axis(
    low: float, high: float, bins: int, sample_ratio: int, aligned: bool
) -> tuple[float, float, int]:
    """Where the first bin starts, a bin's length, and the samples in each."""
    shift = f32(0.5 if aligned else 0.0)
    start = low - shift
    length = high - shift - start
    if not aligned:
        length = max(length, f32(1))
    step = length / f32(bins)
    return start, step, sample_ratio if sample_ratio > 0 else max(int(np.ceil(step)), 0)


@scalar
def _sample(
    start: float, step: float, samples: int, bin_index: int, sample: int, size: int
) -> tuple[int, float, float]:
    """The pixel at or before one sample, its weight in the bin, and the next pixel's weight."""
    position = start + f32(bin_index) * step
    position += (f32(sample) + f32(0.5)) * step / f32(samples)
    weight = f32(1) / f32(samples)
    if position < -1 or position > size:
        weight = f32(0)
    position = min(max(position, f32(0)), f32(size - 1))
    pixel = int(position)
    beyond = (position - f32(pixel)) * weight
    return pixel, weight - beyond, beyond


@scalar
def _reach(start: float, step: float, samples: int, bins: int, size: int) -> tuple[int, int]:
    """The pixels that samples can weigh, as a half-open range within 0..size + 1."""
    first = _sample(start, step, samples, 0, 0, size)[0]
    last = _sample(start, step, samples, bins - 1, samples - 1, size)[0]
    return max(min(first, last) - 1, 0), min(max(first, last) + 3, size + 1)


@scalar
def _sum_row_weights(
    start: float, step: float, samples: int, bins: int, height: int, top: int,
    bottom: int, entry_of_row: NDArray, summed: NDArray,
) -> None:  # fmt: skip
    """Make summed[entry_of_row[y]] each bin's weight on the rows above y, for top <= y <= bottom.

    Rows that no sample weighs share an entry, so a tall RoI costs little more than a short one.
    """
    for row in range(u64(top), u64(bottom + 1)):
        entry_of_row[row] = 0
    for sample in range(samples):
        for bin_index in range(bins):
            row = _sample(start, step, samples, bin_index, sample, height)[0]
            entry_of_row[u64(row + 1)] = 1
            entry_of_row[u64(row + 2)] = 1
    entries = 0
    for row in range(u64(top), u64(bottom + 1)):
        entries += entry_of_row[row]
        entry_of_row[row] = entries
    summed[: entries + 1] = 0
    for sample in range(samples):
        for bin_index in range(bins):
            row, weight, beyond = _sample(start, step, samples, bin_index, sample, height)
            entry = entry_of_row[u64(row + 1)]
            summed[entry, bin_index] += weight
            summed[entry + np.uint32(1), bin_index] += beyond
    for entry in range(entries):
        for lane in range(summed.shape[1]):
            summed[entry + 1, lane] += summed[entry, lane]


@scalar
def _index_columns(
    table: NDArray, start: int, stop: int, left: int, right: int, first_span: NDArray
) -> None:
    """Make first_span[x] the object's first span that is not left of x, for left <= x <= right."""
    for column in range(u64(left), u64(right + 1)):
        first_span[column] = stop
    for span in range(stop - 1, start - 1, -1):
        first_span[table[u64(span), 0]] = span
    following = u64(stop)
    if start < stop and table[stop - 1, 0] > right:
        following = u64(start)
        while table[following, 0] <= right:
            following += u64(1)
    for column in range(right, left - 1, -1):
        following = min(following, first_span[u64(column)])
        first_span[u64(column)] = following


@scalar
def _span_target(
    table: NDArray, start: int, stop: int, height: int, width: int, roi: NDArray, rows: int,
    sample_ratio: int, aligned: bool, summed: NDArray, entry_of_row: NDArray, first_span: NDArray,
    transposed: NDArray,
) -> None:  # fmt: skip
    """Add one RoI's target to `transposed`: float32 (target columns, at least `rows`)."""
    columns = len(transposed)
    x_start, x_step, x_samples = _axis(roi[0], roi[2], columns, sample_ratio, aligned)
    y_start, y_step, y_samples = _axis(roi[1], roi[3], rows, sample_ratio, aligned)
    if x_samples == 0 or y_samples == 0:
        return
    left, right = _reach(x_start, x_step, x_samples, columns, width)
    top, bottom = _reach(y_start, y_step, y_samples, rows, height)
    _sum_row_weights(y_start, y_step, y_samples, rows, height, top, bottom, entry_of_row, summed)
    _index_columns(table, start, stop, left, right, first_span)
    for sample in range(x_samples):
        for bin_index in range(columns):
            column, weight, beyond = _sample(x_start, x_step, x_samples, bin_index, sample, width)
            for span in range(first_span[u64(column)], first_span[u64(column + 2)]):
                share = weight if table[span, 0] == column else beyond
                upper = entry_of_row[u64(min(max(i64(table[span, 1]), top), bottom))]
                lower = entry_of_row[u64(min(max(i64(table[span, 2]), top), bottom))]
                for lane in range(transposed.shape[1]):
                    transposed[bin_index, lane] += share * (
                        summed[lower, lane] - summed[upper, lane]
                    )


@kernel
def _span_targets(
    table: NDArray, start: NDArray, stop: NDArray, heights: NDArray, widths: NDArray,
    rois: NDArray, matches: NDArray, sample_ratio: int, aligned: bool, scale: float,
    bias: float, summed: NDArray, entry_of_row: NDArray, first_span: NDArray,
    transposed: NDArray, targets: NDArray,
) -> None:  # fmt: skip
    for index in range(len(rois)):
        match = matches[index]
        transposed[:] = 0
        if match >= 0:
            _span_target(
                table, start[match], stop[match], heights[match], widths[match], rois[index],
                targets.shape[1], sample_ratio, aligned, summed, entry_of_row, first_span,
                transposed,
            )  # fmt: skip
        for column in range(len(transposed)):
            for lane in range(transposed.shape[1]):
                value = min(transposed[column, lane], f32(1))
                transposed[column, lane] = np.floor(value * scale + bias) if scale else value
        for row in range(targets.shape[1]):
            for column in range(targets.shape[2]):
                targets[index, row, column] = transposed[column, row]


@scalar
def _blend_rows(
    mask: NDArray, left: int, start: float, step: float, samples: int, bin_index: int, line: NDArray
) -> None:
    """Set `line` to one bin's weighted sum of the mask's rows, from column `left` on."""
    height = len(mask)
    for sample in range(0, samples, 2):  # Two samples a pass halve the traffic through `line`.
        first, w0, w1 = _sample(start, step, samples, bin_index, sample, height)
        second, w2, w3 = _sample(start, step, samples, bin_index, sample + 1, height)
        if sample + 1 == samples:
            second, w2, w3 = first, f32(0), f32(0)
        a, b = mask[u64(first), left:], mask[u64(min(first + 1, height - 1)), left:]
        c, d = mask[u64(second), left:], mask[u64(min(second + 1, height - 1)), left:]
        for x in range(len(line)):
            earlier = line[x] if sample > 0 else f32(0)
            line[x] = earlier + ((w0 * a[x] + w1 * b[x]) + (w2 * c[x] + w3 * d[x]))


@scalar
def _blend_columns(
    line: NDArray, pixels: NDArray, weights: NDArray, samples: int, target_row: NDArray
) -> None:
    for bin_index in range(len(target_row)):
        total = f32(0)
        for sample in range(samples):
            tap = u64(bin_index * samples + sample)
            pixel = u64(pixels[tap])
            total += weights[u64(2) * tap] * line[pixel]
            total += weights[u64(2) * tap + u64(1)] * line[pixel + u64(1)]
        target_row[bin_index] = total


@kernel
def _bitmap_targets(
    masks: NDArray, rois: NDArray, matches: NDArray, sample_ratio: int, aligned: bool,
    line: NDArray, pixels: NDArray, weights: NDArray, targets: NDArray,
) -> None:  # fmt: skip
    width = masks.shape[2]
    _, rows, columns = targets.shape
    for index in range(len(rois)):
        roi = rois[index]
        x_start, x_step, x_samples = _axis(roi[0], roi[2], columns, sample_ratio, aligned)
        y_start, y_step, y_samples = _axis(roi[1], roi[3], rows, sample_ratio, aligned)
        if matches[index] < 0 or x_samples == 0 or y_samples == 0:
            targets[index] = 0
            continue
        left, right = _reach(x_start, x_step, x_samples, columns, width)
        # Whole vectors are quicker than a few pixels fewer.
        length = min(-((left - min(right, width)) // _LANES) * _LANES, width)
        left = min(left, width - length)
        line[length] = 0
        for sample in range(x_samples):
            for column in range(columns):
                tap = column * x_samples + sample
                pixel, weight, beyond = _sample(x_start, x_step, x_samples, column, sample, width)
                pixels[tap], weights[2 * tap], weights[2 * tap + 1] = pixel - left, weight, beyond
        mask = masks[matches[index]]
        for row in range(rows):
            if x_samples == 2 and y_samples == 2:  # The usual ratio compiles to tighter loops.
                _blend_rows(mask, left, y_start, y_step, 2, row, line[:length])
                _blend_columns(line, pixels, weights, 2, targets[index, row])
            else:
                _blend_rows(mask, left, y_start, y_step, y_samples, row, line[:length])
                _blend_columns(line, pixels, weights, x_samples, targets[index, row])
