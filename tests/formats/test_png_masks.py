"""Masks from PNGs of every kind and filter, against Pillow's pixels."""

import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from workflow.formats.documents import Attachment
from workflow.formats.mask_pngs import read_segments
from workflow.formats.values import Invalid
from workflow.io.files import InputFile

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
ADAM7 += [(1, 0, 2, 1)]


def filtered(pixels, filters):
    """pixels: (H, W, bytes). Each row with its own filter, as the standard defines them."""
    padded = np.pad(pixels.astype(int), ((1, 0), (1, 0), (0, 0)))
    left, above, corner = padded[1:, :-1], padded[:-1, 1:], padded[:-1, :-1]
    neighbours = np.stack([left, above, corner])
    paeth = np.choose(abs(neighbours - (left + above - corner)).argmin(0), neighbours)
    guesses = [0 * left, left, above, (left + above) // 2, paeth]
    return b"".join(
        bytes([kind]) + ((pixels[y] - guesses[kind % 5][y]) % 256).astype("u1").tobytes()
        for y, kind in zip(range(len(pixels)), filters, strict=False)
    )


def write_png(pixels, kind, filters, *, depth=8, interlaced=False, palette=b"", edit=bytes):
    parts = [pixels[y::down, x::across] for y, x, down, across in ADAM7] if interlaced else [pixels]
    stream = edit(zlib.compress(b"".join(filtered(part, filters) for part in parts if part.size)))
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], depth, kind, 0, 0, interlaced)
    chunks = [(b"IHDR", header), (b"tEXt", b"a\0IDAT"), *([(b"PLTE", palette)] * (kind == 3))]
    chunks += [(b"IDAT", stream[at : at + 50]) for at in range(0, len(stream), 50)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [*chunks, (b"IEND", b"")]
    )


def masks_of(content, size, listed, wanted=None):
    png = Attachment(
        InputFile.at("a.png").holding(np.frombuffer(content, np.uint8)),
        hashlib.sha256(content).hexdigest(),
        listed,
    )
    rles = read_segments(png, *size, listed if wanted is None else wanted)
    pixels = [np.repeat(np.arange(len(rle.counts)) % 2, rle.counts) for rle in rles]
    return np.reshape(pixels, (-1, *size[::-1])).transpose(0, 2, 1)


def scene(random, size):
    """Rectangles with specks, or noise. Their bytes are often alike, as that misleads filters."""
    height, width = random.choice([1, 2, 3, 9, 40, 130], 2)
    places = np.zeros((height, width), int)
    for place in range(1, 6):
        y, x = np.sort(random.integers(0, [[height + 1], [width + 1]], (2, 2)))
        places[y[0] : y[1], x[0] : x[1]] = place
    specks = random.random(places.shape) < random.choice([0, 0.02, 1])
    places[specks] = random.integers(6, size=specks.sum())
    return random.choice([0, 1, 2, 3, 128, 255], (6, size)).astype("u1")[places]


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("kind", "depth"), [(0, 8), (0, 16), (2, 8), (3, 8), (4, 8), (6, 8)])
def test_segments_equal_pillows_pixels(kind, depth, interlaced):
    random = np.random.default_rng([kind, depth])
    for case in range(10 if interlaced else 120):
        pixels = scene(random, CHANNELS[kind] * depth // 8)
        filters = random.integers(5, size=len(pixels)) if case % 2 else [case % 5] * len(pixels)
        options = {"depth": depth, "interlaced": interlaced, "palette": random.bytes(768)}
        content = write_png(pixels, kind, filters, **options)
        picture = Image.open(io.BytesIO(content))
        due = np.asarray(picture) if kind == 0 else picture.convert("RGB") @ 256 ** np.arange(3)
        listed = random.permutation([*np.unique(due), 77]).tolist()
        assert_array_equal(
            masks_of(content, due.shape, listed, listed[1:]), due == np.c_[listed[1:]][..., None]
        )


def test_the_lowest_unlisted_segment_is_named():
    content = write_png(np.uint8([[[0], [9], [4]], [[200], [9], [7]]]), 0, [4, 4])
    with pytest.raises(Invalid, match="segment 7, which is not listed"):
        masks_of(content, (2, 3), [9, 4], [9])


@pytest.mark.parametrize(
    "spoilt",
    [
        {"filters": [1, 5, 1]},
        {"filters": [1, 1]},
        {"edit": lambda stream: stream[:-4]},
        {"edit": lambda stream: stream[:-1] + bytes([stream[-1] ^ 1])},
        {"edit": lambda stream: zlib.compress(zlib.decompress(stream) + bytes(10**6))},
        {"edit": lambda stream: b""},
        {"depth": 7},
    ],
)
def test_damaged_pixels_are_refused(spoilt):
    content = write_png(np.ones((3, 4, 3), np.uint8), 2, **{"filters": [1, 1, 1]} | spoilt)
    with pytest.raises(Invalid, match="is not a whole PNG"):
        masks_of(content, (3, 4), [0x010101])


def test_a_png_that_is_cut_anywhere_in_its_pixels_is_refused():
    content = write_png(np.ones((3, 4, 3), np.uint8), 2, [1, 2, 4])
    for length in range(content.rindex(b"IEND") - 8):
        with pytest.raises(Invalid, match="is not a whole PNG"):
            masks_of(content[:length], (3, 4), [0x010101])
    with pytest.raises(Invalid, match="does not begin as one"):
        masks_of(b"\xff\xd8\xff" + bytes(100), (3, 4), [])
