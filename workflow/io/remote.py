"""Any file system that fsspec opens, from any thread or process, with retries."""

import errno
import io
import os
import uuid
import zipfile
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import IO, Any, TypeVar
from urllib.parse import quote

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem
from fsspec.utils import tokenize
from numpy.typing import NDArray

from workflow.io.compression import is_too_expanded, read_member, require_usual_expansion
from workflow.io.connections import WEB_PROTOCOLS, Connection, may_pass, process_lock, real_cause
from workflow.io.fetched_file import FetchedFile
from workflow.io.local import MISSING
from workflow.io.retries import retried
from workflow.io.storage_options import BUCKET_PROTOCOLS, Options, by_protocol, protocols_of
from workflow.io.threads import mapping
from workflow.io.urls import scrubbed

Result = TypeVar("Result")

_STREAMED_BYTES = 8 << 20  # in one request
_BRIDGED_BYTES = 1024  # between two ranges, such as the marks around a COG's tiles
_ANSWERS = (*MISSING, FileExistsError)

# For each server and its options, by process: a parent's sockets are of no use after a fork.
_CONNECTIONS: dict[str, dict[int, Connection]] = {}


@lru_cache(4)
def _archive_connections(identity: str) -> dict[int, Connection]:
    """Kept between a worker's tasks, each of which would otherwise list the archive again."""
    return {}


class RemoteFileSystem:
    """Every failure is an OSError whose text holds no credentials. See `FileSystem`."""

    def __init__(self, url: str, options: Options | None, identity: str = "") -> None:
        """identity: of the object that this is a pickled copy of."""
        self.url, self._options = url, by_protocol(url, options)
        self.protocol = protocols_of(url)[0]
        self.is_web = protocols_of(url)[-1] in WEB_PROTOCOLS and url.count("://") == 1
        self._root: str | None = None
        self._connections: dict[int, Connection] = {}
        self._identity = identity or uuid.uuid4().hex
        if "::" in url:  # An archive may be replaced, so only this object's copies share its index.
            self.server = url.partition("::")[2]
            self._connections = _archive_connections(identity) if identity else {}
        else:
            self.server = "/".join(url.split("/")[:3])
            self._connections = _CONNECTIONS.setdefault(tokenize(self.server, self._options), {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self._options, self._identity)

    @property
    def root(self) -> str:
        if self._root is None:
            self._root = self.call(self._find_root).rstrip("/")
        return self._root

    def path(self, key: str) -> str:
        if not self.is_web:
            return f"{self.root}/{key}"
        folder, mark, query = self.root.partition("?")
        return f"{folder.rstrip('/')}/{quote(key)}{mark}{query}"

    def location(self, path: str) -> str:
        start, mark, archive = self.url.partition("::")
        if mark:
            return f"{self.protocol}://{path}::{archive}"
        return path if self.is_web else start.rstrip("/").removesuffix(self.root) + path

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Threads that want the same bytes at once, as of a table, share one request."""

        def get(filesystem: AbstractFileSystem) -> bytes:
            requests, ours = self._connection().requests, Future[bytes]()
            request = requests.setdefault((path, start, end), ours)
            if request is ours:
                try:
                    ours.set_result(_read(filesystem, path, start, end))
                except BaseException as error:
                    ours.set_exception(error)
                finally:
                    del requests[path, start, end]
            return request.result()

        return self.call(get)

    def read_array(self, path: str) -> NDArray[np.uint8]:
        return np.frombuffer(self.read(path), np.uint8).copy()

    def read_range(self, path: str, start: int, size: int, stamped: bool) -> tuple[bytes, Hashable]:
        content = self.read(path, start, start + size)
        if len(content) > size:
            raise OSError(errno.ENOTSUP, "the server does not serve byte ranges")
        return content, None

    def read_ranges(self, path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Neighbours share a request, and the requests are made at once."""
        requests: list[list[int]] = []
        for start, size in sorted(each for each in ranges if each[1]):
            if requests and start <= requests[-1][1] + _BRIDGED_BYTES:
                requests[-1][1] = max(requests[-1][1], start + size)
            else:
                requests.append([start, start + size])
        with mapping(len(requests) > 1) as each:
            parts = list(each(lambda r: self.read_range(path, r[0], r[1] - r[0], False), requests))
        starts = [start for start, _ in requests]

        def cut(start: int, size: int) -> bytes:
            number = bisect_right(starts, start) - 1
            return parts[number][0][start - starts[number] : start - starts[number] + size]

        return [cut(start, size) if size else b"" for start, size in ranges]

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(FetchedFile(partial(self.read, path), partial(self.size, path)))

    def stream(self, path: str) -> IO[bytes]:
        if "::" in self.url:
            return self.call(partial(_open_member, path))
        size = self.size(path)

        def fetch(start: int | None = None, end: int | None = None) -> bytes:
            return b"" if size and start and start >= size else self.read(path, start, end)

        return io.BufferedReader(FetchedFile(fetch, lambda: size, _STREAMED_BYTES))

    def size(self, path: str) -> int:
        return self.call(lambda filesystem: filesystem.size(path)) or 0

    def compressed_size(self, path: str) -> int | None:
        if self.protocol != "zip":
            return None
        return self.call(lambda filesystem: filesystem.info(path)["compress_size"])

    def is_folder(self, path: str) -> bool:
        return not path or self.call(lambda filesystem: filesystem.isdir(path))

    def find(self, path: str) -> Iterator[tuple[str, int]]:
        def listing(filesystem: AbstractFileSystem) -> dict[str, dict]:
            is_bucket = self.protocol in BUCKET_PROTOCOLS
            if is_bucket or isinstance(filesystem, AbstractArchiveFileSystem):
                return filesystem.find(path, detail=True)
            # Here `find` would pass over any folder that it fails to list.
            found, folders = {}, [path]
            for folder in folders:
                for entry in filesystem.ls(folder, detail=True):
                    if entry["type"] != "directory":
                        found[entry["name"]] = entry
                    elif entry["name"].rstrip("/").startswith(f"{folder.rstrip('/')}/"):
                        folders.append(entry["name"])
            return found

        return _sizes(self.call(listing))

    def glob(self, pattern: str) -> Iterator[tuple[str, int]]:
        return _sizes(self.call(lambda filesystem: filesystem.glob(pattern, detail=True)))

    def call(self, operation: Callable[[AbstractFileSystem], Result]) -> Result:
        """Run an operation on fsspec's object, again and again while its error may pass."""
        try:
            return retried(partial(self._attempt, operation), may_pass)
        except Exception as raised:  # Each file system has its own types.
            error = real_cause(raised)
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            if isinstance(error, TimeoutError):
                text = "the server has stopped answering"
            elif isinstance(error, ImportError) and "s3" in self._options:
                text = 'S3 needs `pip install ".[s3]"` in the project\'s folder'
            kind = next((kind for kind in _ANSWERS if isinstance(error, kind)), OSError)
            number = errno.EFBIG if getattr(error, "errno", None) == errno.EFBIG else errno.EIO
            text = scrubbed(text, self.url, self._options)
        raise kind(number, text)  # Out here, it does not carry the library's error along.

    def _attempt(self, operation: Callable[[AbstractFileSystem], Result]) -> Result:
        if (connection := self._connection()).is_concurrent:
            return operation(connection.filesystem)
        with process_lock():
            try:
                return operation(self._connection().filesystem)
            except BaseException as error:
                # Its one socket may be closed, or left in the middle of an answer.
                if not isinstance(error, Exception) or may_pass(error):
                    self._connections.pop(os.getpid(), None)
                raise

    def _connection(self) -> Connection:
        if connection := self._connections.get(process := os.getpid()):
            return connection
        with process_lock():
            if process not in self._connections:
                self._connections[process] = Connection.to(self.url, self._options)
            return self._connections[process]

    def _find_root(self, filesystem: AbstractFileSystem) -> str:
        first = self._connection()
        return first.root if first.url == self.url else filesystem._strip_protocol(self.url)


def _read(filesystem: AbstractFileSystem, path: str, start: int | None, end: int | None) -> bytes:
    inner = filesystem.fs if isinstance(filesystem, CachingFileSystem) else filesystem
    if isinstance(inner, TarFileSystem):
        path = f"./{path.lstrip('/')}" if f"./{path.lstrip('/')}" in inner.index else path
        if is_too_expanded(0, size := inner.index.get(path, [{"size": 0}])[0]["size"]):
            require_usual_expansion(inner.of.fs.size(inner.of.path), size)
    elif inner is not filesystem and isinstance(inner, ZipFileSystem) and inner.isfile(path):
        require_usual_expansion(inner.info(path)["compress_size"], inner.size(path))
    if type(filesystem) is not ZipFileSystem:
        return filesystem.cat_file(path, start=start, end=end)
    try:
        member = filesystem.zip.getinfo(filesystem._strip_protocol(path))
    except KeyError:
        raise FileNotFoundError(path) from None
    if start is not None and member.compress_size == member.file_size and not member.compress_type:
        return filesystem.cat_file(path, start=start, end=end)
    return read_member(filesystem.zip, member)[start:end]


def _open_member(path: str, filesystem: AbstractFileSystem) -> IO[bytes]:
    """Only a zip's usual methods can be unpacked a little at a time."""
    if type(filesystem) is ZipFileSystem and filesystem.isfile(path):
        member = filesystem.zip.getinfo(filesystem._strip_protocol(path))
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            require_usual_expansion(member.compress_size, member.file_size)
            return filesystem.zip.open(member)
    return io.BytesIO(_read(filesystem, path, None, None))


def _sizes(listing: dict[str, dict]) -> Iterator[tuple[str, int]]:
    return ((path, details.get("size") or 0) for path, details in listing.items())
