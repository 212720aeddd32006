"""Which stored image each position of a data set is, and whole columns in that order.

Everything that reads a data set goes through a `View`. A whole store is the simplest one.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.images.image_files import ImageFiles
from workflow.dataset.lazy import lazy
from workflow.dataset.open_stores import OpenStore
from workflow.errors import StoreError
from workflow.io.threads import Mapper, mapping
from workflow.schema import COLUMNS
from workflow.store.joined_manifests import join_manifests
from workflow.store.manifest import Manifest
from workflow.store.reader import StoreReader
from workflow.store.saved_views import pack_rows, unpack_rows
from workflow.store.shard_reader import Held

Rows = range | NDArray[np.int64]
Opened = Sequence[tuple[StoreReader, ImageFiles]]

# For each axis below the images, the column that says where each list on it starts.
_OFFSETS = {
    "object": "objects/offsets",
    "rle_byte": "objects/rle_offsets",
    "polygon": "objects/polygon_offsets",
    "vertex": "objects/vertex_offsets",
    "roi": "rois/offsets",
}
# With fewer than one mask in so many wanted, a shard is not fetched whole. A request costs as much
# as many masks' bytes.
_SPARSE, _SPARSE_AT_A_URL = 8, 256


class View:
    """Images of one or more stores, in any order and perhaps repeated. It never changes.

    manifest: the first store's, with the classes and arrays of all. Its counts are not the view's.
    rows: (N,), each position's image, counted through one store after another.
    """

    is_tiled = False
    _only_piece: "list[_Piece] | None" = None

    def __init__(self, stores: Sequence[OpenStore], manifest: Manifest, rows: Rows) -> None:
        self.stores, self.manifest, self.rows = stores, manifest, _as_range_if_possible(rows)
        self._starts = [store.start for store in stores[1:]]
        # Indexing a memoryview gives a Python integer, and is quicker than NumPy.
        self._row_at = self.rows if isinstance(self.rows, range) else self.rows.data

    @staticmethod
    def of(opened: Opened, rows: Rows | None = None) -> "View":
        """rows: by default, all images of all the stores."""
        manifest, changes = join_manifests([(each.root, each.manifest) for each, _ in opened])
        starts = [0, *accumulate(reader.manifest.layout.images for reader, _ in opened)]
        stores = [
            OpenStore(*pair, start, manifest, changed)
            for pair, start, changed in zip(opened, starts, changes, strict=False)
        ]
        return View(stores, manifest, range(starts[-1]) if rows is None else rows)

    @staticmethod
    def concatenated(views: Sequence["View"]) -> "View":
        """One view after another. A store that several of them share is listed once."""
        starts: dict[tuple[StoreReader, ImageFiles], int] = {}
        total, parts = 0, []
        for view in views:
            for pair, store in zip(view.opened, view.stores, strict=True):
                if pair not in starts:
                    starts[pair], total = total, total + store.images
            parts.append(view._shifted([starts[pair] for pair in view.opened]))
        return View.of(list(starts), np.concatenate(parts))

    def __reduce__(self) -> tuple[Any, ...]:
        # Each batch of samples from a DataLoader's worker brings its data set along.
        rows = self.rows if isinstance(self.rows, range) else self._packed
        return _unpickle, (self.opened, rows, len(self))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def opened(self) -> Opened:
        return [(store.reader, store.image_files) for store in self.stores]

    @property
    def is_whole_store(self) -> bool:
        rows, stores = self.rows, self.stores
        return len(stores) == 1 and isinstance(rows, range) and rows == range(stores[0].images)

    @lazy
    def fingerprint(self) -> int:
        """A number that identifies these images in this order, and fits an int64."""
        if self.is_whole_store:
            return self.stores[0].fingerprint
        numbers = np.append([store.fingerprint for store in self.stores], as_array(self.rows))
        return fingerprint_of(numbers)

    @property
    def whole_images(self) -> "View":
        """Itself; or if it is of tiles, their images, each once."""
        return self

    def take(self, positions: slice | NDArray[np.int64]) -> "View":
        """positions: a slice, or (K,) from 0 to N - 1."""
        rows = self.rows
        if isinstance(positions, slice):
            rows = rows[positions]
        else:
            rows = (
                rows.start + rows.step * positions if isinstance(rows, range) else rows[positions]
            )
        return View(self.stores, self.manifest, rows)

    def all_of(self, stores: Sequence[OpenStore]) -> "View":
        """Every image of some neighbouring ones of its stores, in this view's numbering."""
        rows = range(stores[0].start, stores[-1].start + stores[-1].images)
        return View(self.stores, self.manifest, rows)

    def locate(self, position: int) -> tuple[OpenStore, int, int]:
        """An image's store, its partition there, and its row in that."""
        row = self._row_at[position]
        store = self.stores[bisect_right(self._starts, row) if self._starts else 0]
        row -= store.start
        return store, row // store.partition_size, row % store.partition_size

    def positions_of(self, row: int) -> list[int]:
        """Where `rows` has this value."""
        order, rows = self._sorted
        return list(map(int, order[bisect_left(rows, row) : bisect_right(rows, row)]))

    def stored_images(self) -> NDArray[np.int64]:
        """(N,), equal where the stored image is the same, even if its store was opened twice."""
        starts = {store.fingerprint: store.start for store in reversed(self.stores)}
        return self._shifted([starts[store.fingerprint] for store in self.stores])

    def stored_in(self, store: OpenStore) -> "View":
        """The view of the images that it has of one of its stores: each once, in stored order."""
        first = next(each for each in self.stores if each.fingerprint == store.fingerprint)
        rows = self.stored_images() - first.start
        uses = np.bincount(rows[(rows >= 0) & (rows < store.images)], minlength=store.images)
        return self.all_of([store]).take(np.flatnonzero(uses))

    def by_store(self) -> Iterator[tuple[OpenStore, NDArray[np.int64], "View"]]:
        """Yield each store, the positions (K,) of its images, and the view of those."""
        numbers = np.searchsorted(self._starts, as_array(self.rows), "right")
        for number, store in enumerate(self.stores):
            positions = np.flatnonzero(numbers == number)
            yield store, positions, self.take(positions)

    def by_partition(self) -> Iterator[tuple[NDArray[np.int64], "View"]]:
        """Yield the positions (K,) and the view of each partition's images, in stored order."""
        return ((piece.positions, self.take(piece.positions)) for piece in self._pieces())

    def in_order(self, size: int = 0) -> Iterator[tuple[NDArray[np.int64], "View"]]:
        """The same for consecutive positions, `size` at a time or as many as a partition has."""
        size = size or self.stores[0].partition_size
        for start in range(0, len(self), size):
            part = self.take(slice(start, start + size))
            yield np.arange(start, start + len(part)), part

    def mapping(self) -> AbstractContextManager[Mapper]:
        """A `map` for many reads."""
        return mapping(any(store.reader.is_remote for store in self.stores))

    def read(self, path: str) -> Any:
        """A column as a store of just these images would have it: a new array, or a list if it is
        JSON. A column of offsets starts at 0.
        """
        pieces = self._only_piece or list(self._pieces())
        if len(pieces) == 1:  # Its columns are usually read one after another.
            self._only_piece = pieces
        with mapping(len(pieces) > 1 and any(p.store.reader.is_remote for p in pieces)) as each:
            parts = list(each(lambda piece: piece.read(path), pieces))
        values: Any = parts[0]
        if len(parts) > 1:
            values = list(chain(*parts)) if COLUMNS[path].json else np.concatenate(parts)
        if not isinstance(order := self._sorted[0], range):
            counts = np.concatenate([piece.counts(path) for piece in pieces])
            values = _take_lists(values, _offsets(counts), order.argsort())
        return _offsets(values) if COLUMNS[path].is_offsets else values

    def entry(self, path: str, position: int) -> Any:
        """One image's value in a JSON column."""
        store, partition, row = self.locate(position)
        return store.reader.entries(path, partition)[row]

    def sizes(self) -> NDArray[np.int64]:
        """(N, 2), each image's height and width."""
        return np.stack([self.read("images/height"), self.read("images/width")], 1, dtype=np.int64)

    def object_images(self) -> NDArray[np.int64]:
        """(objects,), the position of each one's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.read("objects/offsets")))

    def class_images(self, *, crowds: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The positions of the images with each label, label after label; and where each label's
        start, (num_classes + 1,). crowds: whether a crowd counts.
        """

        def pairs_of(part: tuple[NDArray[np.int64], View]) -> NDArray[np.int64]:
            positions, view = part
            labels = view.read("objects/labels").astype(np.int64)
            pairs = labels << 32 | positions[view.object_images()]
            return np.unique(pairs if crowds else pairs[~view.read("objects/is_crowd")])

        with self.mapping() as each:
            pairs = np.concatenate(list(each(pairs_of, View.by_partition(self))))
        pairs.sort()
        starts = pairs.searchsorted(np.arange(self.manifest.num_classes + 1) << 32)
        pairs &= 0xFFFFFFFF
        return pairs, starts

    def masks(self, path: str) -> Iterator[NDArray]:
        """Each image's mask (height, width, 1), for a view from `by_partition`."""
        [piece] = self._pieces()
        store, partition, rows = piece.store, piece.partition, piece.rows
        sparse = _SPARSE_AT_A_URL if store.reader.is_remote else _SPARSE
        is_dense = len(rows) * sparse >= store.reader.manifest.layout.images_in(partition)
        held: Held | None = {} if is_dense else None
        for row, (height, width) in zip(rows.tolist(), self.sizes().tolist(), strict=True):
            yield store.convert(path, store.reader.mask(path, partition, row, height, width, held))

    def damaged(self, path: str, position: int, cause: str) -> StoreError:
        """The error for an image's contents that no job writes."""
        store, partition, _ = self.locate(position)
        return store.reader.damaged(path, partition, cause)

    @lazy
    def _packed(self) -> bytes:
        return pack_rows(as_array(self.rows))

    @lazy
    def _sorted(self) -> tuple[Any, Any]:
        """The positions in stored order, as a range if that is their own; and their rows."""
        rows = self.rows
        if isinstance(rows, range) or (rows[1:] >= rows[:-1]).all():
            return range(len(rows)), rows
        return (order := rows.argsort(kind="stable")), rows[order]

    def _shifted(self, starts: list[int]) -> NDArray[np.int64]:
        """The rows (N,), if each store started there."""
        rows, shifts = as_array(self.rows), np.subtract(starts, [0, *self._starts])
        return rows + shifts[np.searchsorted(self._starts, rows, "right")]

    def _pieces(self) -> Iterator["_Piece"]:
        """An empty view has one empty piece, so that its columns have their dtype."""
        if not len(self):
            yield _Piece(self.stores[0], 0, as_array(self.rows), as_array(self.rows))
        (order, rows), start = self._sorted, 0
        while start < len(rows):
            store, partition, row = self.locate(order[start])
            first, layout = rows[start] - row, store.reader.manifest.layout
            stop = bisect_left(rows, first + layout.images_in(partition), start)
            own = as_array(rows[start:stop]) - first
            yield _Piece(store, partition, own, as_array(order[start:stop]))
            start = stop


class _Piece:
    """A view's images in one partition. rows: (K,), rising. positions: (K,), in the view."""

    def __init__(
        self,
        store: OpenStore,
        partition: int,
        rows: NDArray[np.int64],
        positions: NDArray[np.int64],
    ) -> None:
        self.store, self.partition, self.rows, self.positions = store, partition, rows, positions
        self._chosen = rows - rows[:1]
        self._is_consecutive = np.array_equal(self._chosen, np.arange(len(rows)))
        self._known = {"image": np.arange(rows[0], rows[-1] + 2) if len(rows) else np.arange(1)}

    def counts(self, path: str) -> NDArray[np.int64]:
        """(K,), how many of `read`'s values each image has."""
        return np.diff(self._edges(_axis(path)))[self._chosen]

    def read(self, path: str) -> Any:
        """Their values in a column. Offsets come as lengths."""
        reader, column, edges = self.store.reader, COLUMNS[path], self._edges(_axis(path))
        start, stop = edges.item(0), edges.item(-1)
        if column.is_offsets:
            values: Any = np.diff(reader.rows(path, self.partition, start, stop + 1))
        elif not column.json:
            values = self.store.convert(path, reader.rows(path, self.partition, start, stop))
        elif path not in reader.arrays:
            values = ["{}"] * (stop - start)
        elif len(edges) > reader.manifest.layout.images_in(self.partition):
            values = reader.text(path, self.partition)
        else:
            values = reader.entries(path, self.partition).part(start, stop)
        if len(values) != stop - start:
            raise reader.damaged(path, self.partition, "its list has the wrong length")
        return values if self._is_consecutive else _take_lists(values, edges - start, self._chosen)

    def _edges(self, axis: str) -> NDArray[np.int64]:
        """Where each image from the first of `rows` to the last starts on an axis, and the end."""
        if axis not in self._known:
            outer, reader = self._edges(_axis(path := _OFFSETS[axis])), self.store.reader
            offsets = reader.rows(path, self.partition, outer.item(0), outer.item(-1) + 1)
            self._known[axis] = offsets[outer - outer[0]]
        return self._known[axis]


def as_array(rows: Rows) -> NDArray[np.int64]:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def fingerprint_of(numbers: NDArray[np.int64]) -> int:
    return int(hashlib.sha256(numbers.astype("<i8").data).hexdigest()[:15], 16)


def _as_range_if_possible(rows: Rows) -> Rows:
    """A rising range, which takes no memory, or else a contiguous array."""
    if isinstance(rows, range) and (rows.step == 1 or (len(rows) > 1 and rows.step > 0)):
        return rows
    rows = np.ascontiguousarray(rows if len(rows) < 2 else as_array(rows), np.int64)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return range(rows.item(0), rows.item(-1) + 1)
    return rows


@cache
def _axis(path: str) -> str:
    """What a column has a value for, such as "object"."""
    column = COLUMNS[path]
    rows = None if column.json else column.rows
    return (rows or column.level.removesuffix("s")).removesuffix("_edge")


# `kernels.ragged` has these two for arrays, but it loads Numba, which reading must not.
def _offsets(counts: NDArray) -> NDArray[np.int64]:
    return np.append(0, counts).cumsum()


def _take_lists(values: Any, offsets: NDArray[np.int64], chosen: NDArray[np.int64]) -> Any:
    """Gather the `chosen` (K,) lists of an array or a list."""
    counts = offsets[chosen + 1] - offsets[chosen]
    taken = _offsets(counts)
    places = np.repeat(offsets[chosen] - taken[:-1], counts) + np.arange(taken[-1])
    return [values[k] for k in places.tolist()] if isinstance(values, list) else values[places]


_unpacked = lru_cache(2)(unpack_rows)


def _unpickle(opened: Opened, rows: range | bytes, count: int) -> View:
    return View.of(opened, rows if isinstance(rows, range) else _unpacked(rows, count))
