"""Have the workers index a job's files, and merge what they report into one list of images."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.file_lists import FileList, FileTable
from workflow.annotations.image_sizes import find_missing_sizes
from workflow.annotations.index.image_names import settle_names
from workflow.annotations.index.indexing import Indexing
from workflow.annotations.index.joining import Extents
from workflow.annotations.index.sharing import SharedInput
from workflow.annotations.index.stages import Indexer
from workflow.annotations.index.workers import Workers
from workflow.annotations.merging import merge_categories, merge_images
from workflow.annotations.spills import Spills
from workflow.annotations.subset import choose_images, read_list
from workflow.annotations.table import ImageTable
from workflow.config import Images
from workflow.errors import InputError
from workflow.formats.documents import Category
from workflow.ids import Id, rising
from workflow.io.image_folder import ImageFolder
from workflow.problems import Kind, Problem, file_to_name
from workflow.wording import counted


@dataclass(frozen=True)
class MergedInput:
    """title: for messages. inputs: the name and digest of all that decided the content.

    folders: of the images. order: (N,), the rows of the images in the subset, in store order.
    used: the rows of the categories that annotations have.
    size: of the text, in bytes. attachments: how many there are. problems: the images'.
    errors: of the files that could not be read, if that was allowed.
    filled: the optional columns that have values, as from `filled_columns`.
    """

    title: str
    inputs: list[tuple[str, str]]
    folders: list[ImageFolder]
    files: FileTable
    images: ImageTable
    order: NDArray[np.int64]
    categories: list[Category]
    used: set[int]
    spills: Spills
    extents: Extents
    size: int
    attachments: int
    filled: dict[str, int]
    problems: list[Problem]
    errors: list[str]

    def image_problem(self, kind: Kind, row: int, detail: str = "") -> Problem:
        images = self.images
        file = file_to_name(self.files.files[images.file[row]].name, self.title)
        return Problem(kind, images.positions.item(row), None, detail, file, images.ids[row])


def read_input(
    shared: SharedInput,
    workers: Workers,
    folder_at: Callable[[str], ImageFolder],
    folders: Sequence[ImageFolder],
    subset: tuple[str, list[Id]] | None,
    settings: Images,
    collects_errors: bool,
) -> MergedInput:
    """folders: none, one for all files, or one for each argument that led to them.

    folder_at: opens the folder at a location that a format gives, if `folders` is empty.
    subset: its name and entries. collects_errors: see `Indexing`.
    """
    is_by_id = settings.order == "id"
    unlisted = [problem for each in shared.files.contexts for problem in each.problems]
    shared = replace(shared, files=(files := shared.files.with_context(problems=())))
    job = Indexing(workers.scratch(), shared.cutting, len(files) > 1, is_by_id, collects_errors)
    indexer = Indexer(shared, workers, job)
    listed, distinct = indexer.list_images(), list(dict.fromkeys(folders))
    if len(distinct) > 1:
        of_argument = np.array([distinct.index(folder) for folder in folders])
        listed = replace(listed, folders=of_argument[files.arguments()[listed.file]])
    elif not distinct:
        places, of_file = indexer.own_image_folders()
        distinct = list(map(folder_at, places))
        listed = replace(listed, folders=of_file[listed.file]) if len(places) > 1 else listed
    joiner = indexer.joiner
    listed, found = settle_names(listed, joiner.files, distinct, settings.named_by, workers)
    images, rows = listed, None
    if job.are_many:
        images, rows = merge_images(listed, joiner.files, bool(distinct))
    order = np.array(rising(images.ids)) if is_by_id else None

    chosen, inputs = _in_subsets(images, files, subset), []
    if subset or any(each.subset for each in files.contexts):
        inputs.append(("subset", hashlib.sha256(chosen.data).hexdigest()))
    unsized = np.flatnonzero(chosen & ((images.heights == 0) | (images.widths == 0)))
    sized, failures = find_missing_sizes(images, files, unsized, distinct, workers)
    for failure in failures:
        job.note(InputError(failure), indexer.errors)
    chosen[np.setdiff1d(unsized, sized)] = False
    if not chosen.any():
        raise InputError("\n".join(indexer.errors))
    if len(distinct) > 1:
        inputs.append(("image folders", hashlib.sha256(images.folders.data).hexdigest()))
    if found:
        inputs.append(("image names", hashlib.sha256(ascii(found).encode()).hexdigest()))
    if sized:
        sizes = np.stack([images.heights, images.widths])
        inputs.append(("image sizes", hashlib.sha256(sizes.data).hexdigest()))

    extents = indexer.index_the_rest(listed, len(images), rows, order)
    categories, merged = merge_categories(joiner.categories)
    others = f" and {counted(len(files) - 1, 'other file')}" if job.are_many else ""
    data = MergedInput(
        title=files[0].name + others,
        inputs=indexer.digests.inputs() + indexer.attached + inputs,
        folders=distinct,
        files=joiner.files,
        images=images,
        order=np.flatnonzero(chosen) if order is None else order[chosen[order]],
        categories=categories,
        used=set(merged[list(joiner.used)].tolist()),
        spills=joiner.spills(job.scratch, merged),
        extents=extents,
        size=joiner.size,
        attachments=joiner.attachments,
        filled=joiner.filled,
        problems=unlisted,
        errors=indexer.errors,
    )
    data.problems.extend(data.image_problem(Kind.SIZE_FROM_HEADER, row) for row in sized)
    return data


def _in_subsets(
    images: ImageTable, files: FileList, subset: tuple[str, list[Id]] | None
) -> NDArray[np.bool_]:
    """Which images (N,) are in the user's subset, and in their own file's list of a split."""
    chosen = np.ones(len(images), np.bool_)
    for root, context in enumerate(files.contexts):
        if context.subset:
            own = np.flatnonzero(files.root[images.file] == root)
            chosen[own] = choose_images(*read_list(context.subset), images.take(own))
    if subset:
        chosen &= choose_images(*subset, images)
        if not chosen.any():
            raise InputError(f"{subset[0]}: none of its images is in that split. Give only one.")
    return chosen
