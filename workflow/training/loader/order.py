"""An epoch's order of images, and each rank's share of it. Both are pure functions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset
from workflow.dataset.lazy import lazy
from workflow.dataset.whole_columns import image_column, object_columns_by_partition
from workflow.errors import InputError
from workflow.training.loader import random_streams

Selection = Literal["sequential", "shuffled", "random", "class-balanced", "pairs"]
Remainder = Literal["pad", "fill", "drop"]


@dataclass
class Order:
    """Each epoch's images. group_size: of the groups that are all wide or all tall; 0 for none."""

    dataset: Dataset
    selection: Selection
    seed: int
    group_size: int

    def __len__(self) -> int:
        count = len(self.dataset)
        return count + count % 2 if self.selection == "pairs" else count

    def indices(self, epoch: int) -> NDArray[np.int64]:
        """The image at each of the epoch's positions."""
        indices = self._select(random_streams.for_order(self.seed, epoch))
        return self._group(indices) if self.group_size else indices

    def _select(self, random: np.random.Generator) -> NDArray[np.int64]:
        count = len(self.dataset)
        if self.selection == "sequential":
            return np.arange(count)
        if self.selection == "shuffled":
            return random.permutation(count)
        if self.selection == "random":
            return random.integers(count, size=count)
        if self.selection == "pairs":
            return (random.integers(count, size=(len(self) // 2, 1)) + np.arange(2)).ravel() % count
        images, starts, counts = self._by_class
        classes = random.integers(len(starts), size=count)
        return images[starts[classes] + random.integers(counts[classes])]

    def _group(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Group by aspect. Groups follow in the order in which they fill; leftovers come last."""
        filled = np.full(len(indices), len(indices))
        for side in (True, False):
            places = np.flatnonzero(self._is_wide[indices] == side)
            groups = places[: len(places) - len(places) % self.group_size].reshape(
                -1, self.group_size
            )
            filled[groups] = groups[:, -1:]
        return indices[np.lexsort((self._is_wide[indices], filled))]

    @lazy
    def _is_wide(self) -> NDArray[np.bool_]:
        return image_column(self.dataset.reader, "width") > image_column(
            self.dataset.reader, "height"
        )

    @lazy
    def _by_class(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """The images that hold each class, class after class; each class's start, and count."""
        count, parts = len(self.dataset), []
        columns = object_columns_by_partition(self.dataset.reader, "labels", "is_crowd")
        for images, labels, is_crowd in columns:
            parts.append(np.unique((labels.astype(np.int64) * count + images)[~is_crowd]))
        pairs = np.concatenate(parts)
        del parts
        if len(pairs) == 0:
            raise InputError(
                "The store has no objects whose classes could be balanced. Use another selection."
            )
        pairs.sort()
        starts = np.unique(pairs.searchsorted(np.arange(pairs[-1] // count + 1) * count))
        pairs %= count
        return pairs, starts, np.diff(starts, append=len(pairs))


@dataclass(frozen=True)
class Sharding:
    """Each step gives every rank the next `batch_size` positions, rank 0 first.

    remainder: what becomes of a last step that is short; None splits it as it is.
    unit: how many positions stay together.
    """

    batch_size: int
    rank: int
    world_size: int
    remainder: Remainder | None
    unit: int

    def steps(self, start: int, total: int) -> Iterator[tuple[range, int]]:
        """This rank's positions, which pass `total` as padding, and where each step ends."""
        stride = self.batch_size * self.world_size
        for first in range(start, total, stride):
            units = min(total - first, stride) // self.unit
            share, extra = divmod(units, self.world_size)
            if self.remainder == "drop" and first + stride > total:
                return
            if self.remainder is not None:
                is_full = self.remainder == "fill"
                share, extra = self.batch_size // self.unit if is_full else share + (extra > 0), 0
            begin = first + (self.rank * share + min(self.rank, extra)) * self.unit
            size = (share + (self.rank < extra)) * self.unit
            yield range(begin, begin + size), min(first + stride, total)
