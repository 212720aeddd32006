"""Count the pixels that each object has in the merged masks, from their changes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel, scalar, u64
from workflow.kernels.masks.merge import FIRST_OBJECT, NO_OBJECT, Changes


@dataclass(frozen=True)
class Coverage:
    """Pixel counts of the merged masks of N images with M objects.

    visible: int64 (M,), where each object is on top. covered: int64 (N,), where any object is.
    """

    object_offsets: NDArray[np.int64]
    visible: NDArray[np.int64]
    covered: NDArray[np.int64]

    @classmethod
    def empty(cls, object_offsets: NDArray[np.int64]) -> Self:
        """Start with counts of zero. object_offsets: (N + 1,)."""
        objects, images = object_offsets[-1], len(object_offsets) - 1
        return cls(object_offsets, np.zeros(objects, np.int64), np.zeros(images, np.int64))

    def add_changes(self, changes: Changes, tiles: NDArray[np.int64]) -> None:
        """Add the pixels of merged tiles. tiles: (T, 3), as `merge` took them."""
        height, width = changes.tile_shape
        images = tiles[:, 0]
        most = (self.object_offsets[images + 1] - self.object_offsets[images]).max()
        pixels = np.empty((len(tiles), FIRST_OBJECT + most), np.int64)
        _count_tiles(
            changes.packed, changes.offsets, self.object_offsets, tiles, height,
            np.empty(width, np.int64), pixels,
        )  # fmt: skip
        self.add_counts(pixels, tiles)

    def add_counts(self, pixels: NDArray[np.int64], tiles: NDArray[np.int64]) -> None:
        """Add results of `count_pixels`: (T, at least FIRST_OBJECT + any image's objects)."""
        _add_counts(pixels, tiles, self.object_offsets, self.visible, self.covered)


@scalar
def count_pixels(
    packed: NDArray, start: int, stop: int, first_object: int, height: int, owners: NDArray,
    pixels: NDArray,
) -> None:  # fmt: skip
    """Count each owner's pixels in a tile, with objects numbered within their image.

    A change moves the rest of its column from one owner to another. All counts start at zero, so
    NO_OBJECT's ends as minus the covered pixels.
    """
    owners[:] = NO_OBJECT
    pixels[:] = 0
    for change in range(u64(start), u64(stop)):
        below = height - (packed[change] >> 48)
        column = packed[change] >> 32 & 0xFFFF
        owner = packed[change] & 0xFFFFFFFF
        owner -= first_object * int(owner >= FIRST_OBJECT)
        pixels[u64(owners[column])] -= below
        pixels[u64(owner)] += below
        owners[column] = owner


@kernel
def _count_tiles(
    packed: NDArray, offsets: NDArray, object_offsets: NDArray, tiles: NDArray, height: int,
    owners: NDArray, pixels: NDArray,
) -> None:  # fmt: skip
    for tile in range(len(tiles)):
        first = object_offsets[tiles[tile, 0]]
        count_pixels(packed, offsets[tile], offsets[tile + 1], first, height, owners, pixels[tile])


@kernel
def _add_counts(
    pixels: NDArray, tiles: NDArray, object_offsets: NDArray, visible: NDArray, covered: NDArray
) -> None:
    for tile in range(len(tiles)):
        image = tiles[tile, 0]
        covered[image] -= pixels[tile, NO_OBJECT]
        first = object_offsets[image]
        for index in range(object_offsets[image + 1] - first):
            visible[first + index] += pixels[tile, FIRST_OBJECT + index]
