"""Read masks and table rows from a finished store. Lost or altered bytes raise StoreError."""

import math
import pickle
import uuid
from contextlib import AbstractContextManager, suppress
from itertools import groupby, product
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import StoreError
from workflow.io.cache import DiskCache
from workflow.io.filesystems import Files
from workflow.io.local import MISSING
from workflow.io.locations import is_url
from workflow.io.storage_options import Options
from workflow.io.threads import Mapper, mapping
from workflow.io.urls import shown
from workflow.schema import COLUMNS, METADATA, Level
from workflow.store.codec import Damaged
from workflow.store.layout import CHUNK_BYTES, ArraySpec, Layout
from workflow.store.manifest import (
    COMMIT_KEY,
    FORMAT_VERSION,
    MANIFEST_ATTRIBUTE,
    OWNER_KEY,
    UNDECODABLE,
    Manifest,
)
from workflow.store.memory_cache import CompactList, MemoryCache, Rank, compact_rows
from workflow.store.shard_reader import Held, OpenShard, ShardReader, unreadable
from workflow.store.validation import Bounds, check_manifest, check_rows, value_bounds
from workflow.windows import Window, checked_window, overlaps, size_of

# This process's readers, by the token that they and their pickled copies share.
_READERS = WeakValueDictionary[str, "StoreReader"]()


def read_manifest(location: str, storage_options: Options | None = None) -> Manifest:
    files, root = Files(location, storage_options), shown(location)
    try:
        stored = msgspec.json.decode(files.read(COMMIT_KEY))["attributes"][MANIFEST_ATTRIBUTE]
        if stored["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"{root}: the store has format version {stored['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade mask-workflow."
            )
        check_manifest(manifest := msgspec.convert(stored, Manifest))
        return manifest
    except MISSING:
        cause = "the store is unfinished. Run the same command again to complete it"
    except (*UNDECODABLE, KeyError, TypeError, Damaged):
        cause = f"its {COMMIT_KEY} is damaged. Rebuild the store with --overwrite"
    except OSError as error:
        raise unreadable(root, error) from None
    with suppress(OSError):
        files.read(OWNER_KEY)
        raise StoreError(f"{root}: {cause}.")
    raise StoreError(
        f"{root}: there is no mask-workflow store here. Check the path, or make one with `run`."
    )


class _Blocks(NamedTuple):
    """How a column is read and cached: a block of neighbouring chunks at a time.

    length: of a block, in rows. chunk: one chunk's shape. slots: of a shard.
    rank: in the cache; None for text that is quick to read again, and is cached as `entries`.
    """

    length: int
    chunks: int
    chunk: tuple[int, ...]
    dtype: np.dtype
    slots: int
    is_table: bool
    rank: Rank | None

    @classmethod
    def of(cls, path: str, spec: ArraySpec, layout: Layout, is_remote: bool) -> "_Blocks":
        (length, *sides), dtype = spec.rows_chunk, np.dtype(spec.dtype)
        row_bytes, chunks = math.prod(sides) * dtype.itemsize, 1
        # Small chunks pay only where requests are cheap, and an image's rows take less than one.
        if spec.is_table and (is_remote or spec.shape[1] > length * layout.partition_size):
            chunks = math.gcd(max(CHUNK_BYTES // (length * row_bytes), 1), spec.slots)
        rank: Rank | None = Rank.BULK
        if not spec.is_table or "image_edge" in spec.dimensions:
            rank = Rank.IMAGE
        elif "object" in spec.dimensions or "object_edge" in spec.dimensions:
            rank = Rank.OBJECT if dtype.kind == "f" or dtype.itemsize > 4 else Rank.LABEL
        elif path in COLUMNS and COLUMNS[path].json is not None and not is_remote:
            rank = None
        return cls(length * chunks, chunks, spec.rows_chunk, dtype, spec.slots, spec.is_table, rank)


class StoreReader:
    """Safe to share between threads, to use after a fork, and to pickle.

    Its pickled copies are one object in each process, so that the batches which a DataLoader's
    workers send do not each fill a cache of their own.

    root: for messages, without credentials. cache: for what comes from a URL.
    memory: the bounded cache of all that is kept in this process.
    """

    def __init__(
        self,
        location: str,
        storage_options: Options | None,
        manifest: Manifest,
        cache: DiskCache | None = None,
        token: str | None = None,
    ) -> None:
        self.location, self.root, self.is_remote = location, shown(location), is_url(location)
        self.storage_options, self.cache = storage_options, cache
        self.manifest, self.arrays = manifest, manifest.layout.arrays
        self.memory = MemoryCache()
        self._shards = ShardReader(location, storage_options, manifest, cache, self.memory)
        self._blocks = {
            path: _Blocks.of(path, spec, manifest.layout, self.is_remote)
            for path, spec in self.arrays.items()
        }
        self._bounds = value_bounds(manifest)
        self._pickled_manifest = b""
        self._token = token or uuid.uuid4().hex
        _READERS[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        manifest = self._pickled_manifest = self._pickled_manifest or pickle.dumps(self.manifest)
        return _unpickle, (self.location, self.storage_options, manifest, self.cache, self._token)

    def mapping(self) -> AbstractContextManager[Mapper]:
        """A `map` for many reads."""
        return mapping(self.is_remote)

    def mask(
        self, path: str, partition: int, row: int, height: int, width: int,
        held: Held | None = None, *, window: Window | None = None,
    ) -> NDArray:  # fmt: skip
        """The mask or the pixels of a partition's image `row`: a new array (height, width, bands).

        window: the rows and columns to give. Only the tiles that it touches are read.
        """
        spec = self.arrays[path]
        _, tile_height, tile_width, bands = spec.chunk
        if window is None and height <= tile_height and width <= tile_width:
            tile = np.empty(spec.chunk[1:], spec.dtype)
            self.tile(path, partition, row, 0, 0, tile, held)
            return np.ascontiguousarray(tile[:height, :width])  # no copy at the tile's full width
        window = checked_window(window, height, width)
        mask = np.empty((*size_of(window), bands), spec.dtype)
        # Tiles that are neighbours in a shard are read with one request.
        across, columns = spec.chunks_per_shard[2], overlaps(window[1], tile_width)
        runs = [list(run) for _, run in groupby(columns, lambda each: each[0] // across)]
        tiles = np.empty((max(map(len, runs), default=0), *spec.chunk[1:]), spec.dtype)
        for (y, into_y, from_y), run in product(overlaps(window[0], tile_height), runs):
            shard, slot = self._slot(path, partition, row, y, run[0][0])
            self._shards.read_chunks(shard, slot, list(tiles[: len(run)]), held)
            for tile, (_, into_x, from_x) in zip(tiles, run, strict=False):
                mask[into_y, into_x] = tile[from_y, from_x]
        return mask

    def tile(
        self, path: str, partition: int, row: int, y: int, x: int, into: NDArray,
        held: Held | None = None,
    ) -> None:  # fmt: skip
        """The tile that is `y` down and `x` across in an image. into: of one chunk's shape."""
        self._shards.read_chunks(*self._slot(path, partition, row, y, x), (into,), held)

    def _slot(self, path: str, partition: int, row: int, y: int, x: int) -> tuple[OpenShard, int]:
        _, down, across, _ = self.arrays[path].chunks_per_shard
        shard = self._shards.shard(path, (partition, y // down, x // across))
        return shard, (row * down + y % down) * across + x % across

    def rows(self, path: str, partition: int, start: int, stop: int) -> NDArray:
        """Rows start..stop of a partition's column: a new array."""
        if path not in self.arrays:  # The store is older than the column.
            return COLUMNS[path].all_missing(stop - start)
        blocks = self._blocks[path]
        if start == stop:
            return np.empty((0, *blocks.chunk[1:]), blocks.dtype)
        length = blocks.length
        first, place = divmod(start, length)
        if place + stop - start <= length:
            block = self._block(path, partition, first)
            rows = block[place : place + stop - start].astype(blocks.dtype)
        else:
            parts = [
                self._block(path, partition, number)[
                    max(start - number * length, 0) : stop - number * length
                ]
                for number in range(first, (stop - 1) // length + 1)
            ]
            rows = self._checked(path, partition, np.concatenate(parts, dtype=blocks.dtype), {})
        if len(rows) != stop - start:
            raise self.damaged(path, partition, "it lacks rows that another column refers to")
        return rows

    def ranges(self, path: str, partition: int, starts: NDArray, stops: NDArray) -> NDArray:
        """Many short ranges of a column's rows, end to end. starts, stops: int (K,)."""
        blocks, parts = self._blocks[path], [self.rows(path, partition, 0, 0)]
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            number, place = divmod(start, blocks.length)
            part = self._block(path, partition, number)[place : place + stop - start]
            is_all = len(part) == stop - start
            parts.append(part if is_all else self.rows(path, partition, start, stop))
        return np.concatenate(parts, dtype=blocks.dtype)

    def item(self, path: str, partition: int, row: int) -> int:
        """One value of an integer column."""
        number, place = divmod(row, self._blocks[path].length)
        try:
            return self._block(path, partition, number).item(place)
        except IndexError:
            raise self.damaged(path, partition, "it lacks a row") from None

    def bounds(self, path: str, partition: int, row: int) -> tuple[int, int]:
        """Where list `row` starts and stops, from a column of offsets."""
        return self.item(path, partition, row), self.item(path, partition, row + 1)

    def damaged(self, path: str, partition: int, cause: object) -> StoreError:
        """The error for contents that pass their checksums, but that no job writes."""
        return StoreError(
            f"{self.root}: {path} is damaged in partition {partition}: {cause}. Rebuild the store "
            "with --overwrite."
        )

    def entries(self, path: str, partition: int) -> CompactList:
        """The same as `text`, but cached, for looking up single entries."""
        entries = self.memory.get(key := (path, partition))
        if entries is None:
            entries = CompactList(self.text(path, partition))
            rank = (
                Rank.IMAGE if COLUMNS[path].level == Level.IMAGE and path != METADATA else Rank.BULK
            )
            self.memory.put(key, entries, entries.size, rank)
        return entries

    def text(self, path: str, partition: int) -> list[Any]:
        """The JSON list that a partition's column of bytes holds: a new list."""
        column, counts = COLUMNS[path], self._shards.record(partition)
        text = self.rows(path, partition, 0, counts.rows.get(path, 0))
        try:
            items = msgspec.json.decode(text.data, type=list[column.json])  # type: ignore[name-defined]
        except UNDECODABLE as error:
            raise self.damaged(path, partition, error) from None
        if column.json is msgspec.Raw:  # Each is decoded only when it is asked for.
            items = [str(each, "utf-8", "replace") for each in items]
            if not all(each.startswith("{") for each in items):
                raise self.damaged(path, partition, "an entry is not a JSON object")
        images = self.manifest.layout.images_in(partition)
        due = {Level.IMAGE: images, Level.OBJECT: counts.counts.objects}
        if len(items) != due.get(column.level, len(items)):
            raise self.damaged(path, partition, "its list has the wrong length")
        return items

    def _block(self, path: str, partition: int, number: int) -> NDArray:
        """Without the padding after the column's last row, and perhaps of a narrower dtype."""
        rows = self.memory.get(key := (path, partition, number))
        if rows is not None:
            return rows
        length, chunks, chunk, dtype, slots, is_table, rank = self._blocks[path]
        place, slot = divmod(number * chunks, slots)
        shard = self._shards.shard(path, (partition, place) if is_table else (partition,))
        count = min(shard.rows - number * length, length)
        if count < 1:
            raise self.damaged(path, partition, "it lacks a row")
        if chunks == 1:
            into = [rows := np.empty(chunk, dtype)]
        else:
            rows = np.empty((-(-count // chunk[0]) * chunk[0], *chunk[1:]), dtype)
            into = list(rows.reshape(-1, *chunk))
        self._shards.read_chunks(shard, slot, into)
        rows = self._checked(path, partition, rows[:count], self._bounds)
        if rank is not None:
            rows, size = compact_rows(rows)
            self.memory.put(key, rows, size, rank)
        return rows

    def _checked(self, path: str, partition: int, rows: NDArray, bounds: Bounds) -> NDArray:
        try:
            check_rows(path, rows, bounds)
        except Damaged as error:
            raise self.damaged(path, partition, error) from None
        return rows


def _unpickle(
    location: str, options: Options | None, manifest: bytes, cache: DiskCache | None, token: str
) -> StoreReader:
    reader = _READERS.get(token)
    return reader or StoreReader(location, options, pickle.loads(manifest), cache, token)
