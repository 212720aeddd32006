"""`pixels` keep every band and bit through geometry, planes and collations."""

import pickle

import cv2
import numpy as np
import pytest
from documents import document, rectangle
from image_files import BYTES, SIZE, TWELVE, UNIT, WORDS, data_set, jpeg, png, tiff
from numpy.testing import assert_allclose, assert_array_equal
from scenes import seeded

import workflow
from workflow import ConfigError, InputError, Loader, training
from workflow.training import Compose, Distort, Hsv, Mirror, Normalise

KINDS = {
    "5 x uint16": WORDS[..., :5],
    "4 x uint16": WORDS[..., :4],
    "2 x float32": UNIT[..., :2].astype("f4"),
    "4 x uint8": BYTES[..., :4],
    "grey uint16": WORDS[..., :1],
    "rgb uint16": WORDS[..., :3],
    "grey uint8": BYTES[..., :1],
    "7 x int32": (WORDS[..., :7].astype("i4") - 2**15) << 16,
}


@pytest.fixture
def of(build, tmp_path):
    def make(*files, config=None):
        source = document(*[(SIZE, [rectangle(4, 4, 20, 16)])] * len(files))
        for number, (image, content) in enumerate(zip(source["images"], files, strict=True)):
            image["file_name"] = f"{number}.img"
            (tmp_path / image["file_name"]).write_bytes(content)
        return build(source, config, images=tmp_path)

    return make


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_geometry_keeps_bands_and_dtype(of, kind, stored):
    values = KINDS[kind]
    dataset = of(tiff(values), tiff(values[::-1]), config={"images.store": stored})
    sample = dataset[0]
    assert_array_equal(sample.pixels, values, strict=True)
    if kind != "grey uint8":
        assert sample.image.shape == (*SIZE, 3)  # Looking at it loses nothing.
    moved = sample.crop(3, 5, 40, 20).mirror("vertical").warp([[0, 1, 0], [-1, 0, 40]], 40, 20)
    due = np.rot90(values[5:25, 3:43][::-1])
    assert_array_equal(pickle.loads(pickle.dumps(moved)).pixels, due, strict=True)
    reflected = np.pad(due, [(1, 0), (2, 0), (0, 0)], "reflect")
    assert_array_equal(moved.pad(2, 1, 22, 41, "reflect").pixels, reflected)
    black = np.iinfo(values.dtype).min if values.dtype.kind == "i" else 0
    padded = np.pad(due, [(1, 0), (2, 0), (0, 0)], constant_values=black)
    assert_array_equal(moved.pad(2, 1, 22, 41).pixels, padded)
    pasted = values.copy()
    pasted[4:16, 4:20] = values[::-1][4:16, 4:20]
    assert_array_equal(sample.paste(dataset[1]).pixels, pasted)
    assert_array_equal(sample.resize(64, 96, "nearest").pixels, values.repeat(2, 0).repeat(2, 1))

    real, step = values.astype(float), 1e-6 if values.dtype.kind == "f" else 0.51
    step = max(step, np.ptp(real) * 1e-6)
    means = real.reshape(8, 4, 12, 4, -1).mean(axis=(1, 3))
    assert_allclose(sample.resize(8, 12, "area").pixels, means, atol=step)
    halves = real.reshape(16, 2, 24, 2, -1).mean(axis=(1, 3))
    assert_allclose(sample.resize(16, 24).pixels, halves, atol=step)


@pytest.mark.parametrize("kind", ["5 x uint16", "grey uint16", "rgb uint16", "2 x float32"])
def test_planes_are_the_image_before_rounding_under_any_steps(of, kind):
    smooth = np.dstack(
        [cv2.resize(band[:4, :6], SIZE[::-1]) for band in KINDS[kind].transpose(2, 0, 1)]
    )
    dataset = of(tiff(smooth), tiff(smooth[::-1]))
    steps = Compose(
        [
            training.Mosaic(40, 40),
            training.CopyPaste(1),
            training.Affine(30, 0.2, fill=(9, 99, 199)),
        ]
    )
    for seed in range(8):
        sample = steps(seeded(dataset[0], seed))
        planes, image = sample.planes * 255, sample.image.transpose(2, 0, 1)
        assert len(planes) == {1: 3}.get(smooth.shape[2], smooth.shape[2])
        shown = sample.semantic[..., 0] != 255 if smooth.shape[2] < 3 else np.s_[...]
        for plane, due in zip(planes[: 1 if len(planes) == 2 else 3], image, strict=False):
            assert_allclose(plane[shown], due[shown], atol=2.5)
        assert np.abs(planes - planes.round()).max() > 0.3


def test_normalise_takes_a_value_for_each_band(of):
    values = WORDS[..., :5]
    dataset, mean, scale = of(tiff(values), tiff(values)), [5, 40_000, 3, 2, 1], [1, 2, 3, 4, 0.5]
    due = ((values - np.array(mean)) * scale).transpose(2, 0, 1)[..., ::-1]
    steps = Compose([Normalise(mean, scale), Mirror(1)])
    assert_allclose(steps(dataset[0]).planes, due)
    assert_allclose(Normalise(7, 2)(dataset[0]).planes, (values.transpose(2, 0, 1) - 7.0) * 2)
    assert_allclose(dataset[0].planes, values.transpose(2, 0, 1) / 65535, atol=1e-6)
    stacking = training.SemanticCollation(), training.SsdCollation(), training.DenseCollation()
    for collate in (*stacking, training.DetectionCollation(device=None)):
        for threads in (0, 1):
            [batch] = Loader(dataset, 2, transform=steps, collate=collate, threads=threads)
            assert_allclose(batch.images[1], due)
    for step, message in [
        (Normalise([1, 2, 3, 4]), "5 bands, but is normalised as 4"),
        (Normalise([1, 2, 3]), "bands="),
        (Normalise(channels="bgr"), "5 bands"),
    ]:
        with pytest.raises(InputError, match=message):
            _ = step(dataset[0]).planes
    with pytest.raises(ConfigError, match="as many as"):
        Normalise([2, 1], [1, 2, 3])


def test_grey_and_rgb_keep_their_levels_unless_told_otherwise(of):
    grey = TWELVE[..., :1]
    sample = of(png(grey), config={"images.pixel_range": [0, 4095]})[0]
    levels, raw = grey[..., 0] * (255 / 4095), grey.transpose(2, 0, 1).astype(float)
    means = np.array([124, 116, 104])
    assert_allclose(
        Normalise(means, 1 / 58)(sample).planes, (levels - means[:, None, None]) / 58, atol=1e-4
    )
    for step, due in [
        (Normalise(2000, 1 / 900), (raw - 2000) / 900),
        (Normalise([20]), raw - 20),
        (Normalise(20, units="stored"), raw - 20),
    ]:
        assert_allclose(step(sample).planes, due, atol=1e-5, strict=False)
        assert step(sample).planes.shape == (1, *SIZE)
    assert sample.pad(1, 0, 49, 32, (51, 51, 51)).pixels[0, 0].tolist() == [819]


def test_a_mean_that_could_be_in_either_unit_is_refused(of):
    floats = UNIT[..., :3].astype("f4")
    for values, mean in [(WORDS[..., :1], 250), (floats, 0.5), (floats, (0.4, 0.5, 0.6))]:
        sample = of(tiff(values))[0]
        with pytest.raises(InputError, match='units="stored" or units="levels"'):
            _ = Normalise(mean)(sample).planes
        planes = Normalise(mean, units="stored")(sample).planes
        assert_allclose(planes[0], values[..., 0].astype("f4") - np.ravel(mean)[0], atol=1e-6)


def test_no_nan_reaches_a_batch(of):
    values = UNIT[..., :5].astype("f4")
    values[0, :3, 4] = np.nan, np.inf, np.finfo("f4").min
    sample = of(tiff(values))[0]
    assert sample.planes[4, 0, :3].tolist() == [0, 1, 0]
    planes = Normalise([0.5] * 5, 2)(sample).planes
    assert planes[4, 0, :3].tolist() == [0, 0, 0]
    assert_allclose(planes[4, 1], (values[1, :, 4] - 0.5) * 2, atol=1e-6)


def test_a_band_that_is_missing_and_bgr_for_five_are_explained(of):
    dataset = of(tiff(WORDS[..., :5]))
    with pytest.raises(ConfigError, match="it has 5 bands"):
        _ = workflow.open(dataset.location, bands=(0, 1, 7))[0].pad(1, 1, 50, 50).pixels
    with pytest.raises(InputError, match='channels="bgr" is for three'):
        _ = Normalise([1] * 5, channels="bgr")(dataset[0]).planes


def test_alpha_is_no_plane_unless_it_is_normalised(of):
    rgba = BYTES[..., :4]
    dataset = of(png(rgba), tiff(rgba, photometric="rgb", extrasamples=["unassalpha"]), jpeg())
    assert training.SemanticCollation()(list(dataset)).images.shape == (3, 3, *SIZE)
    for sample in dataset[:2]:
        assert_array_equal(sample.mirror().pixels, rgba[:, ::-1])
        assert_array_equal(Normalise([0] * 4)(sample).planes, rgba.transpose(2, 0, 1))
        assert Hsv()(sample).pixels.shape == (*SIZE, 3)
    collate = training.SemanticCollation()
    [batch] = Loader(dataset[:2], transform=Normalise([0] * 4), collate=collate, threads=1)
    assert_array_equal(batch.images[1], rgba.transpose(2, 0, 1))


def test_steps_for_rgb_say_so_until_three_bands_are_chosen(of):
    dataset = of(tiff(WORDS[..., :5]))
    for step in (Hsv(), Distort(), lambda sample: sample.recolour(np.invert)):
        with pytest.raises(InputError, match=r"5 bands, and (Hsv|Distort|a change).* for RGB"):
            step(dataset[0])
    sample = workflow.open(dataset.location, bands=(4, 0, 2))[0]
    shown = WORDS[..., [4, 0, 2]]
    assert_allclose(Normalise([0] * 3)(sample).planes, shown.transpose(2, 0, 1) / 257, atol=1e-4)
    assert_array_equal(sample.recolour(np.invert).image, ~(shown >> 8).astype("u1"))
    assert len(sample.planes) == 5


def test_edits_of_pixels_or_of_the_image_are_followed(of):
    dataset = of(tiff(WORDS[..., :5]))
    sample = dataset[0].mirror()
    sample.pixels[:9] = 0
    assert not sample.planes[:, :9].any() and sample.planes[:, 9:].any()
    later = sample.mirror("vertical")
    sample.pixels[:] = 7
    assert not later.pixels[-9:].any() and not later.image[-9:].any() and later.image.any()
    sample.pixels = UNIT[..., :6].astype("f4")
    assert_allclose(sample.mirror().planes, UNIT[:, ::-1, :6].transpose(2, 0, 1), atol=1e-6)
    sample.pixels = UNIT[1:]
    with pytest.raises(InputError, match="use a transform"):
        sample.mirror()
    painted = dataset[0]
    painted.image[:] = 51
    assert_allclose(painted.mirror().planes, np.full((3, *SIZE), 0.2))


def test_unlike_images_are_not_mixed_or_stacked(of, build, tmp_path):
    dataset = of(tiff(WORDS[..., :5]), tiff(WORDS[..., :4]))
    with pytest.raises(InputError, match=r"4 bands of uint16 .* and 5 bands"):
        _ = dataset[0].paste(dataset[1]).planes
    with pytest.raises(InputError, match="same bands"):
        training.SemanticCollation()(list(dataset))
    grey = data_set(build, tmp_path, [jpeg(), jpeg(BYTES[..., 0], "L")])
    mosaic = training.Mosaic(90, 90)(grey[1])
    assert_array_equal(mosaic.pixels, mosaic.image)
