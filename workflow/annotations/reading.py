"""Read all of a job's annotation files into one table."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.image_sizes import find_missing_sizes
from workflow.annotations.indexing import Indexed, index_files
from workflow.annotations.joining import Joiner
from workflow.annotations.merging import find_repeats, merge_categories, merge_images
from workflow.annotations.result_files import index_results
from workflow.annotations.subset import choose_images
from workflow.annotations.table import AnnotationTable
from workflow.errors import InputError
from workflow.ids import Id
from workflow.io.files import InputFile
from workflow.io.image_folder import ImageFolder
from workflow.problems import Kind, Problem, file_to_name
from workflow.wording import counted

Group = list[InputFile]
# Applies `index_files` to each group of a data set with many files, and yields in their order.
Indexer = Callable[[list[Group]], Iterable[Indexed]]

GROUP_BYTES = 16_000_000
_GROUP_FILES = 1000
_FILES_NAMED = 16


@dataclass(frozen=True)
class MergedInput:
    """title: for messages. inputs: the name and SHA-256 of all that decided the content.

    folders: of the images. chosen: bool (N,), the images in the subset.
    left_out: bool (A,) for each kind. problems: the images'.
    errors: of the files that could not be read, if that was allowed.
    """

    title: str
    inputs: list[tuple[str, str]]
    folders: list[ImageFolder]
    table: AnnotationTable
    chosen: NDArray[np.bool_]
    left_out: dict[Kind, NDArray[np.bool_]]
    problems: list[Problem]
    errors: list[str]

    def image_problem(self, kind: Kind, row: int, detail: str = "") -> Problem:
        return _image_problem(self.table, self.title, kind, row, detail)


def index_here(groups: list[Group]) -> Iterator[Indexed]:
    return (index_files(group, are_many=True) for group in groups)


def read_input(
    files: list[InputFile],
    folders: Sequence[ImageFolder] = (),
    listed: tuple[str, list[Id]] | None = None,
    indexer: Indexer = index_here,
    despite_errors: bool = False,
) -> MergedInput:
    """folders: none, one for all files, or one for each argument that led to them.

    listed: the subset's name and entries.
    """
    others = f" and {counted(len(files) - 1, 'other file')}" if len(files) > 1 else ""
    title, errors = files[0].name + others, []

    def note_errors(found: list[str]) -> None:
        if found and not despite_errors:
            raise InputError(found[0])
        errors.extend(found)

    table, replaced = _index(files, indexer, note_errors)
    if table is None:
        raise InputError("\n".join(errors))
    distinct = list(dict.fromkeys(folders))
    if len(distinct) > 1:
        of_file = np.array([distinct.index(folders[file.argument]) for file in table.files])
        table = replace(table, images=replace(table.images, folders=of_file[table.images.file]))
    table, left_out = merge_categories(table), {}
    if len(table.files) > 1:
        table = merge_images(table, bool(folders))
        is_replaced = np.zeros(len(table.files), np.bool_)
        is_replaced[replaced] = True
        left_out[Kind.REPLACED] = is_replaced[table.annotations.file]
        left_out[Kind.REPEATED] = find_repeats(table, ~left_out[Kind.REPLACED], bool(folders))
    inputs = _describe_files(table)
    chosen = np.ones(len(table.images), np.bool_)
    if listed:
        chosen = choose_images(*listed, table.images)
        inputs.append(("subset", hashlib.sha256(chosen.data).hexdigest()))
    unsized = np.flatnonzero(chosen & (table.images.heights * table.images.widths == 0))
    sized, failures = find_missing_sizes(table, unsized.tolist(), distinct)
    note_errors(failures)
    chosen[np.setdiff1d(unsized, sized)] = False
    if not chosen.any():
        raise InputError("\n".join(errors))
    problems = [_image_problem(table, title, Kind.SIZE_FROM_HEADER, row) for row in sized]
    if len(distinct) > 1:
        inputs.append(("image folders", hashlib.sha256(table.images.folders.data).hexdigest()))
    if problems:
        sizes = np.stack([table.images.heights, table.images.widths])
        inputs.append(("image sizes", hashlib.sha256(sizes.data).hexdigest()))
    return MergedInput(title, inputs, distinct, table, chosen, left_out, problems, errors)


def _index(
    files: list[InputFile], indexer: Indexer, note_errors: Callable[[list[str]], None]
) -> tuple[AnnotationTable | None, list[int]]:
    """Index all files. Also returns those whose annotations are replaced by a results file's."""
    if len(files) == 1:
        indexed = index_files(files, are_many=False)
        note_errors(indexed.errors)
        return indexed.table, []
    joiner, results = Joiner(), []
    for indexed in indexer(_in_groups(files)):
        note_errors(indexed.errors)
        results += indexed.results
        if indexed.table is not None:
            joiner.add(indexed.table)
        del indexed  # before the next one is read
    if not joiner.tables:
        note_errors([error for file in results for error in index_files([file], False).errors])
        return None, []
    listers, arguments = len(joiner.tables), set()
    has_own = len(joiner.tables[0].annotations) > 0
    for file in results:
        try:
            table, listing = index_results(file, joiner.tables[:listers], has_own)
        except InputError as error:
            note_errors([str(error)])
            continue
        joiner.add(table, refers_back=True)
        arguments |= listing
    listed = (file for table in joiner.tables[:listers] for file in table.files)
    replaced = [row for row, file in enumerate(listed) if file.argument in arguments]
    return joiner.joined(), replaced


def _in_groups(files: list[InputFile]) -> list[Group]:
    groups: list[Group] = [[]]
    size = 0
    for file in files:
        if groups[-1] and (size + file.size > GROUP_BYTES or len(groups[-1]) == _GROUP_FILES):
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return groups


def _describe_files(table: AnnotationTable) -> list[tuple[str, str]]:
    if len(table.files) > _FILES_NAMED:
        digest = hashlib.sha256("".join(table.digests).encode()).hexdigest()
        return [(counted(len(table.files), "file"), digest)]
    return [
        (file.base_name, digest) for file, digest in zip(table.files, table.digests, strict=True)
    ]


def _image_problem(
    table: AnnotationTable, title: str, kind: Kind, row: int, detail: str = ""
) -> Problem:
    images = table.images
    file = file_to_name(table.files[images.file[row]].name, title)
    return Problem(kind, images.positions.item(row), None, detail, file, images.ids[row])
