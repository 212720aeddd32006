"""Rename and merge categories by `masks.rename`, and report those that share a name."""

from collections import defaultdict
from dataclasses import replace
from unicodedata import normalize

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.labels import UNLISTED
from workflow.annotations.reading import MergedInput
from workflow.config import Masks
from workflow.errors import InputError, suggest
from workflow.fields import decode_fields, encode_fields
from workflow.formats.documents import Category, Role
from workflow.problems import Kind, Problem


def renamed(data: MergedInput, masks: Masks, may_lack: bool) -> MergedInput:
    """Apply `masks.rename`. may_lack: the input need not have all the old names."""
    if not masks.rename:
        return data
    known = {each.name for each in data.categories if each.role != Role.VOID}
    names = _spelled_as_known(data.title, masks.rename, known)
    for name in () if may_lack else sorted(names.keys() - known):
        raise InputError(
            f"{data.title}: masks.rename has {name!r}, but no category has that name."
            + (suggest(name, known) or " Give names from the file's categories.")
        )
    reserved = [old for old, new in names.items() if new == "background" != old]
    for name in reserved if masks.unlabelled == "background" else ():
        raise InputError(
            f"{data.title}: masks.rename gives {name!r} the name 'background', which is that of "
            "the unlabelled pixels. To leave a class out, list the others in masks.labels."
        )
    groups: dict[str | int, list[Category]] = defaultdict(list)
    keys: list[str | int] = []
    for row, category in enumerate(data.categories):
        name = names.get(category.name, category.name)
        is_class = category.role in (Role.THING, Role.STUFF)
        keys.append(name if is_class and name in names.values() else row)
        groups[keys[-1]].append(category)
    row_of = {key: row for row, key in enumerate(groups)}
    rows = np.array([row_of[key] for key in keys], np.int32)
    return replace(
        data,
        categories=[
            _merged(group, key) if isinstance(key, str) else group[0]
            for key, group in groups.items()
        ],
        used=set(rows[list(data.used)].tolist()),
        spills=replace(data.spills, categories=[rows[each] for each in data.spills.categories]),
    )


def _spelled_as_known(title: str, rename: dict[str, str], known: set[str]) -> dict[str, str]:
    """Accents may be composed or not. A new name that differs only in case would not merge."""
    composed = {normalize("NFC", name): name for name in sorted(known)}

    def spelled(name: str) -> str:
        return name if name in known else composed.get(normalize("NFC", name), name)

    names = {spelled(old): spelled(new) for old, new in rename.items()}
    staying = {name.casefold(): name for name in sorted(known - names.keys())}
    for old, new in names.items():
        if new not in known and (other := staying.get(new.strip().casefold())):
            raise InputError(
                f"{title}: masks.rename gives {old!r} the name {new!r}, which would be a class "
                f"beside {other!r}. To merge them, write {other!r}."
            )
    return names


def _merged(group: list[Category], name: str) -> Category:
    """The category that had the name already; or else the first, with the fields that all share."""
    if own := [each for each in group if each.name == name]:
        return min(own, key=lambda each: each.repeat)
    first, *others = (decode_fields(each.fields) for each in group)
    shared = {
        key: value for key, value in first.items() if all(o.get(key) == value for o in others)
    }
    return msgspec.structs.replace(group[0], name=name, fields=encode_fields(shared))


def same_names(categories: list[Category], labels: NDArray[np.int64]) -> list[Problem]:
    """A problem for each name that several classes have. labels: (C,), each category's."""
    groups: dict[str, dict[int, int]] = defaultdict(dict)
    for row, label in enumerate(labels.tolist()):
        if label != UNLISTED:
            groups[categories[row].name].setdefault(label, row)
    problems = []
    for name, rows in groups.items():
        if len(rows) > 1:
            ids = " and ".join(repr(categories[row].id) for row in rows.values())
            detail = f"{name!r} has the ids {ids}"
            problems.append(Problem(Kind.SAME_NAME, min(rows.values()), None, detail))
    return problems
