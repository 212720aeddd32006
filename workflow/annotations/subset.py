"""Choose images by a list of ids or file names, such as one of VOC's ImageSets."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.formats.source import Source
from workflow.ids import Id, canonical
from workflow.io.files import InputFile, Locator
from workflow.io.image_folder import name_one_file, plain_path

Subset = str | os.PathLike[str] | Iterable[Id | os.PathLike[str]]

_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # the second column of VOC's lists for one class


def read_subset(subset: Subset, locator: Locator) -> tuple[str, list[Id]]:
    """Read a subset. Returns a name for messages, and its entries.

    Text is a file's path, or else entries between commas. A list may have .txt files in it.
    """
    if not isinstance(subset, str | os.PathLike):
        entries: list[Id] = []
        for each in subset if isinstance(subset, Iterable) else [subset]:
            if isinstance(each, os.PathLike) or str(each).lower().endswith(".txt"):
                entries += read_subset(cast(str, each), locator)[1]
            else:
                entries.append(each.item() if isinstance(each, np.generic) else each)
        return "subset", entries
    location = os.fspath(subset)
    file = locator.file(location)
    may_be_entries = isinstance(subset, str) and not location.lower().endswith(".txt")
    if may_be_entries and not file.exists():
        return "--subset", [entry.strip() for entry in location.split(",") if entry.strip()]
    return read_list(file)


def read_list(file: InputFile) -> tuple[str, list[Id]]:
    """Read a file with an entry on each line. Returns its name too."""
    lines = [line.strip() for line in Source(file).text().splitlines() if line.strip()]
    if all(map(_CLASS_FLAG.search, lines)):
        lines = [_CLASS_FLAG.sub("", line) for line in lines]
    return file.name, list(lines)


def choose_images(name: str, entries: list[Id], images: ImageTable) -> NDArray[np.bool_]:
    """Mark the images (N,) that the entries name.

    An entry is tried as a file name, as an id, as the end of a file name or the reverse, as that
    without its suffix, and last as an id in another spelling.
    """
    paths = list(map(plain_path, images.file_names))
    by_path, by_id = _rows_by_key(paths), _rows_by_key(map(str, images.ids))
    by_value = _rows_by_key(map(canonical, images.ids))
    endings = [paths, [posixpath.splitext(path)[0] for path in paths]]
    by_base = [_rows_by_key(map(posixpath.basename, each)) for each in endings]

    def by_ending(text: str) -> list[int]:
        for names, bases in zip(endings, by_base, strict=True):
            alike = bases.get(posixpath.basename(text), [])
            if rows := [row for row in alike if name_one_file(text, names[row])]:
                return rows
        return []

    chosen, unknown = np.zeros(len(images), np.bool_), []
    for entry in entries:
        rows = by_id.get(str(entry))
        if isinstance(entry, str):
            text = plain_path(entry)
            rows = by_path.get(text) or rows or by_ending(text)
        rows = rows or by_value.get(canonical(entry), [])
        if len(rows) > 1:
            one, other = (
                f"{images.file_names[row]!r} (id {images.ids[row]!r})" for row in rows[:2]
            )
            raise InputError(
                f"{name}: {entry!r} could mean {one} or {other}. List what tells them apart."
            )
        chosen[rows] = True
        unknown += [] if rows else [entry]
    if not entries:
        raise InputError(f"{name}: it is empty. List the ids or file names of the images to keep.")
    if unknown:
        example = f", such as {unknown[0]!r}"
        raise InputError(
            f"{name}: {len(unknown):,} of its {len(entries):,} entries name no image{example}. "
            "List ids or file names of these annotations' images, one to a line."
        )
    return chosen


def _rows_by_key(keys: Iterable[Id]) -> dict[Id, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows
