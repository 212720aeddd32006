"""Check every file of a store against its partition's record, and drop what is damaged."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import msgspec

from workflow.errors import StoreError
from workflow.ids import Id
from workflow.io.filesystems import Files
from workflow.io.local import MISSING
from workflow.io.locations import Location, absolute
from workflow.io.urls import shown
from workflow.store import codec
from workflow.store.layout import INSTANCE, SEMANTIC
from workflow.store.manifest import OWNER_KEY, UNDECODABLE, Job, Manifest, Record, Shard, record_key
from workflow.store.metadata import metadata_documents
from workflow.store.reader import StoreReader
from workflow.store.saved_views import find_stores
from workflow.store.shard_reader import Held, unreadable
from workflow.store.writer import StoreWriter
from workflow.tasks.progress import Progress
from workflow.wording import counted, some_of

_READERS = 8
_MOST_TRACED = 256  # damaged images. With more, the whole partition is named.
_REPORTED_BYTES = 200_000_000


@dataclass(frozen=True)
class Damage:
    """The damage to one partition, or to the arrays' metadata if `partition` is None.

    files: what is wrong with each, by its key.
    images: the positions of those affected. image_ids: their ids, unless those are lost too.
    store: the one that they are in, if a view was verified.
    """

    partition: int | None
    files: dict[str, str]
    images: list[int]
    image_ids: list[Id]
    store: str = ""

    def __str__(self) -> str:
        files = some_of([f"{key} {cause}" for key, cause in self.files.items()])
        files = f"{self.store}: {files}" if self.store else files
        if not self.images:
            return files
        names = f"ids {some_of(list(map(repr, self.image_ids)))}"
        names = names if self.image_ids else f"positions {self.images[0]} to {self.images[-1]}"
        return f"{files}: {counted(len(self.images), 'image')}, {names}"


def verify(
    store: Location,
    *,
    repair: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: bool = True,
) -> list[Damage]:
    """Read all of a finished store, or of a saved view's. Returns the damage, or an empty list.

    repair: if it is damaged, mark it unfinished and drop the damaged partitions, for `run` to redo.
    progress: report on stderr, if the store is large.
    """
    stores, rows, _ = find_stores(absolute(store), storage_options)
    return [
        damage if rows is None else replace(damage, store=shown(found.location))
        for found in {each.location: each for each in stores}.values()
        for damage in _verify_store(*found, repair, progress)
    ]


def _verify_store(
    root: str,
    storage_options: dict[str, Any] | None,
    manifest: Manifest,
    repair: bool,
    progress: bool,
) -> list[Damage]:
    files, reader = Files(root, storage_options), StoreReader(root, storage_options, manifest)
    partitions = range(manifest.layout.partitions)
    reporter, damage = Progress(progress and manifest.size > _REPORTED_BYTES), []
    try:
        with (
            ThreadPoolExecutor(_READERS) as readers,
            reporter.stage("Verifying", manifest.layout.images) as advance,
        ):
            found = readers.map(lambda index: _check_partition(files, manifest, index), partitions)
            for index, damaged in enumerate(found):
                damage += [_describe(reader, index, damaged)] if damaged else []
                advance(manifest.layout.images_in(index))
        if lost := _check_metadata(files, manifest):
            damage.append(Damage(None, lost, [], []))
    except OSError as error:  # That is not known to be damage, so nothing is dropped for it.
        raise unreadable(reader.root, error) from None
    if repair and damage:
        dropped = [each.partition for each in damage if each.partition is not None]
        StoreWriter(root, storage_options).reopen(manifest.job, manifest.layout, dropped)
    return damage


def intact_message(store: str) -> str:
    """Word the result for a store in which `verify` found no damage."""
    if all(each.manifest.format_version > 1 for each in find_stores(absolute(store))[0]):
        return f"{shown(store)} is whole."
    return (
        f"{shown(store)} is whole, as far as its format can show. In format 1, a shard or a chunk "
        "that was swapped for another of the same size cannot be detected. `run --overwrite` "
        "rebuilds the store in format 2, where it can."
    )


def _check_partition(files: Files, manifest: Manifest, partition: int) -> dict[str, str]:
    """Returns what is wrong with each of a partition's damaged files, by key."""
    key = record_key(partition)
    try:
        record = msgspec.json.decode(files.read(key), type=Record)
    except (*UNDECODABLE, *MISSING):
        return {key: "is missing or unreadable"}
    if record.job_id != manifest.job.id:
        return {key: "is another job's"}
    if f"images/height/c.{partition}" not in record.shards:
        return {key: "is another partition's"}
    damaged = {}
    for key, recorded in record.shards.items():
        try:
            shard, slots = files.read(key), manifest.layout.arrays[key.rpartition("/")[0]].slots
            place = codec.place_of(record.job_id, key, manifest.format_version)
            if Shard(len(shard), codec.check_shard(shard, slots, place)) != recorded:
                raise codec.Damaged
        except (codec.Damaged, KeyError):
            damaged[key] = "is not what was written"
        except MISSING:
            damaged[key] = "is missing"
    return damaged


def _check_metadata(files: Files, manifest: Manifest) -> dict[str, str]:
    damaged = {}
    for key, expected in metadata_documents(manifest).items():
        damaged[key] = "is missing or altered"
        with suppress(*UNDECODABLE, LookupError, TypeError, *MISSING):
            if _decoding_fields(files.read(key)) == _decoding_fields(expected):
                del damaged[key]
    damaged[OWNER_KEY] = "is missing or altered"
    with suppress(*UNDECODABLE, *MISSING):
        if msgspec.json.decode(files.read(OWNER_KEY), type=Job).id == manifest.job.id:
            del damaged[OWNER_KEY]
    return damaged


def _decoding_fields(document: bytes) -> list[Any]:
    """Pick the fields of a zarr.json that decide decoding. The rest vary between Zarr releases."""
    node = msgspec.json.decode(document)
    if node["node_type"] == "group":
        return []
    keys = ("shape", "data_type", "fill_value", "chunk_grid", "chunk_key_encoding")
    sharding = node["codecs"][0].get("configuration", {})
    codecs = [each["name"] for each in (*node["codecs"], *sharding.get("codecs", ()))]
    return [*(node[key] for key in keys), codecs, sharding.get("chunk_shape")]


def _describe(reader: StoreReader, partition: int, damaged: dict[str, str]) -> Damage:
    layout = reader.manifest.layout
    first = partition * layout.partition_size
    images = list(range(first, first + layout.images_in(partition)))
    if all(key.startswith((SEMANTIC, INSTANCE)) for key in damaged):
        rows = list(islice(_unreadable_rows(reader, partition), _MOST_TRACED + 1))
        images = [first + row for row in rows] if 0 < len(rows) <= _MOST_TRACED else images
    try:
        ids = reader.text("images/id", partition)
    except StoreError:
        return Damage(partition, damaged, images, [])
    return Damage(partition, damaged, images, [ids[index - first] for index in images])


def _unreadable_rows(reader: StoreReader, partition: int) -> Iterator[int]:
    """The partition's images whose merged masks raise. Each shard is fetched once."""
    held: Held = {}
    for row in range(reader.manifest.layout.images_in(partition)):
        try:
            size = [reader.item(f"images/{side}", partition, row) for side in ("height", "width")]
            for path in {SEMANTIC, INSTANCE} & set(reader.arrays):
                reader.mask(path, partition, row, size[0], size[1], held)
        except StoreError:
            yield row
