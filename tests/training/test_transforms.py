"""The oracles here do every step in full, one after another, with OpenCV and NumPy."""

import pickle

import cv2
import numpy as np
import pytest
import scenes
from documents import document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools import mask as coco_mask
from scenes import COLOURS, geometry_of, make_store, painted_store, seeded

from workflow import InputError, ops
from workflow.training import (
    Compose,
    Distort,
    Expand,
    FixedCrop,
    LargeScaleJitter,
    Mirror,
    Normalise,
    Resize,
    SampledCrop,
    Sampler,
    ShortestSide,
    load_recipe,
    transformable,
)
from workflow.training.transforms.photometric import Distortion

CROP = SampledCrop([Sampler(scale=(0.3, 1), aspect=(0.5, 2), max_samples=1)])
FILTERS = {
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
    "area": cv2.INTER_AREA,
}
painted = scenes.painted


def geometric_steps(interpolation):
    return [
        Expand(1, 2.5),
        CROP,
        SampledCrop(CROP.samplers, emit="overlap", min_overlap=0.2),
        Mirror(1),
        Resize(90, 70, interpolation=interpolation),
        Resize(64, 64, "fit-small-size", interpolation=interpolation),
        Resize(100, 120, "fit-large-size-and-pad", interpolation=interpolation),
        ShortestSide((60, 150), 170, interpolation=interpolation),
        LargeScaleJitter(96, 96, (0.5, 2), interpolation=interpolation),
        Compose([Resize(80, 80, interpolation=interpolation), FixedCrop(50, 61)]),
    ]


def chains(interpolation, count):
    """Every step alone, and then random series of them."""
    steps, random = geometric_steps(interpolation), np.random.default_rng(1)
    series = [random.integers(len(steps), size=random.integers(2, 5)) for _ in range(count)]
    return steps * 5 + [Compose(steps[k] for k in chosen) for chosen in series]


def has_colour(sample, index):
    colour = COLOURS[sample.stored_objects[index]].astype(int)
    return np.abs(sample.image - colour).max(axis=2) < 60


def assert_within(pixels, box, slack):
    y, x = np.nonzero(pixels)
    if len(y):
        assert (x.min() + 0.5 >= box[0] - slack) and (x.max() + 0.5 <= box[2] + slack)
        assert (y.min() + 0.5 >= box[1] - slack) and (y.max() + 0.5 <= box[3] + slack)


@pytest.mark.parametrize("interpolation", ["nearest", *FILTERS])
def test_an_object_stays_under_its_box_and_its_mask(painted, interpolation):
    checked = 0
    for seed, transform in enumerate(chains(interpolation, 80)):
        sample = transform(seeded(painted[seed % len(painted)], seed))
        assert sample.image.shape == (sample.height, sample.width, 3)
        # A filter blurs over one old pixel, and each resize but the last rounds to its own pixels.
        slack = 2 + int(2 * max(1, *(abs(axis.scale) for axis in geometry_of(sample))))
        disc = np.ones((2 * slack + 1,) * 2, np.uint8)
        for index, (box, mask) in enumerate(zip(sample.boxes, sample.masks, strict=True)):
            coloured, bitmap = has_colour(sample, index), mask.view(np.uint8)
            assert coloured[cv2.erode(bitmap, disc, borderValue=0) > 0].all(), transform
            assert not coloured[cv2.dilate(bitmap, disc) == 0].any() or not mask.any(), transform
            assert_within(mask, box, 1e-3)
            assert_within(coloured, box, slack)
            assert_array_equal(sample.instance[..., 0] == index + 1, mask)
            assert (sample.semantic[mask] == sample.labels[index]).all()
            checked += mask.any()
    assert checked > 150


def test_with_one_nearest_resize_the_colour_is_the_mask(painted):
    for seed, resize in enumerate(geometric_steps("nearest")[4:] * 12):
        steps = Compose([Expand(0.5, 2), CROP, resize, Mirror()])
        sample = steps(seeded(painted[seed % len(painted)], seed))
        for index, mask in enumerate(sample.masks):
            assert_array_equal(has_colour(sample, index), mask)


def nearest(array, height, width):
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip((height, width), array.shape, strict=False)
    )
    return array[rows][:, columns]


def test_labels_equal_the_steps_done_in_full(build):
    random = np.random.default_rng(0)
    for stored in build(random_document(3)):
        left, top, height, width = random.integers(1, 40, 4).tolist()
        canvas = stored.width + left + 5, stored.height + top + 9
        x, y = (int(random.integers(side)) for side in canvas)
        w, h = int(random.integers(canvas[0] - x)) + 1, int(random.integers(canvas[1] - y)) + 1
        sample = transformable(stored).pad(left, top, *canvas).crop(x, y, w, h)
        sample = sample.resize(height, width).mirror()

        def in_full(plane, padding):
            padded = np.pad(plane, [(top, 9), (left, 5)], constant_values=padding)  # noqa: B023
            return nearest(padded[y : y + h, x : x + w], height, width)[:, ::-1]  # noqa: B023

        assert_array_equal(sample.semantic[..., 0], in_full(stored.semantic[..., 0], 255))
        numbers = {0: 0} | {old + 1: new + 1 for new, old in enumerate(sample.stored_objects)}
        renumbered = np.vectorize(lambda n, m=numbers: m.get(n, 255))(stored.instance[..., 0])
        assert_array_equal(sample.instance[..., 0], in_full(renumbered, 255))
        for index, old in enumerate(sample.stored_objects):
            expected = in_full(stored.masks[old], False)
            assert_array_equal(sample.masks[index], expected)
            assert sample.has_mask[index] == expected.any()
            rle = coco_mask.encode(np.asfortranarray(expected, np.uint8))
            assert sample.rles[index] == {"size": [height, width], "counts": rle["counts"].decode()}
            assert sample.annotation_ids[index] == stored.annotation_ids[old]
            assert sample.is_crowd[index] == stored.is_crowd[old]


@pytest.fixture(scope="module")
def textured(tmp_path_factory, client):
    """A PNG and a JPEG, in whose middling colours no filter overshoots."""
    random = np.random.default_rng(0)
    fine = random.integers(70, 180, (60, 84, 3), np.uint8)
    smooth = cv2.resize(fine[:12, :12], (643, 485), interpolation=cv2.INTER_CUBIC)
    source = document(((60, 84), [rectangle(10, 10, 40, 30)]), ((485, 643), []))
    source["images"][1]["file_name"] = "2.jpg"
    return make_store(tmp_path_factory.mktemp("textured"), client, source, [fine, smooth])


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(23, 31), (60, 40), (131, 170)])
def test_pixels_equal_opencvs(textured, interpolation, size):
    pixels = textured[0].image[7:55, 20:]
    expected = cv2.resize(pixels, size[::-1], interpolation=FILTERS[interpolation]).astype(int)
    if interpolation == "area":  # OpenCV's is no average when one side grows and one shrinks.
        columns = cv2.resize(pixels, (size[1], 48), interpolation=cv2.INTER_AREA)
        expected = cv2.resize(columns, size[::-1], interpolation=cv2.INTER_AREA).astype(int)
    resized = transformable(textured[0]).crop(20, 7, 64, 48).resize(*size, interpolation)
    assert np.abs(resized.mirror().image - expected[:, ::-1]).max() <= 2
    assert np.abs(resized.crop(9, 4, 13, 17).image - expected[4:21, 9:22]).max() <= 2


def test_the_test_transform_is_caffes_to_the_bit(textured):
    bgr = cv2.resize(textured[1].image[..., ::-1], (300, 300)).astype(np.float32)
    planes = load_recipe("ssd300-voc").test(textured[1]).planes
    assert_array_equal(planes, (bgr - [104, 117, 123]).transpose(2, 0, 1))


@pytest.mark.parametrize("side", [300, 100, 50])
def test_reduced_decoding_keeps_the_image_in_place(textured, side):
    window = transformable(textured[1]).crop(31, 13, 612, 472)
    quick = window.resize(side // 2, side, reduced_decoding=True).image.astype(int)
    exact = window.resize(side // 2, side, "area").image
    assert 0 < np.abs(quick - exact).mean() < 1.5


@pytest.mark.parametrize(
    ("padding", "options"),
    [((9, 9, 9), {"constant_values": 9}), ("reflect", {"mode": "reflect"}),
     ("replicate", {"mode": "edge"})],
)  # fmt: skip
def test_fit_and_pad(textured, padding, options):
    sample = Resize(51, 50, "fit-large-size-and-pad", padding)(textured[0])
    expected = np.pad(cv2.resize(textured[0].image, (50, 35)), [(8, 8), (0, 0), (0, 0)], **options)
    assert_array_equal(sample.image, expected)
    assert_array_equal(sample.crop(3, 2, 40, 9).mirror().image, expected[2:11, 42:2:-1])
    assert_array_equal(sample.pad(0, 0, 52, 51, (1, 1, 1)).image[:, :50], expected)
    assert (sample.semantic[:8] == 255).all() and (sample.semantic[8:43] != 255).all()
    assert_allclose(sample.boxes, [[500 / 84, 8 + 350 / 60, 2000 / 84, 8 + 17.5]], rtol=1e-6)


def test_sizes(textured):
    def size(step):
        return step(textured[0]).image.shape[:2]

    assert size(Resize(50, 50, "fit-small-size")) == (50, 70)
    assert size(Resize(20, 50, "fit-small-size")) == (35, 50)
    assert size(ShortestSide(120)) == (120, 168)
    assert size(ShortestSide(120, 100)) == (71, 100)
    assert size(LargeScaleJitter(32, 48)) == (32, 48)
    assert_array_equal(
        FixedCrop(9, 10, "centre")(textured[0]).image, textured[0].image[25:34, 37:47]
    )
    with pytest.raises(InputError, match="image 1 is 60 x 84"):
        size(FixedCrop(61, 10))


def test_expansion_is_on_the_undistorted_fill_and_builds_no_canvas(textured):
    sample = Compose([Distort(brightness_probability=1), Expand(1)])(seeded(textured[0], 3))
    is_padding = sample.semantic[..., 0] == 255
    assert (~is_padding).sum() == 60 * 84 < is_padding.sum()
    assert (sample.image[is_padding] == [123, 117, 104]).all()
    vast = transformable(textured[0]).pad(0, 0, 60_000, 60_000, (1, 2, 3)).resize(50, 50)
    assert (vast.image == [1, 2, 3]).all() and (vast.semantic == 255).all()
    assert not vast.masks.any() and not vast.has_mask.any()


def caffes_distortion(rgb, change):
    def scaled(pixels, factor, shift):
        return np.rint(pixels * float(factor) + shift).clip(0, 255).astype(np.uint8)

    def in_hsv(pixels, channel, factor, shift):
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
        hsv[..., channel] = scaled(hsv[..., channel], factor, shift)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) if (factor, shift) != (1, 0) else pixels

    first, last = (1, change.contrast) if change.is_contrast_last else (change.contrast, 1)
    rgb = scaled(scaled(rgb, 1, change.brightness), first, 0)
    rgb = scaled(in_hsv(in_hsv(rgb, 1, change.saturation, 0), 0, 1, change.hue), last, 0)
    return rgb[..., change.channels or [0, 1, 2]]


def test_distortion_is_caffes():
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
    changes = [Distort(shuffle_probability=0.2).draw(random) for _ in range(400)]
    for change in changes:
        errors = np.abs(change(pixels).astype(int) - caffes_distortion(pixels, change))
        # OpenCV's vector code truncates on its way back from HSV, which Caffe takes twice.
        assert errors.mean() < 1.5 if change.hue or change.saturation != 1 else not errors.any()
        assert (errors > 4).mean() < 0.01
    for name, neutral, low, high in [
        ("brightness", 0, -32, 32), ("contrast", 1, 0.5, 1.5), ("saturation", 1, 0.5, 1.5),
        ("hue", 0, -18, 18),
    ]:  # fmt: skip
        drawn = [value for change in changes if (value := getattr(change, name)) != neutral]
        assert 160 < len(drawn) < 240
        assert_allclose([min(drawn), max(drawn)], [low, high], atol=(high - low) / 20)
    red = np.array([[[200, 0, 0]]], np.uint8)
    assert_array_equal(Distortion(0, 1, 1, -18, False, None)(red), red)


@pytest.mark.parametrize(
    "bounds",
    [
        {"jaccard": (0.3, 1)},
        {"jaccard": (0, 0.05)},
        {"sample_coverage": (0.2, 0.4)},
        {"object_coverage": (1, 1)},
        {"jaccard": (0.1, 1), "sample_coverage": (0, 0.3), "object_coverage": (0.5, 0.9)},
    ],
)
def test_sampled_crops_meet_their_constraints(painted, bounds):
    crop, cropped = SampledCrop([Sampler((0.3, 0.8), (0.5, 2), **bounds, max_samples=3)]), 0
    for seed in range(120):
        stored = painted[seed % len(painted)]
        sample = crop(seeded(stored, seed))
        if (sample.height, sample.width) == (stored.height, stored.width):
            continue
        cropped += 1
        low = -np.array([geometry_of(sample).x.offset, geometry_of(sample).y.offset])
        size, whole = np.array([sample.width, sample.height]), [stored.width, stored.height]
        assert (low >= 0).all() and (low + size <= whole).all()
        assert ((size + 1) / whole).prod() >= 0.3**2 and (size / whole).prod() <= 0.8**2
        (w, h), (w1, h1) = size / whole, (size + 1) / whole
        assert w / h1 <= 2 and w1 / h >= 0.5
        starts, stops = stored.boxes[:, :2], stored.boxes[:, 2:]
        shared = (np.minimum(stops, low + size) - np.maximum(starts, low)).clip(0).prod(axis=1)
        areas = (stops - starts).prod(axis=1)
        measures = {
            "jaccard": shared / (areas + size.prod() - shared),
            "sample_coverage": shared / size.prod(),
            "object_coverage": shared / areas,
        }
        passes = [(a <= measures[key]) & (measures[key] <= b) for key, (a, b) in bounds.items()]
        assert np.all(passes, axis=0).any()
    assert cropped > 60


def test_a_window_is_picked_evenly_from_all_successes(painted):
    impossible = Sampler((0.2, 0.2), jaccard=(1, 1))
    crop = SampledCrop([Sampler(max_trials=1), Sampler((0.5, 0.5), max_samples=3), impossible])
    whole = [crop(seeded(painted[0], seed)).width == painted[0].width for seed in range(400)]
    assert 70 < sum(whole) < 130
    assert_array_equal(SampledCrop([impossible])(painted[0]).image, painted[0].image)


def test_emit_rules(build):
    # The central 20 x 20 holds all of the first, half of the second and a tenth of the third.
    boxes = [(12, 12, 20, 20), (0, 12, 20, 20), (28, 12, 48, 20), (0, 0, 10, 10)]
    stored = build(document(((40, 40), [rectangle(*box) for box in boxes])))[0]

    def kept(**rule):
        return FixedCrop(20, 20, "centre", **rule)(stored)

    assert kept().stored_objects.tolist() == [0, 1]
    assert kept().boxes.tolist() == [[2, 2, 10, 10], [0, 2, 10, 10]]
    assert kept().areas.tolist() == [64, 80]
    assert kept().polygons[1][0].tolist() == [[-10, 2], [10, 2], [10, 10], [-10, 10]]
    assert kept(emit="overlap").stored_objects.tolist() == [0, 1, 2]
    assert kept(emit="overlap", min_overlap=0.5).stored_objects.tolist() == [0]
    assert (kept().instance[2:10, 18:] == 255).all()


@pytest.mark.parametrize("rois", ["boxes", "jitter"])
def test_targets_are_never_stale(tmp_path, client, rois):
    config = {"targets.rois": rois, "targets.dtype": "float32", "targets.jitter_scale": 0.5}
    dataset, positives = painted_store(tmp_path, client, 6, config), 0
    for seed, transform in enumerate(chains("linear", 30)):
        sample = transform(seeded(dataset[seed % 6], seed))
        moved, count = sample.rois, sample.rois.has_mask.sum()
        matched = moved.matches[moved.matches >= 0]
        boxes, positives = moved.boxes[: len(matched)], positives + len(matched)
        assert moved.has_mask[:count].all() and (moved.matches[: len(matched)] >= 0).all()
        assert_array_equal(moved.labels, np.append(sample.labels, 0)[moved.matches])
        expected = ops.mask_targets(boxes[:count], sample.masks, matched[:count])
        assert_allclose(moved.mask_targets, expected, atol=1e-5)
        assert_allclose(sample.mask_targets(boxes[:count], matched[:count]), expected, atol=1e-5)
        deltas = moved.box_targets[: len(matched)]
        decoded = ops.box_decode(deltas, boxes, 0.1, 0.1, 0.2, 0.2, format="corner")
        assert_allclose(decoded, sample.boxes[matched], atol=1e-2)
        ious = ops.box_iou(moved.boxes, sample.boxes)
        assert (ious[np.arange(len(matched)), matched] > 0.499).all()
        assert (ious[len(matched) :] < 0.501).all()
        if rois == "boxes":
            assert sorted(matched) == list(range(len(sample.boxes)))
    assert positives > 100


def test_normalise(painted):
    pixels = painted[0].image.transpose(2, 0, 1)
    assert_allclose(transformable(painted[0]).planes, pixels / 255, atol=1e-6)
    sample = Compose([Normalise((1, 2, 3), (1, 0.5, 2), "bgr"), Mirror(1)])(painted[0])
    expected = (pixels[::-1].T - np.array([1, 2, 3])) * [1, 0.5, 2]
    assert_array_equal(sample.planes, expected.T[..., ::-1])


def test_your_own_steps_are_followed(painted):
    def invert(sample):
        sample.image, sample.labels = 255 - sample.image, sample.labels + 10
        return [sample, sample.select([])]

    stored = painted[0]
    both, none = Compose([Mirror(1), invert, Mirror(1)])(stored)
    assert_array_equal(both.image, 255 - stored.image)
    assert_array_equal(both.labels, stored.labels + 10)
    assert none.masks.shape == (0, stored.height, stored.width)
    with pytest.raises(AttributeError, match="collate"):
        both.masks = None
    both.image = both.image[1:]
    with pytest.raises(InputError, match="use a transform"):
        Mirror(1)(both)


@pytest.mark.parametrize("before", [lambda sample: sample, Resize(70, 90)])
def test_edits_within_masks_are_followed(painted, before):
    sample = before(next(sample for sample in painted if len(sample.labels) == 3))
    areas, pixels = sample.areas, sample.masks.sum(axis=(1, 2))
    sample.masks[0] = False
    sample.masks[2, :9, :4] = True
    sample.semantic[:5], sample.instance[:5] = 1, 3
    masks, semantic = sample.masks.copy(), sample.semantic.copy()
    chosen = transformable(sample).select([2, 0])
    result = chosen.mirror().pad(0, 2, sample.width, sample.height + 2)
    sample.masks[:], sample.semantic[:], sample.instance[:] = True, 2, 2  # too late
    assert_array_equal(result.masks[:, 2:], masks[[2, 0], :, ::-1])
    assert_array_equal(result.semantic[2:], semantic[:, ::-1])
    assert (result.instance[2:7] == 1).all() and (result.instance[:2] == 255).all()
    assert result.has_mask.tolist() == [True, False]
    assert_allclose(result.areas, [areas[2] * (pixels[2] + 36) / pixels[2], 0], rtol=1e-5)
    targets = ops.mask_targets(result.boxes[:1], result.masks, [0])
    assert_allclose(result.rois.mask_targets, targets, atol=1 / 255)
    result.masks[1, 0, 0] = True
    assert np.argwhere(result.mirror().masks[1]).tolist() == [[0, sample.width - 1]]


def test_looking_at_masks_changes_no_later_step(painted):
    seen, unseen = (Resize(20, 20)(painted[0]) for _ in range(2))
    assert seen.masks.any() and seen.semantic.any() and seen.instance.any()
    for name in ("masks", "semantic", "instance"):
        assert_array_equal(*(getattr(each.resize(90, 90), name) for each in (seen, unseen)))


def test_a_step_leaves_its_argument_as_it_is(painted):
    stored = painted[0]
    before, _ = stored.image.copy(), stored.boxes
    result = Normalise()(stored)
    result.image[:] = result.boxes[:] = result.semantic[:] = 0
    assert_array_equal(stored.image, before)
    assert stored.boxes.any() and stored.semantic.any()


def test_a_transformed_sample_pickles(painted):
    sample = load_recipe("ssd300-coco").train(seeded(painted[3], 1))
    copy = pickle.loads(pickle.dumps(sample))
    assert_array_equal(copy.planes, sample.planes)
    assert_array_equal(copy.masks, sample.masks)
    assert sample._repr_png_().startswith(b"\x89PNG")


def test_any_series_of_steps_takes_slivers_and_stray_objects(tmp_path, client):
    source = random_document(5, images=25)
    arrays = [np.full((i["height"], i["width"], 3), 77, np.uint8) for i in source["images"]]
    dataset = make_store(tmp_path, client, source, arrays, {"targets.rois": "jitter"})
    for interpolation in ["nearest", *FILTERS]:
        for seed, transform in enumerate(chains(interpolation, 30)):
            sample = Distort()(transform(seeded(dataset[seed % 25], seed)))
            size = sample.height, sample.width
            assert sample.planes.shape[1:] == sample.instance.shape[:2] == size
            assert sample.masks.shape == (len(sample.areas), *size)
            assert not sample.masks[:, sample.semantic[..., 0] == 255].any()
            assert np.isfinite(sample.rois.box_targets).all()
            assert len(sample.rois.mask_targets) == sample.rois.has_mask.sum()


@pytest.mark.parametrize("before", [lambda sample: sample, Mirror(1)])
def test_assignments_that_the_rest_would_not_follow_are_refused(painted, before):
    sample = before(next(sample for sample in painted if len(sample.labels) > 1))
    for name, value, message in [
        ("boxes", sample.boxes[1:], "select"),
        ("labels", sample.labels[1:], "select"),
        ("is_crowd", True, "select"),
        ("labels", sample.labels + 0.5, "int64"),
        ("boxes", sample.boxes * np.nan, "finite"),
        ("height", sample.height // 2, "Resize"),
    ]:
        with pytest.raises(InputError, match=message):
            setattr(sample, name, value)
    with pytest.raises(InputError, match="Resize"):
        sample.stored.semantic = sample.stored.semantic[1:]
    for name in ("has_mask", "areas", "planes", "semantic", "masks"):
        with pytest.raises(AttributeError, match="collate"):
            setattr(transformable(sample), name, None)
    sample.is_crowd, sample.boxes = [1] * len(sample.labels), sample.boxes.tolist()
    assert (sample.is_crowd.dtype, sample.boxes.dtype) == (np.bool_, np.float32)


def test_an_assignment_renews_what_was_made_from_the_old_value(painted):
    sample = Mirror(1)(painted[0])
    assert sample.planes.any() and sample.rois.labels.any()
    sample.image, sample.labels = sample.image * 0, sample.labels * 0
    assert not sample.planes.any() and not sample.rois.labels.any()


def test_painting_over_an_image_spares_the_samples_made_from_it(painted):
    stored = painted[0]
    expected, mirrored = stored.image[:, ::-1].copy(), Mirror(1)(stored)
    stored.image[:] = 0
    assert_array_equal(mirrored.image, expected)


@pytest.mark.parametrize("side", [20, 200])
@pytest.mark.parametrize("interpolation", ["nearest", "lanczos"])
def test_a_recolouring_may_give_a_view_but_not_another_type(painted, side, interpolation):
    sample, resize = transformable(painted[0]), Resize(side, side, interpolation=interpolation)
    swapped = resize(sample.recolour(lambda pixels: pixels[..., ::-1]))
    assert_array_equal(swapped.image, resize(sample).image[..., ::-1])
    with pytest.raises(InputError, match="float64"):
        _ = resize(sample.recolour(lambda pixels: pixels / 2)).image


def test_windows_take_any_whole_numbers_and_padding_cuts_nothing_off(painted):
    sample = transformable(painted[0])
    for kind in (np.uint8, np.float32):
        assert_array_equal(sample.crop(*kind([3, 4, 30, 20])).image, painted[0].image[4:24, 3:33])
    with pytest.raises(InputError, match="part of a pixel"):
        sample.crop(0.5, 0, 9, 9)
    for window in [(0, 0, 20, 200), (-1, 0, 200, 200)]:
        with pytest.raises(InputError, match="does not fit"):
            sample.pad(*window)
    assert sample.pad(1, 0, 200, 200, np.uint8([1, 2, 3])).image[0, 0].tolist() == [1, 2, 3]
    for padding in (128, "wrap", (1, 2)):
        with pytest.raises(InputError, match="red, green and blue"):
            sample.pad(0, 0, 200, 200, padding)


def test_a_wide_area_filter_is_the_mean(textured):
    pixels = textured[1].image[:480, :640]
    for side in (2, 5, 16, 160):
        window = transformable(textured[1]).crop(0, 0, 640, 480)
        means = pixels.reshape(480 // side, side, 640 // side, side, 3).mean(axis=(1, 3))
        assert_allclose(window.resize(480 // side, 640 // side, "area").image, means, atol=1)


def test_masks_first_read_after_a_step_are_the_callers_own(painted):
    sample = painted[0]
    mirrored = transformable(sample).mirror()
    sample.semantic[:] = 7
    assert_array_equal(mirrored.semantic, painted[0].semantic[:, ::-1])
