"""Thousands of objects on one place cost no more each than a few."""

import tracemalloc

import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_array_equal

from workflow import ops
from workflow.kernels.boxes.extents import paired_ious
from workflow.kernels.masks import merge


def stacked(count, side):
    """Rectangles (count, 4), the later the smaller, so that every depth shows somewhere."""
    random = np.random.default_rng(count)
    sizes = 1 + (side - 1) * (1 - np.arange(count)[:, None] / count) ** 6 * random.random(
        (count, 2)
    )
    corners = random.random((count, 2)) * (side - sizes)
    return np.hstack([corners.astype(int), corners.astype(int) + sizes.astype(int)]).tolist()


def painted(boxes, side):
    """The instance mask and the number of objects on each pixel."""
    top, depth = np.zeros((2, side, side), np.int64)
    for number, (x1, y1, x2, y2) in enumerate(boxes, 1):
        top[y1:y2, x1:x2] = number
        depth[y1:y2, x1:x2] += 1
    return top, depth


@pytest.mark.parametrize("count", [64, 65, 512, 513, 4096, 4097, 13_000])
def test_the_top_object_is_found_at_any_depth(count):
    boxes = stacked(count, 200)
    entries, (top, depth) = [rectangle(*box) for box in boxes], painted(boxes, 200)
    assert_array_equal(ops.render_instance(entries, 200, 200, overlap="last")[..., 0], top)
    ignored = ops.render_instance(entries, 200, 200, overlap="ignore")[..., 0]
    assert_array_equal(ignored, np.where(depth > 1, np.iinfo(ignored.dtype).max, top))


def test_a_gpu_finds_it_too(build, host_gpu):
    host_gpu()
    boxes = stacked(9000, 100)
    source = document(((100, 100), [rectangle(*box) for box in boxes]))
    dataset = build(source, {"masks.overlap": "last", "targets.rois": "none"}, device="cuda")
    assert_array_equal(dataset[0].instance[..., 0], painted(boxes, 100)[0])


class Counting(np.ndarray):
    reads = 0

    def __getitem__(self, index):
        Counting.reads += 1
        return super().__getitem__(index)


def test_a_span_s_end_takes_a_few_look_ups_under_any_number_of_objects(monkeypatch):
    """The sweep runs as Python here, with only the lowest object of 60,000 in its one column."""
    monkeypatch.setattr(merge, "leading_zeros", lambda word: 64 - int(word).bit_length())
    monkeypatch.setattr(merge, "u64", np.uint64)
    monkeypatch.setattr(merge, "i64", int)
    monkeypatch.setattr(Counting, "reads", 0)
    objects, packed = 60_000, [0, 0]
    covering = np.zeros(merge.covering_words(objects), np.uint64).view(Counting)
    owners = [merge.NO_OBJECT, *range(merge.FIRST_OBJECT, merge.FIRST_OBJECT + objects)]
    ends = [1 << 32, 3 << 32, 0]
    scratch = None, np.zeros(1, np.int64), np.zeros(len(owners), np.int64)
    merge._sweep(ends, 2, 9, objects, False, [], owners, covering, *scratch, packed, 0)
    assert packed == [1 << 48 | merge.FIRST_OBJECT, 3 << 48 | merge.NO_OBJECT]
    assert Counting.reads <= 2 * 12


def test_a_crop_does_not_compare_every_roi_with_every_object(build):
    count = 3000
    sample = build(document(((100, 100), [rectangle(*box) for box in stacked(count, 100)])))[0]
    assert len(sample.crop(0, 0, 99, 99).rois) > count / 2
    tracemalloc.start()
    rois, (_, peak) = sample.crop(0, 0, 100, 100).rois, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rois) == count
    assert peak < 1000 * count


def test_paired_ious_are_the_diagonal_of_the_matrix():
    one, other = np.random.default_rng(0).uniform(0, 50, (2, 500, 4)).astype(np.float32)
    one[:400, 2:] += one[:400, :2]
    other[50:, 2:] += other[50:, :2]
    one[:5] = other[:5] = 0
    assert_array_equal(paired_ious(one, other), ops.box_iou(one, other).diagonal())
