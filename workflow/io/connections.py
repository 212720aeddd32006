"""Set up fsspec's file systems, and tell what their errors mean."""

import errno
import os
import threading
import zlib
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.core import url_to_fs

from workflow.io.local import MISSING
from workflow.io.storage_options import Options
from workflow.io.threads import REQUESTS_AT_ONCE

WEB_PROTOCOLS = ("http", "https")
SILENCE_SECONDS = 120  # A download may take any time, as long as bytes keep coming.

_LASTING = (
    *MISSING, FileExistsError, PermissionError, ImportError, NotImplementedError, TypeError,
    ValueError, zlib.error,
)  # fmt: skip
_LASTING_NUMBERS = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING_NAMES = (
    "CredentialsError", "ValidationError", "AuthenticationException", "error_perm", "BadZipFile",
    "BadGzipFile", "ReadError", "RuntimeError",
)  # fmt: skip

_THREAD_SAFE = ("LocalFileSystem", "ArrowFSWrapper")  # Each read has a handle of its own.

_LOCKS: dict[int, threading.RLock] = {}


def process_lock() -> threading.RLock:
    """The lock for the file systems that threads cannot share. A forked child has its own.

    One serves them all, since two of them may read through the same socket or open file.
    """
    return _LOCKS.get(os.getpid()) or _LOCKS.setdefault(os.getpid(), threading.RLock())


@dataclass(frozen=True)
class Connection:
    """root: the path in `url`. is_concurrent: threads may use the file system at the same time."""

    url: str
    filesystem: AbstractFileSystem
    root: str
    is_concurrent: bool
    requests: dict[Hashable, Future[bytes]] = field(default_factory=dict)

    @classmethod
    def to(cls, url: str, options: dict[str, Options]) -> Self:
        """options: for each of the URL's protocols."""
        settings = {name: _with_defaults(name, given) for name, given in options.items()}
        filesystem, root = url_to_fs(url, **settings)
        filesystem.dircache.use_listings_cache = False  # Some would pass that option on.
        return cls(url, filesystem, root, _is_concurrent(filesystem))


def _with_defaults(protocol: str, given: Options) -> Options:
    options: Options = {"skip_instance_cache": True}
    if protocol in ("s3", "s3a"):
        # s3fs would keep ten connections, and ask for each file's size before reading it.
        pool = {"max_pool_connections": REQUESTS_AT_ONCE} | (given.get("config_kwargs") or {})
        return options | given | {"config_kwargs": pool, "max_concurrency": 1}
    if protocol in WEB_PROTOCOLS:
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_SECONDS)
        client = {"timeout": timeout, "trust_env": True} | (given.get("client_kwargs") or {})
        return options | given | {"client_kwargs": client}
    return options | given


def _is_concurrent(filesystem: AbstractFileSystem) -> bool:
    """An asynchronous one is, unless it only wraps others, which may not be."""
    if any(each.__name__ in _THREAD_SAFE for each in type(filesystem).__mro__):
        return True
    wraps = vars(filesystem).keys() & {"fs", "fss", "sync_fs"}
    return issubclass(type(filesystem), AsyncFileSystem) and not wraps


def real_cause(error: Exception) -> Exception:
    """fsspec reports any failure of HTTP or FTP as a missing file."""
    cause = error.__cause__
    if not (isinstance(error, FileNotFoundError) and isinstance(cause, Exception)):
        return error
    library, name = type(cause).__module__.partition(".")[0], type(cause).__name__
    failed = library in ("aiohttp", "ftplib") or isinstance(cause, TimeoutError | ConnectionError)
    return cause if failed and name != "error_perm" and _status(cause) != 404 else error


def may_pass(error: Exception) -> bool:
    """Whether trying again could help."""
    error = real_cause(error)
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    return not (
        isinstance(error, _LASTING)
        or getattr(error, "errno", None) in _LASTING_NUMBERS
        or type(error).__name__.endswith(_LASTING_NAMES)
    )


def _status(error: Exception) -> int | None:
    """Of an HTTP answer."""
    status = getattr(error, "status", None)
    return status if isinstance(status, int) else None
