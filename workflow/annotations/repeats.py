"""Find the objects that several files put on one image."""

import os

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.merging import OWN_FOLDERS
from workflow.annotations.table import Annotations, ImageTable, Origin
from workflow.errors import InputError


def find_repeats(
    annotations: Annotations, among: NDArray[np.bool_], origins: list[Origin]
) -> NDArray[np.bool_]:
    """Which annotations `among` (A,) have the class and box of another file's, on the same image.

    The one that stays is the first with masks.
    """
    rows = np.flatnonzero(among)
    rows = rows[_in_several_files(annotations.image[rows], annotations.file[rows])]
    rows = rows[_in_several_files(annotations.category[rows], annotations.file[rows])]
    has_masks = np.array([origin.has_masks for origin in origins])
    rows = rows[np.argsort(~has_masks[annotations.file[rows]], kind="stable")]
    boxes = np.nan_to_num(annotations.boxes[rows])
    repeats = np.zeros(len(annotations), np.bool_)
    first_file: dict[tuple, int] = {}
    columns = (annotations.image, annotations.category, annotations.file)
    for index, (*key, file) in enumerate(zip(*(c[rows].tolist() for c in columns), strict=True)):
        box = tuple(boxes[index].tolist())
        repeats[rows[index]] = any(box) and first_file.setdefault((*key, box), file) != file
    return repeats


def refuse_ambiguous_images(
    annotations: Annotations, things: NDArray[np.bool_], origins: list[Origin], images: ImageTable
) -> None:
    """Raise if files from different folders put `things` (A,) on what seems one image.

    Tools number and name the frames of unrelated exports alike. Stuff is meant to be joined.
    """
    rows = np.flatnonzero(things)
    places = np.unique([os.path.dirname(o.file.name) for o in origins], return_inverse=True)[1]
    rows = rows[_in_several_files(annotations.image[rows], places[annotations.file[rows]])]
    if len(rows):
        image = annotations.image[rows[0]]
        files = np.unique(annotations.file[rows[annotations.image[rows] == image]]).tolist()
        raise InputError(
            f"{origins[files[0]].file.name} and {origins[files[-1]].file.name} both have objects "
            f"on {images.file_names[image]!r}. {OWN_FOLDERS}; if they are the same, give "
            "--images once."
        )


def _in_several_files(keys: NDArray, files: NDArray) -> NDArray[np.bool_]:
    """For each of K annotations, whether another file has its key. keys: from 0."""
    some_file = np.zeros(keys.max(initial=0) + 1, np.int32)
    some_file[keys] = files
    is_shared = np.zeros(len(some_file), np.bool_)
    is_shared[keys[some_file[keys] != files]] = True
    return is_shared[keys]
