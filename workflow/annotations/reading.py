"""Have the workers index a job's files, and merge what they report into one list of images."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.file_lists import FileList, FileTable
from workflow.annotations.image_sizes import find_missing_sizes
from workflow.annotations.index.image_names import settle_names
from workflow.annotations.index.indexed import Indexed, Notes
from workflow.annotations.index.indexing import (
    Indexing,
    index_files,
    index_large_file,
    index_range,
    index_results,
    require_valid_json,
)
from workflow.annotations.index.joining import Extents, Joiner
from workflow.annotations.index.lookups import write_lookup, write_results_lookup
from workflow.annotations.index.sharing import SharedInput
from workflow.annotations.index.workers import Workers
from workflow.annotations.merging import distinct_categories, merge_categories, merge_images
from workflow.annotations.spills import Spills
from workflow.annotations.subset import choose_images, read_list
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.formats.documents import Category, number_repeats
from workflow.formats.splits import choose_split
from workflow.ids import Id, canonical, rising
from workflow.io.files import ReadError
from workflow.io.image_folder import ImageFolder
from workflow.problems import Kind, Problem, file_to_name
from workflow.wording import counted

_FILES_NAMED = 16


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


class Digests:
    """Sums up the files' digests as they come: each by name if they are few, or else as one."""

    def __init__(self, files: FileList) -> None:
        self._files, self._all = files, hashlib.sha256()
        self._named: list[tuple[str, str]] = []

    def add(self, digests: Iterable[tuple[int, str]]) -> None:
        """digests: each after its file's row."""
        for row, digest in digests:
            self._all.update(digest.encode())
            if len(self._files) <= _FILES_NAMED:
                self._named.append((self._files[row].base_name, digest))

    def inputs(self) -> list[tuple[str, str]]:
        """The files' digests, and that of any options and class lists that they are read with."""
        inputs = list(self._named) or [(counted(len(self._files), "file"), self._all.hexdigest())]
        told = [(each.format, each.split, each.shared) for each in self._files.contexts]
        if any(each != ("auto", None, None) for each in told):
            inputs.append(("format and split", hashlib.sha256(ascii(told).encode()).hexdigest()))
        return inputs


def read_input(
    shared: SharedInput,
    workers: Workers,
    folder_at: Callable[[str], ImageFolder],
    folders: Sequence[ImageFolder] = (),
    subset: tuple[str, list[Id]] | None = None,
    is_by_id: bool = False,
    despite_errors: bool = False,
    named_by: str = "auto",
) -> MergedInput:
    """folders: none, one for all files, or one for each argument that led to them.

    folder_at: opens the folder at a location that a format gives, if `folders` is empty.
    subset: its name and entries. is_by_id, despite_errors: see `Indexing`.
    named_by: the setting `images.named_by`.
    """
    unlisted = [problem for each in shared.files.contexts for problem in each.problems]
    shared = replace(shared, files=(files := shared.files.with_context(problems=())))
    job = Indexing(workers.scratch(), shared.cutting, len(files) > 1, is_by_id, despite_errors)
    reader = _Reader(shared, workers, job)
    listed, distinct = reader.list_images(), list(dict.fromkeys(folders))
    if len(distinct) > 1:
        of_argument = np.array([distinct.index(folder) for folder in folders])
        listed = replace(listed, folders=of_argument[files.arguments()[listed.file]])
    elif not distinct:
        places, of_file = reader.own_image_folders()
        distinct = list(map(folder_at, places))
        listed = replace(listed, folders=of_file[listed.file]) if len(places) > 1 else listed
    listed, found = settle_names(listed, reader.joiner.files, distinct, named_by, workers)
    joiner, images, rows = reader.joiner, listed, None
    if job.are_many:
        images, rows = merge_images(listed, joiner.files, bool(distinct))
    order = np.array(rising(images.ids)) if is_by_id else None

    chosen, inputs = np.ones(len(images), np.bool_), []
    lists = {root: each.subset for root, each in enumerate(files.contexts) if each.subset}
    for root, file in lists.items():
        own = np.flatnonzero(files.root[images.file] == root)
        chosen[own] = choose_images(*read_list(file), images.take(own))
    if subset:
        chosen &= choose_images(*subset, images)
        if not chosen.any():
            raise InputError(f"{subset[0]}: none of its images is in that split. Give only one.")
    if subset or lists:
        inputs.append(("subset", hashlib.sha256(chosen.data).hexdigest()))
    unsized = np.flatnonzero(chosen & ((images.heights == 0) | (images.widths == 0)))
    sized, failures = find_missing_sizes(images, files, unsized, distinct, workers)
    reader.note_errors(failures)
    chosen[np.setdiff1d(unsized, sized)] = False
    if not chosen.any():
        raise InputError("\n".join(reader.errors))
    if len(distinct) > 1:
        inputs.append(("image folders", hashlib.sha256(images.folders.data).hexdigest()))
    if found:
        inputs.append(("image names", hashlib.sha256(ascii(found).encode()).hexdigest()))
    if sized:
        sizes = np.stack([images.heights, images.widths])
        inputs.append(("image sizes", hashlib.sha256(sizes.data).hexdigest()))

    extents = reader.index_the_rest(listed, len(images), rows, order)
    categories, merged = merge_categories(joiner.categories)
    others = f" and {counted(len(files) - 1, 'other file')}" if job.are_many else ""
    data = MergedInput(
        title=files[0].name + others,
        inputs=reader.digests.inputs() + reader.attached + inputs,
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
        errors=reader.errors,
    )
    data.problems.extend(data.image_problem(Kind.SIZE_FROM_HEADER, row) for row in sized)
    return data


class _Reader:
    """attached: the name and digest of each large file's attachments."""

    def __init__(self, shared: SharedInput, workers: Workers, job: Indexing) -> None:
        self._shared, self._workers, self._job = shared, workers, job
        self.joiner, self.digests = Joiner(shared.files), Digests(shared.files)
        self.errors: list[str] = []
        self.attached: list[tuple[str, str]] = []
        self._results: list[int] = []
        self._image_folders: list[tuple[int, bytes | None]] = []
        self._long: dict[int, tuple[Notes, range]] = {}  # with the rows of the file's images

    def note_errors(self, found: list[str]) -> None:
        if found and not self._job.despite_errors:
            raise InputError(found[0])
        self.errors += found

    def list_images(self) -> ImageTable:
        """Index every file, but for long lists and results. Returns the images, unmerged."""
        shared, joiner = self._shared, self.joiner
        tasks = self._workers.map(
            _call,
            (self._task(self._job, group) for group in shared.groups),
            list(map(shared.size_of, shared.groups)),
            "Indexing" * (len(shared.groups) > len(shared.large)),
        )
        splits, passed_over = dict[str, str](), ""
        for indexed, group in zip(tasks, shared.groups, strict=True):
            notes, first = indexed.notes, joiner.images.rows
            self.errors += notes.errors
            splits, passed_over = notes.splits | splits, passed_over or notes.passed_over
            self._results += notes.results
            self._image_folders += notes.image_folders
            for name, column in indexed.files.items():
                joiner.files.columns[name][group.start : group.stop] = column
            digests = zip(group, _as_text(indexed.digests.get("files")), strict=False)
            self.digests.add(each for each in digests if each[0] not in notes.results)
            if indexed.images:
                joiner.images.append(indexed.images)
            if notes.long_list:
                self._long[group.start] = notes, range(first, joiner.images.rows)
                joiner.add_spill(indexed, range(0), first)  # It has the images' metadata.
            else:
                joiner.add_spill(indexed, joiner.add_categories(notes.categories, True), first)
        choose_split(shared.files.roots[0].name, splits, None, ", or name each file")
        if not joiner.images.rows:
            self.errors += [passed_over] * bool(passed_over)
            alone = replace(self._job, are_many=False)
            again = [self._task(alone, range(row, row + 1)) for row in self._results]
            for indexed in self._workers.map(_call, again, [0] * len(again)):
                self.errors += indexed.notes.errors
            raise InputError("\n".join(self.errors))
        return ImageTable.from_arrays(joiner.images.columns())

    def own_image_folders(self) -> tuple[list[str], NDArray[np.int64]]:
        """The folders in which the files say that their images are, and each file's (F,).

        There are none unless every file says so.
        """
        files, rows = self._shared.files, dict[str, int]()
        of_file = np.zeros(len(files), np.int64)
        stops = [*(start for start, _ in self._image_folders[1:]), len(files)]
        for (start, path), stop in zip(self._image_folders, stops, strict=True):
            if path is None:
                return [], of_file
            place = files[start].system.location(path.decode(errors="surrogatepass"))
            of_file[start:stop] = rows.setdefault(place, len(rows))
        return list(rows), of_file

    def index_the_rest(
        self, listed: ImageTable, count: int, rows: NDArray[np.int32] | None, order: NDArray | None
    ) -> Extents:
        """Index long lists and results. count: of the merged images.

        rows: each listed image's row among those. order: those rows in store order.
        Either is None if it is 0, 1, 2 and so on.
        """
        joiner, scratch = self.joiner, self._job.scratch
        ranks = None if order is None else np.argsort(order).astype(np.int32)
        if rows is not None:
            joiner.renumber_images(rows)
        elif self._long or self._results:
            rows = np.arange(len(listed), dtype=np.int32)
        for row, (notes, own) in self._long.items():
            if rows is None or row in self._results:
                continue
            ids = listed.ids if len(own) == len(listed) else listed.take(np.array(own)).ids
            keys = [each.key for each in notes.categories]
            categories = keys, np.arange(len(keys), dtype=np.int32)
            lookup = write_lookup(scratch, (ids, rows[own.start : own.stop]), categories, ranks)
            places = joiner.add_categories(notes.categories)
            self._add(row, places, self._index_later(row, lookup))
            used = {k for k, place in enumerate(places) if place in joiner.used}
            joiner.categories[places.start : places.stop] = number_repeats(notes.categories, used)
        file_ranks = None
        if rows is not None and (self._results or self._long) and self._job.are_many:
            has_own, known = bool(joiner.used), distinct_categories(joiner.categories)
            for row in self._results:
                try:
                    self._add_results(row, listed, rows, ranks, known, has_own)
                except InputError as error:
                    if not self._job.despite_errors:
                        raise
                    self.errors.append(str(error))
            file_ranks = np.arange(len(self._shared.files))
            file_ranks[self._results] += len(file_ranks)
        return Extents.of(joiner.take_extents(), count, file_ranks)

    def _task(self, job: Indexing, group: range) -> tuple[Any, ...]:
        if large := self._shared.large.get(group.start):
            return (
                index_large_file,
                job,
                *large,
                group.start,
                self._shared.files.context(group.start),
            )
        return index_files, job, self._shared.files_of(group), group.start

    def _index_later(self, row: int, lookup: str) -> Iterable[Indexed]:
        """Index the annotations of a file that needs a lookup."""
        shared, job, run = self._shared, self._job, self._workers.map
        large = shared.large[row][0] if row in shared.large else None
        notes = self._long[row][0] if row in self._long else Notes()
        if large is None or notes.long_list is None:
            yield from run(index_results, [(job, large or shared.files[row], row, lookup)], [0])
            return
        format, ranges = int(self.joiner.files.columns["format"][row]), notes.long_list.ranges
        arguments = ((job, large, row, format, notes.sample, each, lookup) for each in ranges)
        try:
            yield from run(index_range, arguments, [r.stop - r.start for r in ranges], "Indexing")
        except ReadError:
            raise
        except InputError:
            list(run(require_valid_json, [(large, format, notes.long_list)], [0]))
            raise

    def _add(self, row: int, categories: range, parts: Iterable[Indexed]) -> None:
        attachments, before = hashlib.sha256(), self.joiner.attachments
        for indexed in parts:
            self.joiner.add_spill(indexed, categories)
            self.joiner.files.columns["has_masks"][row] |= indexed.files["has_masks"][0]
            attachments.update(indexed.digests["attachments"].tobytes())
        if self.joiner.attachments > before:
            name = f"the masks of {self._shared.files[row].base_name}"
            self.attached.append((name, attachments.hexdigest()))

    def _add_results(
        self,
        row: int,
        listed: ImageTable,
        rows: NDArray,
        ranks: NDArray | None,
        categories: list[Category],
        has_own: bool,
    ) -> None:
        """Index a model's results, which replace the annotations of the files with their images."""
        joiner, file = self.joiner, self._shared.files[row]

        def index(categories: list[Category]) -> list[Indexed]:
            images = zip(listed.ids, listed.file_names, rows.tolist(), strict=True)
            lookup = write_results_lookup(self._job.scratch, images, categories, ranks)
            return list(self._index_later(row, lookup))

        parts = index(categories)
        if named := {value for part in parts for value in part.notes.named_categories}:
            parts = index(categories := [Category(v, str(v)) for v in sorted(named, key=str)])
        is_named = np.zeros(int(rows.max()) + 2, np.bool_)
        for part in parts:
            is_named[part.extents["image"]] = True
        ids = set(map(canonical, listed.take(np.flatnonzero(is_named[rows])).ids))
        if is_named[-1] and not ids:
            raise InputError(
                f"{file.name}: none of these results is for an image of the other files. Give the "
                "file that lists their images."
            )
        arguments = self._shared.files.arguments()
        listers = set(arguments[listed.file[[canonical(v) in ids for v in listed.ids]]].tolist())
        if file.argument in listers and has_own:
            raise InputError(
                f"{file.name}: these are results, found beside annotations that they would "
                "replace. Name the files that you mean, one by one."
            )
        is_replaced = np.isin(arguments, list(listers))
        is_replaced[self._results] = False
        joiner.files.columns["is_replaced"] |= is_replaced
        self._add(row, joiner.add_categories(categories), parts)
        large = self._shared.large.get(row)
        digests = [large[0].digest] if large else _as_text(parts[0].digests["files"])
        self.digests.add([(row, digests[0])])


def _call(task: Any, *arguments: Any) -> Indexed:
    return task(*arguments)


def _as_text(digests: NDArray | None) -> list[str]:
    return [] if digests is None else [each.hex() for each in digests.tolist()]
