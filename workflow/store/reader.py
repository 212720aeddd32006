"""Read masks and table rows from a finished store. Lost or altered bytes raise StoreError."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from typing import Any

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
from workflow.schema import COLUMNS, Level
from workflow.store.codec import Damaged
from workflow.store.manifest import (
    COMMIT_KEY,
    FORMAT_VERSION,
    MANIFEST_ATTRIBUTE,
    OWNER_KEY,
    UNDECODABLE,
    Manifest,
)
from workflow.store.shard_reader import Held, ShardReader, unreadable
from workflow.store.validation import Bounds, check_manifest, check_rows, value_bounds

_CACHED_CHUNKS = 2048  # of table columns, about 64 MB
_CACHED_TEXTS = 256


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


class StoreReader:
    """Safe to share between threads, to use after a fork, and to pickle.

    root: for messages, without credentials. cache: for what comes from a URL.
    """

    def __init__(
        self,
        location: str,
        storage_options: Options | None,
        manifest: Manifest,
        cache: DiskCache | None = None,
    ) -> None:
        self.location, self.root, self.is_remote = location, shown(location), is_url(location)
        self.storage_options, self.cache = storage_options, cache
        self.manifest, self.arrays = manifest, manifest.layout.arrays
        self._shards = ShardReader(location, storage_options, manifest, cache)
        self._chunk_lengths = {path: spec.rows_chunk[0] for path, spec in self.arrays.items()}
        self._bounds = value_bounds(manifest)
        self._column_chunk = lru_cache(_CACHED_CHUNKS)(self._read_column_chunk)
        self.text = lru_cache(_CACHED_TEXTS)(self._read_text)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self.storage_options, self.manifest, self.cache)

    def mapping(self) -> AbstractContextManager[Mapper]:
        """A `map` for many reads."""
        return mapping(self.is_remote)

    def mask(
        self, path: str, partition: int, row: int, height: int, width: int,
        held: Held | None = None,
    ) -> NDArray:  # fmt: skip
        """The mask of a partition's image `row`: a new array (height, width, 1)."""
        spec = self.arrays[path]
        _, tile_height, tile_width, _ = spec.chunk
        tile = np.empty(spec.chunk[1:], spec.dtype)
        if height <= tile_height and width <= tile_width:
            self.tile(path, partition, row, 0, 0, tile, held)
            return np.ascontiguousarray(tile[:height, :width])  # no copy at the tile's full width
        mask = np.empty((height, width, 1), spec.dtype)
        for y, top in enumerate(range(0, height, tile_height)):
            for x, left in enumerate(range(0, width, tile_width)):
                self.tile(path, partition, row, y, x, tile, held)
                mask[top : top + tile_height, left : left + tile_width] = tile[
                    : height - top, : width - left
                ]
        return mask

    def masks(self, path: str, partition: int) -> Iterator[NDArray]:
        """All of a partition's masks, with one request for each shard."""
        held: Held = {}
        for row, size in enumerate(self.sizes(partition)):
            yield self.mask(path, partition, row, *size, held)

    def sizes(self, partition: int) -> list[tuple[int, int]]:
        """The height and width of each of a partition's images."""
        count = self.manifest.layout.images_in(partition)
        sides = (self.rows(f"images/{side}", partition, 0, count) for side in ("height", "width"))
        return list(zip(*(side.tolist() for side in sides), strict=True))

    def tile(
        self, path: str, partition: int, row: int, y: int, x: int, into: NDArray,
        held: Held | None = None,
    ) -> None:  # fmt: skip
        """The tile that is `y` down and `x` across in an image. into: of one chunk's shape."""
        _, down, across, _ = self.arrays[path].chunks_per_shard
        slot = (row * down + y % down) * across + x % across
        self._shards.read_chunk(path, (partition, y // down, x // across), slot, into, held)

    def rows(self, path: str, partition: int, start: int, stop: int) -> NDArray:
        """Rows start..stop of a partition's column: a new array."""
        if path not in self.arrays:  # The store is older than the column.
            return COLUMNS[path].all_missing(stop - start)
        if start == stop:
            spec = self.arrays[path]
            return np.empty((0, *spec.rows_chunk[1:]), spec.dtype)
        length = self._chunk_lengths[path]
        first, place = divmod(start, length)
        if place + stop - start <= length:
            rows = self._column_chunk(path, partition, first)[place : place + stop - start].copy()
        else:
            parts = [
                self._column_chunk(path, partition, chunk)[
                    max(start - chunk * length, 0) : stop - chunk * length
                ]
                for chunk in range(first, (stop - 1) // length + 1)
            ]
            rows = self._checked(path, partition, np.concatenate(parts), {})
        if len(rows) != stop - start:
            raise self.damaged(path, partition, "it lacks rows that another column refers to")
        return rows

    def item(self, path: str, partition: int, row: int) -> int:
        """One value of an integer column."""
        chunk, place = divmod(row, self._chunk_lengths[path])
        try:
            return self._column_chunk(path, partition, chunk).item(place)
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

    def _read_text(self, path: str, partition: int) -> list[Any]:
        """The JSON list that a partition's column of bytes holds."""
        column, counts = COLUMNS[path], self._shards.record(partition)
        text = self.rows(path, partition, 0, counts.rows.get(path, 0))
        try:
            items = msgspec.json.decode(text.data, type=list[column.json])  # type: ignore[name-defined]
        except UNDECODABLE as error:
            raise self.damaged(path, partition, error) from None
        images = self.manifest.layout.images_in(partition)
        due = {Level.IMAGE: images, Level.OBJECT: counts.counts.objects}
        if len(items) != due.get(column.level, len(items)):
            raise self.damaged(path, partition, "its list has the wrong length")
        return items

    def _read_column_chunk(self, path: str, partition: int, chunk: int) -> NDArray:
        """Without the padding after the column's last row."""
        spec = self.arrays[path]
        number, slot = divmod(chunk, spec.slots)
        rows = np.empty(spec.rows_chunk, spec.dtype)
        position = (partition, number) if spec.is_table else (partition,)
        count = self._shards.read_chunk(path, position, slot, rows).rows - chunk * len(rows)
        if count < 1:
            raise self.damaged(path, partition, "it has fewer rows than chunks")
        return self._checked(path, partition, rows[:count], self._bounds)

    def _checked(self, path: str, partition: int, rows: NDArray, bounds: Bounds) -> NDArray:
        try:
            check_rows(path, rows, bounds)
        except Damaged as error:
            raise self.damaged(path, partition, error) from None
        return rows
