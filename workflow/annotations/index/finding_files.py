"""List the annotation files in the paths, folders, globs, URLs and archives that a user gives."""

import glob
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from workflow.annotations.file_lists import FileList
from workflow.errors import InputError
from workflow.formats.registry import suffixes
from workflow.io.files import InputFile, shared_folders
from workflow.io.scratch import Scratch
from workflow.io.unpacking import unpack_tar

_STORE_MARKER = "_workflow/job.json"
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_IN_A_TAR = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, _TARS))}))(?:/(.*))?", re.I | re.DOTALL)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")


@dataclass(frozen=True)
class Tar:
    """A tar's members are known only once it has been read. member: the path meant in it."""

    file: InputFile
    member: str = ""


def find_files(given: InputFile, has_subset: bool) -> list[FileList | Tar]:
    """What one argument names, by name within a folder or a glob.

    A glob names its files as a shell would, so only folders are searched for splits.
    """
    if (tar := _tar_in(given)) is not None:
        return [tar]
    if glob.has_magic(given.name) and not given.exists():
        others: list[tuple[str, int]] = []
        found = _annotation_files(given, given.glob(), others)
        # Under ** the folders' files are listed already.
        for path, _ in [] if "**" in given.path else sorted(others):
            if (folder := given.sibling(path)).is_folder():
                found += _search(folder, has_subset)
    elif not _has_suffix(given.name, suffixes()) and given.is_folder():
        found = _search(given, has_subset)
    else:
        return [FileList.of(given.rereadable())]
    if not found:
        raise InputError(
            f"{given.name}: there is no {' or '.join(suffixes())} file there. Check the path."
        )
    return found


def find_members(scratch: Scratch, tar: Tar, has_subset: bool) -> list[FileList]:
    """Read a tar, copy what formats may need of it into `scratch`, and list the files there."""
    wanted = (*suffixes(), ".png", ".txt")
    top = unpack_tar(
        scratch, tar.file, lambda path: path == tar.member or _has_suffix(path, wanted)
    )
    found = find_files(top.sibling(tar.member) if tar.member else replace(top, size=0), has_subset)
    if not all(isinstance(each, FileList) for each in found):
        raise InputError(f"{tar.file.name}: it holds other tars. Unpack it first.")
    return [each for each in found if isinstance(each, FileList)]


def _tar_in(given: InputFile) -> Tar | None:
    if not (parts := _IN_A_TAR.fullmatch(given.path)):
        return None
    file = given.sibling(parts[1])
    is_tar = not file.is_folder() and (file.exists() or not glob.has_magic(given.name))
    return Tar(file.measured(), (parts[2] or "").strip("/")) if is_tar else None


def _has_suffix(name: str, known: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(known)


def _search(folder: InputFile, has_subset: bool) -> list[FileList | Tar]:
    found = _annotation_files(folder, folder.find())
    if found and not has_subset:
        files = found[0]
        if not isinstance(files, FileList):
            files = FileList.joined([FileList.of(each.file) for each in found])  # type: ignore[union-attr]
        _refuse_splits(folder, files)
    return found


def _annotation_files(
    given: InputFile, listing: Iterable[tuple[str, int]], others: list | None = None
) -> list[FileList | Tar]:
    """The annotation files in a listing or, if it has none, its tars.

    Hidden files, and those of our own stores, are passed over. Any others are added to `others`.
    """
    known, stores, tars = suffixes(), [], []
    top = given.path + "/"

    def is_hidden(path: str) -> bool:
        return "/." in "/" + path and "/." in "/" + path[shared_folders(path, top) :]

    def wanted() -> Iterator[tuple[str, int]]:
        for path, size in listing:
            if path.endswith(_STORE_MARKER):
                stores.append(path.removesuffix(_STORE_MARKER))
            elif _has_suffix(path, known):
                yield from [] if is_hidden(path) else [(path, size)]
            elif path.lower().endswith(_TARS) and not is_hidden(path):
                tars.append((path, size))
            elif others is not None:
                others.append((path, size))

    files = FileList.found(given, wanted())
    if starts := tuple(stores):
        is_stored = np.array([path.startswith(starts) for path in files.each_path()], np.bool_)
        files = files.take(np.flatnonzero(~is_stored))
    return [files] if files else [Tar(given.sibling(*each)) for each in sorted(tars)]


def _refuse_splits(folder: InputFile, files: FileList) -> None:
    start = shared_folders(files[0].path, files[-1].path)
    splits = _splits_in((path[start:], path[start:]) for path in files.each_path())
    remedy = "Give the files or the folder of one"
    lists = files[0].beside("ImageSets", up=2)
    if len(splits) < 2 and files[0].is_xml and lists.exists():
        names = {lists.sibling(p).name: posixpath.basename(p) for p, _ in sorted(lists.find())}
        splits = _splits_in((name, base) for name, base in names.items() if "_" not in base)
        remedy = "Choose one with --subset"
    if len(splits) > 1:
        listed = ", ".join(f"{split} ({name})" for split, name in sorted(splits.items()))
        raise InputError(
            f"{folder.name}: this holds several splits, which would leak into one another: "
            f"{listed}. {remedy}."
        )


def _splits_in(texts: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each split that some text mentions, the first such text's name. None if all are alike.

    texts: each after its name.
    """
    names: dict[frozenset[str], str] = {}
    for name, text in texts:
        if splits := frozenset(_SPLIT.findall(_HUMP.sub(" ", text).lower())):
            names.setdefault(splits, name)
    if len(names) < 2:
        return {}
    return {split: name for splits, name in reversed(names.items()) for split in splits}
