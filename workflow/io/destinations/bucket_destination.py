"""A `Destination` in object storage.

A run writes only while its permit is there. Looking at the permit and writing are two requests,
though, so a task that outlives its run may still add a file. The writer looks out for those.
"""

import errno
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from workflow.errors import StoreError
from workflow.io.destinations.destination import File, Revoked
from workflow.io.local import MISSING
from workflow.io.remote import RemoteFileSystem
from workflow.io.storage_options import BUCKET_PROTOCOLS
from workflow.io.threads import mapping
from workflow.io.urls import shown

# Where creating a file only if its name is free is known to be one atomic step.
_ATOMIC = {*BUCKET_PROTOCOLS, "memory"}

Result = TypeVar("Result")


class BucketDestination:
    stops_late_writes = False

    def __init__(self, url: str, options: dict[str, Any], staging: str) -> None:
        if re.search(r"(?<![:/])//.", shown(url)):
            raise StoreError(f"{shown(url)}: this has two slashes in a row. Remove one.")
        self._system = RemoteFileSystem(url, options)
        if "::" in url or self._system.protocol not in _ATOMIC:
            raise StoreError(
                f"{shown(url)}: this kind of URL is for reading only, since it cannot create a "
                "file atomically. Write to a local folder, S3, GCS or Azure, and copy the store."
            )
        self._staging, self._permit = staging, f"{staging}/permit"

    def read(self, key: str) -> bytes:
        return self._system.read(self._system.path(key))

    def entries(self, folder: str) -> set[str]:
        def listing(system: AbstractFileSystem, root: str) -> set[str]:
            path = f"{root}/{folder}".rstrip("/")
            found = {each["name"].rstrip("/"): each for each in system.ls(path, detail=True)}
            if path in found and not found[path].get("size"):
                del found[path]  # Consoles make a folder as an empty object.
            return {name.removeprefix(f"{root}/") for name in found}

        with suppress(FileNotFoundError):
            return self._call(listing)
        return set()

    def sizes(self, folders: Iterable[str]) -> dict[str, int]:
        def below(folder: str) -> dict[str, int]:
            def listing(system: AbstractFileSystem, root: str) -> dict[str, int]:
                found = system.find(f"{root}/{folder}", detail=True)
                return {name.removeprefix(f"{root}/"): found[name]["size"] for name in found}

            return self._call(listing)

        with mapping(is_remote=True) as each:
            return {key: size for found in each(below, folders) for key, size in found.items()}

    def make_folders(self, folders: Iterable[str]) -> None:
        def make(system: AbstractFileSystem, root: str) -> None:
            # Object stores, which are the asynchronous ones, would make a mistyped bucket.
            for folder in [] if system.async_impl else folders:
                system.makedirs(f"{root}/{folder}", exist_ok=True)

        self._call(make)

    def admit(self) -> None:
        self.make_folders([self._staging])
        self._create((self._permit, b"a run may write"))
        if self._create((self._permit, b"this must be refused")) is None:
            self.withdraw()
            raise OSError(errno.ENOTSUP, "the server ignores conditional writes (If-None-Match)")

    def create(self, files: Sequence[File], is_durable: bool = True) -> dict[str, bytes]:
        self._require_permit()
        with mapping(is_remote=True) as each:
            held = zip(files, each(self._create, files), strict=True)
            return {key: content for (key, _), content in held if content is not None}

    def remove(self, keys: Iterable[str]) -> None:
        if doomed := list(keys):
            self._require_permit()
            self._remove(doomed)

    def withdraw(self) -> None:
        self._remove(self.sizes([self._staging]))

    def revoke(self) -> None:
        self._remove(self.sizes([posixpath.dirname(self._staging)]))

    def remove_folders(self, empty: Iterable[str], whole: str) -> None:
        self._remove(self.sizes([whole]))

    def _call(self, operation: Callable[[AbstractFileSystem, str], Result]) -> Result:
        """operation: takes fsspec's object, and the store's path in it."""
        root = self._system.root
        return self._system.call(lambda system: operation(system, root))

    def _require_permit(self) -> None:
        try:
            self.read(self._permit)
        except MISSING:
            raise Revoked from None

    def _remove(self, keys: Iterable[str]) -> None:
        def remove_one(key: str) -> None:
            with suppress(*MISSING):
                self._call(lambda system, root: system.rm_file(f"{root}/{key}"))

        with mapping(is_remote=True) as each:
            list(each(remove_one, keys))

    def _create(self, file: File) -> bytes | None:
        """Create a file. If its key is taken, return what that holds."""
        key, content = file[0], bytes(file[1])
        try:
            self._call(
                lambda system, root: system.pipe_file(f"{root}/{key}", content, mode="create")
            )
        except OSError as error:
            # Servers word "it exists" in their own ways, so the answer is in what is there.
            try:
                return self.read(key)
            except OSError:
                raise error from None
        return None
