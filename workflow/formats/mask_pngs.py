"""Read the segments of a mask PNG, such as panoptic's or VOC's, as runs."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow import limits
from workflow.formats.documents import Attachment
from workflow.formats.outlines import Rle
from workflow.formats.values import Invalid
from workflow.io.image_folder import PNG_SIGNATURE, open_picture
from workflow.kernels.codecs.png_regions import all_runs, runs_by_value
from workflow.kernels.masks.spans import Spans

_START = PNG_SIGNATURE + b"\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">16sIIBB2xB4x"), struct.Struct(">I4s")
_GREY, _RGB, _INDEXED, _RGBA = 0, 2, 3, 6
_PIXEL_BYTES = {_GREY: 1, _RGB: 3, _INDEXED: 1, _RGBA: 4}
_SAMPLES = 15
_BROKEN: tuple[Any, ...] = (OSError, SyntaxError, ValueError, struct.error, zlib_ng.error)


@dataclass(frozen=True)
class Regions:
    """The R values that occur in a PNG, and its S vertical runs. size: its height and width.

    values: (R,), rising. Each is a grey, an index or, if `is_coloured`, R + 256 G + 65536 B.
    colours: each value's, unless the PNG is grey.
    owners, starts, lengths: (S,), each run's row in `values`, column-major start, and length.
    """

    size: tuple[int, int]
    values: NDArray[np.int64]
    is_coloured: bool
    colours: list[int] | None
    owners: NDArray[np.int64]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def masks(self, groups: NDArray[np.int64], count: int) -> Spans:
        """Gather the regions into `count` masks. groups: (R,), each one's mask, or -1."""
        own = groups[self.owners]
        rows = np.flatnonzero(own >= 0)
        if (np.diff(groups[groups >= 0]) <= 0).any():
            rows = rows[np.lexsort((self.starts[rows], own[rows]))]
        table = np.empty((len(rows), 3), np.uint16)
        table[:, 0], table[:, 1] = np.divmod(self.starts[rows], self.size[0])
        table[:, 2] = table[:, 1] + self.lengths[rows]
        offsets = own[rows].searchsorted(np.arange(count + 1))
        return Spans(table, offsets[:-1], offsets[1:])

    def most_under(self, masks: Spans) -> list[int]:
        """The region that has most of each mask, judged by a sample of its spans' middles."""
        steps = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        rows = masks.start[:, None] + ((masks.stop - masks.start)[:, None] * steps).astype(np.int64)
        column, top, bottom = masks.table[rows].astype(np.int64).transpose(2, 0, 1)
        order = self.starts.argsort()
        runs = self.starts[order].searchsorted(column * self.size[0] + (top + bottom) // 2, "right")
        owners = self.owners[order[runs - 1]]
        votes = (owners[:, :, None] == owners[:, None]).sum(axis=2)
        return owners[np.arange(len(owners)), votes.argmax(axis=1)].tolist()


def read_regions(content: bytes, size: tuple[int, int] | None) -> Regions:
    """Read a PNG, keeping a palette's indices. size: the height and width that it must have."""
    with _explained():
        _, width, height, _, kind, _ = _HEADER.unpack_from(content)
        if not size and (
            max(height, width) > limits.MAX_SIDE or height * width > limits.MAX_PIXELS
        ):
            raise Invalid(f"is {height} x {width}, which is past the limits on an image's size")
        lines, is_coloured = _filtered_rows(content, True, *(size or (height, width)))
        values, starts, lengths = all_runs(lines, height, width)
    is_first = np.append(True, values[1:] != values[:-1])
    values, colours = values[is_first], None
    if is_coloured or kind == _INDEXED:
        colours = values.tolist()
    if colours and not is_coloured:
        palette = _chunks(content, b"PLTE")
        colours = [int.from_bytes(palette[3 * k : 3 * k + 3], "little") for k in colours]
    owners = is_first.cumsum() - 1
    return Regions((height, width), values, is_coloured, colours, owners, starts, lengths)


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
