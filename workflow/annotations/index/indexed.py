"""What an indexing task tells the driver. It is kept, so that a resumed job skips the task."""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow.annotations.columns import Columns, from_bytes, to_bytes
from workflow.formats.documents import Category
from workflow.formats.long_lists import LongList
from workflow.ids import Id
from workflow.io.files import InputFile
from workflow.io.scratch import Scratch
from workflow.io.threads import mapping


class Notes(msgspec.Struct):
    """categories: those that the files list. used: the rows of those that annotations have.

    size: of the text, in bytes. attachments: how many there are.
    results: the rows of the files that need other files' images, and so are indexed later.
    long_list, sample: of a large file whose annotations are left to other tasks.
    named_categories: the ids that results give, if no file lists categories.
    splits: those that the files of a folder name inside, each with the first such file.
    passed_over: for an argument, the error of a file of its folder that lacks the chosen split.
    arguments: those of which a file was read.
    filled: from `filled_columns`.
    image_folders: the path of the files' own folder of images, from each row on where it changes.
    """

    categories: list[Category] = []
    used: list[int] = []
    size: int = 0
    attachments: int = 0
    results: list[int] = []
    errors: list[str] = []
    long_list: LongList | None = None
    sample: bytes = b""
    named_categories: list[Id] = []
    splits: dict[str, str] = {}
    passed_over: dict[int, str] = {}
    arguments: set[int] = set()
    filled: dict[str, int] = {}
    image_folders: list[tuple[int, bytes | None]] = []


@dataclass
class Indexed:
    """A few numbers for each file and image. Annotations stay in the spill file `key`.

    files: `FileTable`'s columns. digests: `files`, what identifies each file, and `attachments`,
        the SHA-256 of each of those; both V32. images: `ImageTable`'s. extents: from `pack`.
    """

    key: str = ""
    notes: Notes = field(default_factory=Notes)
    files: Columns = field(default_factory=dict)
    digests: Columns = field(default_factory=dict)
    images: Columns = field(default_factory=dict)
    extents: Columns = field(default_factory=dict)


@dataclass(frozen=True)
class Fresh:
    """spill: the file's content. others: each file that was read or looked for beside the input,
    with the number of the input that led to it, and its SHA-256 or "" if it is missing.
    """

    indexed: Indexed
    spill: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))
    others: list[tuple[int, InputFile, str]] = field(default_factory=list)


class _Saved(msgspec.Struct):
    """crc: of the spill file."""

    notes: Notes
    crc: int
    others: list[tuple[int, bytes, str]]


def remembered(
    scratch: Scratch, identity: Any, files: list[InputFile], index: Callable[[], Fresh]
) -> Indexed:
    """Call `index` and save what it gives, unless an earlier run did so for the same input.

    identity: all that decides the result, other than the files beside `files`.
    """
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    if (earlier := _saved(scratch, name, files)) is not None:
        return earlier
    fresh = index()
    indexed, crc = fresh.indexed, zlib_ng.crc32(fresh.spill.data)
    indexed.key = f"{name}-{crc:x}"
    if len(fresh.spill):
        scratch.write(indexed.key, fresh.spill.data)
    if not indexed.notes.errors:
        others = [(n, f.path.encode(errors="surrogatepass"), sha) for n, f, sha in fresh.others]
        text = np.frombuffer(msgspec.json.encode(_Saved(indexed.notes, crc, others)), np.uint8)
        tables = {name: each for name, each in vars(indexed).items() if isinstance(each, dict)}
        scratch.write(name, to_bytes(tables | {"saved": {"text": text}}))
    return indexed


def _saved(scratch: Scratch, name: str, files: list[InputFile]) -> Indexed | None:
    tables = None
    with suppress(zipfile.BadZipFile, EOFError, ValueError):
        tables = from_bytes(scratch.find(name) or b"")
    if not tables:
        return None
    saved = msgspec.json.decode(tables.pop("saved")["text"].data, type=_Saved)
    key = f"{name}-{saved.crc:x}"
    # A bucket keeps what it has accepted, but a disk may lose what was not synced.
    if not scratch.is_remote and zlib_ng.crc32(scratch.find(key) or b"") != saved.crc:
        return None

    def is_same(other: tuple[int, bytes, str]) -> bool:
        file = files[other[0]].sibling(other[1].decode(errors="surrogatepass"))
        return other[2] == (hashlib.sha256(file.read().data).hexdigest() if file.exists() else "")

    with mapping(is_remote=not files[0].is_local) as each:
        return Indexed(key, saved.notes, **tables) if all(each(is_same, saved.others)) else None
