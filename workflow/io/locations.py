"""Paths and URLs as users give them."""

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]


def as_list(locations: Locations | None) -> list[str]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(each) for each in several or ()]


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location)


def absolute(location: Location) -> str:
    """A location that means the same in another working directory."""
    text = os.fspath(location).removeprefix("file://").removeprefix("local://")
    return text if is_url(text) else str(Path(text).expanduser().absolute())


def normalised(location: Location) -> str:
    """`absolute`, and without `.` and `..`. After a link, `..` leads where the system takes it."""
    if is_url(text := absolute(location)):
        return text
    climbed, mark, rest = f"{text}{os.sep}".rpartition(f"{os.sep}..{os.sep}")
    return os.path.normpath(os.path.join(os.path.realpath(climbed + mark), rest) if mark else text)


def are_same_folders(ours: list[str], theirs: list[str]) -> bool:
    real = [[x if is_url(x) else os.path.realpath(x) for x in each] for each in (ours, theirs)]
    return real[0] == real[1]


def relative_to(start: str, location: str) -> str | None:
    """The path from the folder `start` to `location`; None unless both are on one local drive.

    A folder in a local zip keeps its `zip://folder::` before the path to the zip.
    """
    member, mark, archive = location.rpartition("::")
    if is_url(member):
        path = relative_to(start, archive)
        return path and member + mark + path
    with suppress(ValueError):
        if not is_url(start) and not is_url(location):
            real = map(os.path.realpath, (location, start))
            paths = os.path.relpath(location, start), os.path.relpath(*real)
            return Path(min(paths, key=lambda path: path.count(".."))).as_posix()
    return None


def find_folder(location: str, start: str, relative: str | None) -> str:
    """`location`; or, if that folder is gone, the one that `relative` leads to from `start`."""
    member, mark, archive = (relative or "").rpartition("::")
    if is_url(member):
        if is_url(start) or os.path.isfile(location.rpartition("::")[2]):
            return location
        moved = next(filter(os.path.isfile, _places_from(start, archive)), None)
        return member + mark + moved if moved else location
    if relative is None or os.path.isdir(location):
        return location
    if is_url(start):
        return _joined(start, relative) or location
    return next(filter(os.path.isdir, _places_from(start, relative)), location)


def _places_from(start: str, relative: str) -> list[str]:
    """Where a path leads from a store, which may have been opened through a link to it."""
    return [os.path.normpath(f"{each}/{relative}") for each in (start, os.path.realpath(start))]


def _joined(url: str, relative: str) -> str | None:
    """The URL that `relative` leads to from a folder's; None if it leaves the server or archive."""
    parts = re.fullmatch(r"(.*?://)([^?]*?)(::.*|\?.*|)", url, re.DOTALL)
    if not parts:
        return None
    scheme, path, rest = parts.groups()
    server, _, path = ("", "", path) if rest.startswith("::") else path.partition("/")
    relative = quote(relative) if scheme in ("http://", "https://") else relative
    path = posixpath.normpath(f"{path.strip('/') or '.'}/{relative}")
    if path.split("/")[0] == "..":
        return None
    path = "" if path == "." else path
    return f"{scheme}{server}{'/' * bool(server)}{path}{rest}"
