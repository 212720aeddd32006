"""The tasks that index input: a group of small files, a large file, or a range of its long list."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from json import detect_encoding
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.file_lists import FileList, FileTable
from workflow.annotations.image_sizes import check_declared_sizes
from workflow.annotations.index.indexed import Fresh, Indexed, Notes, remembered
from workflow.annotations.index.large_files import Cutting, LargeFile
from workflow.annotations.index.lookups import read_lookup
from workflow.annotations.index.tabulating import (
    Listing,
    filled_columns,
    tabulate_annotations,
    tabulate_images,
)
from workflow.annotations.spills import pack
from workflow.errors import InputError
from workflow.formats.contexts import NO_CONTEXT, Context
from workflow.formats.documents import Category, Document, number_repeats
from workflow.formats.listings import is_image
from workflow.formats.long_lists import LongList, Range, ScannedJson
from workflow.formats.protocol import MISSING, Format
from workflow.formats.registry import FORMATS, format_of, formats_named
from workflow.formats.source import InvalidJson, Source
from workflow.formats.splits import OtherSplits, plain_split, require_named_split
from workflow.formats.values import as_list
from workflow.ids import Id, Positions, canonical, rising
from workflow.io.compression import is_too_expanded, require_usual_expansion
from workflow.io.files import InputFile, explained, has_changed
from workflow.io.image_folder import read_header
from workflow.io.scratch import Scratch
from workflow.io.threads import mapping

_DIGIT = re.compile(rb"\d")  # A piece without one, such as [] or null, holds no outline.
_HEAD_BYTES = 65_536


@dataclass(frozen=True)
class Indexing:
    """What all of a job's indexing tasks share.

    are_many: the job has several files. is_by_id: images are stored in the order of their ids.
    collects_errors: a file that cannot be used is noted, and does not stop the task.
    """

    scratch: Scratch
    cutting: Cutting
    are_many: bool
    is_by_id: bool
    collects_errors: bool

    def note(self, error: InputError, errors: list[str]) -> None:
        """Add an error's message to `errors` if the job collects them, and otherwise raise it."""
        if not self.collects_errors:
            raise error
        errors.append(str(error))


class _Input(NamedTuple):
    """A file that has been hashed. stored: its size. source: unpacks or reads its text."""

    file: InputFile
    digest: str
    stored: int
    source: Callable[[], Source]
    context: Context = NO_CONTEXT


def hash_files(cutting: Cutting, files: FileList) -> list[str]:
    return [_read(cutting, file).digest for file in files]


def index_files(job: Indexing, files: FileList, first: int) -> Indexed:
    """Index small files. first: the row of the first among the job's."""

    def read(row: int) -> _Input:
        file, context = files[row], files.context(row)
        try:
            if context.is_paired:
                return _read_pair(file, context, files.image_name(row))
            return _read(job.cutting, file, context)
        except InputError as error:
            return _Input(file, "", 0, partial(_raise, error))

    with mapping(is_remote=not files[0].is_local) as each:
        inputs = list(each(read, range(len(files))))
    contexts = [each.identity() for each in files.contexts], files.root.tolist()
    identity = first, job.are_many, [(each.file.name, each.digest) for each in inputs], contexts
    listed = [each.file for each in inputs]
    return remembered(job.scratch, identity, listed, partial(_index, job, inputs, first))


def index_large_file(
    job: Indexing, large: LargeFile, scans: NDArray, row: int, context: Context
) -> Indexed:
    """Index all but its long list or, if it has none, all of it. scans: from `scan_blocks`."""

    def index_text(source: Callable[[], Source], long_list: LongList | None = None) -> Fresh:
        given = _Input(large.file, large.digest, size, source, context)
        return _index(job, [given], row, long_list)

    def index() -> Fresh:
        text = large.as_json(scans)
        with suppress(_NotCut):
            return _without_long_list(job, text, context.format, index_text)
        return index_text(lambda: Source(large.file, large.read(0, size)))

    size = large.text.size
    identity = row, job.are_many, large.file.name, large.digest, job.cutting, context.identity()
    try:
        return remembered(job.scratch, identity, [large.file], index)
    except InvalidJson as error:
        job.note(error, (failed := Indexed()).notes.errors)
        return failed


def index_range(
    job: Indexing,
    large: LargeFile,
    row: int,
    format: int,
    sample: bytes,
    within: Range,
    lookup: str,
) -> Indexed:
    """Index some entries of a large file's long list. format: its row in FORMATS."""

    def index() -> Fresh:
        source = large.as_json().entries(within)
        document = FORMATS[format].cut_entries(source, within.first, sample)
        return _index_on(job, lookup, row, source, document, within.first)

    identity = row, large.file.name, large.digest, within, lookup
    return remembered(job.scratch, identity, [large.file], index)


def index_results(job: Indexing, file: InputFile | LargeFile, row: int, lookup: str) -> Indexed:
    """Index all of a file whose annotations are on other files' images."""
    if isinstance(file, LargeFile):
        text = partial(file.read, 0, file.text.size)
        given = _Input(named := file.file, file.digest, 0, lambda: Source(named, text()))
    else:
        given = _read(job.cutting, file)

    def index() -> Fresh:
        source = given.source()
        fresh = _index_on(job, lookup, row, source, format_of(source).cut(source), 0)
        fresh.indexed.notes.size = source.size
        fresh.indexed.digests["files"] = _as_bytes([given.digest])
        return fresh

    return remembered(
        job.scratch, (row, given.file.name, given.digest, lookup), [given.file], index
    )


def require_valid_json(large: LargeFile, format: int, long_list: LongList) -> None:
    """Raise for the file's first error of syntax, with its line."""
    large.as_json().require_valid(FORMATS[format].long_list or "", long_list)


class _NotCut(Exception):
    """The file has no list that workers can share."""


def _without_long_list(
    job: Indexing, text: ScannedJson, name: str, index: Callable[..., Fresh]
) -> Fresh:
    """name: of the formats that it may have."""
    head = text.read(0, min(_HEAD_BYTES, text.size)).tobytes().removeprefix(b"\xef\xbb\xbf")
    if detect_encoding(head) != "utf-8":
        raise _NotCut
    start = Source(text.file, np.frombuffer(head, np.uint8))
    format = next((each for each in formats_named(name) if each.recognises(start)), None)
    if format is None or (member := format.long_list) is None:
        raise _NotCut
    if (found := text.find_list(member, job.cutting.range_bytes(text.size))) is None:
        raise _NotCut
    try:
        if (source := text.shortened(member, found)) is None:
            raise _NotCut
        fresh = index(lambda: source, found)
    except InputError:
        text.require_valid(member, found)
        raise
    if fresh.indexed.notes.errors:
        text.require_valid(member, found)
    elif len(fresh.indexed.images.get("ids", ())) == 1:  # Its annotations need not name the image.
        raise _NotCut
    else:
        fresh.indexed.notes.long_list, fresh.indexed.notes.sample = found, text.sample(found)
        fresh.indexed.notes.size = text.size
    return fresh


def _read(cutting: Cutting, file: InputFile, context: Context = NO_CONTEXT) -> _Input:
    content = file.read()
    if file.is_local and len(content) != file.size:
        raise has_changed(file.name)
    digest = cutting.digest(file, content)
    return _Input(file, digest, len(content), lambda: Source(file, file.unpacked(content)), context)


def _read_pair(file: InputFile, context: Context, image_name: str) -> _Input:
    """Read a file and its image's header. The digest is of all that decides their content."""
    content = np.zeros(0, np.uint8) if file.size == MISSING else file.read()
    header = None
    if folder := context.image_folder:
        header = read_header(folder.beside(image_name, up=0))

    def source() -> Source:
        made = Source(file, content, is_text=not is_image(file.path))
        made.image_name, made.header = image_name, header
        return made

    digest = hashlib.sha256(content.data)
    digest.update(ascii((image_name, header, len(content))).encode())
    return _Input(file, digest.hexdigest(), len(content), source, context)


def _raise(error: Exception) -> Any:
    raise error


def _index(
    job: Indexing, inputs: list[_Input], first: int, long_list: LongList | None = None
) -> Fresh:
    """long_list: the one input has been shortened, and its annotations are left out."""
    indexed = Indexed(files=FileTable.empty_columns(len(inputs)))
    notes, listings, digests = indexed.notes, [], [each.digest for each in inputs]
    categories = _Categories()
    stored = expanded = 0
    for number, each in enumerate(inputs):
        try:
            source = each.source()
            source.context = each.context
            stored, expanded = stored + each.stored, expanded + source.size
            with explained(source.name):  # The limit holds for the files' sum too.
                require_usual_expansion(stored, expanded)
            format = format_of(source)
            if not format.names_splits:
                require_named_split(source.name, source.name, source.split)
            indexed.files["format"][number] = FORMATS.index(format)
            if job.are_many and not format.lists_images:
                notes.results.append(first + number)
                continue
            listing = _list(source, format, first + number, categories)
        except InputError as error:
            if isinstance(error, OtherSplits) and job.are_many and each.context.top:
                notes.passed_over[each.file.argument] = str(error)
                continue
            job.note(error, notes.errors)
            if is_too_expanded(stored, expanded):
                break
            continue
        document = listing.document
        _note_file(notes, listing.file, source, document)
        if long_list:
            listing = replace(listing, document=(document := Document(document.images)))
        listings.append(listing)
        indexed.files["has_masks"][number] = _has_masks(document)
        indexed.files["is_per_image"][number] = job.are_many and document.images.count == 1
        # The digest is of all that decides the content: the PNGs too, and a name that is an id.
        others = [attachment.sha256 for attachment in document.attachments]
        if others := others + [source.file.base_name] * format.is_named_by_image:
            digests[number] = hashlib.sha256("".join([each.digest, *others]).encode()).hexdigest()
    indexed.digests["files"] = _as_bytes(digests)
    if not listings:
        return Fresh(indexed)
    del source  # A large file's text is freed here, unless its pieces are still in it.
    images = tabulate_images(listings)
    indexed.images, notes.categories = images.arrays(), list(categories.rows)
    ranks = np.argsort(rising(images.ids)) if job.is_by_id else None
    return _spilled(indexed, listings, first, ranks)


def _note_file(notes: Notes, row: int, source: Source, document: Document) -> None:
    """Note the size, the split and the folder of images of the job's file `row`."""
    notes.size += source.size
    notes.arguments.add(source.file.argument)
    if document.split and source.context.top:
        notes.splits.setdefault(plain_split(document.split), source.name)
    folder = source.context.image_folder or document.image_folder
    path = folder.path.encode(errors="surrogatepass") if folder else None
    if not notes.image_folders or notes.image_folders[-1][1] != path:
        notes.image_folders.append((row, path))


def _index_on(
    job: Indexing, key: str, row: int, source: Source, document: Document, first: int
) -> Fresh:
    """Index annotations whose images and categories are in the lookup `key`."""
    lookup = read_lookup(job.scratch, key)
    lookup.require_unambiguous(source.name, document.annotations)
    indexed = Indexed(files={"has_masks": np.array([_has_masks(document)])})
    indexed.digests["attachments"] = _as_bytes([each.sha256 for each in document.attachments])
    if not lookup.categories:
        named = set(as_list(document.annotations.get("category_id", ()))) - {None}
        indexed.notes.named_categories = sorted(set(map(canonical, named)), key=repr)
    listing = Listing(row, source.name, document, lookup.images, lookup.categories, first)
    return _spilled(indexed, [listing], row, lookup.ranks)


def _spilled(indexed: Indexed, listings: list[Listing], first: int, ranks: NDArray | None) -> Fresh:
    table = tabulate_annotations(listings)
    spill, indexed.extents = pack(table, ranks)
    indexed.notes.used = np.flatnonzero(np.bincount(table.annotations.category + 1)[1:]).tolist()
    indexed.notes.attachments = len(table.attachments)
    indexed.notes.filled = filled_columns(table, indexed.images)
    others = []
    for listing in listings:
        number, document = listing.file - first, listing.document
        read = document.attachments + document.consulted
        others += [(number, each.file, each.sha256) for each in read]
        others += [(number, file, "") for file in document.missing]
    return Fresh(indexed, spill, others)


def _has_masks(document: Document) -> bool:
    if not document.annotations.count:
        return document.is_fully_annotated
    pieces = document.annotations.get("piece", ())
    for name in "is_box", "left_out":
        if name in document.annotations:
            marks = document.annotations[name]
            pieces = (b"" if mark else piece for piece, mark in zip(pieces, marks, strict=False))
    return bool(document.attachments) or any(map(_DIGIT.search, pieces))


def _as_bytes(digests: Iterable[str]) -> NDArray:
    return np.array([bytes.fromhex(each) for each in digests], "V32")


def _list(source: Source, format: Format, row: int, known: "_Categories") -> Listing:
    """New categories are added to `known`."""
    document = format.cut(source)
    if not format.lists_images:
        raise InputError(
            f"{source.name}: this is a list of results, which says nothing of its images. Give the "
            "file that lists them as well, such as the instances or image-info file."
        )
    images = document.images
    if not images.count:
        raise InputError(f"{source.name}: it lists no images. Check the file, or leave it out.")
    images.setdefault("file_name", [None] * images.count)
    check_declared_sizes(source.name, images)
    image_rows = _unique_positions(source.name, "images", images["id"], images["file_name"])
    if format.applies_exif:
        images["applies_exif"] = [True] * images.count
    return Listing(row, source.name, document, image_rows, known.rows_for(source.name, document))


class _Categories:
    """The distinct categories of a task's files, each with its row."""

    def __init__(self) -> None:
        self.rows: dict[Category, int] = {}
        self._of_lists: dict[int, tuple[list[Category], Positions]] = {}

    def rows_for(self, file: str, document: Document) -> Positions:
        """The row for each of a document's ids. Files that share one list share the result."""
        categories = document.categories
        if earlier := self._of_lists.get(id(categories)):
            return earlier[1]
        keys, names = [each.key for each in categories], [each.name for each in categories]
        own_rows = _unique_positions(file, "categories", keys, names)
        if len(set(names)) < len(names) and not any(each.repeat for each in categories):
            named = set(as_list(document.annotations.get("category_id", ())))
            categories = number_repeats(categories, set(map(own_rows.__getitem__, named)))
        rows = Positions(keys, [self.rows.setdefault(each, len(self.rows)) for each in categories])
        self._of_lists[id(categories)] = categories, rows
        return rows


def _unique_positions(file: str, what: str, ids: Sequence[Id], names: Sequence[Any]) -> Positions:
    positions = Positions(ids)
    if len(positions) < len(ids):
        first = next(row for row, value in enumerate(ids) if positions[value] != row)
        other = positions[ids[first]]
        raise InputError(
            f"{file}: id {ids[first]!r} is given to two {what}, {names[first]!r} ({what}[{first}]) "
            f"and {names[other]!r} ({what}[{other}]), so annotations could mean either. "
            "Give each its own id."
        )
    return positions
