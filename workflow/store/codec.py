"""The bytes of Zarr's sharding codec, with zstd and crc32c chunks and the index at the end.

zarr-python reads and writes the same bytes, but takes some twenty times as long for each mask.
"""

import threading
from collections.abc import Sequence

import google_crc32c
import numpy as np
import zstandard
from numpy.typing import NDArray

ZSTD_LEVEL = -1  # Level 1 takes half as long again, and saves a twentieth of the store.
ABSENT = 2**64 - 1
_CHECKSUM_BYTES = 4
_INTACT = 0x48674BC7  # the crc32c of any bytes that are followed by their own crc32c


class Damaged(Exception):
    """Stored bytes are not the ones that were written."""


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=ZSTD_LEVEL).compress
        self.reader = zstandard.ZstdDecompressor().stream_reader


_ZSTD = _Contexts()


def compress(chunks: list[NDArray]) -> list[bytes]:
    """A zstd frame of each C-contiguous array."""
    return [_ZSTD.compress(chunk.data.cast("B")) for chunk in chunks]


def _checksum(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(_CHECKSUM_BYTES, "little")


def is_intact(stored: bytes) -> bool:
    """Whether the bytes end in their own checksum."""
    return google_crc32c.value(stored) == _INTACT


def encode_shard(frames: Sequence[bytes], slots: NDArray[np.int64], slot_count: int) -> bytes:
    """frames: each chunk's zstd frame. slots: (len(frames),), their places in the index."""
    sizes = np.fromiter(map(len, frames), np.int64, len(frames)) + _CHECKSUM_BYTES
    index = np.full((slot_count, 2), ABSENT, "<u8")
    index[slots, 0] = np.cumsum(sizes) - sizes
    index[slots, 1] = sizes
    parts = [*frames, index.tobytes()]
    return b"".join([piece for part in parts for piece in (part, _checksum(part))])


def index_size(slot_count: int) -> int:
    return 16 * slot_count + _CHECKSUM_BYTES


def decode_index(stored: bytes) -> NDArray[np.uint64]:
    """Returns (slots, 2), each chunk's offset and size."""
    if not is_intact(stored):
        raise Damaged("its index fails its checksum")
    return np.frombuffer(stored[:-_CHECKSUM_BYTES], "<u8").reshape(-1, 2)


def is_whole_shard(stored: bytes, slot_count: int) -> bool:
    try:
        index = decode_index(stored[-index_size(slot_count) :])
    except (Damaged, ValueError):
        return False
    chunks = index[index[:, 0] != ABSENT].tolist()
    return all(is_intact(stored[offset : offset + size]) for offset, size in chunks)


def decode_chunk(stored: bytes, into: NDArray) -> None:
    """into: C-contiguous, of the chunk's size."""
    if not is_intact(stored):
        raise Damaged("a chunk fails its checksum")
    try:
        size = _ZSTD.reader(stored[:-_CHECKSUM_BYTES]).readinto(into)
    except zstandard.ZstdError:
        raise Damaged("a chunk is not a zstd frame") from None
    if size != into.nbytes:
        raise Damaged("a chunk is too short")
