"""A store's place in object storage, or on any other file system that fsspec can write to.

A run writes only while its permit is there. Looking at the permit and writing are two requests,
though, so a task that outlives its run may still add a file. The writer looks out for those.
"""

import errno
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem

from workflow.store import lease
from workflow.store.files import MISSING, mapping
from workflow.store.manifest import OWN_FOLDER, OWNER_KEY
from workflow.store.output import LAYOUT_KEY, STAGING, Revoked
from workflow.store.remote import RemoteFiles

# It shows that any files here are those of late tasks, and not somebody else's.
_RELEASED = f"{STAGING}/released"


class Bucket:
    is_fenced = False

    def __init__(self, url: str, options: dict[str, Any], staging: str) -> None:
        self._files = RemoteFiles(url, options)
        self._staging, self._permit = staging, f"{staging}/permit"

    def read(self, key: str) -> bytes:
        return self._files.read(key)

    def is_vacant(self) -> bool:
        if self._files.is_web:
            raise OSError(errno.EROFS, "HTTP is for reading only")
        with suppress(*MISSING):
            self.read(_RELEASED)
            return not self._has(OWNER_KEY)

        def entries(folder: str) -> set[str]:
            def listing(system: AbstractFileSystem, root: str) -> set[str]:
                path = f"{root}/{folder}".rstrip("/")
                found = {each["name"].rstrip("/"): each for each in system.ls(path, detail=True)}
                if path in found and not found[path].get("size"):
                    del found[path]  # Consoles make a folder as an empty object.
                return {name.removeprefix(f"{root}/") for name in found}

            with suppress(FileNotFoundError):
                return self._files.call(listing)
            return set()

        return entries("") <= {OWN_FOLDER} and entries(OWN_FOLDER) <= {STAGING}

    def sizes(self, folders: Iterable[str]) -> dict[str, int]:
        def below(folder: str) -> dict[str, int]:
            def listing(system: AbstractFileSystem, root: str) -> dict[str, int]:
                found = system.find(f"{root}/{folder}", detail=True)
                return {name.removeprefix(f"{root}/"): found[name]["size"] for name in found}

            return self._files.call(listing)

        with mapping(is_remote=True) as each:
            return {key: size for found in each(below, folders) for key, size in found.items()}

    def admit(self, folders: Iterable[str] = ()) -> None:
        def make(system: AbstractFileSystem, root: str) -> None:
            # Object stores, which are the asynchronous ones, would make a mistyped bucket.
            for folder in [] if system.async_impl else [self._staging, *folders]:
                system.makedirs(f"{root}/{folder}", exist_ok=True)

        self._files.call(make)
        self._create((self._permit, b"a run may write"))
        if self._create((self._permit, b"this must be refused")) is None:
            self.withdraw()
            raise OSError(errno.ENOTSUP, "the server ignores conditional writes (If-None-Match)")

    def create(self, files: Sequence[tuple[str, bytes]]) -> dict[str, bytes]:
        if not self._has(self._permit):
            raise Revoked
        with mapping(is_remote=True) as each:
            held = zip(files, each(self._create, files), strict=True)
            return {key: content for (key, _), content in held if content is not None}

    def remove(self, keys: Iterable[str]) -> None:
        def remove_one(key: str) -> None:
            with suppress(*MISSING):
                self._files.call(lambda system, root: system.rm_file(f"{root}/{key}"))

        with mapping(is_remote=True) as each:
            list(each(remove_one, keys))

    def withdraw(self) -> None:
        self.remove(self.sizes([self._staging]))

    def revoke(self) -> None:
        self.remove(self.sizes([STAGING]))

    def release(self) -> None:
        self._create((_RELEASED, b"no job owns this place"))
        self.remove([LAYOUT_KEY])
        self.remove([OWNER_KEY])
        time.sleep(lease.LEASE_SECONDS)

    def _has(self, key: str) -> bool:
        with suppress(*MISSING):
            return bool(self.read(key))
        return False

    def _create(self, file: tuple[str, bytes]) -> bytes | None:
        """Returns what the key holds, if it was taken."""
        key, content = file
        try:
            self._files.call(
                lambda system, root: system.pipe_file(f"{root}/{key}", content, mode="create")
            )
        except OSError as error:
            # Servers word "it exists" in their own ways, so the answer is in what is there.
            try:
                return self.read(key)
            except OSError:
                raise error from None
        return None
