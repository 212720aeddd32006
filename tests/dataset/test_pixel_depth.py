"""Images of more bands or bits than 8-bit RGB, and the data set's verdict on their depth."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import imagecodecs
import numpy as np
import pytest
from image_files import BYTES, DARK, SIZE, TWELVE, UNIT, WORDS, data_set, jpeg, png, tiff
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import workflow
from workflow import ConfigError, InputError
from workflow.io.image_folder import ImageFolder
from workflow.training import Resize

pytestmark = pytest.mark.slow


def rgb(values):
    return values[..., :3] if values.shape[2] >= 3 else values[..., [0, 0, 0]]


def stretched(values, black, white):
    return np.clip((rgb(values).astype(float) - black) / (white - black) * 255, 0, 255)


@pytest.fixture
def of_files(build, tmp_path):
    return partial(data_set, build, tmp_path)


def test_the_colours_are_the_first_bands_as_stored(of_files):
    cases = []
    for planar in ("contig", "separate"):
        for photometric, extra in (
            *[("rgb", [kind]) for kind in ("unassalpha", "assocalpha", "unspecified")],
            ("rgb", ["unspecified"] * 2),
            ("minisblack", ["unassalpha"]),
            ("minisblack", ["unspecified"] * 3),
            ("minisblack", ["unspecified"] * 7),
        ):
            bands = len(extra) + (3 if photometric == "rgb" else 1)
            options = {"photometric": photometric, "extrasamples": extra, "planarconfig": planar}
            for values in (BYTES[..., :bands], BYTES[..., :bands].astype("u2") * 257):
                cases.append((tiff(values, compression="lzw", **options), BYTES[..., :bands]))
    cases += [(png(WORDS[..., :bands]), BYTES[..., :bands]) for bands in (1, 2, 3, 4)]
    dataset = of_files([file for file, _ in cases], size=(0, 0))  # The sizes are the headers'.
    for sample, (_, expected) in zip(dataset, cases, strict=True):
        assert_array_equal(sample.image, rgb(expected), strict=True)
        assert sample.image.flags.c_contiguous and sample.image.flags.writeable


def test_what_opencv_reads_well_has_its_pixels(of_files):
    every = np.arange(256 * 256 * 3).astype("u2").reshape(256, 256, 3)
    files = [png(every), imagecodecs.jpeg2k_encode(every >> 4, bitspersample=12)]
    for values in (every, every.astype("u1")):
        grey = values[..., :1]
        files += [tiff(values), tiff(grey), tiff(grey, photometric="miniswhite")]
        files += [tiff(values, byteorder=">", bigtiff=True), cv2.imencode(".ppm", values)[1]]
    for mode in ("P", "1", "CMYK", "YCbCr"):
        Image.fromarray(every.astype("u1")).convert(mode).save(file := io.BytesIO(), "TIFF")
        files.append(file.getvalue())
    files = list(map(bytes, files))
    for sample, file in zip(of_files(files, size=(256, 256)), files, strict=True):
        expected = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
        assert_array_equal(sample.image, expected, strict=True)


def test_the_declared_depth_is_used(of_files):
    twelve = TWELVE[..., :3]
    files = [
        tiff(twelve, bitspersample=12),
        tiff(WORDS[..., :3] >> 2, bitspersample=14),
        tiff(twelve, extratags=[(281, "H", 3, [4095] * 3)]),
        tiff(WORDS[..., :3], extratags=[(281, "H", 3, [4095] * 3)]),
        png(twelve, 12),
        png(twelve << 4, 12),
        b"P6\n# 255\n48 32\n4095\n" + twelve.astype(">u2").tobytes(),
        tiff(UNIT.astype("f2")),
        tiff(UNIT.astype("f4"), compression="zlib", predictor=True),
        tiff(UNIT),
        tiff((UNIT * 2**32).astype("u4")),
        *[tiff(np.floor((UNIT - 0.5) * 256**size).astype(f"i{size}")) for size in (1, 2, 4)],
    ]
    for sample in of_files(files):
        assert_allclose(sample.image, rgb(UNIT) * 255, atol=1.1, err_msg=sample.file_name)


def test_a_dark_png_that_is_scaled_as_the_standard_says_stays_dark(of_files):
    dark = TWELVE[..., :3] >> 4
    files = [png(WORDS[..., :3]), png(dark << 4, 12), png(dark << 4 | dark >> 8, 12)]
    for sample in of_files(files)[1:]:
        assert_array_equal(sample.image, dark >> 4)


@pytest.mark.filterwarnings("error")
def test_nan_is_black_and_infinities_are_clipped(of_files):
    values = UNIT[..., :1].astype("f4")
    values[0, :4, 0] = np.nan, np.inf, -np.inf, -3e38
    values[16:] = -9999
    some, blank = of_files([tiff(values), tiff(values * np.nan)])
    assert some.image[0, :4, 0].tolist() == [0, 255, 0, 0]
    assert_allclose(some.image[1:], stretched(values[1:], 0, 1), atol=0.51)
    assert not blank.image.any()


def test_the_setting_and_its_override(of_files, tmp_path):
    files = [png(TWELVE[..., :3]), tiff(TWELVE.astype("f4")), jpeg()]
    files.append(tiff(TWELVE[..., :1], photometric="miniswhite"))
    path = of_files(files, {"images.pixel_range": [0, 4095]}).path
    for given, ends in ((None, (0, 4095)), (np.uint16([1000, 3000]), (1000, 3000))):
        dataset = pickle.loads(pickle.dumps(workflow.open(path, pixel_range=given)))
        for sample in dataset[:2]:
            assert_allclose(sample.image, stretched(TWELVE, *ends), atol=0.51)
        assert_array_equal(dataset[2].image, Image.open(tmp_path / "2.jpg"))
        assert_allclose(dataset[3].image, 255 - stretched(TWELVE[..., :1], *ends), atol=0.51)
    for wrong in ((5, 5), (9, 1), (0, np.inf), (1, 2, 3), 4095, "all", (), [0, [1]]):
        with pytest.raises(ConfigError, match=r"images\.pixel_range cannot be"):
            workflow.open(path, pixel_range=wrong)


def test_reduced_decoding_keeps_the_range(of_files):
    flat = np.full((*SIZE, 3), 60)
    path = of_files([jpeg(flat.astype("u1")), png(flat.astype("u2"))]).path
    for sample in workflow.open(path, pixel_range=(0, 100)):
        assert_array_equal(Resize(4, 4, reduced_decoding=True)(sample).image, 153)


@pytest.mark.parametrize(
    ("values", "suggestion"),
    [
        (TWELVE, "0, 4095"),
        (BYTES.astype("u2"), "0, 255"),
        (np.where(UNIT > 0.9, 65535, TWELVE).astype("u2"), "0, 4095"),
        (TWELVE % 500 + 8000, "8000, 8499"),
        (TWELVE.astype("i2") % 2000 - 1000, "-1000, 999"),
        (WORDS.astype("i4"), "0, 65535"),
        (np.where(UNIT > 0.8, BYTES, 0).astype("f4"), "0, 255"),
        (np.sign(UNIT - 0.5).astype("f4"), "-1, 1"),
        ((BYTES % 2 / 100).astype("f4"), "0, 0.01"),
    ],
)
def test_a_depth_that_leaves_almost_nothing_is_refused(of_files, values, suggestion):
    dataset = of_files([tiff(values)] * 2)
    with pytest.raises(ConfigError, match=rf"images\.pixel_range .* such as \[{suggestion}\]"):
        _ = dataset[1].image
    assert np.ptp(workflow.open(dataset.path, pixel_range=suggestion.split(", "))[1].image) > 240


@pytest.mark.parametrize(
    "others", [[], [png(WORDS[..., :3])], [jpeg()] * 2, [png(BYTES[..., :3]), None]]
)
def test_one_dark_frame_is_only_dark(of_files, others):
    assert_array_equal(of_files([png(DARK), *others])[0].image, DARK >> 8)


def test_a_data_set_of_one_12_bit_image_is_refused(of_files):
    with pytest.raises(ConfigError, match=r"\[0, 4095\]"):
        _ = of_files([tiff(TWELVE)])[0].image


def test_the_verdict_is_the_data_sets(of_files, save, cli, tmp_path):
    files = [jpeg()] * 60
    files[5:60:11] = [png(TWELVE[..., :3]), None, b"II*\0", png(DARK), tiff(TWELVE >> 1)]
    dataset = of_files(files, {"store.partition_size": 7})

    def refusal(dataset, position):
        with pytest.raises(ConfigError, match=r"such as \[0, 4095\]") as caught:
            _ = dataset[position].image
        return str(caught.value)

    with ThreadPoolExecutor(3) as threads:
        messages = set(threads.map(refusal, [dataset] * 3, (49, 38, 5)))
    for position in (5, 38, 49):
        messages.add(refusal(pickle.loads(pickle.dumps(workflow.open(dataset.path))), position))
    [message] = messages
    for position in (16, 27):
        with pytest.raises(InputError, match=rf"{position}\.img"):
            _ = dataset[position].image
    result = cli("preview", dataset.path, "-o", tmp_path / "sheet.png", "--count", 60)
    assert result.exit_code == 1 and message in result.stderr
    found = workflow.check(save(dataset.source), tmp_path, progress=False).problems
    needing = [each for each in found if each.kind == "needs_pixel_range"]
    assert [each.position for each in needing] == [5, 38, 49]
    assert message.endswith(needing[0].detail)
    with_range = workflow.check(save(dataset.source), tmp_path, {"images.pixel_range": [0, 4095]})
    assert [each.kind for each in with_range.problems] == ["photograph_missing"] * 2


def test_only_a_deep_image_causes_further_reads_and_only_once(of_files, monkeypatch):
    dataset = of_files([png(WORDS[..., :3]), jpeg(), png(BYTES[..., :3])])
    names, read = [], ImageFolder.read
    monkeypatch.setattr(
        ImageFolder, "read", lambda self, name, *rest: names.append(name) or read(self, name, *rest)
    )
    for position in (1, 2, 0, 0):
        _ = dataset[position].image
    assert names == ["1.jpg", "2.img", "0.img", "0.img", "0.img"]


def test_a_given_range_that_misses_all_values_is_refused(build, tmp_path, cli):
    bright = tiff(WORDS[..., :1] // 2 + 10_000)
    dataset = data_set(build, tmp_path, [bright] * 2, {"images.pixel_range": [0, 4095]})
    for name in ("image", "planes"):
        with pytest.raises(ConfigError, match="white is 4095, so they would be blank"):
            getattr(dataset[0], name)
    assert np.ptp(workflow.open(dataset.path, pixel_range=(0, 15_000))[0].image) > 50
    [source] = tmp_path.glob("*.json")
    result = cli("check", source, "--images", tmp_path, "--set", "images.pixel_range=[0,4095]")
    assert "would be blank" in result.output
