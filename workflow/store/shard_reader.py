"""Read single chunks out of a finished store's shards, each checked for content and place."""

import errno
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

import msgspec
from numpy.typing import NDArray

from workflow.errors import StoreError
from workflow.io.cache import DiskCache
from workflow.io.filesystems import Files
from workflow.io.local import MISSING
from workflow.io.locations import is_url
from workflow.io.storage_options import Options
from workflow.io.urls import shown
from workflow.store import codec
from workflow.store.lease import Lease
from workflow.store.manifest import OWNER_KEY, UNDECODABLE, Job, Manifest, Record, record_key

Result = TypeVar("Result")
# Whole shards, by identity and stamp, for a caller that is going to read all their chunks.
Held = dict[tuple[str, Hashable], tuple[bytes, Hashable]]

_CACHED_RECORDS = 4096


@dataclass(slots=True)
class OpenShard:
    """identity: for the disk cache. end: of its chunks. rows: of its column in this partition."""

    key: str
    identity: str
    footer: codec.Footer
    end: int
    rows: int
    stamp: Hashable


class ShardReader:
    """Safe to share between threads, and to use after a fork. root: for messages."""

    def __init__(
        self, location: str, options: Options | None, manifest: Manifest, cache: DiskCache | None
    ) -> None:
        self.root, self._is_remote = shown(location), is_url(location)
        self._files, self._cache = Files(location, options), cache if self._is_remote else None
        self._manifest, self._job_id = manifest, manifest.job.id
        # In format 1 only a file's stamp shows that it was replaced. Later, each chunk does.
        self._is_stamped = manifest.format_version == 1
        self._lease = Lease(lambda: self._require_own(self._read_document(OWNER_KEY, Job).id))
        # A local file shows that it was replaced, and its record is then read again.
        self.record = lru_cache(_CACHED_RECORDS * self._is_remote)(self._read_record)
        self._shards: dict[tuple[str, tuple[int, ...]], OpenShard] = {}

    def read_chunk(
        self, path: str, position: tuple[int, ...], slot: int, into: NDArray,
        held: Held | None = None,
    ) -> OpenShard:  # fmt: skip
        """Decode a chunk of the array's shard at `position`. into: of one chunk's shape."""
        try:
            shard = self._shards.get((path, position)) or self._open(path, position)
            try:
                chunk = self._read_slot(shard, slot, held)
            except codec.Damaged:  # It may have been replaced since, which its record would say.
                chunk = self._read_slot(shard := self._open(path, position), slot, held)
            codec.decode_chunk(chunk, into)
        except (codec.Damaged, *MISSING) as error:
            cause = error if isinstance(error, codec.Damaged) else "the file is missing"
            raise self.damaged(self._key(path, position), cause) from None
        except OSError as error:
            raise unreadable(self.root, error) from None
        return shard

    def damaged(self, key: str, cause: object) -> StoreError:
        return StoreError(
            f"{self.root}: {key} is damaged: {cause}. Copy the store again, or use `verify "
            "--repair` and then `run` to redo that part."
        )

    def _key(self, path: str, position: tuple[int, ...]) -> str:
        return f"{path}/{self._manifest.layout.arrays[path].shard_name(*position)}"

    def _read_slot(self, shard: OpenShard, slot: int, held: Held | None) -> bytes:
        offset, size = shard.footer.ranges[slot].tolist()
        if offset + size > shard.end:
            raise codec.Damaged("a chunk is missing")
        if held is not None:
            if (name := (shard.identity, shard.stamp)) not in held:
                held[name] = self._fetch(shard.key, 0, shard.end)
            chunk, stamp = held[name][0][offset : offset + size], held[name][1]
        elif self._is_remote:
            check = partial(shard.footer.check, slot)
            chunk, stamp = self._cached(shard.key, shard.identity, offset, size, check)
        else:
            chunk, stamp = self._files.read_range(shard.key, offset, size, self._is_stamped)
        if stamp != shard.stamp:
            raise codec.Damaged("it changed while it was read")
        shard.footer.check(slot, chunk)
        return chunk

    def _open(self, path: str, position: tuple[int, ...]) -> OpenShard:
        key, record = self._key(path, position), self.record(position[0])
        if (recorded := record.shards.get(key)) is None:
            raise codec.Damaged("its partition's record does not list it")
        slots = self._manifest.layout.arrays[path].slots
        place = codec.place_of(self._job_id, key, self._manifest.format_version)

        def decode(stored: bytes) -> codec.Footer:
            footer = codec.decode_footer(stored, slots, place)
            if footer.checksum not in (None, recorded.checksum):
                raise codec.Damaged("it is not the one that its record describes")
            return footer

        size = codec.footer_size(slots, place)
        end, identity = max(recorded.size - size, 0), f"{self._job_id}/{key}/{recorded.checksum}"
        stored, stamp = self._cached(key, identity, end, size + 1, decode)
        shard = OpenShard(key, identity, decode(stored), end, record.rows.get(path, 0), stamp)
        self._shards[path, position] = shard
        return shard

    def _cached(
        self, key: str, identity: str, start: int, size: int, check: Callable[[bytes], object]
    ) -> tuple[bytes, Hashable]:
        """check: raises if what arrived is not worth keeping."""
        if self._cache is None:
            return self._fetch(key, start, size)

        def fetch() -> bytes:
            stored, _ = self._fetch(key, start, size)
            check(stored)
            return stored

        return self._cache.get(f"{identity}/{start}/{size}", fetch), None

    def _fetch(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        result = self._files.read_range(key, start, size, self._is_stamped)
        if self._is_remote:
            self._lease.confirm()
        return result

    def _read_record(self, partition: int) -> Record:
        record = self._read_document(record_key(partition), Record)
        self._require_own(record.job_id)
        return record

    def _read_document(self, key: str, schema: type[Result]) -> Result:
        try:
            return msgspec.json.decode(self._files.read(key), type=schema)
        except (*UNDECODABLE, *MISSING):
            raise self.damaged(key, "it is missing or unreadable") from None
        except OSError as error:
            raise unreadable(self.root, error) from None

    def _require_own(self, job_id: str) -> None:
        if job_id != self._job_id:
            raise StoreError(
                f"{self.root}: another job has written here since the store was opened. "
                "Open it again."
            )


def unreadable(root: str, error: OSError) -> StoreError:
    remedy = "Check the permissions, and the connection"
    if error.errno == errno.ENOTSUP:
        remedy = "Use a server that does, such as nginx, or copy the store"
    return StoreError(f"{root}: cannot be read: {error.strerror}. {remedy}.")
