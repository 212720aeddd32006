"""Hash and scan a large file a block at a time, so that workers can share the work."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow.annotations.columns import Columns
from workflow.formats.long_lists import ScannedJson, scan_block
from workflow.io.files import InputFile, has_changed

_GZIP_RATIO = 8  # about how much annotations shrink


@dataclass(frozen=True)
class Cutting:
    """The sizes by which input is shared out, in bytes. The first two decide a file's digest.

    block: is hashed by itself. large: a file over this is cut into blocks.
    task: what one task takes, as a range of a large file or as a group of small ones.
    """

    block: int = 1 << 20
    large: int = 16 << 20
    task: int = 16 << 20
    files_a_task: int = 1000

    @property
    def smallest_large(self) -> int:
        """No file of this size or less is large."""
        return self.large // _GZIP_RATIO

    def is_large(self, file: InputFile, size: int) -> bool:
        """size: as it is stored."""
        return size * (_GZIP_RATIO if file.is_gzip else 1) > self.large

    def range_bytes(self, size: int) -> int:
        """What a task takes of so much input. Fewer tasks spare the scheduler, and spill files."""
        return min(max(size // 64, self.task), 8 * self.task)

    def digest(self, file: InputFile, content: NDArray[np.uint8]) -> str:
        """Identify a file with this content: by its SHA-256, or that of its blocks' SHA-256s."""
        if not self.is_large(file, len(content)):
            return hashlib.sha256(content.data).hexdigest()
        text = file.unpacked(content).data
        blocks = (text[start : start + self.block] for start in range(0, len(text), self.block))
        return hashlib.sha256(b"".join(hashlib.sha256(b).digest() for b in blocks)).hexdigest()


@dataclass(frozen=True)
class LargeFile:
    """A file of B blocks. text: itself, or its plain copy. crcs: (B,), which show later changes."""

    file: InputFile
    text: InputFile
    block_bytes: int
    digest: str
    crcs: NDArray[np.uint32]

    @classmethod
    def of(cls, file: InputFile, text: InputFile, block_bytes: int, blocks: Columns) -> Self:
        """blocks: all that `scan_blocks` found."""
        digest = hashlib.sha256(blocks["hashes"].tobytes()).hexdigest()
        return cls(file, text, block_bytes, digest, blocks["crcs"])

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        size, first = self.block_bytes, start // self.block_bytes
        crcs = self.crcs[first : -(-stop // size)].tolist()
        text = np.empty(min(len(crcs) * size, self.text.size - first * size), np.uint8)
        for at, block in zip(
            range(0, len(text), size), _blocks(self.text, first, len(crcs), size), strict=True
        ):
            if zlib_ng.crc32(block) != crcs[at // size]:
                raise has_changed(self.file.name)
            text.data[at : at + size] = block
        return text[start - first * size : stop - first * size]

    def as_json(self, scans: NDArray[np.int64] | None = None) -> ScannedJson:
        """scans: from `scan_blocks`. Only finding the long list needs them."""
        scans = np.zeros((0, 2, 6), np.int64) if scans is None else scans
        return ScannedJson(self.file, self.read, self.text.size, self.block_bytes, scans)


def scan_blocks(text: InputFile, first: int, count: int, size: int) -> Columns:
    """Hash and scan `count` blocks of `size` bytes, from the `first` on."""
    hashes, crcs, scans = [], [], []
    is_escaped = _is_escaped(text, first * size)
    for block in _blocks(text, first, count, size):
        hashes.append(hashlib.sha256(block).digest())
        crcs.append(zlib_ng.crc32(block))
        scans.append(scan_block(np.frombuffer(block, np.uint8), is_escaped))
        backslashes = len(block) - len(bytes(block).rstrip(b"\\")) if block[-1] == ord("\\") else 0
        is_escaped = bool((backslashes + (is_escaped and backslashes == len(block))) % 2)
    return {
        "hashes": np.array(hashes, "V32"),
        "crcs": np.array(crcs, np.uint32),
        "scans": np.array(scans, np.int64),
    }


def _blocks(text: InputFile, first: int, count: int, size: int) -> Iterator[memoryview]:
    """A local file is read a block at a time, which stays in the processor's cache."""
    step, stop = size * (1 if text.is_local else 16), min((first + count) * size, text.size)
    for start in range(first * size, stop, step):
        content = memoryview(text.read_range(start, due := min(step, stop - start)))
        if len(content) != due:
            raise has_changed(text.name)
        yield from (content[at : at + size] for at in range(0, due, size))


def _is_escaped(text: InputFile, place: int) -> bool:
    """Whether an odd number of backslashes come right before `place`."""
    count, size = 0, 16
    while count < place:
        size = min(4 * size, place - count)
        rest = text.read_range(place - count - size, size).rstrip(b"\\")
        count += size - len(rest)
        if rest:
            break
    return count % 2 == 1
