"""A view whose positions are tiles of images."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.lazy import lazy
from workflow.dataset.samples.rles import encode_spans
from workflow.dataset.samples.sample import Sample
from workflow.dataset.samples.sources import Source
from workflow.dataset.views import View, as_array, fingerprint_of
from workflow.errors import InputError
from workflow.schema import COLUMNS, Level
from workflow.store.saved_views import pack_frames, unpack_frames

_PART = 256  # tiles that are read as one task
_SIDES = ("images/width", "images/height")


def _rles(tile: Sample) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    return encode_spans(tile.spans, tile.height, tile.width)


def _rings(tile: Sample) -> list[NDArray[np.float32]]:
    return [ring for rings in tile.polygons for ring in rings]


# The columns that a crop changes, from a tile's sample. Offsets come as lengths.
_CROPPED: dict[str, Callable[[Sample], Any]] = {
    "objects/boxes": lambda tile: tile.boxes,
    "objects/areas": lambda tile: tile.areas,
    "objects/keypoints": lambda tile: tile.keypoints,
    "objects/rle": lambda tile: _rles(tile)[0],
    "objects/rle_offsets": lambda tile: np.diff(_rles(tile)[1]),
    "objects/polygon_offsets": lambda tile: list(map(len, tile.polygons)),
    "objects/vertex_offsets": lambda tile: list(map(len, _rings(tile))),
    "objects/vertices": lambda tile: np.concatenate([np.empty((0, 2)), *_rings(tile)]),
    "rois/boxes": lambda tile: tile.rois.boxes,
    "rois/matches": lambda tile: tile.rois.matches,
    "rois/labels": lambda tile: tile.rois.labels,
    "rois/box_targets": lambda tile: tile.rois.box_targets,
    "rois/offsets": lambda tile: [len(tile.rois)],
    "rois/mask_offsets": lambda tile: [tile.rois.has_mask.sum()],
}


class TileView(View):
    """Its columns and masks are those of the tiles, but for the images' ids, names and fields.

    images: each tile's image.
    frames: uint16 (N, 4), x1 y1 x2 y2 there. Only a padded tile's reaches past the image.
    min_visibility: the share of an object that must be in a tile.
    """

    is_tiled = True

    def __init__(self, images: View, frames: NDArray[np.uint16], min_visibility: float) -> None:
        super().__init__(images.stores, images.manifest, images.rows)
        self.images, self.frames, self.min_visibility = images, frames, min_visibility

    @staticmethod
    def concatenated(views: Sequence[Any]) -> "TileView":
        if not all(view.is_tiled for view in views):
            raise InputError(
                "concat: tiles can be joined only to tiles. To add whole images, give "
                "ds.tiles(65535), which has each image as one tile."
            )
        if len({view.min_visibility for view in views}) > 1:
            raise InputError("concat: these tiles differ in min_visibility. Give them the same.")
        frames = np.concatenate([view.frames for view in views])
        return TileView(View.concatenated(views), frames, views[0].min_visibility)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.images, self._packed_frames, self.min_visibility)

    @property
    def is_whole_store(self) -> bool:
        return False

    @lazy
    def fingerprint(self) -> int:
        numbers = np.array([self.images.fingerprint, round(self.min_visibility * 2**52)])
        return fingerprint_of(np.append(numbers, self.frames.view(np.int64)))

    @property
    def whole_images(self) -> View:
        return self._distinct[0]

    @property
    def owners(self) -> NDArray[np.int64]:
        """(N,), the position of each tile's image in `whole_images`."""
        return self._distinct[1]

    def windows(self) -> NDArray[np.int64]:
        """(N, 4), x1 y1 x2 y2: the frames without their padding."""
        return np.minimum(self.frames, np.tile(self.whole_images.sizes()[:, ::-1], 2)[self.owners])

    def take(self, positions: slice | NDArray[np.int64]) -> "TileView":
        frames = np.ascontiguousarray(self.frames[positions])
        return TileView(self.images.take(positions), frames, self.min_visibility)

    def by_partition(self) -> Iterator[tuple[NDArray[np.int64], View]]:
        """The same, a few tiles at a time: one partition may have very many."""
        for positions, view in super().by_partition():
            yield from ((positions[own], part) for own, part in view.in_order())

    def in_order(self, size: int = _PART) -> Iterator[tuple[NDArray[np.int64], View]]:
        return super().in_order(size)

    def read(self, path: str) -> Any:
        column = COLUMNS[path]
        if path in _SIDES:
            axis = _SIDES.index(path)
            return (self.frames[:, axis + 2] - self.frames[:, axis]).astype(column.dtype)
        if column.level == Level.IMAGE or not len(self):
            return self.images.read(path)
        if path in _CROPPED:
            values = np.concatenate(list(map(_CROPPED[path], self._samples))).astype(column.dtype)
            return np.append(0, values).cumsum() if column.is_offsets else values
        rows, offsets = self._objects
        if path == "objects/offsets":
            return offsets.copy()
        values = self.whole_images.read(path)
        return [values[row] for row in rows.tolist()] if column.json else values[rows]

    def masks(self, path: str) -> Iterator[NDArray]:
        name = path.removeprefix("masks/")  # Of a copy, so that the masks are not kept.
        return (getattr(copy(tile), name) for tile in self._samples)

    @lazy
    def _samples(self) -> list[Sample]:
        dataset = DatasetInfo(self.take(slice(None)))  # Not of this one, which would be a cycle.
        return [Tile(dataset, position) for position in range(len(self))]

    @lazy
    def _objects(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return _tile_objects().tile_objects(*self._distinct, self.frames, self.min_visibility)

    @lazy
    def _distinct(self) -> tuple[View, NDArray[np.int64]]:
        _, firsts, owners = np.unique(self.stored_images(), return_index=True, return_inverse=True)
        images = View(self.stores, self.manifest, as_array(self.rows)[np.sort(firsts)])
        return images, firsts.argsort().argsort()[owners]

    @lazy
    def _packed_frames(self) -> bytes:
        return pack_frames(self.frames)


class Tile(Sample):
    """A crop of a stored image that finds its objects on first use. dataset: of a `TileView`.

    window: x1 y1 x2 y2 in that image.
    """

    def __init__(self, dataset: Any, index: int) -> None:
        source = Source(dataset, index, known := {"dataset": dataset, "index": index})
        left, top, right, bottom = dataset._view.frames[index].tolist()
        known["window"] = left, top, min(right, source.size[1]), min(bottom, source.size[0])
        vars(self).update(known, height=bottom - top, width=right - left, _source=source)

    @property
    def is_transformed(self) -> bool:
        return True

    @lazy
    def semantic(self) -> NDArray[np.unsignedinteger]:
        left, top, right, bottom = self._source.loaded["window"]
        if (bottom - top, right - left) != (self.height, self.width):
            return self._content.semantic()
        return self._source.semantic((slice(top, bottom), slice(left, right)))

    @lazy
    def _content(self) -> Any:  # type: ignore[override]
        source = self._source
        view: Any = source.dataset._view
        frame, window = view.frames[source.index].tolist(), source.loaded["window"]
        return _tile_objects().cropped(source, frame, window, view.min_visibility)


@cache
def _tile_objects() -> Any:
    """Imported on first use, as it needs Numba."""
    from workflow.dataset.tiles import tile_objects

    return tile_objects


_unpacked = lru_cache(2)(unpack_frames)


def _unpickle(images: View, frames: bytes, min_visibility: float) -> TileView:
    return TileView(images, _unpacked(frames, len(images)), min_visibility)
