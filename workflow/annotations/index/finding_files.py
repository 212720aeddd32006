"""List the annotation files in the paths, folders, globs, URLs and archives that a user gives."""

import glob
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from workflow.annotations.file_lists import FileList
from workflow.annotations.index.listed_splits import one_split
from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.formats.listings import MAC_FOLDER, folder_of_pattern, is_hidden
from workflow.formats.registry import folder_formats, suffixes
from workflow.formats.splits import splits_by_path
from workflow.formats.voc.voc_masks import masks_without_xml
from workflow.formats.yolo.sightings import TextFiles
from workflow.io.files import InputFile
from workflow.io.scratch import Scratch
from workflow.io.unpacking import first_members, unpack_tar

_STORE_MARKER = "_workflow/job.json"
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TARS_SAMPLED = 16
_IN_A_TAR = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, _TARS))}))(?:/(.*))?", re.I | re.DOTALL)


@dataclass(frozen=True)
class Tar:
    """A tar's members are known only once it has been read. member: the path meant in it.

    is_chosen: it is all of the chosen split.
    """

    file: InputFile
    member: str = ""
    is_chosen: bool = False


def find_files(given: InputFile, choices: Choices) -> list[FileList | Tar]:
    """What one argument names, by name within a folder or a glob.

    A glob names its files as a shell would, so only folders are searched for splits.
    """
    if (tar := _tar_in(given)) is not None:
        return [tar]
    known = suffixes(choices.format)
    if not known or _has_suffix(given.name, _descriptions(choices)):
        found = _paired_files(given, choices)
    elif glob.has_magic(given.name) and not given.exists():
        others: list[tuple[str, int]] = []
        found = _annotation_files(given, given.glob(), choices, others)
        # Under ** the folders' files are listed already.
        for path, _ in [] if "**" in given.path else sorted(others):
            if (folder := given.sibling(path)).is_folder() and MAC_FOLDER not in path:
                found += _search(folder, choices)
    elif not _has_suffix(given.name, known) and given.is_folder():
        found = _search(given, choices)
    else:
        return [_in_context(FileList.of(given.rereadable()), choices)]
    if not found:
        wanted = f"{' or '.join(known)} file" if known else f"{choices.format} data set"
        raise InputError(f"{given.name}: there is no {wanted} there. Check the path.")
    return found


def find_members(scratch: Scratch, tar: Tar, choices: Choices) -> list[FileList]:
    """Read a tar, copy what formats may need of it into `scratch`, and list the files there."""
    choices = replace(choices, split=None) if tar.is_chosen else choices
    known, kinds = suffixes(choices.format), set[bool]()
    wanted = (*suffixes(), *_descriptions(choices), ".png", ".txt", ".csv", ".names", ".data")

    def is_wanted(path: str) -> bool:
        if _has_suffix(path, known) and (glob.has_magic(tar.member) or path.startswith(tar.member)):
            kinds.add(_is_extra(path, choices))
        return path == tar.member or _has_suffix(path, wanted)

    top = unpack_tar(scratch, tar.file, is_wanted) if known else None
    if top is None or False not in kinds:  # Only a format of folders needs the images too.
        top = unpack_tar(scratch, tar.file, lambda path: True)
    found = find_files(top.sibling(tar.member) if tar.member else replace(top, size=0), choices)
    if not all(isinstance(each, FileList) for each in found):
        raise InputError(f"{tar.file.name}: it holds other tars. Unpack it first.")
    return [each for each in found if isinstance(each, FileList)]


def _tar_in(given: InputFile) -> Tar | None:
    path, is_signed, _ = given.path.partition("?")
    if is_signed and given.system.url.startswith("http") and path.lower().endswith(_TARS):
        return Tar(given.measured())
    if not (parts := _IN_A_TAR.fullmatch(given.path)):
        return None
    file = given.sibling(parts[1])
    is_tar = not file.is_folder() and (file.exists() or not glob.has_magic(given.name))
    return Tar(file.measured(), (parts[2] or "").strip("/")) if is_tar else None


def _has_suffix(name: str, known: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(known)


def _descriptions(choices: Choices) -> tuple[str, ...]:
    return tuple(suffix for each in folder_formats(choices.format) for suffix in each.descriptions)


def _is_extra(path: str, choices: Choices) -> bool:
    name = posixpath.basename(path).lower()
    return any(name in each.extras for each in folder_formats(choices.format))


def _in_context(files: FileList, choices: Choices, top: InputFile | None = None) -> FileList:
    return files.with_context(
        format=choices.format, split=choices.split, images=choices.images, top=top
    )


def _search(folder: InputFile, choices: Choices) -> list[FileList | Tar]:
    texts = TextFiles(folder)
    found = _annotation_files(folder, texts.listing(), choices)
    if found and isinstance(files := found[0], FileList):
        are_extras = all(_is_extra(path, choices) for path in files.each_path())
        if are_extras and (paired := _paired_files(folder, choices)):
            return paired
        if choices.format == "auto":
            texts.refuse_labels(files[0], len(files))
        files = one_split(folder, files, choices)
        if files and files[0].is_xml and not (choices.has_subset or files.context(0).subset):
            files = files.with_context(problems=masks_without_xml(folder, files.each_path))
        return [files]
    tars = {each.file.path: each for each in found if isinstance(each, Tar)}
    if not tars:
        return _paired_files(folder, choices)
    if choices.has_subset and choices.split is None:
        return found
    is_chosen = splits_by_path(folder.name, tars.keys, choices.split)
    return (
        [Tar(tars[p].file, is_chosen=True) for p in filter(is_chosen, tars)] if is_chosen else found
    )


def _paired_files(given: InputFile, choices: Choices) -> list[FileList | Tar]:
    """The files of the first format of folders that finds its data set here."""
    for format in folder_formats(choices.format):
        if (pairs := format.list_pairs(given, choices)) is not None:
            files = FileList.found(given, pairs.files).with_context(
                format=format.name,
                shared=pairs.shared,
                image_folder=pairs.image_folder,
                problems=pairs.problems,
            )
            return [files] if files else []
    return []


def _annotation_files(
    given: InputFile,
    listing: Iterable[tuple[str, int]],
    choices: Choices,
    others: list | None = None,
) -> list[FileList | Tar]:
    """The annotation files in a listing or, if it has none, its tars.

    Hidden files, and those of our own stores, are passed over. Any others are added to `others`.
    """
    known, stores, tars = suffixes(choices.format), [], []
    top = given.path + "/"

    def wanted() -> Iterator[tuple[str, int]]:
        for path, size in listing:
            if path.endswith(_STORE_MARKER):
                stores.append(path.removesuffix(_STORE_MARKER))
            elif _has_suffix(path, known):
                yield from [] if is_hidden(path, top) else [(path, size)]
            elif path.lower().endswith(_TARS) and not is_hidden(path, top):
                tars.append((path, size))
            elif others is not None:
                others.append((path, size))

    files = FileList.found(given, wanted())
    if starts := tuple(stores):
        is_stored = np.array([path.startswith(starts) for path in files.each_path()], np.bool_)
        files = files.take(np.flatnonzero(~is_stored))
    if not files:
        return [Tar(given.sibling(*each)) for each in sorted(tars)]
    _refuse_unread_tars(given, files, sorted(tars), known)
    return [_in_context(files, choices, folder_of_pattern(given))]


def _refuse_unread_tars(
    given: InputFile, files: FileList, tars: list[tuple[str, int]], known: tuple[str, ...]
) -> None:
    """Raise if a tar has annotation files that are not among the `files` beside it.

    Tars of images, and those that have been unpacked there, are usual.
    """
    sample = [given.sibling(*each) for each in tars[:: len(tars) // _TARS_SAMPLED + 1]]
    members = {
        posixpath.basename(path): tar
        for tar in sample
        for path in first_members(tar)
        if _has_suffix(path, known) and not is_hidden(path, "")
    }
    for path in files.each_path() if members else ():
        members.pop(posixpath.basename(path), None)
    for name, tar in members.items():
        raise InputError(
            f"{given.name}: there are annotation files here, such as {files[0].name}, and others "
            f"in a tar, such as {name} in {tar.name}. Give a glob of the files, of the tars, "
            "or both."
        )
