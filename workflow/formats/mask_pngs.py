"""Read the segments of a mask PNG, such as panoptic's or VOC's, as runs."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow import limits
from workflow.formats.documents import Attachment
from workflow.formats.outlines import Rle
from workflow.formats.values import Invalid
from workflow.io.image_folder import PNG_SIGNATURE, open_picture
from workflow.kernels.codecs.png_regions import runs_by_value, spans_by_value
from workflow.kernels.masks.spans import Spans

_START = PNG_SIGNATURE + b"\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">16sIIBB2xB4x"), struct.Struct(">I4s")
_GREY, _RGB, _INDEXED, _RGBA = 0, 2, 3, 6
_PIXEL_BYTES = {_GREY: 1, _RGB: 3, _INDEXED: 1, _RGBA: 4}
_BROKEN: tuple[Any, ...] = (OSError, SyntaxError, ValueError, struct.error, zlib_ng.error)


class PngMasks(NamedTuple):
    """The V values that occur in a PNG, rising, and the mask of each. size: its height and width.

    values: each a grey, an index or, if `is_coloured`, R + 256 G + 65536 B.
    palette: the red, green and blue of each index; None if the PNG has no indices.
    """

    size: tuple[int, int]
    values: list[int]
    masks: Spans
    is_coloured: bool
    palette: bytes | None

    def colours(self) -> list[int] | None:
        """Each value's colour; None if the PNG is grey."""
        if self.palette is None:
            return self.values if self.is_coloured else None
        return [int.from_bytes(self.palette[3 * k : 3 * k + 3], "little") for k in self.values]


def read_masks(content: bytes, size: tuple[int, int] | None) -> PngMasks:
    """Read a PNG, keeping a palette's indices. size: the height and width that it must have."""
    with _explained():
        _, width, height, _, kind, _ = _HEADER.unpack_from(content)
        size = size or (height, width)
        if max(size) > limits.MAX_SIDE or size[0] * size[1] > limits.MAX_PIXELS or 0 in size:
            raise Invalid(f"is for an image of {size[0]} x {size[1]}, which is past the limits")
        lines, is_coloured = _filtered_rows(content, True, *size)
        values, masks = spans_by_value(lines, *size)
    palette = _chunks(content, b"PLTE") if kind == _INDEXED else None
    return PngMasks(size, values.tolist(), masks, is_coloured, palette)


def read_segments(png: Attachment, height: int, width: int, segments: list[int]) -> list[Rle]:
    """Each segment's mask. A pixel's value is its grey, or its R + 256 G + 65536 B."""
    content = png.read().tobytes()
    with _explained():
        lines, _ = _filtered_rows(content, False, height, width)
        runs, values = runs_by_value(lines, height, width, segments)
    if unlisted := set(values) - {0, *png.segments}:
        raise Invalid(f"has pixels of a segment {min(unlisted)}, which is not listed")
    return list(map(Rle, runs))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Invalid:
        raise
    except _BROKEN as error:
        raise Invalid(f"is not a whole PNG ({error})") from None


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
    lines = inflater.decompress(_chunks(content, b"IDAT"), size + 1)
    if len(lines) != size or not inflater.eof:
        raise ValueError("its pixels do not end where they should")
    return np.frombuffer(lines, np.uint8), kind in (_RGB, _RGBA)


def _chunks(content: bytes, kind: bytes) -> bytes:
    """The data of all chunks of one kind."""
    parts, at = [], _HEADER.size
    while at + _CHUNK.size <= len(content):
        length, name = _CHUNK.unpack_from(content, at)
        at += _CHUNK.size
        if name == b"IEND":
            break
        parts += [content[at : at + length]] if name == kind else []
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
