"""Decide which of several files' images and categories are the same."""

import posixpath
import zlib

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import fill_in, recurring
from workflow.annotations.file_lists import FileTable
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.fields import merge_fields
from workflow.formats.documents import Category, Role
from workflow.formats.registry import FORMATS
from workflow.ids import canonical
from workflow.io.image_folder import name_one_file, plain_path
from workflow.schema import Level, input_columns

_COMPARED = 16  # of the images with one id and name, so that thousands take no quadratic time
_AT_ONCE = 4096  # images that are compared as Python objects, so that memory stays flat
_STATE_IDS = ("coco", "label-studio")  # The other formats' image ids are names or positions.
OWN_FOLDERS = "If they are different images, give each file its own folder with --images"


def merge_categories(categories: list[Category]) -> tuple[list[Category], NDArray[np.int32]]:
    """Returns the distinct categories, and the row of each given one among those."""
    merged = distinct_categories(categories)
    row_of = {_key(category): row for row, category in enumerate(merged)}
    for category in dict.fromkeys(each for each in categories if each.fields):
        row = row_of[_key(category)]
        fields = merge_fields([merged[row].fields, category.fields])
        merged[row] = msgspec.structs.replace(merged[row], fields=fields)
    return merged, np.array([row_of[_key(category)] for category in categories], np.int32)


def distinct_categories(categories: list[Category]) -> list[Category]:
    """Merge categories of one name, keeping the first id. Those without an id are given one."""
    merged: dict[tuple, Category] = {}
    for category in categories:
        if category.id is not None:
            merged.setdefault(_key(category), category)
    without_id = [each for each in categories if _key(each) not in merged]
    names = sorted({each.name for each in without_id if each.role == Role.THING})
    standard = next((each.standard for each in without_id if each.standard), ())
    if not merged and 2 * len(set(names) & set(standard)) > len(names):
        names = list(dict.fromkeys([*standard, *names]))
    numbers = [each.id for each in merged.values() if isinstance(each.id, int)]
    for number, name in enumerate(names, max(numbers, default=0) + 1):
        merged[_key(Category(number, name))] = Category(number, name)
    for category in without_id:
        merged.setdefault(_key(category), msgspec.structs.replace(category, id=0))
    return list(merged.values())


def _key(category: Category) -> tuple:
    return category.name, category.role, category.repeat


def merge_images(
    images: ImageTable, sources: FileTable, has_folders: bool
) -> tuple[ImageTable, NDArray[np.int32] | None]:
    """Merge images of one id, name, size and folder. Others stay apart, whatever their ids.

    Where the folder is known, an id that is only a name or a position need not match.
    Also returns each listed image's new row (N,), or None if all keep theirs.
    """
    if not len(shared := _possibly_shared(images, has_folders)):
        return images, None
    is_named = sources.are_named_by_image()
    states_ids = np.array([each.name in _STATE_IDS for each in FORMATS])[sources.columns["format"]]
    first_of = np.arange(len(images))
    for rows in _by_base_name(images, shared):
        part = images.take(rows)
        firsts = _find_firsts(part, sources, is_named, states_ids, has_folders)
        first_of[rows] = rows[firsts]
        images.heights[rows], images.widths[rows] = part.heights, part.widths
    if not len(later := np.flatnonzero(first_of != np.arange(len(images)))):
        return images, None
    for name, column in input_columns(Level.IMAGE).items():
        fill_in(values := images.columns[name], column.is_missing(values), first_of[later], later)
    kept, merged = np.unique(first_of, return_inverse=True)
    return images.take(kept), merged.astype(np.int32)


def _find_firsts(
    images: ImageTable,
    sources: FileTable,
    is_named: NDArray[np.bool_],
    states_ids: NDArray[np.bool_],
    has_folders: bool,
) -> list[int]:
    """The row at which each image is first listed. That row gets its size, if it has none.

    is_named, states_ids: (F,), of each file's format.
    """
    files, folders = images.file.tolist(), images.folders.tolist()
    paths, ids = list(map(plain_path, images.file_names)), list(map(canonical, images.ids))
    sizes = list(zip(images.heights.tolist(), images.widths.tolist(), strict=True))
    is_embedded = images.columns["is_embedded"]

    def have_one_size(row: int, other: int) -> bool:
        return sizes[row] == sizes[other] or 0 in sizes[row] + sizes[other]

    def are_one(row: int, other: int) -> bool:
        return (
            files[row] != files[other]
            and not (is_named[files[row]] and is_named[files[other]])
            and have_one_size(row, other)
            and name_one_file(paths[row], paths[other])
        )

    def first_with_path(row: int) -> int:
        other = first_of_path.setdefault((folders[row], paths[row]), row)
        if files[other] == files[row]:
            return row
        if not have_one_size(row, other):
            remedy = "give it one size"
        elif states_ids[files[row]] and states_ids[files[other]]:
            remedy = "give it one id"
        elif is_embedded[row] and is_embedded[other] and ids[row] != ids[other]:
            remedy = "give the files one name, since each holds an image of its own"
        else:
            return other
        raise InputError(
            f"{paths[row]!r} is {_describe(images, sources, other)}, but "
            f"{_describe(images, sources, row)}. {OWN_FOLDERS}; otherwise {remedy}."
        )

    first_of_path: dict[tuple, int] = {}
    alike: dict[tuple, tuple[int, ...]] = {}
    firsts = []
    for row, key in enumerate(zip(folders, map(posixpath.basename, paths), ids, strict=True)):
        first = next((k for k in alike.get(key, ()) if are_one(row, k)), row)
        if first == row and has_folders and paths[row]:
            first = first_with_path(row)
        firsts.append(first)
        if first == row:
            alike[key] = (*alike.get(key, ())[-_COMPARED:], row)
        elif 0 in sizes[first]:
            images.heights[first], images.widths[first] = sizes[first] = sizes[row]
    return firsts


def _by_base_name(images: ImageTable, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Split the rows into small parts, each rising, so that those of one base name are in one."""
    if (count := -(-len(rows) // _AT_ONCE)) == 1:
        return [rows]
    names = (_base_name(name).encode(errors="replace") for name in images.take(rows).file_names)
    parts = np.fromiter(map(zlib.crc32, names), np.int64, len(rows)) % count
    order = np.argsort(parts, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(parts[order])) + 1)


def _base_name(name: str) -> str:
    return plain_path(name).rpartition("/")[2]


def _possibly_shared(images: ImageTable, has_folders: bool) -> NDArray[np.int64]:
    """The rows whose id and base name, or whose path, may recur."""
    names = map(_base_name, images.file_names)
    found = recurring(zip(names, map(canonical, images.ids), strict=True), len(images))
    if has_folders:
        found |= recurring(map(plain_path, images.file_names), len(images))
    return np.flatnonzero(found)


def _describe(images: ImageTable, sources: FileTable, row: int) -> str:
    return (
        f"image {images.ids[row]!r} of {images.heights[row]} x {images.widths[row]} in "
        f"{sources.files[images.file[row]].name}"
    )
