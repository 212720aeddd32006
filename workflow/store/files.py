"""Read bytes from a local folder or through fsspec. Nothing is held open, so forking is safe."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Files(Protocol):
    def read(self, key: str) -> bytes: ...

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        """The bytes, and a stamp that changes if the file is replaced."""


def as_list(locations: Locations) -> list[str]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(each) for each in several]


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location)


def absolute(location: Location) -> str:
    """A location that means the same in another working directory."""
    return os.fspath(location) if is_url(location) else str(Path(location).expanduser().absolute())


def open_files(root: str, storage_options: dict[str, Any] | None = None) -> Files:
    return _RemoteFiles(root, storage_options or {}) if is_url(root) else _LocalFiles(root)


class _LocalFiles:
    """fsspec would double the time to read a mask."""

    def __init__(self, root: str) -> None:
        self._prefix = root + os.sep

    def read(self, key: str) -> bytes:
        return Path(self._prefix + key).read_bytes()

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        descriptor = os.open(self._prefix + key, _READ_BYTES)
        try:
            status = os.fstat(descriptor)
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size), (status.st_ino, status.st_mtime_ns)
        finally:
            os.close(descriptor)


class _RemoteFiles:
    def __init__(self, root: str, storage_options: dict[str, Any]) -> None:
        self._root = root.rstrip("/")
        self._options = storage_options

    def _cat(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        from fsspec.core import url_to_fs

        # fsspec keeps one connection for each process, so it is asked again every time.
        filesystem, root = url_to_fs(self._root, **self._options)
        return filesystem.cat_file(f"{root}/{key}", start=start, end=end)

    def read(self, key: str) -> bytes:
        return self._cat(key)

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        return self._cat(key, start, start + size), None
