"""Decide which of several files' images and categories are the same."""

import posixpath

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import recurring
from workflow.annotations.file_lists import FileTable
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.fields import merge_fields
from workflow.formats.documents import Category, Role
from workflow.ids import canonical
from workflow.io.image_folder import name_one_file, plain_path
from workflow.schema import Level, input_columns

_COMPARED = 16  # of the images with one id and name, so that thousands take no quadratic time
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

    Also returns each listed image's new row (N,), or None if all keep theirs.
    """
    is_named = sources.are_named_by_image()
    rows = _possibly_shared(images, has_folders)
    shared = images.take(rows)
    files, folders = shared.file.tolist(), shared.folders.tolist()
    paths = list(map(plain_path, shared.file_names))
    sizes = list(zip(shared.heights.tolist(), shared.widths.tolist(), strict=True))

    def are_one(row: int, other: int) -> bool:
        return (
            files[row] != files[other]
            and not (is_named[files[row]] and is_named[files[other]])
            and (sizes[row] == sizes[other] or 0 in sizes[row] + sizes[other])
            and name_one_file(paths[row], paths[other])
        )

    first_of_path: dict[tuple, int] = {}
    alike: dict[tuple, tuple[int, ...]] = {}
    firsts = []
    keys = zip(folders, map(posixpath.basename, paths), map(canonical, shared.ids), strict=True)
    for row, key in enumerate(keys):
        firsts.append(first := next((k for k in alike.get(key, ()) if are_one(row, k)), row))
        if first != row:
            if 0 in sizes[first]:
                sizes[first] = sizes[row]
                images.heights[rows[first]], images.widths[rows[first]] = sizes[row]
            continue
        alike[key] = (*alike.get(key, ())[-_COMPARED:], row)
        if has_folders and paths[row]:
            other = first_of_path.setdefault((folders[row], paths[row]), row)
            if files[other] != files[row]:
                raise InputError(
                    f"{paths[row]!r} is {_describe(images, sources, rows.item(other))}, but "
                    f"{_describe(images, sources, rows.item(row))}. {OWN_FOLDERS}; otherwise "
                    "give it one id and size."
                )
    if firsts == list(range(len(rows))):
        return images, None
    first_of = np.arange(len(images))
    first_of[rows] = rows[firsts]
    # A later file fills in what is missing.
    for name, column in input_columns(Level.IMAGE).items():
        values = images.columns[name]
        for row in np.flatnonzero(first_of != np.arange(len(images))).tolist():
            if np.array_equal(values[first_of[row]], column.all_missing(1)[0], equal_nan=True):
                values[first_of[row]] = values[row]
    kept, merged = np.unique(first_of, return_inverse=True)
    return images.take(kept), merged.astype(np.int32)


def _possibly_shared(images: ImageTable, has_folders: bool) -> NDArray[np.int64]:
    """The rows whose id and base name, or whose path, may recur."""
    names = (plain_path(name).rpartition("/")[2] for name in images.file_names)
    found = recurring(zip(names, map(canonical, images.ids), strict=True), len(images))
    if has_folders:
        found |= recurring(map(plain_path, images.file_names), len(images))
    return np.flatnonzero(found)


def _describe(images: ImageTable, sources: FileTable, row: int) -> str:
    return (
        f"image {images.ids[row]!r} of {images.heights[row]} x {images.widths[row]} in "
        f"{sources.files[images.file[row]].name}"
    )
