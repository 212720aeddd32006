"""Reach a folder through fsspec, from any thread or process, with retries."""

import errno
import io
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import quote

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.utils import tokenize

from workflow.io.cache import DiskCache
from workflow.io.fetched_file import FetchedFile
from workflow.io.files import MISSING, REQUESTS_AT_ONCE
from workflow.io.retries import retried
from workflow.io.urls import scrubbed, without_credentials

Result = TypeVar("Result")

_ANSWERS = (*MISSING, FileExistsError)
_LASTING = (*_ANSWERS, PermissionError, ImportError, NotImplementedError, TypeError, ValueError)


@dataclass(frozen=True)
class _Connection:
    filesystem: AbstractFileSystem
    root: str
    requests: dict[Hashable, Future[bytes]] = field(default_factory=dict)


# By process too: a parent's sockets and event loop are of no use after a fork.
_OPEN: dict[tuple[int, str], _Connection] = {}


class RemoteFiles:
    """Every failure is an OSError whose text holds no credentials."""

    def __init__(self, url: str, options: dict[str, Any], cache: DiskCache | None = None) -> None:
        self._url, self._options, self._cache = url, options, cache
        self._identity = tokenize(url, options)
        self.is_web = url.startswith(("http://", "https://"))

    def read(self, key: str) -> bytes:
        if self._cache:
            identity = f"{without_credentials(self._url)}/{key}"
            return self._cache.get(identity, lambda: self._fetch(key))
        return self._fetch(key)

    def read_range(self, key: str, start: int, size: int) -> tuple[bytes, Hashable]:
        content = self._fetch(key, start, start + size)
        if len(content) > size:
            raise OSError(errno.ENOTSUP, "the server does not serve byte ranges")
        return content, None

    def open(self, key: str) -> IO[bytes]:
        def measure() -> int | None:
            return self.call(lambda filesystem, root: filesystem.size(self._path(root, key)))

        return io.BufferedReader(FetchedFile(partial(self._fetch, key), measure))

    def call(self, operation: Callable[[AbstractFileSystem, str], Result]) -> Result:
        """operation: takes the file system, and the folder's path in it."""

        def attempt() -> Result:
            connection = self._connection()
            return operation(connection.filesystem, connection.root)

        try:
            return retried(attempt, _may_pass)
        except Exception as error:  # Each file system has its own types.
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            if isinstance(error, ImportError) and self._url.startswith("s3"):
                text = "S3 needs `pip install mask-workflow[s3]`"
            kind = next((kind for kind in _ANSWERS if isinstance(error, kind)), OSError)
            text = scrubbed(text, self._url, self._options)
        raise kind(errno.EIO, text)  # Out here, it does not carry the library's error along.

    def _fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """Threads that want the same bytes at once, as of a table, share one request."""

        def get(filesystem: AbstractFileSystem, root: str) -> bytes:
            requests, ours = self._connection().requests, Future[bytes]()
            request = requests.setdefault((key, start, end), ours)
            if request is ours:
                try:
                    path = self._path(root, key)
                    ours.set_result(filesystem.cat_file(path, start=start, end=end))
                except BaseException as error:
                    ours.set_exception(error)
                finally:
                    del requests[key, start, end]
            return request.result()

        return self.call(get)

    def _path(self, root: str, key: str) -> str:
        if not self.is_web:
            return f"{root}/{key}"
        folder, mark, query = root.partition("?")
        return f"{folder.rstrip('/')}/{quote(key)}{mark}{query}"

    def _connection(self) -> _Connection:
        key = os.getpid(), self._identity
        return _OPEN.get(key) or _OPEN.setdefault(key, self._connect())

    def _connect(self) -> _Connection:
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        filesystem, root = url_to_fs(self._url, **fresh | self._options)
        if "s3" in filesystem.protocol:
            # s3fs would keep ten connections, and ask for each file's size before reading it.
            pool = {"max_pool_connections": REQUESTS_AT_ONCE}
            filesystem.config_kwargs = pool | filesystem.config_kwargs
            filesystem.max_concurrency = 1
        return _Connection(filesystem, root.rstrip("/"))


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "status", None)  # of HTTP
    if isinstance(status, int):
        return status >= 500 or status in (408, 429)
    is_refused = getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT)
    is_refused |= type(error).__name__.endswith(("CredentialsError", "ValidationError"))
    return not is_refused and not isinstance(error, _LASTING)
