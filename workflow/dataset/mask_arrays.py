"""A store's masks as a Dask array. Unlike a stock Zarr reader, it raises on a missing shard."""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.errors import StoreError
from workflow.store.layout import INSTANCE, SEMANTIC, ArraySpec
from workflow.store.reader import StoreReader

CHUNK_BYTES = 32 << 20


def mask_array(reader: StoreReader, path: str) -> ArraySpec:
    available = [each for each in (SEMANTIC, INSTANCE) if each in reader.arrays]
    if path not in available:
        remedy = f"Choose from: {', '.join(available)}."
        if not available:
            remedy = 'Its input had no masks; objects.missing_mask = "box" fills the boxes instead.'
        raise StoreError(f"{reader.root}: it has no mask array {path!r}. {remedy}")
    return reader.arrays[path]


def masks_as_dask(reader: StoreReader, path: str, crop: int | tuple[int, int] | None) -> Any:
    import dask.array
    from dask.base import tokenize

    spec = mask_array(reader, path)
    masks = _Masks(reader, path, spec.shape[1:3] if crop is None else _checked(crop))
    # Whole tiles, so that none is decoded twice: first along the rows, then down, then images.
    chunks = [min(pair) for pair in zip(spec.chunk, masks.shape, strict=True)]
    for axis in (2, 1, 0):
        room = CHUNK_BYTES // (math.prod(chunks) * masks.dtype.itemsize)
        chunks[axis] = min(chunks[axis] * max(room, 1), masks.shape[axis])
    name = f"{path.replace('/', '-')}-{tokenize(reader.root, reader.manifest.job.id, masks.shape)}"
    meta = np.empty((0,) * masks.ndim, masks.dtype)
    return dask.array.from_array(masks, tuple(chunks), name, fancy=False, meta=meta)


def _checked(crop: Any) -> tuple[int, ...]:
    sides = np.asarray(crop)
    if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"crop must be (height, width) or one side, from 1 on; not {crop!r}.")
    return tuple(np.broadcast_to(sides, 2).tolist())


class _Masks:
    """(images, height, width, 1), for Dask to slice. It reads only the tiles under a slice."""

    ndim = 4

    def __init__(self, reader: StoreReader, path: str, size: tuple[int, ...]) -> None:
        self._reader, self._path, self._spec = reader, path, reader.arrays[path]
        self.shape = (self._spec.shape[0], *size, 1)
        self.dtype = np.dtype(self._spec.dtype)

    def __getitem__(self, key: tuple[int | slice, ...]) -> NDArray:
        key = (*key, *[slice(None)] * (self.ndim - len(key)))
        images, rows, columns, _ = picked = [
            np.atleast_1d(np.arange(side)[part]) for side, part in zip(self.shape, key, strict=True)
        ]
        block = np.full(list(map(len, picked)), self._spec.fill, self.dtype)
        if block.size:
            _, tile_height, tile_width, _ = self._spec.chunk
            tiles = list(product(_by_tile(rows, tile_height), _by_tile(columns, tile_width)))
            for mask, image in zip(block, images.tolist(), strict=True):
                self._fill(mask, image, tiles)
        return block[tuple(slice(None) if isinstance(part, slice) else 0 for part in key)]

    def _fill(self, mask: NDArray, image: int, tiles: list[tuple[Any, Any]]) -> None:
        reader, spec = self._reader, self._spec
        partition, row = divmod(image, reader.manifest.layout.partition_size)
        height, width = (reader.item(f"images/{n}", partition, row) for n in ("height", "width"))
        tile = np.empty(spec.chunk[1:], spec.dtype)
        for (y, to_rows, rows), (x, to_columns, columns) in tiles:
            if y * spec.chunk[1] < height and x * spec.chunk[2] < width:
                reader.tile(self._path, partition, row, y, x, tile)
                mask[to_rows, to_columns] = tile[rows, columns]


def _by_tile(wanted: NDArray[np.int64], side: int) -> list[tuple[int, slice, slice]]:
    """Group evenly spaced rows or columns (K,) by tile.

    Returns each tile's number, its slice of `wanted`, and their slice of the tile.
    """
    step = int(wanted[1] - wanted[0]) if len(wanted) > 1 else 1
    found = []
    for tile, first, count in zip(
        *np.unique(wanted // side, return_index=True, return_counts=True), strict=True
    ):
        start = int(wanted[first]) % side
        stop = start + step * count
        within = slice(start, stop if stop >= 0 else None, step)
        found.append((int(tile), slice(first, first + count), within))
    return found
