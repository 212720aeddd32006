"""Read all of a partition's masks, with one request for each shard."""

from collections.abc import Hashable, Iterator

from numpy.typing import NDArray

from workflow.store import codec
from workflow.store.reader import OpenShard, StoreReader


class _WholeShards(StoreReader):
    def __init__(self, reader: StoreReader) -> None:
        super().__init__(reader.location, reader.storage_options, reader.manifest)
        self.held: dict[tuple[str, Hashable], tuple[bytes, Hashable]] = {}

    def _read_slot(self, shard: OpenShard, slot: int) -> tuple[bytes, Hashable]:
        offset, size = shard.index[slot].tolist()
        if offset == codec.ABSENT:
            return super()._read_slot(shard, slot)
        if (name := (shard.key, shard.stamp)) not in self.held:
            end = shard.index[shard.index[:, 0] != codec.ABSENT].sum(axis=1).max()
            self.held[name] = self._read_range(shard.key, shard.crc32c, 0, int(end))
        content, stamp = self.held[name]
        return content[offset : offset + size], stamp


def partition_sizes(reader: StoreReader, partition: int) -> list[tuple[int, int]]:
    """Each image's height and width."""
    count = reader.manifest.layout.images_in(partition)
    sides = (reader.rows(f"images/{side}", partition, 0, count) for side in ("height", "width"))
    return list(zip(*(side.tolist() for side in sides), strict=True))


def partition_masks(reader: StoreReader, path: str, partition: int) -> Iterator[NDArray]:
    """Each (height, width, 1), checked as `StoreReader.mask` checks it."""
    whole = _WholeShards(reader)
    try:
        for row, size in enumerate(partition_sizes(whole, partition)):
            yield whole.mask(path, partition, row, *size)
    finally:
        whole.held.clear()  # A reader is freed only by the cycle collector.
