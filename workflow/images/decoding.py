"""Decode an image file to the values that it stores. Each library is imported on first use."""

import io
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.images.pixels import Pixels, Undecodable
from workflow.images.tiffs import Tiff
from workflow.io.image_folder import (
    DAMAGED_HEADER,
    ORIENTATION,
    PNG_SIGNATURE,
    QUARTER_TURNS,
    TIFF_SIGNATURES,
    open_picture,
)
from workflow.windows import Window, whole

_JPEG = b"\xff\xd8"
_JPEG_END, _MISSING_DATA_GREY = b"\xff\xd9", 128
_JPEG_2000, _CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
_NETPBM = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}")  # The last number is white.
_PNG_WIDTH_AT, _PNG_HEIGHT_AT, _PNG_DEPTH_AT, _PNG_COLOUR_AT = 16, 20, 24, 25
_PNG_BANDS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # by colour type
_CODESTREAM_DEPTH_AT = 42
_SMALLEST_REDUCED = 8  # Below this, a reduced size does not tell simplejpeg which factor is meant.
# The orientations that are applied by reversing the rows, or the columns, after any swap of axes.
_REVERSES_ROWS, _REVERSES_COLUMNS = (3, 4, 7, 8), (2, 3, 6, 7)


def decode(
    encoded: bytes, is_oriented: bool, factor: int = 1, *, every_band: bool = False
) -> Pixels:
    """Decode a file, with its EXIF orientation applied or not.

    factor: 2, 4 or 8 shrinks a JPEG whose size `reducible_size` gives.
    every_band: if not, a grey file may give three equal bands, and alpha may be left out.
    """
    if encoded.startswith(_JPEG):
        # An interrupted copy may end in zeros, which would decode as pixels.
        values = _decode_jpeg(encoded.rstrip(b"\0"), factor)
        if every_band and _jpeg_bands(encoded) == 1:
            values = values[..., :1].copy()
        return Pixels(oriented(values, _jpeg_header(encoded)[1]) if is_oriented else values)
    if encoded.startswith(TIFF_SIGNATURES):
        return _decode_tiff(encoded, is_oriented, every_band)
    white = _declared_white(encoded)
    read = _with_every_band if every_band else _with_opencv
    values = read(encoded, is_oriented, keeps_depth=white > 255)
    if values.dtype == np.uint8:
        pixels = Pixels(values)
    elif encoded.startswith(PNG_SIGNATURE):
        pixels = Pixels.of_depth(values, _png_bits(encoded, values))
    elif _NETPBM.match(encoded) and white < 65535:
        pixels = Pixels(values, (0, white), None)
    else:
        pixels = Pixels.of_depth(values, white.bit_length())
    return replace(pixels, has_alpha=True) if values.shape[2] in (2, 4) else pixels


def is_plain(start: bytes) -> bool:
    """Whether a file is grey or RGB of 8 bits, alpha aside. start: of a TIFF, all of it."""
    if start.startswith(TIFF_SIGNATURES):
        tiff = Tiff(io.BytesIO(start))
        return not tiff.is_readable or tiff.blank.is_plain
    return start.startswith(_JPEG) or _declared_white(start) <= 255


def value_type(start: bytes) -> tuple[tuple[int, int], np.dtype, int] | None:
    """The stored size, dtype and bands of a PNG or JPEG that starts so; else None."""
    if bands := _png_bands(start):
        height, width = (int.from_bytes(start[at:][:4]) for at in (_PNG_HEIGHT_AT, _PNG_WIDTH_AT))
        return (height, width), np.dtype("u2" if start[_PNG_DEPTH_AT] > 8 else "u1"), bands
    if start.startswith(_JPEG):
        return _jpeg_header(start)[0], np.dtype("u1"), _jpeg_bands(start)
    return None


def reducible_size(encoded: bytes, is_oriented: bool) -> tuple[int, int] | None:
    """The height and width of a JPEG that can be decoded at a reduced size; else None."""
    size, orientation = _jpeg_header(encoded)
    is_upright = not is_oriented or orientation == 1
    return size if is_upright and max(size) >= _SMALLEST_REDUCED else None


def _jpeg_header(encoded: bytes) -> tuple[tuple[int, int], int]:
    """The stored size and the EXIF orientation; 0 x 0 if this is not a JPEG."""
    # Image.open would need a lock, which a loader's threads could hold across a fork.
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        with JpegImageFile(io.BytesIO(encoded)) as image:
            image.info.pop("xmp", None)  # Pillow would take an orientation from there too.
            return (image.height, image.width), image.getexif().get(ORIENTATION, 1)
    except DAMAGED_HEADER:
        return (0, 0), 1


def _jpeg_bands(encoded: bytes) -> int:
    """1 for grey; else 3, since CMYK is converted."""
    from PIL.JpegImagePlugin import JpegImageFile

    with suppress(*DAMAGED_HEADER), JpegImageFile(io.BytesIO(encoded)) as image:
        return 1 if image.mode == "L" else 3
    return 3


def _png_bands(encoded: bytes) -> int:
    """0 if this is not a PNG. A palette gives colours."""
    is_png = encoded.startswith(PNG_SIGNATURE) and len(encoded) > _PNG_COLOUR_AT
    return _PNG_BANDS.get(encoded[_PNG_COLOUR_AT], 0) if is_png else 0


def _decode_jpeg(encoded: bytes, factor: int) -> NDArray[np.uint8]:
    """Decode a JPEG to (H, W, 3), without its orientation.

    libjpeg only warns of missing data, and fills the rest of the image with grey. simplejpeg
    raises its warnings. OpenCV, which gives the same pixels, prints them and goes on.
    """
    import simplejpeg

    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(encoded)
        if height * width > limits.MAX_PIXELS:
            raise Undecodable(f"{height} x {width} pixels are too many")
        least = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        values = simplejpeg.decode_jpeg(encoded, **least)
        if colour_space not in ("CMYK", "YCCK"):  # The libraries convert these differently.
            return values
    except (ValueError, KeyError) as warning:  # It refuses unusual subsampling too.
        if "premature end" in str(warning).lower():
            raise Undecodable(str(warning)) from None
    values = _with_opencv(encoded, False, factor=factor)
    # libjpeg gives only its first warning, so a harmless one can hide missing data. Without the
    # end marker, OpenCV fails on that in place of filling it.
    if (values[-1, -1] == _MISSING_DATA_GREY).all():
        _with_opencv(encoded.removesuffix(_JPEG_END) + bytes(16), False, factor=8)
    return values


def _with_opencv(
    encoded: bytes, is_oriented: bool, *, factor: int = 1, keeps_depth: bool = False
) -> NDArray:
    """Returns uint8 (H, W, 3), RGB. keeps_depth: the file's dtype, and one band of a grey PNG."""
    from workflow.kernels.image.opencv import cv2

    is_grey = _png_bands(encoded) in (1, 2) and keeps_depth
    flags = cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR_RGB
    if not is_oriented:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if keeps_depth:
        flags |= cv2.IMREAD_ANYDEPTH
    if factor > 1:  # Without the flag for colour, these are the bits that reduce.
        flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}")
    return _imdecode(encoded, flags)


def _with_every_band(encoded: bytes, is_oriented: bool, *, keeps_depth: bool) -> NDArray:
    """Returns (H, W, bands): grey or RGB, and then alpha or a fourth band if there is one."""
    from workflow.kernels.image.opencv import cv2

    bands = _png_bands(encoded)
    if bands in (1, 3) or encoded.startswith(b"GIF"):
        return _with_opencv(encoded, is_oriented, keeps_depth=keeps_depth or bands == 1)
    values = _imdecode(encoded, cv2.IMREAD_UNCHANGED)
    if values.dtype != np.uint8 and not keeps_depth:  # Its range is not known.
        return _with_opencv(encoded, is_oriented)
    if bands == 2:  # OpenCV repeats the grey.
        values = values[..., ::3].copy()
    elif values.shape[2] > 2:
        cv2.cvtColor(
            values, cv2.COLOR_BGR2RGB if values.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, values
        )
    if is_oriented and (not bands or b"eXIf" in encoded):  # That flag leaves it to the caller.
        with suppress(*DAMAGED_HEADER), open_picture(io.BytesIO(encoded)) as picture:
            picture.info.pop("xmp", None)
            return oriented(values, picture.getexif().get(ORIENTATION, 1))
    return values


def _imdecode(encoded: bytes, flags: int) -> NDArray:
    from workflow.kernels.image.opencv import cv2

    try:
        values = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error:  # It is empty, or claims too many pixels.
        values = None
    if values is None:
        raise Undecodable
    return np.atleast_3d(values)


def _declared_white(encoded: bytes) -> int:
    """White's value by a PNG, JPEG 2000 or Netpbm header. OpenCV gives other formats 8 bits."""
    if encoded.startswith(PNG_SIGNATURE) and len(encoded) > _PNG_COLOUR_AT:
        return 2 ** encoded[_PNG_DEPTH_AT] - 1
    if encoded.startswith((_JPEG_2000, _CODESTREAM)):
        at = encoded.find(_CODESTREAM) + _CODESTREAM_DEPTH_AT
        return 2 ** (int.from_bytes(encoded[at : at + 1]) % 128 + 1) - 1
    header = _NETPBM.match(encoded)
    return int(header[1]) if header else 255


def _png_bits(encoded: bytes, values: NDArray) -> int:
    """How many low bits of a 16-bit PNG's values, uint16 (H, W, bands), are in use.

    The standard wants values scaled to 16 bits whatever sBIT says, but some cameras leave them
    unscaled. Those are told from a dark, scaled image by values that scaling cannot give.
    """
    at = 8
    while (kind := encoded[at + 4 : at + 8]) not in (b"sBIT", b"IDAT", b""):
        at += 12 + int.from_bytes(encoded[at : at + 4])
    bits = encoded[at + 8] if kind == b"sBIT" else 16
    if not 8 <= bits < 16 or values.max() >> bits:
        return 16
    present = np.flatnonzero(np.bincount(values[:: -(-len(values) // 256)].ravel()))
    original = present >> (16 - bits)
    is_shifted = present == original << (16 - bits)
    is_stretched = abs(present - original * 65535 / (2**bits - 1)) < 1
    return 16 if is_shifted.all() or is_stretched.all() else bits


def _decode_tiff(encoded: bytes, is_oriented: bool, every_band: bool) -> Pixels:
    tiff = Tiff(io.BytesIO(encoded))
    # OpenCV is quicker on many small strips. It would mirror each tile in its own place.
    if tiff.is_readable and (every_band or not tiff.is_plain):
        pixels = tiff.pixels(whole(*tiff.size), partial(cut, encoded))
        return replace(
            pixels, values=oriented(pixels.values, tiff.orientation if is_oriented else 1)
        )
    values = _with_opencv(encoded, True)  # It orients a TIFF whatever its flags say.
    inverse = {6: 8, 8: 6}.get(tiff.orientation, tiff.orientation)
    return Pixels(values if is_oriented else oriented(values, inverse))


def cut(encoded: bytes, ranges: list[tuple[int, int]]) -> list[bytes]:
    """The bytes of each start and size."""
    return [encoded[start : start + size] for start, size in ranges]


def unoriented(window: Window, size: tuple[int, int], orientation: int) -> Window:
    """Where a window of the oriented image, which has this `size`, is stored."""
    rows, columns = (
        slice(side - part.stop, side - part.start) if orientation in reversing else part
        for part, side, reversing in zip(
            window, size, (_REVERSES_ROWS, _REVERSES_COLUMNS), strict=True
        )
    )
    return (columns, rows) if orientation in QUARTER_TURNS else (rows, columns)


def oriented(values: NDArray, orientation: int) -> NDArray:
    """values: (H, W, bands), as stored. Returns a view with the EXIF orientation applied."""
    values = values.swapaxes(0, 1) if orientation in QUARTER_TURNS else values
    values = values[::-1] if orientation in _REVERSES_ROWS else values
    return values[:, ::-1] if orientation in _REVERSES_COLUMNS else values
