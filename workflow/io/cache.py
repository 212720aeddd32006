"""Keep bytes that were fetched from elsewhere in a local folder of bounded size."""

import hashlib
import os
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workflow.errors import ConfigError, StoreError

DEFAULT_CACHE_SIZE = 20_000_000_000

_BLOCK = 4096  # the least that a file takes on a disk
_ENTRIES = f"[0-9a-f][0-9a-f]/{'[0-9a-f]' * 62}*"  # The folder may hold the user's files too.


class DiskCache:
    """Processes may share the folder. An entry that fails its checksum is fetched again.

    size: the most bytes to keep. Past it, the oldest quarter is removed.
    """

    def __init__(self, folder: str, size: float = DEFAULT_CACHE_SIZE) -> None:
        if not (isinstance(size, int | float) and size >= 0):
            raise ConfigError(f"cache_size cannot be {size!r}. Give a number of bytes.")
        self._folder, self._most_blocks = Path(folder), size / _BLOCK
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"{folder}: cannot be the cache: {error.strerror}. Choose another folder."
            ) from None

    def get(self, identity: str, fetch: Callable[[], bytes]) -> bytes:
        """fetch: raises unless what it got is worth keeping."""
        entry = self._entry(identity)
        with suppress(OSError):
            if (stored := entry.read_bytes()) == _with_checksum(stored[:-4]):
                return stored[:-4]
        content = fetch()
        staged = entry.with_name(entry.name + uuid.uuid4().hex)
        try:
            if self._reserve(_blocks(len(content) + 4)):
                entry.parent.mkdir(exist_ok=True)
                staged.write_bytes(_with_checksum(content))
                os.replace(staged, entry)
        except OSError:  # A full cache only costs time.
            with suppress(OSError):
                staged.unlink()
        return content

    def forget(self, identity: str) -> None:
        with suppress(OSError):
            self._entry(identity).unlink()

    def _entry(self, identity: str) -> Path:
        name = hashlib.sha256(identity.encode()).hexdigest()
        return self._folder / name[:2] / name[2:]

    def _reserve(self, blocks: int) -> bool:
        """Make room, if the entry can fit at all.

        The file `usage` has a byte for each block in use. Processes can append to it without a
        lock, and its length spares them a listing.
        """
        if blocks > self._most_blocks / 4:
            return False
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "mask-workflow-usage").open("ab", buffering=0) as usage:
            usage.write(bytes(blocks))
            # A new file says nothing of the entries that are there.
            if usage.tell() > self._most_blocks or usage.tell() == blocks:
                usage.truncate(1)  # so that the other writers do not evict as well
                usage.write(bytes(blocks + self._evict()))
        return True

    def _evict(self) -> int:
        """Remove the oldest entries, and return the blocks that stay."""
        entries, kept = [], 0
        for entry in self._folder.glob(_ENTRIES):
            with suppress(OSError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, _blocks(status.st_size), str(entry)))
        for _, blocks, path in sorted(entries, reverse=True):
            if kept + blocks < 0.75 * self._most_blocks:
                kept += blocks
            else:
                Path(path).unlink(missing_ok=True)
        return kept


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _with_checksum(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4)
