"""An epoch's order of images, and each rank's share of it. Both are pure functions."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset
from workflow.dataset.lazy import lazy
from workflow.errors import ConfigError, InputError
from workflow.training.loader import random_streams

Selection = Literal["sequential", "shuffled", "random", "class-balanced", "repeat-factor", "pairs"]
Remainder = Literal["pad", "fill", "drop"]

_LVIS_THRESHOLD = 0.001


@dataclass
class Order:
    """Each epoch's images. group_size: of the groups that are all wide or all tall; 0 for none.

    repeat_threshold: for "repeat-factor", the share of the images under which a class is rare.
    """

    dataset: Dataset
    selection: Selection
    seed: int
    group_size: int
    repeat_threshold: float | None = None

    def __post_init__(self) -> None:
        threshold = self.repeat_threshold
        if not len(self.dataset):
            raise InputError(f"Loader: {self.dataset.location} has no images.")
        if self.selection == "repeat-factor" and threshold is None:
            self.repeat_threshold = _LVIS_THRESHOLD
        elif threshold is not None:
            if self.selection != "repeat-factor":
                raise ConfigError('Loader: repeat_threshold needs selection="repeat-factor".')
            if not (isinstance(threshold, Real) and 0 < threshold <= 1):
                raise ConfigError(
                    f"Loader: repeat_threshold must be above 0 and up to 1, not {threshold!r}."
                )
            self.repeat_threshold = float(threshold)

    def __len__(self) -> int:
        if self.selection == "repeat-factor":
            return self._repeated_length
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
        if self.selection == "repeat-factor":
            return random.permutation(self._repeated(random))
        images, starts, counts = self._by_class
        if len(images) == 0:
            raise InputError(
                "The store has no objects whose classes could be balanced. Use another selection."
            )
        classes = random.integers(len(starts), size=count)
        return images[starts[classes] + random.integers(counts[classes])]

    def _repeated(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Each image as often as its repeat factor says, rounded up or down at random.

        Rounding each on its own would vary the epoch's length. So this is systematic sampling: the
        fractions are laid end to end in random order, and points one apart choose among them.
        """
        fractions, repeats = np.modf(self._repeat_factors)
        repeats = repeats.astype(np.int64)
        order = random.permutation(np.flatnonzero(fractions))
        if extra := len(self) - repeats.sum():
            ends = fractions[order].cumsum()
            spare = ends[-1] - extra  # Only from these starts on do exactly `extra` points fit.
            points = random.uniform(max(spare, 0), min(spare + 1, 1)) + np.arange(extra)
            np.add.at(repeats, order[ends[:-1].searchsorted(points, "right")], 1)
        return np.repeat(np.arange(len(repeats)), repeats)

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
        return self.dataset._view.read("images/width") > self.dataset._view.read("images/height")

    @lazy
    def _by_class(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """The images that hold each class, class after class; each class's start, and count."""
        images, starts = self.dataset._view.class_images(crowds=False)
        starts = np.unique(starts)
        return images, starts[:-1], np.diff(starts)

    @lazy
    def _repeat_factors(self) -> NDArray[np.float64]:
        """(N,), LVIS's: the most of max(1, sqrt(threshold / share)) over an image's classes."""
        (images, starts, counts), factors = self._by_class, np.ones(len(self.dataset))
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            if (factor := ((self.repeat_threshold or 0) * len(factors) / count) ** 0.5) > 1:
                np.maximum.at(factors, images[start : start + count], factor)
        return factors

    @lazy
    def _repeated_length(self) -> int:
        return round(self._repeat_factors.sum())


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
