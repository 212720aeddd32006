"""Encode masks as PNG files."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from workflow.io.image_folder import PNG_SIGNATURE
from workflow.kernels.codecs.deflate import deflate_images
from workflow.viz.class_colours import Colour, class_colour, luminance

_GREY, _INDEXED = 0, 3
_BATCH_BYTES = 131_072
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_NUDGES = np.array(sorted(product(range(-3, 4), repeat=3), key=lambda nudge: np.abs(nudge).sum()))


def _chunk(kind: bytes, content: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(kind))
    return b"".join([len(content).to_bytes(4), kind, content, checksum.to_bytes(4)])


_END = _chunk(b"IEND", b"")


@cache
def palette_chunk(first_label: int, bright: bool) -> bytes:
    """Build the PLTE chunk. Unless `bright`, each colour's grey is its index, for Detectron2."""
    colours = [_BLACK] * first_label + [class_colour(rank) for rank in range(255 - first_label)]
    if not bright:
        colours = [_BLACK, *(_with_grey(colours[label], label) for label in range(1, 255))]
    return _chunk(b"PLTE", np.array([*colours, _WHITE], np.uint8).tobytes())


def _with_grey(colour: Colour, grey: int) -> Colour:
    """Darken or lighten `colour` until its luminance is `grey`, whether rounded or truncated."""
    own, pure = luminance(colour), np.array(colour)
    near = pure * grey / own if grey < own else 255 - (255 - pure) * (255 - grey) / (255 - own)
    candidates = (near.round().astype(np.int64) + _NUDGES).clip(0, 255)
    fitting = np.abs(luminance(candidates.T) - grey - 0.25) < 0.2
    return tuple(candidates[fitting][0].tolist())


def encode_pngs(masks: Iterable[NDArray[np.unsignedinteger]], palette: bytes) -> Iterator[bytes]:
    """Encode masks (H, W, 1): uint8 with the `palette` chunk, and uint16 as 16-bit grey."""
    for batch in _in_batches(masks):
        streams = deflate_images(list(map(_rows_of_bytes, batch)))
        for mask, stream in zip(batch, streams, strict=True):
            opening = _opening(mask.shape, mask.itemsize, palette)
            yield b"".join([opening, _chunk(b"IDAT", stream), _END])


def _in_batches(masks: Iterable[NDArray]) -> Iterator[list[NDArray]]:
    """Small masks share a call of the kernel, since each return from one waits for the GIL."""
    batch: list[NDArray] = []
    size = 0
    for mask in masks:
        batch.append(mask)
        size += mask.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _rows_of_bytes(mask: NDArray[np.unsignedinteger]) -> NDArray[np.uint8]:
    """(H, W, 1) to (H, bytes in a row), in PNG's byte order."""
    rows = mask[..., 0]
    return rows if rows.itemsize == 1 else rows.astype(">u2").view(np.uint8)


@lru_cache(256)
def _opening(shape: tuple[int, ...], itemsize: int, palette: bytes) -> bytes:
    """All that precedes the pixels."""
    kind, palette = (_INDEXED, palette) if itemsize == 1 else (_GREY, b"")
    header = struct.pack(">IIBBxxx", shape[1], shape[0], 8 * itemsize, kind)
    return b"".join([PNG_SIGNATURE, _chunk(b"IHDR", header), palette])
