"""One partition's columns and mask tiles to shard files."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow.store import codec
from workflow.store.layout import ArraySpec


def column_frames(spec: ArraySpec, rows: NDArray) -> list[bytes]:
    """A zstd frame of each chunk. rows: (R, *one row's shape), from a chunk's start on."""
    rows = np.ascontiguousarray(rows, np.dtype(spec.dtype).newbyteorder("<"))
    length = spec.rows_chunk[0]
    chunks = [rows[start : start + length] for start in range(0, len(rows), length)]
    if short := len(rows) % length:
        chunks[-1] = np.zeros(spec.rows_chunk, rows.dtype)
        chunks[-1][:short] = rows[-short:]
    return codec.compress(chunks)


def column_shards(
    spec: ArraySpec, partition: int, frames: list[bytes]
) -> Iterator[tuple[str, bytes]]:
    """Each shard's name and bytes. frames: of all of the partition's chunks."""
    for shard, start in enumerate(range(0, len(frames), spec.slots)):
        held = frames[start : start + spec.slots]
        name = spec.shard_name(partition, shard) if spec.is_table else spec.shard_name(partition)
        yield name, codec.encode_shard(held, np.arange(len(held)), spec.slots)


def tile_shards(
    spec: ArraySpec, partition: int, tiles: NDArray[np.int64], frames: list[bytes]
) -> Iterator[tuple[str, bytes]]:
    """Each shard's name and bytes.

    tiles: (T, 3), image within the partition, top row and left column.
    frames: each tile's zstd frame.
    """
    grid = spec.chunks_per_shard[:3]
    shards, places = np.divmod(tiles // spec.chunk[:3], grid)
    slots = np.ravel_multi_index(tuple(places.T), grid)
    keys = shards[:, 1] << 16 | shards[:, 2]
    order = np.argsort(keys, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        _, down, across = shards[members[0]].tolist()
        held = [frames[member] for member in members.tolist()]
        yield (
            spec.shard_name(partition, down, across),
            codec.encode_shard(held, slots[members], spec.slots),
        )
