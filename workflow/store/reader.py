"""Read masks and table rows from a finished store. Lost or altered bytes raise StoreError."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import StoreError
from workflow.io.cache import DiskCache
from workflow.io.files import MISSING, Files, Mapper, is_url, mapping, open_files
from workflow.io.urls import shown
from workflow.store import codec
from workflow.store.lease import Lease
from workflow.store.manifest import (
    COMMIT_KEY,
    FORMAT_VERSION,
    MANIFEST_ATTRIBUTE,
    OWNER_KEY,
    Job,
    Manifest,
    Record,
    record_key,
)

_CACHED_CHUNKS = 2048  # of table columns, about 64 MB
_CACHED_TEXTS = 256
_CACHED_RECORDS = 4096


def read_manifest(location: str, storage_options: dict[str, Any] | None = None) -> Manifest:
    files, root = open_files(location, storage_options), shown(location)
    try:
        stored = msgspec.json.decode(files.read(COMMIT_KEY))["attributes"][MANIFEST_ATTRIBUTE]
        if stored["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"{root}: the store has format version {stored['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade mask-workflow."
            )
        return msgspec.convert(stored, Manifest)
    except MISSING:
        cause = "the store is unfinished. Run the same command again to complete it"
    except (msgspec.DecodeError, KeyError, TypeError):
        cause = f"its {COMMIT_KEY} is damaged. Rebuild the store with --overwrite"
    except OSError as error:
        raise unreadable(root, error) from None
    if not _exists(files, OWNER_KEY):
        cause = "there is no mask-workflow store here. Check the path, or make one with `run`"
    raise StoreError(f"{root}: {cause}.")


def unreadable(root: str, error: OSError) -> StoreError:
    return StoreError(
        f"{root}: cannot be read: {error.strerror}. Check the permissions, and the connection."
    )


def _exists(files: Files, key: str) -> bool:
    try:
        files.read(key)
    except MISSING:
        return False
    return True


@dataclass(slots=True)
class OpenShard:
    key: str
    crc32c: int
    index: NDArray[np.uint64]
    stamp: Hashable


class StoreReader:
    """Safe to share between threads, to use after a fork, and to pickle.

    root: for messages, without credentials. cache: a local folder for what comes from a URL.
    """

    def __init__(
        self,
        location: str,
        storage_options: dict[str, Any] | None,
        manifest: Manifest,
        cache: str | None = None,
    ) -> None:
        self.location, self.root, self.is_remote = location, shown(location), is_url(location)
        self.storage_options = storage_options
        self.cache = cache
        self.manifest = manifest
        self.arrays = manifest.layout.arrays
        self._job_id = manifest.job.id
        self._chunk_lengths = {path: spec.rows_chunk[0] for path, spec in self.arrays.items()}
        self._files = open_files(location, storage_options)
        self._disk = DiskCache(cache) if cache and self.is_remote else None
        self._lease = Lease(self._check_owner)
        # A local file shows that it was replaced, and its record is then read again.
        self._record = lru_cache(_CACHED_RECORDS * self.is_remote)(self._read_record)
        self._shards: dict[tuple[str, tuple[int, ...]], OpenShard] = {}
        self._column_chunk = lru_cache(_CACHED_CHUNKS)(self._read_column_chunk)
        self.text = lru_cache(_CACHED_TEXTS)(self._read_text)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self.storage_options, self.manifest, self.cache)

    def mapping(self) -> AbstractContextManager[Mapper]:
        """A `map` for many reads."""
        return mapping(self.is_remote)

    def mask(self, path: str, partition: int, row: int, height: int, width: int) -> NDArray:
        """The mask of a partition's image `row`: a new array (height, width, 1)."""
        spec = self.arrays[path]
        _, tile_height, tile_width, _ = spec.chunk
        tile = np.empty(spec.chunk[1:], spec.dtype)
        if height <= tile_height and width <= tile_width:
            self.tile(path, partition, row, 0, 0, tile)
            return np.ascontiguousarray(tile[:height, :width])  # no copy at the tile's full width
        mask = np.empty((height, width, 1), spec.dtype)
        for y, top in enumerate(range(0, height, tile_height)):
            for x, left in enumerate(range(0, width, tile_width)):
                self.tile(path, partition, row, y, x, tile)
                mask[top : top + tile_height, left : left + tile_width] = tile[
                    : height - top, : width - left
                ]
        return mask

    def tile(self, path: str, partition: int, row: int, y: int, x: int, into: NDArray) -> None:
        """The tile that is `y` down and `x` across in an image. into: of one chunk's shape."""
        _, down, across, _ = self.arrays[path].chunks_per_shard
        slot = (row * down + y % down) * across + x % across
        self._chunk(path, (partition, y // down, x // across), slot, into)

    def rows(self, path: str, partition: int, start: int, stop: int) -> NDArray:
        """Rows start..stop of a partition's column: a new array."""
        if start == stop:
            spec = self.arrays[path]
            return np.empty((0, *spec.rows_chunk[1:]), spec.dtype)
        length = self._chunk_lengths[path]
        first, place = divmod(start, length)
        if place + stop - start <= length:
            return self._column_chunk(path, partition, first)[place : place + stop - start].copy()
        return np.concatenate(
            [
                self._column_chunk(path, partition, chunk)[
                    max(start - chunk * length, 0) : stop - chunk * length
                ]
                for chunk in range(first, (stop - 1) // length + 1)
            ]
        )

    def item(self, path: str, partition: int, row: int) -> int:
        """One value of an integer column."""
        chunk, place = divmod(row, self._chunk_lengths[path])
        return self._column_chunk(path, partition, chunk).item(place)

    def bounds(self, path: str, partition: int, row: int) -> tuple[int, int]:
        """Where list `row` starts and stops, from a column of offsets."""
        return self.item(path, partition, row), self.item(path, partition, row + 1)

    def _read_text(self, path: str, partition: int, schema: Any = Any) -> Any:
        """The JSON document that a partition's column of bytes holds."""
        size = self._record(partition).rows[path]
        return msgspec.json.decode(self.rows(path, partition, 0, size).data, type=schema)

    def _read_column_chunk(self, path: str, partition: int, chunk: int) -> NDArray:
        spec = self.arrays[path]
        shard, slot = divmod(chunk, spec.slots)
        rows = np.empty(spec.rows_chunk, spec.dtype)
        self._chunk(path, (partition, shard) if spec.is_table else (partition,), slot, rows)
        return rows

    def _chunk(self, path: str, position: tuple[int, ...], slot: int, into: NDArray) -> None:
        try:
            shard = self._shards.get((path, position)) or self._open_shard(path, position)
            stored, stamp = self._read_slot(shard, slot)
            if stamp != shard.stamp:  # Touched or replaced: its record says which.
                stored, _ = self._read_slot(self._open_shard(path, position), slot)
            codec.decode_chunk(stored, into)
        except (codec.Damaged, *MISSING) as error:
            cause = error if isinstance(error, codec.Damaged) else "the file is missing"
            name = self.arrays[path].shard_name(*position)
            raise self._damaged(f"{path}/{name}", cause) from None
        except OSError as error:
            raise unreadable(self.root, error) from None

    def _read_slot(self, shard: OpenShard, slot: int) -> tuple[bytes, Hashable]:
        offset, size = shard.index[slot].tolist()
        if offset == codec.ABSENT:
            raise codec.Damaged("a chunk is missing")
        return self._read_range(shard.key, shard.crc32c, offset, size)

    def _read_range(self, key: str, crc32c: int, start: int, size: int) -> tuple[bytes, Hashable]:
        """crc32c: of the whole shard, by its record."""
        if not self.is_remote:
            return self._files.read_range(key, start, size)

        def fetch() -> bytes:
            stored, _ = self._files.read_range(key, start, size)
            self._lease.confirm()
            if self._disk and not codec.is_intact(stored):
                raise codec.Damaged("it fails its checksum")
            return stored

        identity = f"{self._job_id}/{key}/{crc32c}/{start}/{size}"
        return self._disk.get(identity, fetch) if self._disk else fetch(), None

    def _open_shard(self, path: str, position: tuple[int, ...]) -> OpenShard:
        spec = self.arrays[path]
        key = f"{path}/{spec.shard_name(*position)}"
        recorded = self._record(position[0]).shards.get(key)
        if recorded is None:
            raise codec.Damaged("its partition's record does not list it")
        size = codec.index_size(spec.slots)
        start = max(recorded.size - size, 0)
        stored, stamp = self._read_range(key, recorded.crc32c, start, size + 1)
        if len(stored) != size:
            raise codec.Damaged("its size is not the recorded one")
        index = codec.decode_index(stored)
        shard = self._shards[path, position] = OpenShard(key, recorded.crc32c, index, stamp)
        return shard

    def _read_record(self, partition: int) -> Record:
        record = self._read_document(record_key(partition), Record)
        self._require_own(record.job_id)
        return record

    def _check_owner(self) -> None:
        self._require_own(self._read_document(OWNER_KEY, Job).id)

    def _read_document(self, key: str, schema: Any) -> Any:
        try:
            return msgspec.json.decode(self._files.read(key), type=schema)
        except (msgspec.DecodeError, *MISSING):
            raise self._damaged(key, "it is missing or unreadable") from None
        except OSError as error:
            raise unreadable(self.root, error) from None

    def _require_own(self, job_id: str) -> None:
        if job_id != self._job_id:
            raise StoreError(
                f"{self.root}: another job has written here since the store was opened. "
                "Open it again."
            )

    def _damaged(self, key: str, cause: object) -> StoreError:
        return StoreError(
            f"{self.root}: {key} is damaged: {cause}. Copy the store again, or use `verify "
            "--repair` and then `run` to redo that part."
        )
