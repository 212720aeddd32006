"""One input file: at a path or a URL, or in a zip."""

import errno
import io
import os
import posixpath
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.io.compression import gunzip
from workflow.io.filesystems import FileSystem, file_system
from workflow.io.local import MISSING, LocalFileSystem
from workflow.io.locations import is_url, normalised
from workflow.io.storage_options import Options, by_protocol, options_for
from workflow.io.urls import shown

_IN_A_ZIP = re.compile(r"(.*?\.zip)(?:[/\\](.*))?", re.IGNORECASE | re.DOTALL)
_NO_NAME = (errno.ENAMETOOLONG, errno.EINVAL)  # No file could have such a name.


class ReadError(InputError):
    """Input did not arrive, or has changed. That says nothing of whether it is valid."""


@dataclass(frozen=True, slots=True)
class InputFile:
    """name: for messages, without credentials. argument: which of the user's led to it.

    content: its bytes, if it carries them along.
    """

    name: str
    system: FileSystem
    path: str
    size: int = 0
    argument: int = 0
    content: bytes | None = None

    @classmethod
    def at(cls, location: str, options: Options | None = None) -> Self:
        """The file or folder there, whether or not it exists."""
        name, location = shown(location), normalised(location)
        archive = None if "::" in location else _IN_A_ZIP.fullmatch(location)
        with explained(name):
            if archive and not os.path.isdir(archive[1]) and not os.path.isdir(location):
                inner = by_protocol(archive[1], options) if is_url(location) else None
                member = (archive[2] or "").replace("\\", "/").strip("/")
                return cls(name, file_system(f"zip://::{archive[1]}", inner), member)
            system = file_system(location, options)
            return cls(name, system, system.root)

    @property
    def base_name(self) -> str:
        """Without its folder or `.gz`."""
        return re.sub(r"(?i)\.gz$", "", re.split(r"[/\\]", self.name.partition("::")[0])[-1])

    @property
    def stem(self) -> str:
        """`base_name` without its suffix."""
        return posixpath.splitext(self.base_name)[0]

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def local_path(self) -> str | None:
        """Of the file on this machine that holds its bytes: itself, or its archive."""
        path = self.path if self.is_local else self.system.url.partition("::")[2]
        return path if path and not is_url(path) and self.content is None else None

    @property
    def location(self) -> str:
        """A path or a URL that leads here."""
        return self.system.location(self.path)

    @property
    def is_gzip(self) -> bool:
        return self.name.partition("::")[0].lower().endswith(".gz")

    @property
    def is_xml(self) -> bool:
        return self.base_name.lower().endswith(".xml")

    def beside(self, *parts: str, up: int = 1) -> Self:
        """Another file, from this one's folder; or from `up` - 1 folders above that."""
        path = self.path
        for _ in range(up):
            path = posixpath.dirname(path)
        return self.sibling(posixpath.join(path, *parts))

    def sibling(self, path: str, size: int = 0) -> Self:
        """Another file of the same file system, named as far as possible as the user would."""
        shared = shared_folders(self.path, path)
        ours, name = self.path[shared:], self.name.rstrip("/")
        if not ours:  # This is an archive's top.
            head, mark, archive = self.name.partition("::")
            name = f"{head.removesuffix('/')}/{path[shared:]}{mark}{archive}"
        else:
            name = name.removesuffix(ours) + path[shared:] if name.endswith(ours) else path
        return type(self)(name, self.system, path, size, self.argument)

    def holding(self, content: NDArray[np.uint8]) -> Self:
        """The file with what `read` gave, for where its file system cannot be reached."""
        return replace(self, system=LocalFileSystem(""), content=content.tobytes())

    def exists(self) -> bool:
        """It raises if that cannot be found out."""
        with explained(self.name):
            try:
                self.system.size(self.path)
            except OSError as error:
                if isinstance(error, MISSING) or error.errno in _NO_NAME:
                    return False
                raise
        return True

    def is_folder(self) -> bool:
        with explained(self.name):
            return self.system.is_folder(self.path)

    def find(self) -> Iterator[tuple[str, int]]:
        """The path and size of each file in this folder, at any depth and in any order."""
        with explained(self.name):
            yield from self.system.find(self.path)

    def glob(self) -> Iterator[tuple[str, int]]:
        """The path and size of each file or folder that this path matches as a pattern."""
        with explained(self.name):
            yield from self.system.glob(self.path)

    def measured(self) -> Self:
        """With its `size`."""
        with explained(self.name):
            return replace(self, size=self.system.size(self.path))

    def rereadable(self) -> Self:
        """With its `size`. A pipe, which has none and gives its bytes only once, is read now."""
        if (file := self.measured()).size or not file.is_local:
            return file
        return replace(file.holding(content := file.read()), size=len(content))

    def read(self) -> NDArray[np.uint8]:
        if self.content is not None:
            return np.frombuffer(self.content, np.uint8).copy()
        with explained(self.name):
            return self.system.read_array(self.path)

    def read_range(self, start: int, size: int) -> bytes:
        with explained(self.name):
            return self.system.read_range(self.path, start, size, False)[0]

    def serves_ranges(self) -> bool:
        """Whether any part of its text can be read without what comes before. It needs `size`."""
        if self.is_gzip or self.content is not None or "::" in self.system.url:
            return False
        with suppress(ReadError):
            return len(self.read_range(self.size - 1, 2)) == 1
        return False

    @contextmanager
    def open(self, is_sequential: bool = False) -> Iterator[IO[bytes]]:
        """is_sequential: all of it is going to be read."""
        opener = self.system.stream if is_sequential else self.system.open
        with (
            explained(self.name),
            opener(self.path) if self.content is None else io.BytesIO(self.content) as file,
        ):
            yield file

    def unpacked(self, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """What `read` gave, decompressed if the file's name ends in `.gz`."""
        if not self.is_gzip:
            return content
        with explained(self.name):
            try:
                stored = self.system.compressed_size(self.path) or len(content)
                return np.frombuffer(gunzip(content.data, stored), np.uint8)
            except (OSError, EOFError, zlib.error) as error:
                if getattr(error, "errno", None):
                    raise
                cause = f"{self.name}: cannot be read: {error}. Give a whole file."
        raise InputError(cause)


@dataclass(frozen=True)
class Locator:
    """Finds a job's input files, each with its share of the user's `storage_options`.

    owner: the URL that the options are for; see `options_for`.
    """

    options: Options | None = None
    owner: str = ""

    def options_for(self, location: str, *, any_host: bool = False) -> Options | None:
        return options_for(location, self.options, self.owner, any_host=any_host)

    def file(self, location: str, argument: int = 0) -> InputFile:
        return replace(InputFile.at(location, self.options_for(location)), argument=argument)


def shared_folders(one: str, other: str) -> int:
    """The length of the leading folders, with their slashes, that two paths have in common."""
    end = one.rfind("/") + 1
    while not other.startswith(one[:end]):
        end = one.rfind("/", 0, end - 1) + 1
    return end


def has_changed(name: str) -> ReadError:
    return ReadError(
        f"{name}: it has changed since the run began. Put it back, and the same command "
        "continues; or pass --overwrite to start again with it as it is now."
    )


def cause_of(error: OSError) -> str:
    """Why a read failed, as a clause."""
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return "there is no such file" if is_missing else str(error.strerror or error).rstrip(".")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn an OSError into a ReadError about the file `name`."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise InputError(f"{name}: {error.strerror}.") from None
        raise ReadError(f"{name}: cannot be read: {cause_of(error)}. Check the path.") from None
