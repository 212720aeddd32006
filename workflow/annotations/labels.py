"""Give each category its label."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.label_maps import LabelMap
from workflow.config import Masks
from workflow.errors import InputError, suggest
from workflow.formats.documents import Category, Role
from workflow.ids import canonical, rising

UNLISTED = -1


def assign_labels(
    file: str, categories: list[Category], used: set[int], masks: Masks, fixed: LabelMap | None
) -> NDArray[np.int64]:
    """Each category's label: int64 (categories,), UNLISTED for those that are no class.

    used: the rows of those that have annotations. fixed: what `masks.labels` names, if a file.
    """
    rows = [row for row, each in enumerate(categories) if each.role in (Role.THING, Role.STUFF)]
    labels = np.full(len(categories), UNLISTED)
    listed = [categories[row] for row in rows]
    labels[rows] = _labels(file, listed, [row in used for row in rows], masks, fixed)
    classes = np.count_nonzero(labels != UNLISTED)
    if classes > limits.MAX_CLASSES:
        raise InputError(
            f"{file}: there are {classes:,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "List those that you need in masks.labels."
        )
    return labels


def _labels(
    file: str,
    categories: list[Category],
    are_used: list[bool],
    masks: Masks,
    fixed: LabelMap | None,
) -> Sequence[int]:
    first = masks.first_label
    if fixed:
        choices = zip(categories, are_used, fixed.labels_for(categories), strict=True)
        labels = [_fixed_label(fixed, *choice) for choice in choices]
        if fixed.is_a_selection and set(labels) == {UNLISTED}:
            raise InputError(
                f"{file}: none of its classes has the name of one of {fixed.name}'s, so every mask "
                "would be blank. Give COCO's instances, or list your classes in masks.labels."
            )
        return labels
    if isinstance(masks.labels, tuple):
        by_name = _labels_by_name(file, categories, masks.labels, first)
        return [by_name.get(category.name, UNLISTED) for category in categories]
    if masks.labels == "listed":
        return range(first, first + len(categories))
    if masks.labels == "contiguous":
        return (first + np.argsort(rising([category.id or 0 for category in categories]))).tolist()
    labels = [
        _own_id(file, each, first, used) for each, used in zip(categories, are_used, strict=True)
    ]
    names: dict[int, str] = {}
    for label, category in zip(labels, categories, strict=True):
        if label != UNLISTED and names.setdefault(label, category.name) != category.name:
            raise InputError(
                f'{file}: with masks.labels = "id", {names[label]!r} and {category.name!r} would '
                f'both be {label}. Set masks.labels = "contiguous".'
            )
    return labels


def _fixed_label(fixed: LabelMap, category: Category, is_used: bool, labels: set[int]) -> int:
    if is_used and len(labels) > 1:
        raise InputError(
            f"{fixed.name}: the class {category.name!r} could be label {min(labels)} or "
            f"{max(labels)} there. Give those classes names of their own."
        )
    return min(labels, default=UNLISTED)


def _own_id(file: str, category: Category, first: int, is_used: bool) -> int:
    label = canonical(category.id or 0)
    if isinstance(label, int) and first <= label <= limits.MAX_LABEL:
        return label
    if not is_used:
        return UNLISTED
    cause = (
        'would be painted as background. Set masks.unlabelled = "ignore", or'
        if label == 0
        else f"is not a whole number from {first} to {limits.MAX_LABEL:,}. Set"
    )
    raise InputError(
        f'{file}: with masks.labels = "id", the id {category.id!r} of category {category.name!r} '
        f'{cause} masks.labels = "contiguous".'
    )


def _labels_by_name(
    file: str, categories: list[Category], names: tuple[str, ...], first: int
) -> dict[str, int]:
    known = {category.name for category in categories}
    by_name: dict[str, int] = {}
    for label, name in enumerate(names, first):
        if name not in known:
            raise InputError(
                f"{file}: masks.labels lists {name!r}, but no category has that name."
                + (suggest(name, known) or " List names from the file's categories.")
            )
        if by_name.setdefault(name, label) != label:
            raise InputError(f"{file}: masks.labels lists {name!r} twice. List each class once.")
    if not by_name:
        raise InputError(f"{file}: masks.labels is an empty list. List at least one class.")
    return by_name
