"""Decide which of several files' images, categories and annotations are the same."""

import os
import posixpath
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import AnnotationTable, ImageTable
from workflow.errors import InputError
from workflow.formats.documents import Category, Role
from workflow.ids import canonical
from workflow.io.image_folder import name_one_file, plain_path
from workflow.schema import Level, input_columns

_COMPARED = 16  # of the images with one id and name, so that thousands take no quadratic time
_OWN_FOLDERS = "If they are different images, give each file its own folder with --images"


def merge_categories(table: AnnotationTable) -> AnnotationTable:
    merged = distinct_categories(table.categories)
    row_of = {_key(category): row for row, category in enumerate(merged)}
    rows = np.array([row_of[_key(category)] for category in table.categories] + [-1], np.int32)
    annotations = replace(table.annotations, category=rows[table.annotations.category])
    return replace(table, categories=merged, annotations=annotations)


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


def merge_images(table: AnnotationTable, has_folders: bool) -> AnnotationTable:
    """Merge images of one id, name, size and folder. Others stay apart, whatever their ids."""
    is_named = [origin.format.is_named_by_image for origin in table.annotations.origins]
    images = _without_stale_names(table.images, is_named)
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
                    f"{paths[row]!r} is {_describe(table, rows.item(other))}, but "
                    f"{_describe(table, rows.item(row))}. {_OWN_FOLDERS}; otherwise give it one "
                    "id and size."
                )
    if firsts == list(range(len(rows))):
        return replace(table, images=images)
    first_of = np.arange(len(images))
    first_of[rows] = rows[firsts]
    for name, column in input_columns(
        Level.IMAGE
    ).items():  # A later file fills in what is missing.
        values = images.columns[name]
        for row in np.flatnonzero(first_of != np.arange(len(images))).tolist():
            if np.array_equal(values[first_of[row]], column.all_missing(1)[0], equal_nan=True):
                values[first_of[row]] = values[row]
    kept, merged = np.unique(first_of, return_inverse=True)
    image = np.append(merged, -1).astype(np.int32)[table.annotations.image]
    return replace(
        table, images=images.take(kept), annotations=replace(table.annotations, image=image)
    )


def _possibly_shared(images: ImageTable, has_folders: bool) -> NDArray[np.int64]:
    """The rows whose id and base name, or whose path, recur. Hashes keep the memory small."""

    def recurs(keys: Iterable[Hashable]) -> NDArray[np.bool_]:
        hashes = np.fromiter(map(hash, keys), np.int64, len(images))
        ranked = np.sort(hashes)
        return np.isin(hashes, ranked[1:][ranked[1:] == ranked[:-1]])

    names = (plain_path(name).rpartition("/")[2] for name in images.file_names)
    found = recurs(zip(names, map(canonical, images.ids), strict=True))
    if has_folders:
        found |= recurs(map(plain_path, images.file_names))
    return np.flatnonzero(found)


def _without_stale_names(images: ImageTable, is_named: list[bool]) -> ImageTable:
    """Name images after their annotation files, where several of those give one file name.

    Renaming an image and its XML leaves the old name inside.
    """
    rows = np.flatnonzero(np.array(is_named)[images.file]).tolist()
    counts = Counter(name for name, _ in {(images.file_names[r], images.ids[r]) for r in rows})
    names = list(images.file_names)
    for row in rows:
        if counts[names[row]] > 1:
            names[row] = f"{images.ids[row]}{posixpath.splitext(names[row])[1]}"
    return replace(images, file_names=names)


def _describe(table: AnnotationTable, row: int) -> str:
    images = table.images
    return (
        f"image {images.ids[row]!r} of {images.heights[row]} x {images.widths[row]} in "
        f"{table.files[images.file[row]].name}"
    )


def find_repeats(
    table: AnnotationTable, kept: NDArray[np.bool_], has_folders: bool
) -> NDArray[np.bool_]:
    """Which `kept` (A,) annotations have the class and box of another file's, on the same image.

    The one that stays is the first with masks. Raises where files only seem to share an image.
    """
    annotations = table.annotations
    listers = np.append(table.images.file, 0).astype(np.int32)
    is_foreign = listers[annotations.image] != annotations.file
    is_shared = np.zeros(len(table.images) + 1, np.bool_)
    is_shared[annotations.image[is_foreign]] = True
    is_shared[-1] = False  # An invalid image is -1.
    rows = np.flatnonzero(kept & is_shared[annotations.image] & (annotations.category >= 0))
    rows = rows[_in_several_files(annotations.image[rows], annotations.file[rows])]
    if not has_folders:
        _refuse_ambiguous_images(table, rows)
    rows = rows[_in_several_files(annotations.category[rows], annotations.file[rows])]
    rows = rows[np.argsort(~np.array(table.has_masks)[annotations.file[rows]], kind="stable")]
    boxes = np.nan_to_num(annotations.boxes[rows])
    repeats = np.zeros(len(annotations), np.bool_)
    first_file: dict[tuple, int] = {}
    columns = (annotations.image, annotations.category, annotations.file)
    for index, (*key, file) in enumerate(zip(*(c[rows].tolist() for c in columns), strict=True)):
        box = tuple(boxes[index].tolist())
        repeats[rows[index]] = any(box) and first_file.setdefault((*key, box), file) != file
    return repeats


def _refuse_ambiguous_images(table: AnnotationTable, rows: NDArray[np.int64]) -> None:
    """Raise if files from different folders put things on what seems one image.

    Tools number and name the frames of unrelated exports alike. Stuff is meant to be joined.
    """
    annotations = table.annotations
    is_thing = np.array([category.role == Role.THING for category in table.categories], np.bool_)
    rows = rows[is_thing[annotations.category[rows]]]
    places = np.unique([os.path.dirname(file.name) for file in table.files], return_inverse=True)[1]
    rows = rows[_in_several_files(annotations.image[rows], places[annotations.file[rows]])]
    if len(rows):
        image = annotations.image[rows[0]]
        files = np.unique(annotations.file[rows[annotations.image[rows] == image]]).tolist()
        raise InputError(
            f"{table.files[files[0]].name} and {table.files[files[-1]].name} both have objects on "
            f"{table.images.file_names[image]!r}. {_OWN_FOLDERS}; if they are the same, give "
            "--images once."
        )


def _in_several_files(keys: NDArray, files: NDArray) -> NDArray[np.bool_]:
    """For each of K annotations, whether another file has its key. keys: from 0."""
    some_file = np.zeros(keys.max(initial=0) + 1, np.int32)
    some_file[keys] = files
    is_shared = np.zeros(len(some_file), np.bool_)
    is_shared[keys[some_file[keys] != files]] = True
    return is_shared[keys]
