"""Put the indexing tasks' results together on the driver, which never sees an annotation."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import Columns, GrowingTable
from workflow.annotations.file_lists import FileList, FileTable
from workflow.annotations.index.indexed import Indexed
from workflow.annotations.spills import Spills
from workflow.formats.documents import Category
from workflow.io.scratch import Scratch
from workflow.kernels.ragged import offsets_of, owners_of, stable_order, take_ranges

_FILES_IN_MEMORY = 1000  # With more, their images' ids and names wait in a temporary file.


@dataclass(frozen=True)
class Extents:
    """Where the annotations of N images are: E extents, in the order of the spill files.

    files, counts: (E,). bounds: (E + 1,), in bytes, as if the spill files lay end to end.
    order, offsets: (E,) and (N + 2,), the extents of each image, and last those of no image.
    """

    files: NDArray[np.int32]
    counts: NDArray[np.int32]
    bounds: NDArray[np.int64]
    order: NDArray[np.int32]
    offsets: NDArray[np.int32]

    @classmethod
    def of(cls, columns: Columns, images: int, file_ranks: NDArray | None) -> Self:
        """columns: from `pack`, which this uses up. file_ranks: (F,), the order of the files'
        annotations within an image, if it is not that of the extents.
        """
        files, sizes, image = columns["file"], columns.pop("size"), columns.pop("image")
        image[image < 0] = images
        offsets = offsets_of(np.bincount(image, minlength=images + 1)).astype(np.int32)
        if file_ranks is None:
            order = stable_order(image)
        else:
            by_file = stable_order(file_ranks[files])
            order = by_file[stable_order(image[by_file])]
        return cls(files, columns["count"], offsets_of(sizes), order, offsets)

    def totals(self, values: NDArray) -> NDArray[np.int64]:
        """Sum values (E,) for each image: (N,)."""
        return np.diff(offsets_of(values[self.order])[self.offsets[:-1]])

    def of_images(self, images: NDArray[np.int64]) -> Columns:
        """The extents of K images, for `Spills.unpack`. The row N stands for no image.

        Each one's `image` counts from 0 to K.
        """
        starts, stops = self.offsets[[images, images + 1]].astype(np.int64)
        rows, offsets = take_ranges(self.order, starts, stops)
        return {
            "start": self.bounds[rows],
            "stop": self.bounds[rows + 1],
            "count": self.counts[rows],
            "file": self.files[rows],
            "image": owners_of(offsets).astype(np.int32),
        }


class Joiner:
    """categories: of every task so far, unmerged. used: the rows of those that annotations have.

    size, attachments: the sums of the tasks' notes. filled: the greatest in those.
    """

    def __init__(self, files: FileList) -> None:
        self.files = FileTable(files, FileTable.empty_columns(len(files)))
        self.images, self.extents = GrowingTable(len(files) > _FILES_IN_MEMORY), GrowingTable()
        self.categories: list[Category] = []
        self.used: set[int] = set()
        self.size = self.attachments = 0
        self.filled = Counter[str]()
        self._known: dict[Category, Category] = {}  # so that equal ones are one object
        self._shared: dict[tuple[Category, ...], range] = {}
        self._spills: list[tuple[str, int, range]] = []

    def add_categories(self, categories: list[Category], may_share: bool = False) -> range:
        """Returns their rows. may_share: with an equal list, as most groups of files have."""
        categories = [self._known.setdefault(each, each) for each in categories]
        rows = range(len(self.categories), len(self.categories) + len(categories))
        rows = self._shared.setdefault(tuple(categories), rows) if may_share else rows
        self.categories[rows.start : rows.stop] = categories
        return rows

    def add_spill(self, indexed: Indexed, categories: range, first_image: int = 0) -> None:
        """categories: the rows that its own stand for. first_image: the row of its image 0."""
        self.size += indexed.notes.size
        self.attachments += indexed.notes.attachments
        self.filled |= Counter(indexed.notes.filled)
        self.used.update(categories[row] for row in indexed.notes.used)
        if extents := indexed.extents:
            image = extents["image"]
            self.extents.append(extents | {"image": np.where(image < 0, -1, image + first_image)})
            self._spills.append((indexed.key, int(extents["size"].sum()), categories))

    def renumber_images(self, rows: NDArray[np.int32]) -> None:
        """rows: the new row of each image that the extents so far count through."""
        if self.extents.rows:
            image = self.extents.columns()["image"]
            image[:] = np.append(rows, -1)[image]

    def take_extents(self) -> Columns:
        """All of them, which are then forgotten here."""
        extents, self.extents = self.extents, GrowingTable()
        return extents.columns()

    def spills(self, scratch: Scratch, merged: NDArray[np.int32]) -> Spills:
        """merged: the job's category for each of `categories`."""
        keys, sizes, ranges = zip(*self._spills, strict=True)
        rows = {each: merged[each.start : each.stop] for each in set(ranges)}
        return Spills(scratch, list(keys), offsets_of(sizes), [rows[each] for each in ranges])
