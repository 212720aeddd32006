"""The statistics that workers gather while they render, in the form that the store keeps."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

_COLUMNS = (
    "label", "objects", "crowds", "small", "large", "images", "rois", "pixels", "image_pixels",
)  # fmt: skip
_SMALL, _LARGE = 32**2, 96**2  # the areas by which COCO's evaluation sorts objects
_WORD = np.dtype("<i8")

Columns = Mapping[str, NDArray[np.int64]]
Terms = dict[str, tuple[NDArray, NDArray | int]]  # by column, labels (K,) and what each adds (K,)


class Statistics(msgspec.Struct, frozen=True):
    """Of one partition, or of a whole store.

    heights, widths: the least and the greatest. pixels: of all images. ignored_pixels: those that
    have the ignore index in `semantic`. voids: regions that are painted so, but are not objects.
    by_label: packed, because every reader of a shard reads its partition's record.
    stacked: the images in which objects overlap, and the format said which is on top.
    """

    heights: tuple[int, int]
    widths: tuple[int, int]
    pixels: int
    ignored_pixels: int
    voids: int
    by_label: bytes
    stacked: int = 0

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        tables = [part.columns() for part in parts]
        joined = {name: np.concatenate([table[name] for table in tables]) for name in _COLUMNS}
        labels = joined.pop("label")
        return cls(
            heights=(min(p.heights[0] for p in parts), max(p.heights[1] for p in parts)),
            widths=(min(p.widths[0] for p in parts), max(p.widths[1] for p in parts)),
            pixels=sum(part.pixels for part in parts),
            ignored_pixels=sum(part.ignored_pixels for part in parts),
            voids=sum(part.voids for part in parts),
            stacked=sum(part.stacked for part in parts),
            by_label=sum_by_label({name: (labels, values) for name, values in joined.items()}),
        )

    def columns(self) -> Columns:
        """Unpack `by_label`: each column (L,), for the L labels that occur, in rising order."""
        planes = np.frombuffer(zlib.decompress(self.by_label), np.uint8)
        planes = planes.reshape(len(_COLUMNS), _WORD.itemsize, -1)
        table = planes.transpose(0, 2, 1).copy().view(_WORD)[..., 0]
        return dict(zip(_COLUMNS, [table[0].cumsum(), *table[1:]], strict=True))


def object_terms(labels: NDArray, is_crowd: NDArray, areas: NDArray) -> Terms:
    """What M objects add to the counts of objects, crowds and sizes. Each argument is (M,)."""
    return {
        "objects": (labels, 1),
        "crowds": (labels[is_crowd], 1),
        "small": (labels[areas < _SMALL], 1),
        "large": (labels[areas >= _LARGE], 1),
    }


def sum_by_label(terms: Terms) -> bytes:
    """Build `Statistics.by_label`."""
    every = np.concatenate([labels for labels, _ in terms.values()])
    occurs = np.zeros(every.max(initial=0) + 1, np.bool_)
    occurs[every] = True
    occurring, place = np.flatnonzero(occurs), np.empty(len(occurs), np.int64)
    place[occurring] = np.arange(len(occurring))
    table = np.zeros((len(_COLUMNS), len(occurring)), _WORD)
    table[0] = np.diff(occurring, prepend=0)
    for name, (labels, values) in terms.items():
        np.add.at(table[_COLUMNS.index(name)], place[labels], values)
    # With the bytes of equal weight together, all but the lowest few compress to nothing.
    planes = table[..., None].view(np.uint8).transpose(0, 2, 1)
    return zlib.compress(planes.tobytes(), 3)
