"""Image files of many kinds, as bytes, and data sets of them."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from documents import document
from PIL import Image

SIZE = 32, 48
UNIT = np.random.default_rng(0).random((*SIZE, 8))
BYTES, WORDS, TWELVE = (
    np.floor(UNIT * 2**bits).astype(dtype) for bits, dtype in ((8, "u1"), (16, "u2"), (12, "u2"))
)
DARK = TWELVE[..., :3] >> 5
# Just large enough to be read by windows.
LARGE = np.random.default_rng(0).integers(0, 256, (1400, 1530, 3), "u1")


def tiff(values, **options):
    """values: (H, W, bands)."""
    file, bands = io.BytesIO(), values.shape[2]
    options = {"photometric": "rgb" if bands == 3 else "minisblack", **options}
    if bands > 1 and options.setdefault("planarconfig", "contig") == "separate":
        values = np.moveaxis(values, 2, 0)
    tifffile.imwrite(file, np.ascontiguousarray(values.squeeze()), **options)
    return file.getvalue()


def png(values, significant=None):
    encoded = imagecodecs.png_encode(np.ascontiguousarray(values))
    if significant is None:
        return encoded
    return with_chunk(encoded, b"sBIT" + bytes([significant] * values.shape[2]))


def with_chunk(encoded, chunk):
    """chunk: its type and data, to follow the PNG's header."""
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return encoded[:33] + framed + encoded[33:]


def jpeg(values=BYTES[..., :3], mode="RGB", **options):
    file = io.BytesIO()
    Image.frombytes(mode, SIZE[::-1], values.tobytes()).save(file, "JPEG", **options)
    return file.getvalue()


def data_set(build, folder, files, config=None, size=SIZE):
    """files: each one's bytes, or None for a missing file. Its `source` is the document."""
    source = document(*[(size, [])] * len(files))
    for number, (image, content) in enumerate(zip(source["images"], files, strict=True)):
        is_jpeg = content and content.startswith(b"\xff\xd8")
        image["file_name"] = f"{number}.{'jpg' if is_jpeg else 'img'}"
        if content is not None:
            (folder / image["file_name"]).write_bytes(content)
    dataset = build(source, config, images=folder)
    dataset.source = source
    return dataset
