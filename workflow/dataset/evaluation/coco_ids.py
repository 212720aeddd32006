"""Decide the ids that `to_coco`, the COCO export and `to_coco_results` give.

Each kind of id stays as the input has it if pycocotools can use all of that kind. Otherwise the
whole kind is renumbered.
"""

from array import array
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from workflow.dataset.lazy import lazy
from workflow.dataset.views import View
from workflow.ids import Id, canonical

_LARGEST_EXACT_FLOAT = 2**53


class Numbering(NamedTuple):
    """Ids for COCO output. originals: the input's id for each, or empty if they are unchanged."""

    ids: Sequence[int]
    originals: Sequence[Id | None] = ()

    def part(self, start: int, stop: int) -> "Numbering":
        return Numbering(self.ids[start:stop], self.originals[start:stop])


class CocoIds:
    """A data set's ids in COCO output."""

    def __init__(self, view: View, image_ids: list[Id], category_ids: dict[int, Id]) -> None:
        self._view, self._image_ids, self._category_ids = view, image_ids, category_ids

    @lazy
    def images(self) -> Numbering:
        """The images' ids, by position."""
        return _numbering(self._image_ids)

    def annotations(self) -> Numbering:
        """The objects' ids, image after image."""
        return _numbering(self._view.read("objects/id"), are_matched=True)

    @lazy
    def categories(self) -> dict[int, int]:
        """Category ids by label, in rising order: the input's if they are usable, or the labels."""
        given: dict[int, Any] = dict(sorted(self._category_ids.items()))
        taken = (entry.category_id for entry in self._view.manifest.classes)
        unused = count(max((id_ for id_ in taken if isinstance(id_, int)), default=0) + 1)
        ids = given | dict(zip(sorted(self.clashing_labels), unused, strict=False))
        return ids if _are_usable(list(ids.values())) else {label: label for label in given}

    @lazy
    def has_new_categories(self) -> bool:
        return self.categories != self._category_ids

    @lazy
    def clashing_labels(self) -> set[int]:
        """Classes without objects whose id is also another class's, as `masks.labels` may bring.

        They get new ids, so that the others keep the ids of the annotation file. Objects
        outside the view count too, so that all views of a store agree.
        """
        owners: dict[Id, set[int]] = {}
        for entry in self._view.manifest.classes:
            owners.setdefault(canonical(entry.category_id), set()).add(entry.label)
        shared = {
            label for label, id_ in self._category_ids.items() if len(owners[canonical(id_)]) > 1
        }
        whole = self._view.all_of(self._view.stores)
        return shared and shared - set(np.unique(whole.read("objects/labels")).tolist())


def _numbering(ids: list[Any], are_matched: bool = False) -> Numbering:
    if _are_usable(ids, are_matched):
        return Numbering(ids)
    return Numbering(range(1, len(ids) + 1), ids)


def _are_usable(ids: list[Any], are_matched: bool = False) -> bool:
    """Whether they are distinct integers that fit the int64 arrays in which COCOeval sorts them.

    are_matched: they are annotations' ids, which it keeps in float64 arrays with 0 for no match.
    """
    try:
        rising = np.sort(array("q", ids))
    except (TypeError, OverflowError):
        return False
    if are_matched and ids:
        largest = max(-rising.item(0), rising.item(-1))
        if largest > _LARGEST_EXACT_FLOAT or not rising.all():
            return False
    return bool((rising[1:] != rising[:-1]).all())
