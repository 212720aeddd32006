"""List the annotation files in the paths, folders, globs, URLs and zips that a user gives."""

import glob
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace

from workflow.errors import InputError
from workflow.formats.registry import suffixes
from workflow.io.files import InputFile, shared_folders

_STORE_MARKER = "_workflow/job.json"
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")


def find_files(named: Iterable[InputFile], has_subset: bool) -> list[InputFile]:
    """Each file once: in the order given, and by name within a folder or a glob."""
    found: dict[tuple[str, str], InputFile] = {}
    for argument, given in enumerate(named):
        for file in _expand(replace(given, argument=argument), has_subset):
            found.setdefault((file.system.server, file.path), file)
    if not found:
        raise InputError("No annotation file was given. Give at least one.")
    return list(found.values())


def _expand(given: InputFile, has_subset: bool) -> list[InputFile]:
    """A glob names its files as a shell would, so only folders are searched for splits."""
    if glob.has_magic(given.name) and not given.exists():
        listing = given.glob()
        files = _annotation_files(given, listing)
        others = [given.sibling(path) for path in sorted(listing) if not _has_suffix(path)]
        # Under ** the folders' files are listed already.
        for folder in [] if "**" in given.path else filter(InputFile.is_folder, others):
            files += _search(folder, has_subset)
    elif not _has_suffix(given.name) and given.is_folder():
        files = _search(given, has_subset)
    else:
        return [given.rereadable()]
    if not files:
        raise InputError(
            f"{given.name}: there is no {' or '.join(suffixes())} file there. Check the path."
        )
    return files


def _has_suffix(name: str, known: tuple[str, ...] = ()) -> bool:
    return name.lower().removesuffix(".gz").endswith(known or suffixes())


def _search(folder: InputFile, has_subset: bool) -> list[InputFile]:
    files = _annotation_files(folder, folder.find())
    if files and not has_subset:
        _refuse_splits(folder, files)
    return files


def _annotation_files(given: InputFile, listing: dict[str, int]) -> list[InputFile]:
    """Hidden files, and those of our own stores, are passed over."""
    known = suffixes()
    stores = tuple(
        key.removesuffix(_STORE_MARKER) for key in listing if key.endswith(_STORE_MARKER)
    )
    return [
        given.sibling(key, size)
        for key, size in sorted(listing.items())
        if _has_suffix(key, known)
        and not key.startswith(stores)
        and "/." not in "/" + key[shared_folders(key, given.path + "/") :]
    ]


def _refuse_splits(folder: InputFile, files: list[InputFile]) -> None:
    start = shared_folders(files[0].path, files[-1].path)
    splits = _splits_in({file.path[start:]: file.path[start:] for file in files})
    remedy = "Give the files or the folder of one"
    lists = files[0].beside("ImageSets", up=2)
    if len(splits) < 2 and files[0].is_xml and lists.exists():
        names = {lists.sibling(path).name: posixpath.basename(path) for path in lists.find()}
        splits = _splits_in({name: base for name, base in names.items() if "_" not in base})
        remedy = "Choose one with --subset"
    if len(splits) > 1:
        listed = ", ".join(f"{split} ({name})" for split, name in sorted(splits.items()))
        raise InputError(
            f"{folder.name}: this holds several splits, which would leak into one another: "
            f"{listed}. {remedy}."
        )


def _splits_in(texts: dict[str, str]) -> dict[str, str]:
    """For each split that some text mentions, the first such text's key. None if all are alike."""
    mentions = {
        key: set(_SPLIT.findall(_HUMP.sub(" ", text).lower())) for key, text in texts.items()
    }
    if len({frozenset(splits) for splits in mentions.values() if splits}) < 2:
        return {}
    return {split: key for key, splits in reversed(mentions.items()) for split in splits}
