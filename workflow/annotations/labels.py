"""Which label each category gets."""

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.table import AnnotationTable, Category
from workflow.config import Masks
from workflow.errors import InputError, suggest
from workflow.ids import canonical, rising

UNLISTED = -1


def assign_labels(file: str, table: AnnotationTable, masks: Masks) -> NDArray[np.int64]:
    """Each category's label: int64 (categories,), UNLISTED for those that are left out."""
    categories = table.categories
    first = 1 if masks.unlabelled == "background" else 0
    labels = np.full(len(categories), UNLISTED)
    if masks.labels == "contiguous":
        labels[rising([category.id for category in categories])] = first + np.arange(len(labels))
    elif masks.labels == "listed":
        labels = first + np.arange(len(labels))
    elif masks.labels == "id":
        used = set(np.unique(table.annotations.category).tolist())
        for row, category in enumerate(categories):
            labels[row] = _own_id(file, category, first, row in used)
    else:
        by_name = _labels_by_name(file, categories, masks.labels, first)
        labels[:] = [by_name.get(category.name, UNLISTED) for category in categories]
    classes = np.count_nonzero(labels != UNLISTED)
    if classes > limits.MAX_CLASSES:
        raise InputError(
            f"{file}: there are {classes:,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "List those that you need in masks.labels."
        )
    return labels


def _own_id(file: str, category: Category, first: int, is_used: bool) -> int:
    label = canonical(category.id)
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
