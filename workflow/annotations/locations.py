"""From the paths, folders, globs, URLs and zip members that a user gives to a list of files."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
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
from workflow.io.urls import scrubbed, shown

_SUFFIXES = (".json", ".xml", ".json.gz", ".xml.gz")
_STORE_MARKER = "_workflow/job.json"
_ARCHIVE = re.compile(r"(.*?\.zip)(?:[/\\](.*))?", re.IGNORECASE | re.DOTALL)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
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
        name = shown(location)
        local = os.path.abspath(os.path.expanduser(location))
        archive = None if "::" in location or os.path.isdir(local) else _ARCHIVE.fullmatch(location)
        with _explained(name, location):
            if archive and not os.path.isdir((outer := cls._plain(archive[1])).path):
                opened = outer.filesystem.unstrip_protocol(outer.path)
                return cls(
                    name,
                    filesystem("zip", fo=opened),
                    (archive[2] or "").replace("\\", "/").strip("/"),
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
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def is_xml(self) -> bool:
        return self.base_name.lower().endswith(".xml")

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
            if not self.is_local:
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
    """A glob names its files as a shell would, so only folders are searched for splits."""
    system, path = given.filesystem, given.path
    with _explained(given.name):
        if glob.has_magic(given.name) and not system.exists(path):
            listing = system.glob(path, detail=True)
            files = _annotation_files(given, listing)
            folders = [key for key in sorted(listing) if not _has_suffix(key) and system.isdir(key)]
            # Under ** the folders' files are listed already.
            for folder in [] if "**" in path else map(given.sibling, folders):
                files += _search(folder, has_subset)
        elif not path or (not _has_suffix(given.name) and system.isdir(path)):
            files = _search(given, has_subset)
        else:
            return [replace(given, size=system.size(path) or 0)]
    if not files:
        raise InputError(f"{given.name}: there is no .json or .xml file there. Check the path.")
    return files


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _search(folder: InputFile, has_subset: bool) -> list[InputFile]:
    system = folder.filesystem
    listing: dict[str, dict] = {}
    waiting, seen = [folder.path], set()
    for path in waiting:
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            listing |= (found := system.find(path, detail=True))
            waiting += [
                key + "/" for key in found if found[key].get("islink") and system.isdir(key)
            ]
    files = _annotation_files(folder, listing)
    if files and not has_subset:
        _refuse_splits(folder, files)
    return files


def _annotation_files(given: InputFile, listing: dict[str, dict]) -> list[InputFile]:
    """Hidden files, and those of our own stores, are passed over."""
    stores = tuple(
        key.removesuffix(_STORE_MARKER) for key in listing if key.endswith(_STORE_MARKER)
    )
    return [
        given.sibling(key, details["size"] or 0)
        for key, details in sorted(listing.items())
        if _has_suffix(key)
        and not key.startswith(stores)
        and "/." not in "/" + key[_shared_folders(key, given.path + "/") :]
    ]


def _refuse_splits(folder: InputFile, files: list[InputFile]) -> None:
    start = _shared_folders(files[0].path, files[-1].path)
    splits = _splits_in({file.path[start:]: file.path[start:] for file in files})
    remedy = "Give the files or the folder of one"
    lists = files[0].beside("ImageSets", up=2)
    if len(splits) < 2 and files[0].is_xml and lists.exists():
        names = {
            lists.sibling(path).name: posixpath.basename(path)
            for path in lists.filesystem.find(lists.path)
        }
        splits = _splits_in({name: base for name, base in names.items() if "_" not in base})
        remedy = "Choose one with --subset"
    if len(splits) > 1:
        listed = ", ".join(f"{split} ({name})" for split, name in sorted(splits.items()))
        raise InputError(
            f"{folder.name}: this holds several splits, which would leak into one another: "
            f"{listed}. {remedy}."
        )


def _splits_in(texts: dict[str, str]) -> dict[str, str]:
    """For each split that some text mentions, the first such text's key. None if all are alike."""
    mentions = {
        key: set(_SPLIT.findall(_HUMP.sub(" ", text).lower())) for key, text in texts.items()
    }
    if len({frozenset(splits) for splits in mentions.values() if splits}) < 2:
        return {}
    return {split: key for key, splits in reversed(mentions.items()) for split in splits}


def _shared_folders(one: str, other: str) -> int:
    """The length of the leading folders, with their slashes, that two paths have in common."""
    pairs = zip(one.split("/")[:-1], other.split("/")[:-1], strict=False)
    return sum(len(folder) + 1 for folder, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


@contextmanager
def _explained(name: str, location: str = "") -> Iterator[None]:
    """location: as it was given, if it may hold credentials."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system has its own types.
        cause = getattr(error, "strerror", None) or scrubbed(str(error), location, {})
        if isinstance(error, FileNotFoundError | KeyError):
            cause = "there is no such file"
        raise InputError(f"{name}: cannot be read: {cause}. Check the path.") from None
