"""Find the splits of a folder: in its files' paths, or in VOC's ImageSets."""

import posixpath
from collections.abc import Callable

import numpy as np

from workflow.annotations.file_lists import FileList
from workflow.formats.contexts import Choices
from workflow.formats.source import Source
from workflow.formats.splits import choose_split, splits_by_path, splits_named_in
from workflow.io.files import InputFile

_TASKS = ("segmentation", "main")  # VOC's folders of lists, the preferred one first


def one_split(folder: InputFile, files: FileList, choices: Choices) -> FileList:
    """The files of the chosen split. Without a choice, there must be only one."""
    if choices.has_subset and choices.split is None:
        return files
    if is_chosen := splits_by_path(folder.name, files.each_path, choices.split):
        return files.take(_rows(files, is_chosen)).with_context(split=None)
    lists = _image_sets(files)
    entries = {name: frozenset(Source(file).text().split()) for name, file in lists.items()}
    if choices.split is None:
        usual = {name: entries[name] for name in lists if splits_named_in(name) and "/" not in name}
        places = {each: lists[name].name for name, each in reversed(usual.items())}
        choose_split(folder.name, {n: places[e] for n, e in usual.items()}, None, " or --subset")
    elif lists:
        name = choose_split(folder.name, entries, choices.split)
        return files.with_context(split=None, subset=lists[str(name)])
    return files


def _rows(files: FileList, is_chosen: Callable[[str], bool]) -> np.ndarray:
    return np.flatnonzero(np.fromiter(map(is_chosen, files.each_path()), np.bool_, len(files)))


def _image_sets(files: FileList) -> dict[str, InputFile]:
    """VOC's lists of images, each by a name such as `val` and by one such as `Main/val`."""
    first = files[0]
    parts = first.path.lower().split("/")[::-1]
    up = parts.index("annotations") + 1 if "annotations" in parts[1:4] else 2
    spellings = (first.beside(name, up=up) for name in ("ImageSets", "imagesets"))
    if not first.is_xml or not (folder := next(filter(InputFile.exists, spellings), None)):
        return {}
    found = {}
    for path, size in folder.find():
        name, suffix = posixpath.splitext(path.removeprefix(folder.path).strip("/"))
        base = posixpath.basename(name)
        if suffix.lower() == ".txt" and "_" not in base and not base.startswith("."):
            found[name] = folder.sibling(path, size)  # An underscore marks a list for one class.

    def rank(name: str) -> tuple[int, str]:
        task = posixpath.dirname(name).lower()
        return _TASKS.index(task) if task in _TASKS else len(_TASKS), name

    names = sorted(found, key=rank, reverse=True)
    return found | {posixpath.basename(name): found[name] for name in names}
