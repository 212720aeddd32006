"""Read bytes from a local folder or through fsspec. Nothing is held open, so forking is safe."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

from workflow.io.cache import DiskCache

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

REQUESTS_AT_ONCE = 64
MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Files(Protocol):
    def read(self, key: str) -> bytes: ...

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        """The bytes, and a stamp that changes if the file is replaced."""

    def open(self, key: str) -> IO[bytes]:
        """To read parts of it. Only those are fetched."""


def as_list(locations: Locations) -> list[str]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(each) for each in several]


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location)


def absolute(location: Location) -> str:
    """A location that means the same in another working directory."""
    text = os.fspath(location).removeprefix("file://")
    return text if is_url(text) else str(Path(text).expanduser().absolute())


def options_shared_with(
    store: str, storage_options: dict[str, Any] | None, location: str
) -> dict[str, Any] | None:
    """The store's options serve another location too, unless the store is another kind of URL."""
    is_alike = not is_url(store) or store.partition("://")[0] == location.partition("://")[0]
    return storage_options if is_alike else None


@contextmanager
def mapping(is_remote: bool) -> Iterator[Mapper]:
    """A `map` that waits for a server's answers together. Threads would slow local reads down."""
    if not is_remote:
        yield map
        return
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        yield pool.map
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def open_files(
    root: str, storage_options: dict[str, Any] | None = None, cache: str | None = None
) -> Files:
    """cache: a local folder that keeps the whole files that are read from a URL."""
    if not is_url(root):
        return _LocalFiles(root)
    from workflow.io.remote import RemoteFiles

    return RemoteFiles(root, storage_options or {}, DiskCache(cache) if cache else None)


class _LocalFiles:
    """fsspec would double the time to read a mask."""

    def __init__(self, root: str) -> None:
        self._prefix = root + os.sep

    def read(self, key: str) -> bytes:
        with open(self._prefix + key, "rb", buffering=0) as file:
            return file.readall()

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        descriptor = os.open(self._prefix + key, _READ_BYTES)
        try:
            status = os.fstat(descriptor)
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size), (status.st_ino, status.st_mtime_ns)
        finally:
            os.close(descriptor)

    def open(self, key: str) -> IO[bytes]:
        return Path(self._prefix + key).open("rb")
