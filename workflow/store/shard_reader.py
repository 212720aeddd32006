"""Read single chunks out of a finished store's shards, each checked for content and place."""

import errno
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np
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
from workflow.store.memory_cache import MemoryCache, Rank

Result = TypeVar("Result")
# Whole shards, by identity and stamp, for a caller that is going to read all their chunks.
Held = dict[tuple[str, Hashable], tuple[bytes, Hashable]]

_SHARD_BYTES = 500  # of an OpenShard, without its footer's entries
_RECORD_BYTES = 400  # of a decoded record, for each of its shards


@dataclass(slots=True)
class OpenShard:
    """identity: for the disk cache. end: of its chunks. rows: of its column in this partition."""

    path: str
    position: tuple[int, ...]
    key: str
    identity: str
    footer: codec.Footer
    end: int
    rows: int
    stamp: Hashable


class ShardReader:
    """Safe to share between threads, and to use after a fork. root: for messages."""

    def __init__(
        self, location: str, options: Options | None, manifest: Manifest, cache: DiskCache | None,
        memory: MemoryCache,
    ) -> None:  # fmt: skip
        self.root, self._is_remote = shown(location), is_url(location)
        self._files, self._cache = Files(location, options), cache if self._is_remote else None
        self._manifest, self._job_id, self._memory = manifest, manifest.job.id, memory
        # In format 1 only a file's stamp shows that it was replaced. Later, each chunk does.
        self._is_stamped = manifest.format_version == 1
        self._lease = Lease()

    def record(self, partition: int) -> Record:
        """A local one is read on each call, which shows whether another job has replaced it."""
        record = self._memory.get(key := record_key(partition))
        if record is None:
            record = self._read_document(key, Record)
            self._require_own(record.job_id)
            if self._is_remote:
                self._memory.put(key, record, _RECORD_BYTES * len(record.shards), Rank.FOOTER)
        return record

    def shard(self, path: str, position: tuple[int, ...]) -> OpenShard:
        """The array's shard at `position`."""
        try:
            return self._memory.get((path, position)) or self._open(path, position)
        except (codec.Damaged, OSError) as error:
            raise self._explained(error, path, position) from None

    def read_chunks(
        self, shard: OpenShard, slot: int, into: Sequence[NDArray], held: Held | None = None
    ) -> None:
        """Decode the chunks from `slot` on, with one request. into: an array for each."""
        try:
            try:
                chunks = self._read_slots(shard, slot, len(into), held)
            except codec.Damaged:  # It may have been replaced since, which its record would say.
                shard = self._open(shard.path, shard.position)
                chunks = self._read_slots(shard, slot, len(into), held)
            for index, chunk in enumerate(chunks):
                codec.decode_chunk(chunk, into[index])
        except (codec.Damaged, OSError) as error:
            raise self._explained(error, shard.path, shard.position) from None

    def damaged(self, key: str, cause: object) -> StoreError:
        return StoreError(
            f"{self.root}: {key} is damaged: {cause}. Copy the store again, or use `verify "
            "--repair` and then `run` to redo that part."
        )

    def _key(self, path: str, position: tuple[int, ...]) -> str:
        return f"{path}/{self._manifest.layout.arrays[path].shard_name(*position)}"

    def _explained(self, error: Exception, path: str, position: tuple[int, ...]) -> StoreError:
        if isinstance(error, MISSING):
            return self.damaged(self._key(path, position), "the file is missing")
        if isinstance(error, OSError):
            return unreadable(self.root, error)
        return self.damaged(self._key(path, position), error)

    def _read_slots(
        self, shard: OpenShard, slot: int, count: int, held: Held | None
    ) -> list[bytes]:
        ranges = shard.footer.ranges[slot : slot + count].tolist()
        if len(ranges) < count or not ranges[0][0] <= (stop := sum(ranges[-1])) <= shard.end:
            raise codec.Damaged("a chunk is missing")
        start = ranges[0][0]
        if held is not None:
            if (name := (shard.identity, shard.stamp)) not in held:
                held[name] = self._fetch(shard.key, 0, shard.end)
            stored, stamp = held[name][0][start:stop], held[name][1]
        elif self._is_remote:
            check = partial(_checked_chunks, shard.footer, slot, ranges)
            stored, stamp = self._cached(shard.key, shard.identity, start, stop - start, check)
        else:
            stored, stamp = self._files.read_range(shard.key, start, stop - start, self._is_stamped)
        if stamp != shard.stamp:
            raise codec.Damaged("it changed while it was read")
        return _checked_chunks(shard.footer, slot, ranges, stored)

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
        footer = _compact(decode(stored), end)
        shard = OpenShard(
            path, position, key, identity, footer, end, record.rows.get(path, 0), stamp
        )
        kept = _SHARD_BYTES + footer.ranges.nbytes + len(footer.crcs or b"")
        self._memory.put((path, position), shard, kept, Rank.FOOTER)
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
            self._lease.confirm(lambda: self._require_own(self._read_document(OWNER_KEY, Job).id))
        return result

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


def _compact(footer: codec.Footer, end: int) -> codec.Footer:
    """Narrow the index, and cut it after its last chunk. An absent chunk still lies past `end`."""
    present = (footer.ranges[:, 0] < end).nonzero()[0]
    count = present.item(-1) + 1 if len(present) else 0
    ranges = np.minimum(footer.ranges[:count], end + 1).astype(np.min_scalar_type(end + 1))
    return codec.Footer(ranges, footer.checksum, footer.crcs and footer.crcs[: 4 * count])


def _checked_chunks(
    footer: codec.Footer, slot: int, ranges: list[list[int]], stored: bytes
) -> list[bytes]:
    """Cut `stored` into the chunks from `slot` on. ranges: their entries in the index."""
    start = ranges[0][0]
    chunks: list[bytes] = []
    for offset, size in ranges:
        footer.check(slot + len(chunks), chunk := stored[offset - start : offset - start + size])
        chunks.append(chunk)
    return chunks


def unreadable(root: str, error: OSError) -> StoreError:
    remedy = "Check the permissions, and the connection"
    if error.errno == errno.ENOTSUP:
        remedy = "Use a server that does, such as nginx, or copy the store"
    return StoreError(f"{root}: cannot be read: {error.strerror}. {remedy}.")
