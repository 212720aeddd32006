"""Decide which of several files' images, categories and annotations are the same."""

import posixpath
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations import voc
from workflow.annotations.photographs import name_one_file
from workflow.annotations.table import AnnotationTable, Category, Role
from workflow.errors import InputError
from workflow.ids import canonical

_OWN_FOLDERS = "If they are different photographs, give each file its own folder with --images"


def merge_categories(table: AnnotationTable) -> AnnotationTable:
    """Categories of one name are one, with the first id. Those without an id are given one."""
    merged: dict[tuple, Category] = {}
    for category in table.categories:
        if category.id is not None:
            merged.setdefault(_key(category), category)
    without_id = [each for each in table.categories if _key(each) not in merged]
    names = sorted({each.name for each in without_id if each.role == Role.THING})
    if not merged and 2 * len(set(names) & set(voc.CLASSES)) > len(names):
        names = list(dict.fromkeys([*voc.CLASSES, *names]))
    numbers = [each.id for each in merged.values() if isinstance(each.id, int)]
    for number, name in enumerate(names, max(numbers, default=0) + 1):
        merged[_key(Category(number, name))] = Category(number, name)
    for category in without_id:
        merged.setdefault(_key(category), msgspec.structs.replace(category, id=0))
    row_of = {key: row for row, key in enumerate(merged)}
    rows = np.array([row_of[_key(category)] for category in table.categories] + [-1], np.int32)
    annotations = replace(table.annotations, category=rows[table.annotations.category])
    return replace(table, categories=list(merged.values()), annotations=annotations)


def _key(category: Category) -> tuple:
    return category.name, category.role, category.repeat


def merge_images(table: AnnotationTable, has_folders: bool) -> AnnotationTable:
    """Images of one id, name, size and folder are one. Others stay apart, whatever their ids."""
    images = table.images
    files, folders = images.file.tolist(), images.folders.tolist()
    paths = [name.replace("\\", "/").removeprefix("./") for name in images.file_names]
    sizes = zip(images.heights.tolist(), images.widths.tolist(), strict=True)
    keys = zip(
        folders, map(posixpath.basename, paths), map(canonical, images.ids), sizes, strict=True
    )
    first_of_photograph: dict[tuple, int] = {}
    alike: dict[tuple, tuple[int, ...]] = {}
    firsts = []
    for row, (key, path) in enumerate(zip(keys, paths, strict=True)):
        first = row
        for other in alike.get(key, ()):
            if files[other] != files[row] and name_one_file(path, paths[other]):
                first = other
        if first == row:
            alike[key] = (*alike.get(key, ()), row)
        firsts.append(first)
        other = first_of_photograph.setdefault((folders[row], path), row) if has_folders else row
        if path and first == row and files[other] != files[row]:
            raise InputError(
                f"{path!r} is {_describe(table, other)}, but {_describe(table, row)}. "
                f"{_OWN_FOLDERS}; otherwise give it one id and size."
            )
    kept, rows = np.unique(firsts, return_inverse=True)
    annotations = replace(table.annotations, image=np.append(rows, -1)[table.annotations.image])
    return replace(table, images=images.take(kept), annotations=annotations)


def _describe(table: AnnotationTable, row: int) -> str:
    images = table.images
    return (
        f"image {images.ids[row]!r} of {images.heights[row]} x {images.widths[row]} in "
        f"{table.files[images.file[row]].name}"
    )


def find_repeats(
    table: AnnotationTable, kept: NDArray[np.bool_], has_folders: bool
) -> NDArray[np.bool_]:
    """Which `kept` (A,) annotations an earlier file has too, as COCO's keypoints files have.

    Raises where files from different places only seem to share an image.
    """
    annotations = table.annotations
    rows = np.flatnonzero(kept & (annotations.image >= 0) & (annotations.category >= 0))
    rows = rows[_in_several_files(annotations.image[rows], annotations.file[rows])]
    categories = annotations.category[rows]
    shared = rows[_in_several_files(categories, annotations.file[rows])]
    ids, boxes = annotations.ids.take(shared), annotations.boxes.take(shared)
    repeats = np.zeros(len(annotations), np.bool_)
    first_of_object: dict[tuple, int] = {}
    first_of_image: dict[int, int] = {}
    columns = (
        column[shared].tolist()
        for column in (annotations.image, annotations.category, annotations.file)
    )
    for index, (image, category, file) in enumerate(zip(*columns, strict=True)):
        box = boxes.text(index).translate(None, b" \t\r\n")
        key = (image, category, ids.text(index), box)
        repeats[shared[index]] = len(box) > 4 and first_of_object.setdefault(key, file) != file
        other = table.files[first_of_image.setdefault(image, file)], table.files[file]
        if not has_folders and len({posixpath.dirname(each.path) for each in other}) > 1:
            raise InputError(
                f"{other[0].name} and {other[1].name} both annotate "
                f"{table.images.file_names[image]!r} with the same classes. {_OWN_FOLDERS}; if "
                "they are the same, give --images once."
            )
    return repeats


def _in_several_files(keys: NDArray, files: NDArray[np.int32]) -> NDArray[np.bool_]:
    """For each of K annotations, whether another file has its key. keys: from 0."""
    some_file = np.zeros(keys.max(initial=0) + 1, np.int32)
    some_file[keys] = files
    is_shared = np.zeros(len(some_file), np.bool_)
    is_shared[keys[some_file[keys] != files]] = True
    return is_shared[keys]
