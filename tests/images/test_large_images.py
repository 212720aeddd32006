"""Windows and bands of a data set's images, from their files."""

import io
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest
import tifffile
from documents import document, rectangle
from image_files import BYTES, LARGE, WORDS, data_set, jpeg, png, tiff
from numpy.testing import assert_array_equal
from PIL import Image

import workflow
from workflow import ConfigError, ImageError
from workflow.images import decoding, image_reader, pixel_cache
from workflow.images.tiffs import Tiff

pytestmark = pytest.mark.slow

SIZE = LARGE.shape[:2]
WINDOWS = [np.s_[100:612, 900:1412], np.s_[1300:, :3], np.s_[5:5, :]]


@pytest.fixture
def of_files(build, tmp_path):
    return partial(data_set, build, tmp_path)


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_a_window_is_the_crop_in_every_format(of_files):
    files = [tiff(LARGE, tile=(256, 256), compression="lzw"), tiff(LARGE), png(LARGE)]
    files.append(cv2.imencode(".jpg", LARGE)[1].tobytes())
    Image.fromarray(LARGE).convert("CMYK").save(file := io.BytesIO(), "TIFF")
    files.append(file.getvalue())
    for sample, file in zip(of_files(files, size=SIZE), files, strict=True):
        expected = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
        for window in WINDOWS * 2:
            found = sample.photograph.decode(window)
            assert_array_equal(found, expected[window], strict=True)
            found[:] = 0  # It is the caller's own.
        assert_array_equal(sample.image, expected)
        with pytest.raises(ValueError, match="is not inside an image of 1400 x 1530"):
            sample.photograph.pixels(np.s_[0:1401, 0:1])


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_a_window_is_oriented_as_the_whole_is(of_files, orientation):
    file = tiff(LARGE, tile=(256, 256), extratags=[(274, "H", 1, orientation)])
    turned = {3: np.rot90(LARGE, 2), 5: LARGE.swapaxes(0, 1), 6: np.rot90(LARGE, -1)}
    expected = turned.get(orientation, np.rot90(LARGE))
    dataset = workflow.open(of_files([file], size=expected.shape[:2]).path, exif="apply")
    window = np.s_[100:612, 900:1300]
    assert_array_equal(dataset[0].photograph.decode(window), expected[window])
    assert_array_equal(dataset[0].image, expected)


def test_pixels_have_the_files_own_bands(of_files):
    cases = [(png(v[..., :n]), v[..., :n]) for v in (BYTES, WORDS) for n in (1, 2, 3, 4)]
    cases += [(tiff(v[..., :n]), v[..., :n]) for v in (BYTES, WORDS) for n in (1, 3, 8)]
    grey = jpeg(mode="L")
    cases.append((grey, np.asarray(Image.open(io.BytesIO(grey)))[..., None]))
    colours = Image.fromarray(BYTES[..., :3])
    for image, shown, kind in (
        *[(colours.convert("P"), "RGB", kind) for kind in ("PNG", "GIF", "BMP")],
        (colours.convert("1"), "L", "PNG"),
        (colours.convert("L"), "L", "BMP"),
        (Image.fromarray(BYTES[..., :4]), "RGBA", "JPEG2000"),
    ):
        image.save(file := io.BytesIO(), kind)
        cases.append((file.getvalue(), np.atleast_3d(image.convert(shown))))
    for sample, (_, expected) in zip(of_files([file for file, _ in cases]), cases, strict=True):
        image = sample.photograph
        assert_array_equal(image.pixels().values, expected, strict=True)
        assert_array_equal(image.pixels(np.s_[3:9, 40:]).values, expected[3:9, 40:])
        assert_array_equal(image.pixels().as_rgb(), sample.image)
        assert image.value_type() == (expected.dtype, expected.shape[2])


def test_alpha_is_oriented_with_the_colours(of_files):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(BYTES[..., :4]).save(file := io.BytesIO(), "PNG", exif=exif)
    [sample] = of_files([file.getvalue()], size=(48, 32))
    assert_array_equal(sample.photograph.pixels().values, np.rot90(BYTES[..., :4], -1))


def test_three_chosen_bands_are_shown(of_files, save, tmp_path):
    files = [tiff(WORDS), png(BYTES[..., :4]), png(BYTES[..., :1]), jpeg()]
    dataset = of_files(files, {"images.bands": [3, 2, 1]})
    assert_array_equal(dataset[0].image, WORDS[..., [3, 2, 1]] >> 8)
    assert_array_equal(dataset[1].image, BYTES[..., [3, 2, 1]])
    assert_array_equal(dataset[2].image, BYTES[..., [0, 0, 0]])
    with pytest.raises(ConfigError, match=r"it has 3 bands, counted from 0, but .* \[3, 2, 1\]"):
        _ = dataset[3].image
    other = pickle.loads(pickle.dumps(workflow.open(dataset.path, bands=np.array([7, 7, 0]))))
    assert_array_equal(other[0].image, WORDS[..., [7, 7, 0]] >> 8)
    for wrong in ((1, 2), (-1, 0, 1), "rgb", (0.5, 1, 2)):
        with pytest.raises(ConfigError, match=r"images\.bands cannot be"):
            workflow.open(dataset.path, bands=wrong)
    [problem] = workflow.check(save(dataset.source), tmp_path, {"images.bands": [3, 2, 1]}).problems
    assert "3.jpg: it has 3 bands" in problem.detail


def test_a_window_at_a_url_fetches_little_and_parses_once(of_files, web, tmp_path, monkeypatch):
    deep = LARGE.astype("u2") * 257
    file = tiff(deep, tile=(64, 64), compression="zlib", compressionargs={"level": 0})
    path, parsed = of_files([file], size=SIZE).path, spy(monkeypatch, Tiff, "__init__")

    def fetched(**options):
        web.headers.clear()
        dataset = workflow.open(path, images=web.url, **options)
        for window in (np.s_[100:300, 900:1100], np.s_[100:300, 1000:1200]):
            assert_array_equal(dataset[0].photograph.fetched.decode(window), LARGE[window])
        spans = [each["Range"] for each in web.headers if each["Range"]]
        return sum(1 - int(np.subtract(*map(int, each[6:].split("-")))) for each in spans)

    assert 0 < fetched() < len(file) / 5  # with the sample for the pixel range
    assert len(parsed) == 1
    assert fetched(cache=tmp_path / "kept") > 10 * fetched(cache=tmp_path / "kept")
    web.serves_ranges = False
    fetched()


def test_a_large_tiff_that_needs_a_pixel_range_is_refused(of_files):
    [sample] = of_files([tiff(LARGE.astype("u2") * 16)], size=SIZE)
    with pytest.raises(ConfigError, match=r"such as \[0, 4095\]"):
        sample.photograph.decode(WINDOWS[0])


def test_a_value_above_a_confirmed_depth_is_white(of_files):
    values = LARGE.astype("u2") * 16
    values[-1, -1] = 4100
    [sample] = of_files([tiff(values, extratags=[(281, "H", 3, [4095] * 3)])], size=SIZE)
    assert_array_equal(sample.image[:-1], LARGE[:-1])
    assert sample.photograph.decode(np.s_[1399:, 1529:]).tolist() == [[[255] * 3]]


def test_a_large_png_is_decoded_once_and_a_small_one_is_not_kept(of_files, monkeypatch):
    large = of_files([png(LARGE)], size=SIZE)
    decoded = spy(monkeypatch, decoding, "decode")
    windows = [np.s_[top : top + 99, 7:500] for top in range(0, 1200, 100)]
    with ThreadPoolExecutor(6) as threads:
        found = list(threads.map(lambda window: large[0].photograph.decode(window), windows))
    assert_array_equal(found, [LARGE[window] for window in windows])
    assert len(decoded) == 1
    small = of_files([png(BYTES[..., :3])])
    for _ in range(2):
        small[0].photograph.decode(np.s_[1:5, 1:5])
    assert len(decoded) == 3


def test_decoded_images_stay_within_the_bound(of_files, monkeypatch):
    for module, name in ((pixel_cache, "_LEAST_BYTES"), (image_reader, "_WHOLE_IMAGES_BYTES")):
        monkeypatch.setattr(module, name, 1000)
    dataset = of_files([cv2.imencode(".jpg", LARGE)[1].tobytes()] * 4, size=SIZE)
    dataset[0].photograph.decode(WINDOWS[1])
    tracemalloc.start()
    kept = [(sample, sample.photograph.fetched.decode(WINDOWS[1])) for sample in dataset]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(kept) == 4 and held < 1.5 * LARGE.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_ignores_the_locks_of_its_parent(of_files):
    dataset = of_files([png(LARGE)], size=SIZE)
    image = dataset[0].photograph
    lock = image.files.cache.lock(image._key("pixels"))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lock.acquire).result()
        check = lambda: assert_array_equal(image.decode(WINDOWS[0]), LARGE[WINDOWS[0]])  # noqa: E731
        (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
        child.join(60)
    assert child.exitcode == 0


def test_a_replaced_file_is_read_again(of_files, tmp_path):
    dataset = of_files([tiff(LARGE, tile=(256, 256))], size=SIZE)
    dataset[0].photograph.decode(WINDOWS[0])
    assert len(pickle.dumps(dataset[0].photograph)) < 100_000
    (tmp_path / "0.img").write_bytes(tiff(~LARGE, tile=(128, 128)))
    assert_array_equal(dataset[0].photograph.decode(WINDOWS[0]), ~LARGE[WINDOWS[0]])


def test_bad_large_tiffs_are_named_by_samples_and_by_check(of_files, save, tmp_path):
    good = tiff(LARGE, tile=(256, 256), compression="zstd")
    start = tifffile.TiffFile(io.BytesIO(good)).pages.first.dataoffsets[4]
    files = [good[:-99], good[:start] + bytes(9) + good[start + 9 :], tiff(LARGE[1:]), None, good]
    dataset = of_files(files, size=SIZE)
    causes = ["its end is missing", "not an image that", "is 1399 x 1530", "no such file"]
    problems = workflow.check(save(dataset.source), tmp_path).problems
    for number, (cause, problem) in enumerate(zip(causes, problems, strict=True)):
        with pytest.raises(ImageError, match=rf"{number}\.img: .*{cause}"):
            dataset[number].photograph.decode(WINDOWS[0])
        assert cause in problem.detail


def test_a_window_of_30000_pixels_a_side_takes_little_memory(build, tmp_path):
    tiles = (LARGE[:512, :512] if number in (0, 59 * 59 - 1) else None for number in range(59 * 59))
    options = {"dtype": "u1", "tile": (512, 512), "compression": "zlib", "bigtiff": True}
    tifffile.imwrite(tmp_path / "1.img", tiles, shape=(30_000, 30_000, 3), **options)
    source = document(((30_000, 30_000), [rectangle(29_900, 29_800, 29_950, 29_990)]))
    source["images"][0] = {"id": 1, "file_name": "1.img"}
    dataset, window = build(source, images=tmp_path), np.s_[29_696:, 29_696:]
    tracemalloc.start()
    image = dataset[0].photograph.fetched.decode(window)
    mask = dataset.reader.mask("masks/semantic", 0, 0, 30_000, 30_000, window=window)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(image, LARGE[:304, :304])
    assert mask[104:294, 204:254].all() and mask.sum() == 190 * 50
    assert peak < 5_000_000
