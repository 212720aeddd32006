"""From the paths, folders, globs, URLs and zip members that a user gives to a list of files."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import numpy as np
from fsspec import AbstractFileSystem, filesystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

from workflow.errors import InputError

_SUFFIXES = (".json", ".xml", ".json.gz", ".xml.gz")
_ARCHIVE = re.compile(r"(.*?\.zip)(?:[/\\](.*))?", re.IGNORECASE | re.DOTALL)
_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?(?:(?!::).)*")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")


@dataclass(frozen=True, slots=True)
class InputFile:
    """name: for messages, without credentials. argument: which of the user's led to it."""

    name: str
    filesystem: AbstractFileSystem
    path: str
    size: int = 0
    argument: int = 0

    @classmethod
    def at(cls, location: str) -> Self:
        """The file or folder there, whether or not it exists."""
        name = _SECRETS.sub("", location) if "://" in location else location
        local = os.path.abspath(os.path.expanduser(location))
        archive = None if "::" in location or os.path.isdir(local) else _ARCHIVE.fullmatch(location)
        with _explained(name):
            if archive and not os.path.isdir((outer := cls._plain(archive[1])).path):
                opened = outer.filesystem.unstrip_protocol(outer.path)
                return cls(
                    name, filesystem("zip", fo=opened), (archive[2] or "").replace("\\", "/")
                )
            return replace(cls._plain(location), name=name)

    @classmethod
    def _plain(cls, location: str) -> Self:
        if "://" in location:
            return cls(location, *url_to_fs(location))
        path = os.path.abspath(os.path.expanduser(location)).replace(os.sep, "/")
        return cls(location, LocalFileSystem(), path)

    @property
    def base_name(self) -> str:
        """Without its folder or `.gz`."""
        return re.sub(r"(?i)\.gz$", "", re.split(r"[/\\]", self.name.partition("::")[0])[-1])

    @property
    def is_gzipped(self) -> bool:
        return self.name.partition("::")[0].lower().endswith(".gz")

    def beside(self, *parts: str, up: int = 1) -> Self:
        """Another file, from this one's folder; or from `up` - 1 folders above that."""
        path = self.path
        for _ in range(up):
            path = posixpath.dirname(path)
        return self.sibling(posixpath.join(path, *parts))

    def sibling(self, path: str, size: int = 0) -> Self:
        """Another file of the same file system, named as far as possible as the user would."""
        shared = _shared_folders(self.path, path)
        ours, name = self.path[shared:], self.name.rstrip("/")
        name = name.removesuffix(ours) + path[shared:] if name.endswith(ours) else path
        return type(self)(name, self.filesystem, path, size, self.argument)

    def name_only(self) -> Self:
        """To send where its file system could not be opened."""
        return replace(self, filesystem=LocalFileSystem(), path="")

    def exists(self) -> bool:
        with _explained(self.name):
            return self.filesystem.exists(self.path)

    def read(self) -> NDArray[np.uint8]:
        with _explained(self.name):
            if not isinstance(self.filesystem, LocalFileSystem):
                return np.frombuffer(self.filesystem.cat_file(self.path), np.uint8).copy()
            # NumPy asks for huge pages, which makes this several times faster than bytes.
            with open(self.path, "rb") as file:
                content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                content = content[: file.readinto(content.data)]
                rest = file.read()  # all of a pipe
        return np.append(content, np.frombuffer(rest, np.uint8)) if rest else content


def find_files(locations: Sequence[str], has_subset: bool) -> list[InputFile]:
    """Each file once: in the order given, and by name within a folder or a glob."""
    if not locations:
        raise InputError("No annotation file was given. Give at least one.")
    found: dict[tuple[int, str], InputFile] = {}
    for argument, location in enumerate(locations):
        for file in _expand(replace(InputFile.at(location), argument=argument), has_subset):
            found.setdefault((id(file.filesystem), file.path), file)
    return list(found.values())


def _expand(given: InputFile, has_subset: bool) -> list[InputFile]:
    system, path = given.filesystem, given.path
    with _explained(given.name):
        is_pattern = glob.has_magic(given.name) and not system.exists(path)
        if is_pattern:
            listing = system.glob(path, detail=True)
        elif not path or (not given.base_name.lower().endswith(_SUFFIXES) and system.isdir(path)):
            listing = system.find(path, detail=True)
        else:
            return [replace(given, size=system.size(path) or 0)]
    stores = tuple(
        key.removesuffix("_workflow/job.json") for key in listing if "_workflow/job." in key
    )
    files = [
        given.sibling(key, details["size"] or 0)
        for key, details in sorted(listing.items())
        if key.lower().endswith(_SUFFIXES)
        and not key.startswith(stores)
        and "/." not in "/" + key[_shared_folders(key, path + "/") :]
    ]
    if not files:
        raise InputError(f"{given.name}: there is no .json or .xml file there. Check the path.")
    if not is_pattern:
        _refuse_splits(given, files, has_subset)
    return files


def _refuse_splits(folder: InputFile, files: list[InputFile], has_subset: bool) -> None:
    names = [file.path[len(folder.path) :].lstrip("/") for file in files]
    remedy = "Give the files or the folder of one"
    if len(splits := _splits_in(names)) < 2 and not has_subset:
        lists = files[0].beside("ImageSets", up=2)
        if files[0].base_name.lower().endswith(".xml") and lists.exists():
            listing = lists.filesystem.find(lists.path)
            names = [
                lists.sibling(path).name for path in listing if "_" not in posixpath.basename(path)
            ]
            splits = _splits_in(names, posixpath.basename)
            remedy = "Choose one with --subset"
    if len(splits) > 1:
        listed = ", ".join(f"{split} ({name})" for split, name in sorted(splits.items()))
        raise InputError(
            f"{folder.name}: this holds several splits, which would leak into one another: "
            f"{listed}. {remedy}."
        )


def _splits_in(names: list[str], part: Callable[[str], str] = str) -> dict[str, str]:
    """An example of each split that some name has in it."""
    found = ((_SPLIT.search(part(name).lower()), name) for name in reversed(names))
    return {match[1]: name for match, name in found if match}


def _shared_folders(one: str, other: str) -> int:
    """The length of the leading folders, with their slashes, that two paths have in common."""
    pairs = zip(one.split("/")[:-1], other.split("/")[:-1], strict=False)
    return sum(len(folder) + 1 for folder, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system has its own types.
        cause = getattr(error, "strerror", None) or _SECRETS.sub("", str(error))
        if isinstance(error, FileNotFoundError | KeyError):
            cause = "there is no such file"
        raise InputError(f"{name}: cannot be read: {cause}. Check the path.") from None
