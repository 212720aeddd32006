"""A TIFF's window is the crop of its image, and only the bytes that it needs are read."""

import io
import itertools

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import tiff
from numpy.testing import assert_array_equal
from PIL import Image

from workflow.images import decoding
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixels import Undecodable
from workflow.images.tiffs import Tiff
from workflow.kernels.codecs.lzw import decompress_lzw

HEIGHT, WIDTH = 75, 101
UNIT = np.random.default_rng(0).random((HEIGHT, WIDTH, 5))
RGB = cv2.blur((UNIT[..., :3] * 255).astype("u1"), (3, 3))
WINDOWS = [np.s_[0:75, 0:101], np.s_[17:50, 31:70], np.s_[74:75, 100:101], np.s_[32:48, 0:32]]
LAYOUTS = [{"tile": (16, 32)}, {"rowsperstrip": 1}, {"rowsperstrip": 7}, {"rowsperstrip": 75}]


def window_of(file, window, asked=None, **options):
    def read(ranges):
        if asked is not None:
            asked.extend(ranges)
        return decoding.cut(file, ranges)

    return Tiff(io.BytesIO(file)).pixels(window, read, PixelCache(), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits"])
def test_a_window_is_the_crop(layout, planar, compression):
    kinds = [(RGB, "<"), (RGB[..., :1], "<"), (UNIT.astype("f4"), "<"), (UNIT.astype("f4"), ">")]
    kinds += [((UNIT * 65535).astype("u2"), ">"), ((UNIT * 999 - 500).astype("i2"), "<")]
    for values, order in kinds:
        for predictor in {False, compression not in (None, "packbits")}:
            options = {"predictor": predictor, "byteorder": order, "bigtiff": predictor, **layout}
            options |= {"planarconfig": planar} if values.shape[2] > 1 else {}
            file = tiff(values, compression=compression, **options)
            for number, window in enumerate(WINDOWS):
                found = window_of(file, window, is_remote=number % 2).values
                assert_array_equal(found, values[window], strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_pages_of_one_size_are_bands(layout, compression):
    words = (UNIT * 65535).astype("u2")
    flavours = [{"ome": True}, {"metadata": None}] + [{"imagej": True}] * ("tile" not in layout)
    for values, flavour in itertools.product([words, words[..., :2], RGB], flavours):
        options = {"photometric": "minisblack", "compression": compression} | layout | flavour
        tifffile.imwrite(file := io.BytesIO(), np.moveaxis(values, 2, 0), **options)
        assert len(tifffile.TiffFile(io.BytesIO(file.getvalue())).pages) == values.shape[2]
        for window in WINDOWS:
            assert_array_equal(window_of(file.getvalue(), window).values, values[window])
        assert_array_equal(decoding.decode(file.getvalue(), False).values, values)


def with_second_page(second, **options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB)
        writer.write(second, **options)
    return file.getvalue()


def test_overviews_and_masks_are_no_bands_and_unlike_pages_are_refused():
    mask = with_second_page(RGB[..., 0] > 9, subfiletype=4, photometric=4)
    for file in (with_second_page(RGB[::2, ::2]), mask):
        assert_array_equal(window_of(file, WINDOWS[0]).values, RGB)
    assert_array_equal(window_of(with_second_page(~RGB), WINDOWS[0]).values, np.dstack([RGB, ~RGB]))
    with pytest.raises(Undecodable, match="2 pages are not"):
        window_of(with_second_page(UNIT[..., 0]), WINDOWS[0])
    for options in ({"volumetric": True, "tile": (16, 16)}, {"imagej": True, "truncate": True}):
        tifffile.imwrite(file := io.BytesIO(), np.zeros((5, 32, 32), "u1"), **options)
        with pytest.raises(Undecodable, match="stack or a volume"):
            Tiff(io.BytesIO(file.getvalue()))


def test_lerc_keeps_its_nans():
    values = np.where(UNIT[:32, :16, 1] < 0.2, np.nan, UNIT[:32, :16, 0]).astype("f4")
    tiles = (imagecodecs.lerc_encode(np.nan_to_num(t), masks=t == t) for t in np.split(values, 2))
    options = {"shape": values.shape, "dtype": "f4", "tile": (16, 16), "compression": "lerc"}
    tifffile.imwrite(file := io.BytesIO(), tiles, **options)
    assert_array_equal(window_of(file.getvalue(), np.s_[0:32, 0:16]).values[..., 0], values)


def with_pillow(mode, **options):
    Image.fromarray(RGB).convert(mode).save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "bands"),
    [
        (tiff(RGB, compression="jpeg", tile=(32, 32)), 3),
        (tiff(RGB, compression="jpeg", rowsperstrip=16), 3),
        (tiff(RGB[..., :1], compression="jpeg", tile=(32, 32)), 1),
        (with_pillow("RGB", compression="jpeg", strip_size=5000), 3),
        (with_pillow("YCbCr", compression="jpeg", strip_size=5000), 3),
        (with_pillow("RGB", compression="tiff_lzw", strip_size=900), 3),
        (with_pillow("P"), 3),
        (with_pillow("P", compression="tiff_lzw", strip_size=900), 3),
        (with_pillow("1"), 1),
        (with_pillow("1", compression="group4", strip_size=100), 1),
        (with_pillow("1", compression="tiff_lzw", strip_size=100), 1),
        (tiff(RGB[..., :1] > 128, photometric="miniswhite", tile=(16, 16), compression="zlib"), 1),
        (tiff(RGB[..., :1], photometric="miniswhite"), 1),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_converted_windows_have_libtiffs_colours(file, bands):
    expected = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
    for window in WINDOWS:
        pixels = window_of(file, window)
        assert (pixels.values.shape[2], pixels.values.dtype) == (bands, np.uint8)
        assert_array_equal(pixels.as_rgb(), expected[window], strict=True)


def test_only_the_touched_bytes_are_read():
    file, asked = tiff(RGB, tile=(16, 32), compression="zlib"), []
    window_of(file, np.s_[15:17, 32:65], asked)
    page = tifffile.TiffFile(io.BytesIO(file)).pages.first
    assert asked == [[page.dataoffsets[n], page.databytecounts[n]] for n in (1, 2, 5, 6)]
    window_of(tiff(RGB), np.s_[15:20, 32:42], asked := [])
    assert sum(size for _, size in asked) == 5 * 10 * 3


def test_the_tiles_that_a_sparse_file_lacks_hold_its_no_data_value():
    tiles = iter([RGB[:16, :16], None])
    tifffile.imwrite(
        file := io.BytesIO(), tiles, shape=(16, 32, 3), dtype="u1", tile=(16, 16),
        compression="lzw", extratags=[(42113, "s", 0, "7")],
    )  # fmt: skip
    values = window_of(file.getvalue(), np.s_[0:16, 0:32]).values
    assert_array_equal(values, np.hstack([RGB[:16, :16], np.full((16, 16, 3), 7)]))


@pytest.mark.parametrize("compression", ["zlib", "lzw", "zstd"])
def test_a_damaged_tile_is_refused(compression):
    file = tiff(RGB, tile=(32, 32), compression=compression)
    start = tifffile.TiffFile(io.BytesIO(file)).pages.first.dataoffsets[1] + 2
    file = file[:start] + b"\xff" * 200 + file[start + 200 :]
    assert_array_equal(window_of(file, np.s_[0:32, 0:32]).values, RGB[:32, :32])
    with pytest.raises(Undecodable):
        window_of(file, np.s_[0:1, 32:33])


def test_a_header_that_claims_a_vast_tile_is_refused():
    with tifffile.TiffFile(file := io.BytesIO(tiff(RGB, tile=(80, 112)))) as opened:
        for name in ("TileWidth", "TileLength"):
            opened.pages.first.tags[name].overwrite(2**20)
    with pytest.raises(Undecodable, match="1048576 x 1048576 x 3 values are too many"):
        Tiff(io.BytesIO(file.getvalue()))


def test_lzw_equals_imagecodecs_and_stays_in_bounds():
    random = np.random.default_rng(0)
    texts = [b"", b"a", bytes(9_000_000), b"abc" * 50_000]
    texts += [random.integers(0, most, 60_000, "u1").tobytes() for most in (2, 5, 256)]
    for text in texts:
        encoded = imagecodecs.lzw_encode(text)
        for size in (len(text) + 9, len(text) // 2):
            assert decompress_lzw(encoded, size).tobytes() == text[:size]
        for _ in range(20):
            spoilt = np.frombuffer(encoded, "u1").copy()
            spoilt[random.integers(len(spoilt))] = random.integers(256)
            found = decompress_lzw(spoilt.tobytes(), 1000)
            assert found is None or len(found) <= 1000
