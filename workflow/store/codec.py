"""The bytes of a shard: Zarr's sharding codec, with zstd and crc32c chunks and the index last.

zarr-python reads the same bytes, but takes some twenty times as long for each mask.

Zarr's checksums show that a chunk is whole, but not that it belongs where it is. So format 2 puts
two things before the index, in bytes that Zarr passes over: a checksum of the shard, and each
chunk's crc32c. The first covers the job, the shard's key, those crc32cs and the index.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
import zstandard
from numpy.typing import NDArray
from zlib_ng import zlib_ng

ZSTD_LEVEL = -1  # Level 1 takes twice as long, and saves a fortieth of the store.
ABSENT = 2**64 - 1
_CRC = 4  # bytes
_INTACT = 0x48674BC7  # the crc32c of any bytes that are followed by their own crc32c


class Damaged(Exception):
    """Stored bytes are not the ones that were written."""


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=ZSTD_LEVEL).compress
        self.reader = zstandard.ZstdDecompressor().stream_reader


_ZSTD = _Contexts()


class Footer(NamedTuple):
    """The end of a shard. ranges: its index, (slots, 2), each chunk's offset and size.

    checksum, crcs: the shard's, and four bytes for each slot. Format 1 has None for both.
    """

    ranges: NDArray[np.uint64]
    checksum: int | None
    crcs: bytes | None

    def check(self, slot: int, chunk: bytes) -> None:
        """Raise unless these are the bytes of the chunk in `slot`."""
        if google_crc32c.value(chunk) != _INTACT:
            raise Damaged("a chunk fails its checksum")
        if self.crcs and not self.crcs.startswith(chunk[-_CRC:], _CRC * slot):
            raise Damaged("a chunk is not the one that was written there")


def compress(chunks: list[NDArray]) -> list[bytes]:
    """A zstd frame of each C-contiguous array."""
    return [_ZSTD.compress(chunk.data.cast("B")) for chunk in chunks]


def encode_shard(
    frames: Sequence[bytes], slots: NDArray[np.int64], slot_count: int, place: str
) -> bytes:
    """frames: each chunk's zstd frame. slots: (len(frames),), their rows in the index.

    place: the job's id and the shard's key, from `place_of`.
    """
    sizes = np.fromiter(map(len, frames), np.int64, len(frames)) + _CRC
    index, table = np.full((slot_count, 2), ABSENT, "<u8"), np.zeros(slot_count, "<u4")
    index[slots, 0] = np.cumsum(sizes) - sizes
    index[slots, 1] = sizes
    table[slots] = crcs = np.fromiter(map(google_crc32c.value, frames), "<u4", len(frames))
    footer = b"".join([table.tobytes(), listed := index.tobytes(), _crc32c(listed)])
    pieces = [b""] * (2 * len(frames))
    pieces[::2], pieces[1::2] = frames, crcs.view("V4").tolist()
    return b"".join([*pieces, _checksum(footer, place).to_bytes(_CRC, "little"), footer])


def place_of(job_id: str, key: str, format_version: int) -> str | None:
    """What ties a shard to its job and its key; None in format 1, where nothing does."""
    return f"{job_id}/{key}" if format_version > 1 else None


def footer_size(slot_count: int, place: str | None) -> int:
    return 16 * slot_count + _CRC + (0 if place is None else _CRC * (slot_count + 1))


def decode_footer(stored: bytes, slot_count: int, place: str | None) -> Footer:
    if len(stored) != footer_size(slot_count, place):
        raise Damaged("its size is not the recorded one")
    start = len(stored) - footer_size(slot_count, None)
    index = np.frombuffer(stored, "<u8", 2 * slot_count, start).reshape(-1, 2)
    if place is None:
        if google_crc32c.value(stored) != _INTACT:
            raise Damaged("its index fails its checksum")
        return Footer(index, None, None)
    checksum = int.from_bytes(stored[:_CRC], "little")
    if checksum != _checksum(memoryview(stored)[_CRC:], place):
        raise Damaged("it fails its checksum, or belongs elsewhere")
    return Footer(index, checksum, stored[_CRC:start])


def shard_checksum(shard: bytes, slot_count: int, place: str | None) -> int:
    """What its record holds. It raises Damaged unless the footer is whole, and for this place."""
    return _recorded(shard, _footer_of(shard, slot_count, place))


def check_shard(shard: bytes, slot_count: int, place: str | None) -> int:
    """`shard_checksum`, once every chunk has been checked too."""
    footer = _footer_of(shard, slot_count, place)
    slots = np.flatnonzero(footer.ranges[:, 0] != ABSENT)
    chunks = footer.ranges[slots].tolist()
    if sum(size for _, size in chunks) != len(shard) - footer_size(slot_count, place):
        raise Damaged("its size is not the recorded one")
    for slot, (offset, size) in zip(slots.tolist(), chunks, strict=True):
        footer.check(slot, shard[offset : offset + size])
    return _recorded(shard, footer)


def decode_chunk(chunk: bytes, into: NDArray) -> None:
    """chunk: as `Footer.check` has passed it. into: C-contiguous, of the chunk's size."""
    try:
        size = _ZSTD.reader(chunk).readinto(into)  # It stops at the frame's end.
    except zstandard.ZstdError:
        raise Damaged("a chunk is not a zstd frame") from None
    if size != into.nbytes:
        raise Damaged("a chunk is too short")


def _footer_of(shard: bytes, slot_count: int, place: str | None) -> Footer:
    return decode_footer(shard[-footer_size(slot_count, place) :], slot_count, place)


def _recorded(shard: bytes, footer: Footer) -> int:
    return google_crc32c.value(shard) if footer.checksum is None else footer.checksum


def _crc32c(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(_CRC, "little")


def _checksum(footer: bytes | memoryview, place: str) -> int:
    """Not a crc32c, to which any part that ends in its own crc32c would add only its length."""
    return zlib_ng.crc32(footer, zlib_ng.crc32(place.encode()))
