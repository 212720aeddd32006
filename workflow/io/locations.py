"""Paths and URLs as users give them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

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


def relative_to(start: str, location: str) -> str | None:
    """The path from the folder `start` to `location`; None unless both are on one local drive."""
    with suppress(ValueError):
        if not is_url(start) and not is_url(location):
            return Path(os.path.relpath(location, start)).as_posix()
    return None


def find_folder(location: str, start: str, relative: str | None) -> str:
    """`location`; or, if that folder is gone, the one that `relative` leads to from `start`."""
    if relative is None or os.path.isdir(location):
        return location
    if is_url(start):
        return location
    # The store may be opened through a link to it.
    moved = (os.path.normpath(f"{each}/{relative}") for each in (start, os.path.realpath(start)))
    return next(filter(os.path.isdir, moved), location)
