"""Run the indexing tasks in their order: files, then long lists, then results."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from operator import call, itemgetter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.index.digests import Digests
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
from workflow.annotations.merging import distinct_categories
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.formats.documents import Category, number_repeats
from workflow.formats.long_lists import LongList
from workflow.formats.splits import choose_split
from workflow.ids import canonical
from workflow.io.files import ReadError


class Indexer:
    """attached: the name and digest of each large file's attachments."""

    def __init__(self, shared: SharedInput, workers: Workers, job: Indexing) -> None:
        self._shared, self._workers, self._job = shared, workers, job
        self.joiner, self.digests = Joiner(shared.files), Digests(shared.files)
        self.errors: list[str] = []
        self.attached: list[tuple[str, str]] = []
        self._results: list[int] = []
        self._last_file = 0  # whose range was awaited last
        self._image_folders: list[tuple[int, bytes | None]] = []
        self._long: dict[int, tuple[Notes, range]] = {}  # with the rows of the file's images

    def list_images(self) -> ImageTable:
        """Index every file, but for long lists and results. Returns the images, unmerged."""
        shared, joiner = self._shared, self.joiner
        tasks = self._workers.map(
            call,
            (self._task(self._job, group) for group in shared.groups),
            list(map(shared.size_of, shared.groups)),
            "Indexing" * (len(shared.groups) > len(shared.large)),
        )
        splits, passed_over, read = dict[str, str](), dict[int, str](), set[int]()
        for indexed, group in zip(tasks, shared.groups, strict=True):
            notes, first = indexed.notes, joiner.images.rows
            self.errors += notes.errors
            splits, passed_over = notes.splits | splits, notes.passed_over | passed_over
            read |= notes.arguments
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
        if lacking := [error for argument, error in passed_over.items() if argument not in read]:
            raise InputError("\n".join(self.errors + lacking))
        if not joiner.images.rows:
            alone = replace(self._job, are_many=False)
            again = [self._task(alone, range(row, row + 1)) for row in self._results]
            for indexed in self._workers.map(call, again, [0] * len(again)):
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
        joiner = self.joiner
        ranks = None if order is None else np.argsort(order).astype(np.int32)
        if rows is not None:
            joiner.renumber_images(rows)
        if not (self._long or self._results):
            return Extents.of(joiner.take_extents(), count, None)
        rows = np.arange(len(listed), dtype=np.int32) if rows is None else rows
        self._add_long_lists(listed, rows, ranks)
        file_ranks = None
        if self._job.are_many:
            has_own, known = bool(joiner.used), distinct_categories(joiner.categories)
            for row in self._results:
                try:
                    self._add_results(row, listed, rows, ranks, known, has_own)
                except InputError as error:
                    self._job.note(error, self.errors)
            file_ranks = np.arange(len(self._shared.files))
            file_ranks[self._results] += len(file_ranks)
        return Extents.of(joiner.take_extents(), count, file_ranks)

    def _task(self, job: Indexing, group: range) -> tuple[Any, ...]:
        """The function that indexes a group, and its arguments."""
        shared, row = self._shared, group.start
        if large := shared.large.get(row):
            return index_large_file, job, *large, row, shared.files.context(row)
        return index_files, job, shared.files_of(group), row

    def _add_long_lists(self, listed: ImageTable, rows: NDArray, ranks: NDArray | None) -> None:
        """Index those that are on their own file's images."""
        joiner = self.joiner

        def lookup_of(row: int) -> str:
            notes, own = self._long[row]
            ids = listed.ids if len(own) == len(listed) else listed.take(np.array(own)).ids
            keys = [each.key for each in notes.categories]
            images, categories = rows[own.start : own.stop], np.arange(len(keys), dtype=np.int32)
            return write_lookup(self._job.scratch, (ids, images), (keys, categories), ranks)

        waiting = [row for row in self._long if row not in self._results]
        while waiting:
            try:
                for row, parts in groupby(self._index_ranges(waiting, lookup_of), itemgetter(0)):
                    own = self._long[row][0].categories
                    self._add(row, places := joiner.add_categories(own), map(itemgetter(1), parts))
                    used = {k for k, place in enumerate(places) if place in joiner.used}
                    joiner.categories[places.start : places.stop] = number_repeats(own, used)
                return
            except InputError as error:
                self._job.note(error, self.errors)
                waiting = [row for row in waiting if row > self._last_file]

    def _index_ranges(
        self, rows: list[int], lookup_of: Callable[[int], str]
    ) -> Iterator[tuple[int, Indexed]]:
        """Index these files' long lists, all at once. Yields each range's result after its row."""
        ranges = [(row, each) for row in rows for each in self._long_list(row).ranges]
        formats, lookup_of = self.joiner.files.columns["format"], lru_cache(1)(lookup_of)
        large = {row: self._shared.large[row][0] for row in rows}
        samples = {row: self._long[row][0].sample for row in rows}
        arguments = (
            (self._job, large[row], row, formats.item(row), samples[row], each, lookup_of(row))
            for row, each in ranges
        )
        sizes = [each.stop - each.start for _, each in ranges]
        results = self._workers.map(index_range, arguments, sizes, "Indexing")
        for row, _ in ranges:
            self._last_file = row
            try:
                yield row, next(results)
            except ReadError:
                raise
            except InputError:
                task = large[row], formats.item(row), self._long_list(row)
                list(self._workers.map(require_valid_json, [task], [0]))
                raise
        next(results, None)  # which ends its progress

    def _long_list(self, row: int) -> LongList:
        return cast(LongList, self._long[row][0].long_list)

    def _index_results(self, row: int, lookup: str) -> list[Indexed]:
        if row in self._long:
            return [part for _, part in self._index_ranges([row], lambda _: lookup)]
        file = self._shared.large[row][0] if row in self._shared.large else self._shared.files[row]
        return list(self._workers.map(index_results, [(self._job, file, row, lookup)], [0]))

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
            return self._index_results(row, lookup)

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


def _as_text(digests: NDArray | None) -> list[str]:
    return [] if digests is None else [each.hex() for each in digests.tolist()]
