"""What the rest of the package needs of a file system, and the files in one of its folders."""

from collections.abc import Hashable, Iterable
from typing import IO, Protocol

import numpy as np
from numpy.typing import NDArray

from workflow.io.cache import DiskCache
from workflow.io.local import LocalFileSystem
from workflow.io.locations import is_url
from workflow.io.storage_options import Options
from workflow.io.urls import without_credentials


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
    """The files below a folder, by their keys. cache: keeps whole files that come from a URL."""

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

    def open(self, key: str) -> IO[bytes]:
        return self.system.open(self.system.path(key))
