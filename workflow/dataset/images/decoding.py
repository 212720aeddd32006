"""Decode an image file to the values that it stores. Each library is imported on first use."""

import io
import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.dataset.images.pixels import Pixels
from workflow.io.image_folder import (
    DAMAGED_HEADER,
    ORIENTATION,
    PNG_SIGNATURE,
    QUARTER_TURNS,
    TIFF_SIGNATURES,
)

if TYPE_CHECKING:
    from tifffile import TiffPage

_JPEG = b"\xff\xd8"
_JPEG_END, _MISSING_DATA_GREY = b"\xff\xd9", 128
_JPEG_2000, _CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
_NETPBM = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}")  # The last number is white.
_PNG_DEPTH_AT, _PNG_COLOUR_AT, _PNG_GREYS = 24, 25, (0, 4)
_CODESTREAM_DEPTH_AT = 42
_MAX_SAMPLE_VALUE, _SENSOR_MAXIMA = 281, (2**10 - 1, 2**12 - 1, 2**14 - 1)
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_UNCOMPRESSED = 1
_MOST_TIFF_BYTES = 16 * limits.MAX_PIXELS
_SMALLEST_REDUCED = 8  # Below this, a reduced size does not tell simplejpeg which factor is meant.
# The orientations that are applied by reversing the rows, or the columns, after any swap of axes.
_REVERSES_ROWS, _REVERSES_COLUMNS = (3, 4, 7, 8), (2, 3, 6, 7)


class Undecodable(Exception):
    """The bytes are not a whole image. Its text is the cause, if one is known."""

    def message(self, place: str) -> str:
        """The error message for the file at `place`."""
        cause = f" ({self})" if str(self) else ""
        return f"{place}: not an image that can be decoded{cause}. Replace the file."


def decode(encoded: bytes, is_oriented: bool, factor: int = 1) -> Pixels:
    """Decode a file, with its EXIF orientation applied or not.

    factor: 2, 4 or 8 shrinks a JPEG whose size `reducible_size` gives.
    """
    if encoded.startswith(_JPEG):
        # An interrupted copy may end in zeros, which would decode as pixels.
        values = _decode_jpeg(encoded.rstrip(b"\0"), factor)
        return Pixels(_oriented(values, _jpeg_header(encoded)[1]) if is_oriented else values)
    if encoded.startswith(TIFF_SIGNATURES):
        return _decode_tiff(encoded, is_oriented)
    white = _declared_white(encoded)
    values = _with_opencv(encoded, is_oriented, keeps_depth=white > 255)
    if values.dtype == np.uint8:
        return Pixels(values)
    if encoded.startswith(PNG_SIGNATURE):
        return Pixels.of_depth(values, _png_bits(encoded, values))
    if _NETPBM.match(encoded) and white < 65535:
        return Pixels(values, (0, white), None)
    return Pixels.of_depth(values, white.bit_length())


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

    is_grey = (
        keeps_depth and encoded.startswith(PNG_SIGNATURE) and encoded[_PNG_COLOUR_AT] in _PNG_GREYS
    )
    flags = cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR_RGB
    if not is_oriented:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if keeps_depth:
        flags |= cv2.IMREAD_ANYDEPTH
    if factor > 1:  # Without the flag for colour, these are the bits that reduce.
        flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}")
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


def _decode_tiff(encoded: bytes, is_oriented: bool) -> Pixels:
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(encoded)) as file:
            page = file.pages.first
            orientation = int(page.tags.valueof(ORIENTATION, 1))
            end = np.add(page.dataoffsets, page.databytecounts).max()
            if end > len(encoded) and page.compression != _UNCOMPRESSED:  # A codec may fill it in.
                raise Undecodable("its end is missing")
            pixels = _read_bands(page) if _needs_tifffile(page) else None
    except Exception as error:  # A damaged file raises many kinds, in tifffile and its codecs.
        raise Undecodable(str(error)) from None
    if pixels is None:  # OpenCV orients a TIFF whatever its flags say.
        values = _with_opencv(encoded, True)
        inverse = {6: 8, 8: 6}.get(orientation, orientation)
        return Pixels(values if is_oriented else _oriented(values, inverse))
    return replace(pixels, values=_oriented(pixels.values, orientation)) if is_oriented else pixels


def _needs_tifffile(page: "TiffPage") -> bool:
    """False for palettes, CMYK and YCbCr, which OpenCV converts, and for 8-bit grey and RGB."""
    colours = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3}.get(page.photometric)
    if not colours or not isinstance(page.bitspersample, int) or page.bitspersample < 8:
        return False
    return page.dtype != np.uint8 or page.samplesperpixel != colours


def _read_bands(page: "TiffPage") -> Pixels:
    if page.imagelength * page.imagewidth > limits.MAX_PIXELS or page.nbytes > _MOST_TIFF_BYTES:
        raise Undecodable(f"{' x '.join(map(str, page.shape))} values are too many")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, bands in each)
    values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    bits, kind = page.bitspersample, values.dtype.kind
    if kind == "f":
        pixels = Pixels(values, (0, 1), None)
    elif kind == "i":
        pixels = Pixels(values, (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1), None)
    elif kind == "u":
        pixels = Pixels.of_depth(values, bits)
        # The tag often holds one image's greatest value, which is not a depth.
        most = int(np.max(page.tags.valueof(_MAX_SAMPLE_VALUE, 0)))
        if pixels.is_deep and most in _SENSOR_MAXIMA and pixels.colours.max() <= most:
            pixels = Pixels.of_depth(values, min(bits, most.bit_length()))
        elif bits == 16 and page.photometric == _RGB:
            pixels = replace(pixels, shift=None)
    else:
        raise Undecodable(f"its values are {values.dtype}")
    return replace(pixels, is_inverted=page.photometric == _MIN_IS_WHITE)


def _oriented(values: NDArray, orientation: int) -> NDArray:
    """values: (H, W, bands), as stored. Returns a view with the EXIF orientation applied."""
    values = values.swapaxes(0, 1) if orientation in QUARTER_TURNS else values
    values = values[::-1] if orientation in _REVERSES_ROWS else values
    return values[:, ::-1] if orientation in _REVERSES_COLUMNS else values
