"""This machine's file system. fsspec would double the time to read a mask."""

import os
from collections.abc import Hashable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def _seek_and_read(descriptor: int, size: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)  # Windows has no pread.


def read_text(file: str | Traversable) -> str:
    """Read a small local file, or one of this package's, as UTF-8 with or without a BOM."""
    return (Path(file) if isinstance(file, str) else file).read_text(encoding="utf-8-sig")


def new_file(path: str) -> IO[bytes]:
    """Open a temporary file for writing."""
    return open(path, "xb")


class LocalFileSystem:
    """Nothing is held open, so forking is safe. See `FileSystem` for the methods."""

    server = url = ""

    def __init__(self, root: str) -> None:
        self.root = root.replace(os.sep, "/")

    def path(self, key: str) -> str:
        return f"{self.root}/{key}"

    def location(self, path: str) -> str:
        return path

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def read_array(self, path: str) -> NDArray[np.uint8]:
        # NumPy asks for huge pages, which makes this several times faster than bytes.
        with open(path, "rb") as file:
            content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
            content = content[: file.readinto(content.data)]
            rest = file.read()  # all of a pipe
        return np.append(content, np.frombuffer(rest, np.uint8)) if rest else content

    def read_range(self, path: str, start: int, size: int, stamped: bool) -> tuple[bytes, Hashable]:
        descriptor = os.open(path, _READ_BYTES)
        try:
            status = os.fstat(descriptor) if stamped else None
            return _read_at(descriptor, size, start), status and (status.st_ino, status.st_mtime_ns)
        finally:
            os.close(descriptor)

    def read_ranges(self, path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        descriptor = os.open(path, _READ_BYTES)
        try:
            parts = [_read_at(descriptor, size, start) for start, size in ranges]
            for index, (start, size) in enumerate(ranges):  # One call reads at most 2 GB.
                while (done := len(parts[index])) < size and (
                    more := _read_at(descriptor, size - done, start + done)
                ):
                    parts[index] += more
        finally:
            os.close(descriptor)
        return parts

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    stream = open

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def compressed_size(self, path: str) -> None:
        return None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def find(self, path: str) -> Iterator[tuple[str, int]]:
        waiting, seen = [path], set()
        for folder in waiting:
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            folders, start = [], folder.rstrip("/")
            with os.scandir(folder) as entries:
                for entry in entries:
                    try:
                        is_folder, size = entry.is_dir(), entry.stat().st_size
                    except OSError:  # A broken link is listed, and so is reported if it is read.
                        is_folder, size = False, 0
                    if not is_folder:
                        yield f"{start}/{entry.name}", size
                    elif not entry.name.startswith(".") and entry.name != "lost+found":
                        folders.append(f"{start}/{entry.name}")
            waiting += sorted(folders)

    def glob(self, pattern: str) -> Iterator[tuple[str, int]]:
        from fsspec import filesystem

        found = filesystem("file").glob(pattern, detail=True)
        return ((path, details["size"]) for path, details in found.items())


def stamp_of(path: str) -> tuple[int, int] | None:
    """A file's size and time of change, which differ between copies; None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
