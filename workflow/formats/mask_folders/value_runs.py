"""Decode a mask's file, and find the runs of each of its values."""

import io
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.errors import InputError
from workflow.formats.values import Invalid
from workflow.io.image_folder import PNG_SIGNATURE, TIFF_SIGNATURES, open_picture
from workflow.kernels.ragged import offsets_of

GREY = 0x010101  # times a grey's value is its colour
_LOSSY = {b"\xff\xd8": "JPEG", b"RIFF": "WebP"}
_JPEG_IN_A_TIFF = (6, 7)
_PNG_DEPTH_AT = 24
_LEAST_JUDGED = 64 * 64  # pixels
_MOST_PIECES = 8  # into which others may cut one object
_ONE_BAND = "it is neither one band nor 8-bit colours. Save each mask as one band of one plane"
_MOST_BYTES = 4 * limits.MAX_PIXELS
_MOST_EXPANSION = 50_000  # Deflate packs 1,032 bytes into one, and a 1-bit PNG 8 pixels into each.


@dataclass(frozen=True)
class Regions:
    """A mask as R runs down its columns, one column after another, as in COCO's RLE.

    starts: (R + 1,). values: (R,). palette: each value's colour, if the file has one.
    are_colours: the values are R + 256 G + 65536 B, and not all are grey.
    """

    height: int
    width: int
    starts: NDArray[np.int64]
    values: NDArray[np.int64]
    palette: list[int] | None
    are_colours: bool

    @classmethod
    def read(cls, name: str, content: bytes) -> Self:
        """name: of the file, for messages."""
        try:
            pixels, palette, are_colours = _decode(content)
            starts, values = _runs(pixels)
        except Invalid as error:
            raise InputError(f"{name}: {error}.") from None
        if are_colours and ((values & 0xFF) * GREY == values).all():
            values, are_colours = values & 0xFF, False
        return cls(len(pixels), pixels.shape[1], starts, values, palette, are_colours)

    def looks_like_an_image(self) -> bool:
        """Whether much of it is pixels that differ from their neighbours, in many values."""
        is_short, size = np.diff(self.starts) <= 2, self.height * self.width
        if size < _LEAST_JUDGED or 4 * np.count_nonzero(is_short) <= size:
            return False
        return len(np.unique(self.values[is_short])) >= 16

    def merged_objects(self) -> int:
        """If it has one value beside 0, in pieces of which none is most of it: how many; else 0."""
        is_set = self.values > 0
        if not is_set.any() or np.ptp(self.values[is_set]):
            return 0
        from workflow.kernels.image.opencv import cv2

        columns = is_set.repeat(np.diff(self.starts)).reshape(self.width, self.height)
        count, pieces = cv2.connectedComponents(columns.view(np.uint8))
        areas = np.bincount(pieces.ravel()[self.starts[:-1][is_set]], np.diff(self.starts)[is_set])
        return count - 1 if count > _MOST_PIECES + 1 and 2 * areas.max() < areas.sum() else 0

    def damage(self) -> str | None:
        """The cause of stray values, if it has many; as a clause."""
        values, lengths = self.values, np.diff(self.starts)
        is_short, size = lengths <= 2, self.height * self.width
        if (short := np.count_nonzero(is_short)) < 8 or 4 * short > size:
            return None
        if (distinct := len(np.unique(values[is_short]))) < 3:
            return None
        steps = np.sign(np.diff(values))
        ramps = np.count_nonzero((steps[1:] == steps[:-1]) & (lengths[1:-1] == 1))
        if (
            distinct >= 8
            and short > 8 * distinct
            and short > 0.7 * len(values)
            and 2 * ramps < short
        ):
            return "as if it had once been saved as a JPEG"
        return "as if it had been resized smoothly" if ramps > 0.4 * len(values) else None

    def split(self, keys: NDArray[np.int64]) -> tuple[list[int], NDArray[np.int64], list[bytes]]:
        """Join the runs of each key (R,) that is not negative.

        Returns the K keys, rising; their boxes (K, 4) as x, y, width, height; and their RLEs'
        run lengths, as int32.
        """
        order = np.flatnonzero(keys >= 0)
        order = order[np.argsort(keys[order], kind="stable")]
        starts, stops = self.starts[order], self.starts[order + 1]
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        if not len(firsts):
            return [], np.zeros((0, 4), np.int64), []
        counts = np.diff(firsts, append=len(order))
        (left, top), (right, bottom) = divmod(starts, self.height), divmod(stops - 1, self.height)
        top[right > left], bottom[right > left] = 0, self.height - 1
        x, y = left[firsts], np.minimum.reduceat(top, firsts)
        far = right[firsts + counts - 1] + 1, np.maximum.reduceat(bottom, firsts) + 1
        boxes = np.stack([x, y, far[0] - x, far[1] - y], axis=1)

        # Each key's edges, between the mask's start and its end.
        bounds = offsets_of(2 * counts + 2)
        edges = np.zeros(bounds[-1], np.int32)
        places = 2 * (np.arange(len(order)) + np.repeat(np.arange(len(firsts)), counts)) + 1
        edges[places], edges[places + 1], edges[bounds[1:] - 1] = starts, stops, self.starts[-1]
        lengths, ends = np.diff(edges).tobytes(), (4 * bounds).tolist()
        rles = [lengths[start : stop - 4] for start, stop in pairwise(ends)]
        return keys[order[firsts]].tolist(), boxes, rles


def _runs(pixels: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """pixels: (H, W). Comparing rows takes a tenth of the time of transposing them."""
    height, width = pixels.shape
    is_first = np.empty(pixels.shape, np.bool_)
    np.not_equal(pixels[1:], pixels[:-1], out=is_first[1:])
    is_first[0, 0], is_first[0, 1:] = True, pixels[0, 1:] != pixels[-1, :-1]
    if np.count_nonzero(is_first) > limits.MAX_SPANS_PER_OBJECT:
        raise Invalid(f"it has over {limits.MAX_SPANS_PER_OBJECT:,} vertical runs, the limit")
    rows, columns = divmod(np.flatnonzero(is_first), width)
    starts = np.sort(columns * height + rows)
    values = pixels[starts % height, starts // height]
    if values.dtype.kind == "f" and not (values == values.clip(-1, 2**53).round()).all():
        raise Invalid("its values are not whole numbers. Give classes or ids, not probabilities")
    if values.dtype.kind not in "buif" or int(values.min()) < -1 or int(values.max()) > 2**62:
        raise Invalid("it has values below -1, or too large ones. Number from 0")
    return np.append(starts, height * width), values.astype(np.int64)


def _decode(content: bytes) -> tuple[NDArray, list[int] | None, bool]:
    """Returns the pixels (H, W), any palette, and whether the pixels are colours."""
    for start, kind in _LOSSY.items():
        if content.startswith(start):
            raise _lossy(kind)
    if not content.startswith((PNG_SIGNATURE, *TIFF_SIGNATURES)):
        raise Invalid("this is neither a PNG nor a TIFF. Save the masks as one of those")
    try:
        pixels, palette = (_png if content.startswith(PNG_SIGNATURE) else _tiff)(content)
    except Invalid:
        raise
    except Exception as error:  # A damaged file raises many kinds, in the libraries' codecs.
        raise Invalid(f"it cannot be decoded ({error}). Replace the file") from None
    colours = None if palette is None else (np.reshape(palette, (-1, 3)) @ [1, 256, 65536]).tolist()
    if pixels.ndim == 2:
        return pixels, colours, False
    if pixels.dtype != np.uint8 or pixels.shape[2] > 4:
        raise Invalid(_ONE_BAND)
    bands = pixels.shape[2]
    values = pixels[..., 0] if bands < 3 else _as_colours(pixels)
    if bands % 2 == 0 and not ((alpha := pixels[..., -1]) == 255).all():
        if alpha.min() < alpha.max() and values.min() == values.max():
            return alpha, None, False
        values = np.where(alpha > 0, values, 0)
    return values, None, bands >= 3


def _as_colours(pixels: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """pixels: (H, W, 3 or 4). Returns (H, W), R + 256 G + 65536 B."""
    height, width, bands = pixels.shape
    padded = np.append(pixels, np.zeros(1, np.uint8))
    return np.ndarray((height, width), "<u4", padded, strides=(width * bands, bands)) & 0xFFFFFF


def _png(content: bytes) -> tuple[NDArray, Any]:
    with open_picture(io.BytesIO(content), ["PNG"]) as picture:
        _require_usual_size(picture.height, picture.width, picture.height * picture.width, content)
        if content[_PNG_DEPTH_AT] == 16 and len(picture.getbands()) > 1:  # Pillow would drop bits.
            raise Invalid(_ONE_BAND)
        pixels = np.asarray(picture)
        return pixels, picture.getpalette() if picture.mode == "P" else None


def _tiff(content: bytes) -> tuple[NDArray, Any]:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.compression in _JPEG_IN_A_TIFF:
            raise _lossy("TIFF with JPEG compression")
        if page.imagedepth > 1 or (len(file.pages) > 1 and file.pages[1].shape == page.shape):
            raise Invalid("it is a stack of planes. Save each plane as a file of its own")
        _require_usual_size(page.imagelength, page.imagewidth, page.nbytes, content)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, bands in each)
        pixels = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        palette = None if page.colormap is None else page.colormap.T >> 8
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels, palette


def _require_usual_size(height: int, width: int, size: int, content: bytes) -> None:
    """size: of its pixels, in bytes."""
    is_too_large = max(height, width) > limits.MAX_SIDE or height * width > limits.MAX_PIXELS
    if not height * width or is_too_large or size > _MOST_BYTES:
        raise Invalid(
            f"it is {height} x {width}, and the limits are {limits.MAX_SIDE:,} pixels a side and "
            f"{limits.MAX_PIXELS:,} in all. Cut it into tiles"
        )
    if size > _MOST_EXPANSION * len(content):
        raise Invalid(f"it is too short to hold {height} x {width} pixels. Replace the file")


def _lossy(kind: str) -> Invalid:
    return Invalid(
        f"this is a {kind}, whose lossy compression gives a mask stray values. Export the masks "
        "again as PNG; converting this file would keep them"
    )
