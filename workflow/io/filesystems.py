"""What the rest of the package needs of a file system, and the files in one of its folders."""

from collections.abc import Hashable, Iterable
from typing import IO, Protocol

import numpy as np
from numpy.typing import NDArray

from workflow.io.cache import DiskCache
from workflow.io.local import LocalFileSystem
from workflow.io.locations import is_url
from workflow.io.storage_options import Options
from workflow.io.threads import mapping
from workflow.io.urls import without_credentials

_BLOCK = 2**18  # bytes


class FileSystem(Protocol):
    """It can be pickled, forked and shared between threads. Failures are OSErrors.

    server: equal where equal paths name the same file. root: the path of the location it is for.
    url: that location, if fsspec opens it; else empty.
    """

    server: str
    url: str

    @property
    def root(self) -> str: ...

    def path(self, key: str) -> str:
        """Of a file below `root`."""

    def location(self, path: str) -> str:
        """The path or URL by which a user would name it."""

    def read(self, path: str) -> bytes: ...

    def read_array(self, path: str) -> NDArray[np.uint8]:
        """The same bytes as a writable array."""

    def read_range(self, path: str, start: int, size: int, stamped: bool) -> tuple[bytes, Hashable]:
        """The bytes and, if asked for, a stamp that changes when a local file is replaced."""

    def read_ranges(self, path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        """The bytes of each start and size; fewer where the file ends."""

    def open(self, path: str) -> IO[bytes]:
        """To read parts of it. Only those are fetched."""

    def stream(self, path: str) -> IO[bytes]:
        """To read it from start to end."""

    def size(self, path: str) -> int:
        """0 if the server does not tell."""

    def compressed_size(self, path: str) -> int | None:
        """Of a zip's member; None for any other file."""

    def is_folder(self, path: str) -> bool: ...

    def find(self, path: str) -> Iterable[tuple[str, int]]:
        """The path and size of each file at any depth. Hidden folders may be passed over."""

    def glob(self, pattern: str) -> Iterable[tuple[str, int]]:
        """The path and size of each file or folder that matches."""


def file_system(location: str, options: Options | None = None) -> FileSystem:
    """location: an absolute path or a URL."""
    if not is_url(location):
        return LocalFileSystem(location)
    from workflow.io.remote import RemoteFileSystem

    return RemoteFileSystem(location, options)


class Files:
    """The files below a folder, by their keys. cache: keeps what comes from a URL."""

    def __init__(
        self, root: str, options: Options | None = None, cache: DiskCache | None = None
    ) -> None:
        self.system, self._cache = file_system(root, options), cache if is_url(root) else None
        self._identity = without_credentials(root)

    def read(self, key: str) -> bytes:
        path = self.system.path
        if self._cache:
            return self._cache.get(f"{self._identity}/{key}", lambda: self.system.read(path(key)))
        return self.system.read(path(key))

    def forget(self, key: str) -> None:
        """Drop a file that proved bad from the cache."""
        if self._cache:
            self._cache.forget(f"{self._identity}/{key}")

    def read_range(self, key: str, start: int, size: int, stamped: bool) -> tuple[bytes, Hashable]:
        return self.system.read_range(self.system.path(key), start, size, stamped)

    def read_ranges(self, key: str, ranges: list[tuple[int, int]], file_bytes: int) -> list[bytes]:
        """The bytes of each start and size. A cache keeps the blocks that they are in.

        file_bytes: the file's size, so that the blocks of one that was replaced are not used.
        """

        def fetch(ranges: list[tuple[int, int]]) -> list[bytes]:
            parts = self.system.read_ranges(self.system.path(key), ranges)
            for (start, size), part in zip(ranges, parts, strict=True):
                if len(part) < min(size, file_bytes - start):
                    raise OSError("fewer bytes came than were asked for, or the file has shrunk")
            return parts

        if (cache := self._cache) is None:
            return fetch(ranges)

        def block(start: int) -> bytes:
            identity = f"{self._identity}/{key}/{file_bytes}/{start}"
            return cache.get(identity, lambda: fetch([(start, _BLOCK)])[0])

        def starts(start: int, size: int) -> range:
            return range(start - start % _BLOCK, min(start + size, file_bytes), _BLOCK)

        needed = list({first for each in ranges if each[1] for first in starts(*each)})
        with mapping(len(needed) > 1) as each:
            blocks = dict(zip(needed, each(block, needed), strict=True))
        return [
            b"".join(
                blocks[first][max(start - first, 0) : start + size - first]
                for first in starts(start, size) if size
            )
            for start, size in ranges
        ]  # fmt: skip

    def open(self, key: str) -> IO[bytes]:
        return self.system.open(self.system.path(key))
