"""Parse a batch's boxes and segmentations from their JSON text."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations import forms
from workflow.annotations.findings import Findings
from workflow.annotations.segmentations import OUT_OF_RANGE, Segmentations
from workflow.annotations.texts import Texts
from workflow.kernels.codecs.json_numbers import read_plain_lists
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of, owners_of

Form = TypeVar("Form")


class _NumberLists:
    """M JSON texts, with all the plain lists of numbers among them parsed in one call.

    numbers: float64, in order. lengths: (L,), of each list. owners: (L,), the text of each list.
    """

    def __init__(self, texts: Texts, shortest: int) -> None:
        read = read_plain_lists(texts.content, texts.offsets, shortest)
        self.numbers, self.lengths, self.lists = read
        self.owners = owners_of(offsets_of(self.lists))
        self._texts = texts

    def read_slowly(
        self, rows: NDArray[np.bool_], read: Callable[[Any, int], Form], findings: Findings
    ) -> Iterator[tuple[int, Form]]:
        """Decode the marked texts one by one, and `read(value, row)` each."""
        for row in np.flatnonzero(rows & findings.kept).tolist():
            try:
                yield row, read(self._texts.decode(row), row)
            except forms.Invalid as error:
                findings.reject([(row, str(error))])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                findings.reject([(row, f"its geometry cannot be read ({error})")])


def parse_boxes(texts: Texts, findings: Findings) -> NDArray[np.float64]:
    """Returns (M, 4) x y width height; NaN where a box is missing or cannot be used."""
    count = len(findings.kept)
    lists = _NumberLists(texts, 4)
    boxes = np.full((count, 4), np.nan)
    whole = (lists.lengths == 4) & (lists.lists[lists.owners] == 1)
    boxes[lists.owners[whole]] = lists.numbers[np.repeat(whole, lists.lengths)].reshape(-1, 4)
    unread = np.isnan(boxes[:, 0])
    for row, box in lists.read_slowly(unread, lambda value, _: forms.read_box(value), findings):
        boxes[row] = box
    boxes[~np.isfinite(boxes).all(axis=1)] = np.nan
    far = (np.abs(boxes) > limits.MAX_COORDINATE).any(axis=1)
    findings.reject((row, f"its bbox has {OUT_OF_RANGE}") for row in np.flatnonzero(far))
    # Tools write all zeros for "no box".
    boxes[far | (boxes[:, 2:] < 0).any(axis=1) | ~boxes.any(axis=1)] = np.nan
    return boxes


def parse_segmentations(
    texts: Texts,
    known: dict[int, forms.Form],
    heights: NDArray[np.int64],
    widths: NDArray[np.int64],
    findings: Findings,
) -> Segmentations:
    """known: rows that need no parsing. heights, widths: (M,), of each annotation's image."""
    lists = _NumberLists(texts, 6)
    bulk = Polygons(
        lists.numbers.reshape(-1, 2), offsets_of(lists.lengths // 2), offsets_of(lists.lists)
    )

    def read(value: Any, row: int) -> forms.Form:
        return forms.read_segmentation(value, heights.item(row), widths.item(row))

    unread = lists.lists == 0
    unread[list(known)] = False
    others = known | dict(lists.read_slowly(unread, read, findings))
    return Segmentations.gather(bulk, dict(sorted(others.items())), findings)
