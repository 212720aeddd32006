"""One object's shapes as a piece, and the formats whose pieces those are."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from workflow.formats.outlines import Rle
from workflow.formats.protocol import Format
from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.geometry import AnyShape, Polygon
from workflow.formats.shapes.run_bounds import Bounds
from workflow.formats.texts import Texts
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of, take_ranges

Layers = list[tuple[float, Bounds]]  # each shape's z_order and mask, from bottom to top

# A piece's first byte. One polygon, the usual case, is only its numbers.
_POLYGON, _DRAWING = b"0", b"1"


class Drawing(msgspec.Struct, array_like=True, gc=False):
    """An object's shapes, from bottom to top. Its mask is their union.

    erasers: the rows of the shapes that instead cut their pixels from those below.
    z_orders: each shape's, if another object's shapes may lie between them.
    """

    shapes: list[AnyShape]
    erasers: list[int] = []
    z_orders: list[float] = []

    def piece(self) -> bytes:
        if len(self.shapes) == 1:
            return piece_of(self.shapes[0])
        return _DRAWING + msgspec.msgpack.encode(self)

    def outline(self, rasteriser: str, height: int, width: int) -> Sequence[Any] | Rle:
        """Polygons, if that is all that it has; or else its runs."""
        rings = [] if self.erasers else [shape.vertices(rasteriser) for shape in self.shapes]
        if rings and all(ring is not None for ring in rings):
            return [ring.ravel().tolist() for ring in rings if ring is not None]
        masks = [mask for _, mask in self.layers(rasteriser, height, width)]
        return Rle(run_bounds.as_lengths(run_bounds.union(masks), height, width))

    def layers(self, rasteriser: str, height: int, width: int) -> Layers:
        """Without what the erasers cut from them."""
        layers, erasers, erased = [], set(self.erasers), None
        for row in reversed(range(len(self.shapes))):
            mask = self.shapes[row].draw(rasteriser, height, width)
            if row in erasers:
                erased = mask if erased is None else run_bounds.union([erased, mask])
            else:
                mask = mask if erased is None else run_bounds.without(mask, erased)
                layers.append((self.z_orders[row] if self.z_orders else 0, mask))
        return layers[::-1]


def piece_of(shape: AnyShape) -> bytes:
    """The piece of an object that is one shape."""
    if type(shape) is Polygon:
        return _POLYGON + shape.numbers
    return _DRAWING + msgspec.msgpack.encode(Drawing([shape]))


_decode = msgspec.msgpack.Decoder(Drawing).decode


class DrawnFormat(Format):
    """A format whose pieces come from `Drawing.piece` or `piece_of`."""

    def read(self, piece: bytes, height: int, width: int) -> Any:
        return _decode(piece[1:])

    def read_polygons(self, pieces: Texts) -> Polygons:
        is_polygon = pieces.content[pieces.offsets[:-1]] == ord(_POLYGON)
        starts, stops = pieces.places[is_polygon].T
        content, offsets = take_ranges(pieces.content, starts + 1, stops)
        vertices = content.view(np.float64).reshape(-1, 2)
        return Polygons(vertices, offsets // (2 * vertices.itemsize), offsets_of(is_polygon))
