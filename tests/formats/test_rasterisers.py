"""`masks.rasteriser` against each library on the whole image, and masks as runs against NumPy."""

import cv2
import numpy as np
import pytest
from documents import document
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw

import workflow
from workflow.formats.shapes import run_bounds


def with_opencv(polygon, height, width):
    points = np.asarray(polygon, np.int32).reshape(1, -1, 2)
    return cv2.fillPoly(np.zeros((height, width), np.uint8), points, 1) > 0


def with_pillow(polygon, height, width):
    ImageDraw.Draw(image := Image.new("L", (width, height))).polygon(polygon, outline=1, fill=1)
    return np.array(image) > 0


@pytest.mark.parametrize(("name", "draw"), [("opencv", with_opencv), ("pillow", with_pillow)])
def test_polygons_have_the_pixels_that_the_library_draws_on_the_whole_image(build, name, draw):
    random, scenes = np.random.default_rng(0), []
    for height, width in [(1, 1), (31, 47), (60, 3000)]:
        entries = []
        for _ in range(150):
            centre, spread = (
                random.uniform(-0.1, 1.1, 2) * (width, height),
                random.choice([2, 9, 99]),
            )
            counts = random.integers(3, 12, random.integers(1, 3))
            rings = [(centre + random.normal(0, spread, (n, 2))).ravel().tolist() for n in counts]
            entries.append({"segmentation": rings})
        entries.append({"segmentation": {"size": [height, width], "counts": [0, height * width]}})
        scenes.append(((height, width), entries))
    dataset = build(document(*scenes), {"masks.rasteriser": name, "targets.rois": "none"})
    for sample, (size, entries) in zip(dataset, scenes, strict=True):
        due = [np.any([draw(p, *size) for p in e["segmentation"]], axis=0) for e in entries[:-1]]
        assert_array_equal(sample.masks, [*due, np.ones(size)])
        assert list(map(len, sample.polygons[:-1])) == [
            len(e["segmentation"]) for e in entries[:-1]
        ]


def test_comparing_with_pycocotools_is_refused_for_another_rasteriser(build, save, cli):
    source = save(document(((9, 9), [{"segmentation": [[1, 1, 7, 1, 4, 7]]}])))
    store = build(source, {"masks.rasteriser": "opencv"}).path
    assert "masks.rasteriser" in cli("verify", store, "--against", source).output


def test_an_outline_past_the_limit_is_refused_before_it_is_made():
    stripes = np.arange(16_000) * 65_535
    with pytest.raises(ValueError, match="vertical runs, the limit"):
        run_bounds.from_rows(stripes, 65_535, 0, 0, 16_000, 65_535)
    assert workflow.limits.MAX_SPANS_PER_OBJECT < 8_000 * 65_535


@pytest.mark.parametrize("seed", range(5))
def test_placed_bitmaps_are_joined_and_cut_as_arrays_are(seed):
    random = np.random.default_rng(seed)

    def as_array(bounds):
        lengths = run_bounds.as_lengths(bounds, 7, 9)
        return np.repeat(np.arange(len(lengths)) % 2, lengths).reshape(9, 7).T > 0

    for _ in range(200):
        arrays, masks = [], []
        for _ in range(3):
            bitmap = random.random(random.integers(1, 14, 2)) < random.choice([0, 0.5, 0.9, 1])
            left, top = random.integers(-10, 12, 2).tolist()
            canvas = np.zeros((40, 40), bool)
            canvas[10 + top :, 10 + left :][: len(bitmap), : bitmap.shape[1]] = bitmap
            arrays.append(canvas[10:17, 10:19])
            masks.append(run_bounds.from_bitmap(bitmap, left, top, 7, 9))
        assert_array_equal(as_array(run_bounds.union(masks)), np.any(arrays, axis=0))
        assert_array_equal(as_array(run_bounds.without(*masks[:2])), arrays[0] & ~arrays[1])
