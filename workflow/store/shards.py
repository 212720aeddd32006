"""One partition's columns and mask tiles to the chunks of each shard."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.store import codec
from workflow.store.layout import ArraySpec


class Chunks(NamedTuple):
    """What goes into the shard `name`: zstd frames, and their slots (len(frames),)."""

    name: str
    frames: list[bytes]
    slots: NDArray[np.int64]


def column_frames(spec: ArraySpec, rows: NDArray) -> list[bytes]:
    """A zstd frame of each chunk. rows: (R, *one row's shape), from a chunk's start on."""
    rows = np.ascontiguousarray(rows, np.dtype(spec.dtype).newbyteorder("<"))
    length = spec.rows_chunk[0]
    chunks = [rows[start : start + length] for start in range(0, len(rows), length)]
    if short := len(rows) % length:
        chunks[-1] = np.zeros(spec.rows_chunk, rows.dtype)
        chunks[-1][:short] = rows[-short:]
    return codec.compress(chunks)


def column_shards(spec: ArraySpec, partition: int, frames: list[bytes]) -> Iterator[Chunks]:
    """frames: of all of the partition's chunks."""
    for shard, start in enumerate(range(0, len(frames), spec.slots)):
        held = frames[start : start + spec.slots]
        name = spec.shard_name(partition, shard) if spec.is_table else spec.shard_name(partition)
        yield Chunks(name, held, np.arange(len(held)))


def tile_shards(
    spec: ArraySpec, partition: int, tiles: NDArray[np.int64], frames: list[bytes]
) -> Iterator[Chunks]:
    """Group a partition's mask tiles by shard.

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
        yield Chunks(spec.shard_name(partition, down, across), held, slots[members])
