"""How many pixels of the merged masks each object has, counted from their changes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel, scalar, u64
from workflow.kernels.masks.merge import FIRST_OBJECT, NOBODY, Changes


@dataclass(frozen=True)
class Coverage:
    """The merged masks of N images with M objects.

    visible: int64 (M,), where each object is on top. covered: int64 (N,), where any object is.
    """

    object_offsets: NDArray[np.int64]
    visible: NDArray[np.int64]
    covered: NDArray[np.int64]

    @classmethod
    def empty(cls, object_offsets: NDArray[np.int64]) -> Self:
        """object_offsets: (N + 1,)."""
        objects, images = object_offsets[-1], len(object_offsets) - 1
        return cls(object_offsets, np.zeros(objects, np.int64), np.zeros(images, np.int64))

    def add_changes(self, changes: Changes, tiles: NDArray[np.int64]) -> None:
        """tiles: (T, 3), as `merge` took them."""
        height, width = changes.tile_shape
        images = tiles[:, 0]
        most = (self.object_offsets[images + 1] - self.object_offsets[images]).max()
        gains = np.empty((len(tiles), FIRST_OBJECT + most), np.int64)
        _count_tiles(
            changes.packed, changes.offsets, self.object_offsets, tiles, height,
            np.empty(width, np.int64), gains,
        )  # fmt: skip
        self.add_gains(gains, tiles)

    def add_gains(self, gains: NDArray[np.int64], tiles: NDArray[np.int64]) -> None:
        """gains: (T, at least FIRST_OBJECT + any image's objects), from `count_gains`."""
        _add_gains(gains, tiles, self.object_offsets, self.visible, self.covered)


@scalar
def count_gains(
    packed: NDArray, start: int, stop: int, first_object: int, height: int, owners: NDArray,
    gains: NDArray,
) -> None:  # fmt: skip
    """Count what each owner gains over a blank tile, with objects numbered within their image.

    A change takes the rest of its column from one owner and gives it to another.
    """
    owners[:] = NOBODY
    gains[:] = 0
    for change in range(u64(start), u64(stop)):
        below = height - (packed[change] >> 48)
        column = packed[change] >> 32 & 0xFFFF
        owner = packed[change] & 0xFFFFFFFF
        owner -= first_object * int(owner >= FIRST_OBJECT)
        gains[u64(owners[column])] -= below
        gains[u64(owner)] += below
        owners[column] = owner


@kernel
def _count_tiles(
    packed: NDArray, offsets: NDArray, object_offsets: NDArray, tiles: NDArray, height: int,
    owners: NDArray, gains: NDArray,
) -> None:  # fmt: skip
    for tile in range(len(tiles)):
        first = object_offsets[tiles[tile, 0]]
        count_gains(packed, offsets[tile], offsets[tile + 1], first, height, owners, gains[tile])


@kernel
def _add_gains(
    gains: NDArray, tiles: NDArray, object_offsets: NDArray, visible: NDArray, covered: NDArray
) -> None:
    for tile in range(len(tiles)):
        image = tiles[tile, 0]
        covered[image] -= gains[tile, NOBODY]
        first = object_offsets[image]
        for index in range(object_offsets[image + 1] - first):
            visible[first + index] += gains[tile, FIRST_OBJECT + index]
