"""Decide which of several files' images, categories and annotations are the same."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations import voc
from workflow.annotations.table import AnnotationTable, Category, ImageTable, Role
from workflow.errors import InputError
from workflow.ids import canonical
from workflow.io.image_folder import name_one_file, plain_path

_COMPARED = 16  # of the images with one id and name, so that thousands take no quadratic time
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_OWN_FOLDERS = "If they are different images, give each file its own folder with --images"


def merge_categories(table: AnnotationTable) -> AnnotationTable:
    merged = distinct_categories(table.categories)
    row_of = {_key(category): row for row, category in enumerate(merged)}
    rows = np.array([row_of[_key(category)] for category in table.categories] + [-1], np.int32)
    annotations = replace(table.annotations, category=rows[table.annotations.category])
    return replace(table, categories=merged, annotations=annotations)


def distinct_categories(categories: list[Category]) -> list[Category]:
    """Those of one name are one, with the first id. Those without an id are given one."""
    merged: dict[tuple, Category] = {}
    for category in categories:
        if category.id is not None:
            merged.setdefault(_key(category), category)
    without_id = [each for each in categories if _key(each) not in merged]
    names = sorted({each.name for each in without_id if each.role == Role.THING})
    if not merged and 2 * len(set(names) & set(voc.CLASSES)) > len(names):
        names = list(dict.fromkeys([*voc.CLASSES, *names]))
    numbers = [each.id for each in merged.values() if isinstance(each.id, int)]
    for number, name in enumerate(names, max(numbers, default=0) + 1):
        merged[_key(Category(number, name))] = Category(number, name)
    for category in without_id:
        merged.setdefault(_key(category), msgspec.structs.replace(category, id=0))
    return list(merged.values())


def _key(category: Category) -> tuple:
    return category.name, category.role, category.repeat


def merge_images(table: AnnotationTable, has_folders: bool) -> AnnotationTable:
    """Images of one id, name, size and folder are one. Others stay apart, whatever their ids."""
    is_voc = [file.is_xml for file in table.files]
    images = _without_stale_names(table.images, is_voc)
    rows = _possibly_shared(images, has_folders)
    shared = images.take(rows)
    files, folders = shared.file.tolist(), shared.folders.tolist()
    paths = list(map(plain_path, shared.file_names))
    sizes = list(zip(shared.heights.tolist(), shared.widths.tolist(), strict=True))

    def are_one(row: int, other: int) -> bool:
        return (
            files[row] != files[other]
            and not (is_voc[files[row]] and is_voc[files[other]])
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


def _without_stale_names(images: ImageTable, is_voc: list[bool]) -> ImageTable:
    """Renaming an image and its XML leaves the old name inside, so several may share one."""
    rows = np.flatnonzero(np.array(is_voc)[images.file]).tolist()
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
        _refuse_chance_likeness(table, rows)
    rows = rows[_in_several_files(annotations.category[rows], annotations.file[rows])]
    rows = rows[np.argsort(~np.array(table.has_masks)[annotations.file[rows]], kind="stable")]
    boxes = annotations.boxes.take(rows)
    repeats = np.zeros(len(annotations), np.bool_)
    first_file: dict[tuple, int] = {}
    columns = (annotations.image, annotations.category, annotations.file)
    for index, (*key, file) in enumerate(zip(*(c[rows].tolist() for c in columns), strict=True)):
        box = tuple(map(float, _NUMBER.findall(boxes.text(index))))
        repeats[rows[index]] = any(box) and first_file.setdefault((*key, box), file) != file
    return repeats


def _refuse_chance_likeness(table: AnnotationTable, rows: NDArray[np.int64]) -> None:
    """Exports number and name their frames alike. Stuff from elsewhere is meant to be joined."""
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
