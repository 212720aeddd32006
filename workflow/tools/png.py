"""A mask as a PNG file's bytes."""

import struct
import zlib
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.colours import Colour, class_colour, luminance
from workflow.kernels.deflate import deflate_rows

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY, _INDEXED = 0, 3
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_NUDGES = np.array(sorted(product(range(-3, 4), repeat=3), key=lambda nudge: np.abs(nudge).sum()))


def _chunk(kind: bytes, content: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(kind))
    return b"".join([len(content).to_bytes(4), kind, content, checksum.to_bytes(4)])


_END = _chunk(b"IEND", b"")


@cache
def palette_chunk(first_label: int, bright: bool) -> bytes:
    """Unless `bright`, each colour's grey is its own index: Detectron2 reads labels as greys."""
    colours = [_BLACK] * first_label + [class_colour(rank) for rank in range(255 - first_label)]
    if not bright:
        colours = [_BLACK, *(_with_grey(colours[label], label) for label in range(1, 255))]
    return _chunk(b"PLTE", np.array([*colours, _WHITE], np.uint8).tobytes())


def _with_grey(colour: Colour, grey: int) -> Colour:
    """Darkened or lightened, so that its luminance is `grey` whether rounded or truncated."""
    own, pure = luminance(colour), np.array(colour)
    near = pure * grey / own if grey < own else 255 - (255 - pure) * (255 - grey) / (255 - own)
    candidates = (near.round().astype(np.int64) + _NUDGES).clip(0, 255)
    fitting = np.abs(luminance(candidates.T) - grey - 0.25) < 0.2
    return tuple(candidates[fitting][0].tolist())


def encode_png(mask: NDArray[np.unsignedinteger], palette: bytes) -> bytes:
    """mask: (H, W, 1); uint8 goes with the `palette` chunk, and uint16 is 16-bit grey."""
    height, width, _ = mask.shape
    kind = _INDEXED
    if mask.itemsize > 1:
        kind, palette, mask = _GREY, b"", mask.astype(">u2")
    header = struct.pack(">IIBBxxx", width, height, 8 * mask.itemsize, kind)
    stream = deflate_rows(mask.reshape(height, width).view(np.uint8))
    return b"".join([_SIGNATURE, _chunk(b"IHDR", header), palette, _chunk(b"IDAT", stream), _END])
