"""Write a store so that a crash, or a task that runs twice or late, loses nothing."""

import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import msgspec

from workflow.errors import StoreError
from workflow.io.destinations.destination import read_if_there, replace_files
from workflow.io.destinations.outputs import destination_at, writing_explained
from workflow.io.local import MISSING
from workflow.io.locations import is_url
from workflow.io.threads import mapping
from workflow.io.urls import shown
from workflow.store import codec
from workflow.store.layout import Layout
from workflow.store.manifest import (
    COMMIT_KEY,
    FORMAT_VERSION,
    GROUPS,
    LAYOUT_KEY,
    OWNER_KEY,
    RECORDS,
    STAGING,
    UNDECODABLE,
    Job,
    Manifest,
    Record,
    Shard,
    record_key,
)
from workflow.store.ownership import is_vacant, release
from workflow.store.reader import read_manifest
from workflow.store.shards import Chunks

_OF_A_PARTITION = re.compile(rf"[^/]+/[^/]+/c\.([0-9]+)(?:\.[0-9]+)*|{RECORDS}/([0-9]+)\.json")
_METADATA = re.compile(rf"[^/]+/(?:[^/]+/)?{COMMIT_KEY}")


class ForeignShard(StoreError):
    """A shard's key holds a file that is damaged, or is another job's."""


class StoreWriter:
    """One run's access to a store. It is sent to the workers. root: for messages."""

    def __init__(self, location: str, storage_options: dict[str, Any] | None = None) -> None:
        self.root, self.is_remote = shown(location), is_url(location)
        self.location, self._options = location, storage_options
        self._staging = f"{STAGING}/{uuid.uuid4().hex}"
        self._job_id, self._slots = "", dict[str, int]()
        self._destination = destination_at(location, storage_options, self._staging)

    def owner(self) -> Job | None:
        """The job whose store this is; None if the place is free. Anything else is refused."""
        with self._explained():
            if is_vacant(self._destination):
                return None
            try:
                return msgspec.json.decode(self._destination.read(OWNER_KEY), type=Job)
            except UNDECODABLE:
                cause = f"{OWNER_KEY} is damaged. Delete the store or choose another output path"
            except MISSING:
                cause = (
                    "this exists and is not a mask-workflow store, so it is never replaced. "
                    "Choose another output path, or move it away"
                )
        with suppress(StoreError):
            read_manifest(self.location, self._options)
            cause = f"{OWNER_KEY} is missing or damaged. `verify --repair` restores it"
        raise StoreError(f"{self.root}: {cause}.")

    def is_finished(self) -> bool:
        with self._explained():
            return read_if_there(self._destination, COMMIT_KEY) is not None

    def result_of(self, job: Job) -> Manifest | None:
        """The manifest, if this is that job's finished store."""
        manifest = read_manifest(self.location, self._options) if self.is_finished() else None
        return manifest if manifest and manifest.job.id == job.id else None

    def require_present(self, manifest: Manifest) -> None:
        """Raise if a listing shows less than the manifest counts, as in an interrupted copy."""
        with self._explained():
            sizes = self._destination.sizes(GROUPS)
        if sum(sizes[key] for key in _by_partition(sizes)) < manifest.size:
            raise StoreError(
                f"{self.root}: this job's store is here, but files of it are missing or cut short. "
                "Use `verify --repair`, and then this command."
            )

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Let workers `try_writing` the output. Nothing stays."""
        with self._explained():
            self._destination.admit()
        try:
            yield
        finally:
            with suppress(OSError):
                self._destination.withdraw()

    def try_writing(self) -> None:
        with self._explained():
            key = f"{self._staging}/trial-{uuid.uuid4().hex}"
            self._destination.create([(key, b"a worker can write")])
            self._destination.read(key)

    def claim(self, job: Job, layout: Layout) -> None:
        """Mark the place as `job`'s, unless it already is, and let its tasks write."""
        with self._explained():
            self._destination.admit()
            self._destination.create([(OWNER_KEY, msgspec.json.encode(job))])
            owner = self.owner()
            if owner is None or owner.id != job.id:
                self._destination.withdraw()
                raise StoreError(
                    f"{self.root}: another job has just started writing here. "
                    "Choose another output path."
                )
            self._destination.make_folders([*layout.arrays, RECORDS])
            self._job_id = job.id
            self._slots = {path: spec.slots for path, spec in layout.arrays.items()}
            self._fix_layout(layout)

    def write_shards(self, shards: Iterable[tuple[str, Chunks]]) -> dict[str, Shard]:
        """Create each array's shard unless it exists, durably. Returns what each key then holds."""
        ours, places = {}, {}
        for path, (name, frames, slots) in shards:
            key = f"{path}/{name}"
            places[key] = self._slots[path], str(codec.place_of(self._job_id, key, FORMAT_VERSION))
            ours[key] = codec.encode_shard(frames, slots, *places[key])
        with self._explained():
            theirs = self._destination.create(list(ours.items()))
        written = {}
        for key, content in (ours | theirs).items():
            # Another attempt at this job may have got there first, and may encode differently.
            checksum = codec.check_shard if key in theirs else codec.shard_checksum
            try:
                written[key] = Shard(len(content), checksum(content, *places[key]))
            except codec.Damaged:
                raise ForeignShard(
                    f"{self.root}: {key} was written by a task of another run. Stop that run's "
                    "workers; the same command then continues."
                ) from None
        return written

    def write_record(self, partition: int, record: Record) -> None:
        """Unless there is one. `records` judges whichever stands."""
        with self._explained():
            self._destination.create([(record_key(partition), msgspec.json.encode(record))])

    def records(self, job: Job, layout: Layout) -> dict[int, Record]:
        """Read the finished partitions' records. Files that disagree with theirs are removed."""

        def read(key: str) -> Record | None:
            with suppress(*UNDECODABLE, *MISSING):
                return msgspec.json.decode(self._destination.read(key), type=Record)
            return None

        with self._explained(), mapping(self.is_remote) as each:
            # The records are listed first, since another run may be adding shards and then those.
            keys = _by_partition(self._destination.sizes([RECORDS]))
            found = dict(zip(keys.values(), each(read, keys), strict=True))
            sizes = self._destination.sizes(GROUPS)
            done = {
                partition: record
                for partition, record in found.items()
                if record
                and record.job_id == job.id
                and set(_by_partition(record.shards).values()) == {partition}
                and all(sizes.get(key) == shard.size for key, shard in record.shards.items())
            }
            self._destination.remove(
                key
                for key, partition in _by_partition(sizes).items()
                if partition >= layout.partitions
                or (partition in done and key not in done[partition].shards)
            )
        self.discard(found.keys() - done.keys())
        return done

    def discard(self, partitions: Collection[int] | None) -> None:
        """Remove these partitions' files, or all partitions', and no files of the user's."""
        if partitions is not None and not partitions:
            return
        # The records go last: without its record, a damaged shard would be taken as written.
        for folders in (GROUPS, [RECORDS]):
            with self._explained():
                files = _by_partition(self._destination.sizes(folders))
                self._destination.remove(
                    key for key in files if partitions is None or files[key] in partitions
                )

    def commit(self, documents: dict[str, bytes]) -> None:
        """Write Zarr's metadata, the root's last: that is what makes the store open."""
        arrays = [(key, text) for key, text in documents.items() if key != COMMIT_KEY]
        with self._explained():
            replace_files(self._destination, arrays)
            replace_files(self._destination, [(COMMIT_KEY, documents[COMMIT_KEY])])
            self._destination.revoke()

    def reopen(self, job: Job, layout: Layout, partitions: Collection[int]) -> None:
        """Make a finished store unfinished, with these partitions still to do."""
        with self._explained():
            self._destination.admit()
            if self.result_of(job) is None:
                self._destination.withdraw()
                raise StoreError(f"{self.root}: it has been replaced meanwhile. Verify it again.")
            replace_files(self._destination, [(OWNER_KEY, msgspec.json.encode(job))])
            self._fix_layout(layout)
            self._uncommit()
        self.discard(partitions)

    def clear(self) -> None:
        """Remove the store. It stops opening before any data goes, and job.json goes last."""
        remover = StoreWriter(self.location, self._options)  # This run's tasks stay shut out.
        with self._explained():
            remover._uncommit()
            remover.discard(None)
            release(remover._destination)
            self._destination.withdraw()

    def _fix_layout(self, layout: Layout) -> None:
        """Record the layout, or raise if another release has cut this job differently."""
        cuts = {path: (a.dtype, a.chunk, a.chunks_per_shard) for path, a in layout.arrays.items()}
        ours = msgspec.json.encode(cuts | {"partition": layout.partition_size}, order="sorted")
        if self._destination.create([(LAYOUT_KEY, ours)]).get(LAYOUT_KEY, ours) != ours:
            raise StoreError(
                f"{self.root}: another release of mask-workflow began this store, in another "
                "layout. Finish it with that release, or pass --overwrite (overwrite=True)."
            )

    def _uncommit(self) -> None:
        self._destination.revoke()
        self._destination.admit()
        self._destination.remove([COMMIT_KEY])
        self._destination.remove(filter(_METADATA.fullmatch, self._destination.sizes(GROUPS)))

    def _explained(self) -> AbstractContextManager[None]:
        return writing_explained(self.root)


def _by_partition(keys: Iterable[str]) -> dict[str, int]:
    """The partition of each key that is a shard's or a record's."""
    return {key: int(m[1] or m[2]) for key in keys if (m := _OF_A_PARTITION.fullmatch(key))}
