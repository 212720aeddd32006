"""List the files of a data set's folder."""

import glob
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache

from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.formats.splits import require_named_split, splits_by_path
from workflow.io.files import InputFile, shared_folders
from workflow.problems import Kind, Problem

MAC_FOLDER = "__MACOSX"  # Finder's zips have a file in it for each real one.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".avif", ".mpo", ".gif",
    ".ppm", ".pgm", ".jfif",
)  # fmt: skip
_ENTRY = re.compile(rb"([^/]*)/([^/]*)/")


def is_hidden(path: str, top: str) -> bool:
    """Whether a file or folder on the way from `top`, which ends in a slash, is a hidden one."""
    if "/." not in "/" + path and MAC_FOLDER not in path:
        return False
    below = "/" + path[shared_folders(path, top) :]
    return "/." in below or f"/{MAC_FOLDER}/" in below


def folder_of_pattern(given: InputFile) -> InputFile:
    """A folder itself; or, for a glob, the deepest folder that holds all that it can match."""
    path = given.path
    if glob.has_magic(path) and not given.exists():
        while glob.has_magic(path):
            path = posixpath.dirname(path)
    return given.sibling(path) if path != given.path else given


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stem_of(name: str) -> str:
    """Without its suffix, which it must have."""
    return name.rpartition(".")[0]


def joined(folder: str, *parts: str) -> str:
    """A path without `.` and `..`. An archive's top is empty."""
    path = posixpath.normpath(posixpath.join(folder, *parts))
    return "" if path == "." else path


def is_within(path: str, folder: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder.rstrip('/')}/")


def prefix_within(path: str, folder: str) -> str:
    """What the names of the files in the folder `path` start with, from a folder above it."""
    return f"{path[len(folder) :]}/".lstrip("/")


def swapped(path: str, old: tuple[str, ...], new: str) -> Iterator[str]:
    """The path with `new`, in its usual spellings, for the last folder whose name is in `old`."""
    parts = path.split("/")
    at = max((at for at, part in enumerate(parts) if part.lower() in old), default=None)
    for spelling in () if at is None else dict.fromkeys([new, new.title(), new.upper()]):
        yield "/".join([*parts[:at], spelling, *parts[at + 1 :]])  # type: ignore[operator]


def one_split_of(place: str, folders: list[str], choices: Choices) -> list[str]:
    """The folders of the chosen split. Without a choice, there must be only one."""
    if not folders or (choices.has_subset and choices.split is None):
        return folders
    if is_chosen := splits_by_path(place, lambda: (f"{each}/" for each in folders), choices.split):
        return [each for each in folders if is_chosen(f"{each}/")]
    require_named_split(place, posixpath.commonprefix(folders), choices.split)
    return folders


class Tree:
    """The folders of one file system, each listed once. Hidden files are left out.

    A folder's names and sizes are kept as one text, since there may be millions.
    """

    def __init__(self, like: InputFile) -> None:
        self.file = like.sibling
        self._entries: dict[str, bytearray] = {}
        self._listed: set[str] = set()

    def add(self, listing: Iterable[tuple[str, int]], top: str) -> None:
        """listing: of files in the folder `top`."""
        found: dict[str, bytearray] = defaultdict(bytearray)
        for path, size in listing:
            if not is_hidden(path, f"{top}/"):
                folder, _, name = path.rpartition("/")
                found[folder] += f"{name}/{size}/".encode(errors="surrogatepass")
        self._entries |= found
        self._listed.add(top)

    def folders(self, top: str) -> list[str]:
        """Those with files, at or below `top`."""
        if not any(is_within(top, each) for each in self._listed) or not self._below(top):
            self._list(top)
        return self._below(top)

    def files(self, folder: str) -> Iterator[tuple[str, int]]:
        """The name and size of each file right in a folder, which need not exist."""
        if folder not in self._entries:
            self._list(folder)
        for name, size in map(re.Match.groups, _ENTRY.finditer(self._entries.get(folder, b""))):
            yield name.decode(errors="surrogatepass"), int(size)

    def images(self, folder: str) -> Iterator[str]:
        return (name for name, _ in self.files(folder) if is_image(name))

    def image_folders(self, top: str) -> list[str]:
        return [folder for folder in self.folders(top) if any(self.images(folder))]

    def named(self, folder: str, names: tuple[str, ...]) -> InputFile | None:
        """The first of these files in a folder. names: in lower case, perhaps starting with *.

        A folder that has not been listed may be huge, so there only the usual spellings are tried.
        """
        if self._listed.isdisjoint(folders_up(folder, "", 0)):
            parts = (posixpath.splitext(name) for name in names if "*" not in name)
            tried = [n for a, b in parts for n in (a + b, a + b.upper(), a.title() + b)]
            return next(
                filter(InputFile.exists, (self.file(joined(folder, n)) for n in tried)), None
            )
        endings = tuple(name.lstrip("*") for name in names)
        files = self.files(folder) if folder in self._entries else ()
        there = sorted(name for name, _ in files if name.lower().endswith(endings))
        found = (name for each in names for name in there if fnmatchcase(name.lower(), each))
        return next((self.file(joined(folder, name)) for name in found), None)

    def _below(self, top: str) -> list[str]:
        return sorted(folder for folder in self._entries if is_within(folder, top))

    def _list(self, top: str) -> None:
        if top not in self._listed and (folder := self.file(top)).is_folder():
            self.add(folder.find(), top)


def folders_up(folder: str, top: str, least: int) -> list[str]:
    """A folder and those above it, as far as `top`, but at least `least` in all."""
    folders = [folder]
    while (above := posixpath.dirname(folders[-1])) != folders[-1]:
        if len(folders) >= least and not is_within(above, top):
            break
        folders.append(above)
    return folders


def one_class_list(
    tree: Tree,
    searches: Iterable[list[str]],
    names: tuple[str, ...],
    read: Callable[[InputFile], object],
) -> InputFile | None:
    """The list of classes of some folders, whose own lists must all say the same.

    searches: for each folder, itself and then where else its list may be. names: as `Tree.named`.
    """
    list_in = cache(lambda folder: tree.named(folder, names))
    lists: dict[str, InputFile] = {}
    without = None
    for folders in searches:
        if file := next(filter(None, map(list_in, folders)), None):
            lists[file.path] = file
        else:
            without = tree.file(folders[0])
    if not lists:
        return None
    first, *others = lists.values()
    if without:
        raise InputError(
            f"{without.name}: it has no list of classes, but another folder has {first.name}. "
            "If that is for all of them, move it to the folder that holds them; or else give each "
            "its own."
        )
    classes = read(first)
    for other in others:
        if read(other) != classes:
            raise InputError(
                f"{first.name} and {other.name} list different classes, so a number does not mean "
                "the same in both folders. Name each folder as an input of its own."
            )
    return first


def rank_of(name: str) -> int:
    """Orders files as if at random, to take a sample that is the same wherever they are."""
    return zlib.crc32(name.encode(errors="surrogatepass"))


def unpaired(kind: Kind, files: Iterable[InputFile]) -> tuple[Problem, ...]:
    """A problem for each file that is left out because its partner is not there."""
    names = sorted((file.name, stem_of(file.base_name)) for file in files)
    return tuple(Problem(kind, 0, file=name, image_id=stem) for name, stem in names)
