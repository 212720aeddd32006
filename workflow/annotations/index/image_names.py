"""Find the images of annotation files that describe one each, as VOC's and LabelMe's do.

The name that such a file declares may be stale, or lack its folder or its suffix.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import recurring
from workflow.annotations.file_lists import FileList, FileTable
from workflow.annotations.index.workers import Workers
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.formats.texts import JsonValues
from workflow.formats.voc.voc_masks import split_at_annotations
from workflow.io.files import ReadError
from workflow.io.image_folder import ImageFolder, plain_path
from workflow.io.threads import mapping

_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".PNG", ".bmp", ".tif", ".tiff", ".webp")
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})$", re.IGNORECASE)
_NOT_WITHIN = re.compile(r"^/|:/|\\|(^|/)\.\./")
_IMAGES_A_TASK = 4096


def settle_names(
    images: ImageTable,
    sources: FileTable,
    folders: Sequence[ImageFolder],
    named_by: str,
    workers: Workers,
) -> tuple[ImageTable, dict[int, str]]:
    """Give each image the name of its file. named_by: the setting `images.named_by`.

    Also returns the names that the annotation files' own bytes and names do not decide, by row.
    """
    if not (is_named := sources.are_named_by_image()).any():
        return images, {}
    rows = np.flatnonzero(is_named[images.file] & ~images.columns["is_embedded"])
    is_stale = np.full(len(images), named_by == "annotation-file")
    recurs = np.flatnonzero(recurring(images.file_names, len(images)))
    recurs = np.intersect1d(rows, recurs)
    if named_by == "auto":
        is_stale[recurs] = _are_shared(images.take(recurs))
    stale = images.take(stale_rows := rows[is_stale[rows]])
    renamed = dict(
        zip(stale_rows.tolist(), map(_own_name, stale.ids, stale.file_names), strict=True)
    )

    found: dict[int, str] = {}
    parts = [
        own[start : start + _IMAGES_A_TASK]
        for own in (rows[images.folders[rows] == number] for number in range(len(folders)))
        for start in range(0, len(own), _IMAGES_A_TASK)
    ]
    arguments = (
        (
            folders[images.folders[part[0]]], sources.files.take(images.file[part]),
            images.take(part), is_stale[part], named_by,
        )
        for part in parts
    )  # fmt: skip
    for part, names in zip(
        parts, workers.map(find_images, arguments, [0] * len(parts)), strict=True
    ):
        found.update((part.item(row), name) for row, name in names.items())
    if not folders and len(recurs):  # VOC's folders of images mirror those of its annotations.
        for row in rows.tolist():
            place = split_at_annotations(sources.files.path(images.file.item(row)))
            name = renamed.get(row) or images.file_names[row]
            if place and place[1] and "/" not in plain_path(name):
                found[row] = f"{place[1]}/{name}"
    if changed := renamed | found:
        settled = [changed.get(row, name) for row, name in enumerate(images.file_names)]
        images = replace(images, file_names=JsonValues.of(settled))
    return images, found


def find_images(
    folder: ImageFolder,
    files: FileList,
    images: ImageTable,
    is_stale: NDArray[np.bool_],
    named_by: str,
) -> dict[int, str]:
    """The names of the images that are not where they are expected, by row.

    files, is_stale: each image's annotation file, and whether that file's name is expected.
    """
    if not folder.is_remote and not os.path.isdir(folder.location):
        raise ReadError(f"{folder.location}: this is not a folder. Check the path.")
    stems, names = list(images.ids), list(images.file_names)
    is_trusted = False
    if folder.is_remote:  # One request, and not one for each name that looks right.
        is_trusted = True
        with suppress(InputError):
            is_trusted = folder.locate(names[0]) is not None

    def find(row: int) -> str | None:
        stem, name, below = str(stems[row]), names[row], _sub_folders(files, row)
        own = _own_name(stem, name)
        if own == name and is_trusted and not below:
            return None
        if own == name or named_by != "auto":
            return _search(folder, below, own if is_stale[row] else name)
        by_own = _search(folder, below, own)
        if by_own and is_stale[row]:
            return by_own
        suffixes = (posixpath.splitext(by_own)[1],) if by_own else _SUFFIXES
        by_name = _search(folder, below, name, suffixes)
        if by_own and by_name and folder.locate(by_own) != folder.locate(by_name):
            field = "<filename>" if files[row].is_xml else "imagePath"
            raise InputError(
                f"{files[row].name}: its {field} is {name!r}, but {by_own!r} exists too, so it "
                f'could describe either. Set images.named_by = "declared" to follow {field}, or '
                '"annotation-file" to follow this file\'s own name.'
            )
        return by_name or by_own

    with mapping(folder.is_remote) as each:
        found = list(each(find, range(len(names))))
    return {
        row: name
        for row, name in enumerate(found)
        if name and name != (_own_name(stems[row], names[row]) if is_stale[row] else names[row])
    }


def _are_shared(images: ImageTable) -> list[bool]:
    """Whether files of different names give each image's name, as after a copy or a rename."""
    counts = Counter(name for name, _ in set(zip(images.file_names, images.ids, strict=True)))
    return [counts[name] > 1 for name in images.file_names]


def _own_name(stem: object, name: str) -> str:
    """The image's name with the annotation file's stem, which in `a.jpg.xml` has a suffix too."""
    own = str(stem) if _SUFFIX.search(str(stem)) else f"{stem}{posixpath.splitext(name)[1]}"
    return own if _NOT_WITHIN.search(name) else name[: name.rfind("/") + 1] + own


def _sub_folders(files: FileList, row: int) -> list[str]:
    """An annotation file's folder, from its `Annotations` and from the folder that was given."""
    path, top = files.path(row), files.context(row).top
    place = split_at_annotations(path)
    if place and not place[1]:
        return []
    folder = posixpath.dirname(path)
    given = folder[len(top.path) :].strip("/") if top else posixpath.basename(folder)
    return list(dict.fromkeys(filter(None, [place[1] if place else "", given])))


def _search(
    folder: ImageFolder, below: list[str], name: str, suffixes: Sequence[str] = _SUFFIXES
) -> str | None:
    """Look for the name under each suffix: in its own folder, those `below`, and the top."""
    path = posixpath.basename(plain_path(name)) if _NOT_WITHIN.search(name) else name
    start, base = posixpath.split(path)
    stem = _SUFFIX.sub("", base)
    for each in dict.fromkeys([start, *below, ""] if start else [*below, ""]):
        if each == start and folder.locate(name):
            return name
        for candidate in dict.fromkeys([base, *(stem + suffix for suffix in suffixes)]):
            if key := folder.locate(posixpath.join(each, candidate)):
                return key
    return None
