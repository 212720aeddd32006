"""A view's masks as a Dask array. Unlike a stock Zarr reader, it raises on a missing shard."""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.views import View
from workflow.errors import StoreError
from workflow.store.layout import INSTANCE, SEMANTIC, ArraySpec

CHUNK_BYTES = 32 << 20


def mask_array(view: View, path: str) -> ArraySpec:
    reader = view.stores[0].reader  # All have the same mask arrays.
    available = [each for each in (SEMANTIC, INSTANCE) if each in reader.arrays]
    if path not in available:
        remedy = f"Choose from: {', '.join(available)}."
        if not available:
            remedy = 'Its input had no masks; objects.missing_mask = "box" fills the boxes instead.'
        raise StoreError(f"{reader.root}: it has no mask array {path!r}. {remedy}")
    return view.manifest.layout.arrays[path]


def masks_as_dask(view: View, path: str, crop: Any) -> Any:
    import dask.array
    from dask.base import tokenize

    spec = mask_array(view, path)
    if crop is None:
        crop = spec.shape[1:3] if view.is_whole_store else view.sizes().max(axis=0, initial=1)
    masks = _Masks(view, path, _checked(crop))
    # Whole tiles, so that none is decoded twice: first along the rows, then down, then images.
    chunks = [max(min(pair), 1) for pair in zip(spec.chunk, masks.shape, strict=True)]
    for axis in (2, 1, 0):
        room = CHUNK_BYTES // (math.prod(chunks) * masks.dtype.itemsize)
        chunks[axis] = min(chunks[axis] * max(room, 1), masks.shape[axis])
    roots = [store.reader.root for store in view.stores]
    name = f"{path.replace('/', '-')}-{tokenize(roots, view.fingerprint, masks.shape)}"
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

    def __init__(self, view: View, path: str, size: tuple[int, ...]) -> None:
        self._view, self._path, self._spec = view, path, mask_array(view, path)
        self.shape = (len(view), *size, 1)
        self.dtype = np.dtype(self._spec.dtype)

    def __getitem__(self, key: tuple[int | slice, ...]) -> NDArray:
        key = (*key, *[slice(None)] * (self.ndim - len(key)))
        images, rows, columns, _ = picked = [
            np.atleast_1d(np.arange(side)[part]) for side, part in zip(self.shape, key, strict=True)
        ]
        block = np.full(list(map(len, picked)), self._spec.fill, self.dtype)
        if block.size and self._view.is_tiled:
            for mask, tile in zip(block, self._view.take(images).masks(self._path), strict=True):
                down, across = rows < tile.shape[0], columns < tile.shape[1]
                mask[np.ix_(down, across)] = tile[rows[down]][:, columns[across]]
        elif block.size:
            tiles = {
                store: list(product(*map(_by_tile, (rows, columns), spec.chunk[1:3])))
                for store in self._view.stores
                for spec in [store.reader.arrays[self._path]]
            }
            for mask, image in zip(block, images.tolist(), strict=True):
                self._fill(mask, image, tiles)
        return block[tuple(slice(None) if isinstance(part, slice) else 0 for part in key)]

    def _fill(self, mask: NDArray, image: int, tiles: dict[Any, list[Any]]) -> None:
        store, partition, row = self._view.locate(image)
        reader, spec = store.reader, store.reader.arrays[self._path]
        height, width = (reader.item(f"images/{n}", partition, row) for n in ("height", "width"))
        tile = np.empty(spec.chunk[1:], spec.dtype)
        for (y, to_rows, rows), (x, to_columns, columns) in tiles[store]:
            if y * spec.chunk[1] < height and x * spec.chunk[2] < width:
                reader.tile(self._path, partition, row, y, x, tile)
                mask[to_rows, to_columns] = store.convert(self._path, tile[rows, columns])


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
