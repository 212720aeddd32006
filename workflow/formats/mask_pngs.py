"""Read the segments of a mask PNG, such as panoptic's or VOC's, as runs."""

import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow.formats.documents import Attachment
from workflow.formats.outlines import Rle
from workflow.formats.values import Invalid
from workflow.io.image_folder import PNG_SIGNATURE, open_picture
from workflow.kernels.codecs.png_regions import runs_by_value

_START = PNG_SIGNATURE + b"\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">16sIIBB2xB4x"), struct.Struct(">I4s")
_GREY, _RGB, _INDEXED, _RGBA = 0, 2, 3, 6
_PIXEL_BYTES = {_GREY: 1, _RGB: 3, _INDEXED: 1, _RGBA: 4}
_BROKEN: tuple[Any, ...] = (OSError, SyntaxError, ValueError, struct.error, zlib_ng.error)

# VOC's palette deals an index's bits out to red, green and blue, from their highest bit down.
_BITS = np.arange(8)
_VOC_COLOURS = ((np.arange(256)[:, None] >> _BITS & 1) << 8 * (_BITS % 3) + 7 - _BITS // 3).sum(1)


def read_segments(png: Attachment, height: int, width: int, segments: list[int]) -> list[Rle]:
    """Each segment's mask. A pixel's value is its grey, its index, or R + 256 G + 65536 B."""
    content = png.read().tobytes()
    try:
        lines, is_coloured = _filtered_rows(content, png.is_indexed, height, width)
        value_of = _VOC_COLOURS.item if is_coloured and png.is_indexed else int
        runs, values = runs_by_value(lines, height, width, list(map(value_of, segments)))
    except Invalid:
        raise
    except _BROKEN as error:
        raise Invalid(f"is not a whole PNG ({error})") from None
    if unlisted := set(values) - {0, *map(value_of, png.segments)}:
        raise Invalid(f"has pixels of a segment {min(unlisted)}, which is not listed")
    return list(map(Rle, runs))


def _filtered_rows(
    content: bytes, is_indexed: bool, height: int, width: int
) -> tuple[NDArray[np.uint8], bool]:
    """Inflate the rows, with their filters still applied. Also says whether they hold colours."""
    start, own_width, own_height, depth, kind, is_interlaced = _HEADER.unpack_from(content)
    if start != _START:
        raise ValueError("it does not begin as one")
    if (own_height, own_width) != (height, width):
        raise Invalid(f"is {own_height} x {own_width}, but its image is {height} x {width}")
    by_palette = kind == _INDEXED and not is_indexed
    if depth != 8 or is_interlaced or kind not in _PIXEL_BYTES or by_palette:
        return _by_pillow(content, by_palette)
    size, inflater = height * (1 + width * _PIXEL_BYTES[kind]), zlib_ng.decompressobj()
    lines = inflater.decompress(_image_data(content), size + 1)
    if len(lines) != size or not inflater.eof:
        raise ValueError("its pixels do not end where they should")
    return np.frombuffer(lines, np.uint8), kind in (_RGB, _RGBA)


def _image_data(content: bytes) -> bytes:
    parts, at = [], _HEADER.size
    while at + _CHUNK.size <= len(content):
        length, name = _CHUNK.unpack_from(content, at)
        at += _CHUNK.size
        if name == b"IEND":
            break
        parts += [content[at : at + length]] if name == b"IDAT" else []
        at += length + 4  # and its checksum; the pixels have their own
    return b"".join(parts)


def _by_pillow(content: bytes, by_palette: bool) -> tuple[NDArray[np.uint8], bool]:
    """`_filtered_rows` for the rarer kinds of PNG. Each row gets the filter 0, which is none."""
    with open_picture(io.BytesIO(content), ["PNG"]) as picture:
        is_coloured = by_palette or picture.mode not in ("P", "L", "I", "I;16")
        pixels = np.asarray(picture.convert("RGB") if is_coloured else picture)
    rows = pixels.astype(pixels.dtype.newbyteorder("<"), copy=False).reshape(len(pixels), -1)
    lines = np.pad(rows.view(np.uint8), ((0, 0), (1, 0))).ravel()
    lines.flags.writeable = False
    return lines, is_coloured
