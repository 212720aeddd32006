"""Add up the pixels that each object has in the tiles of the merged masks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel
from workflow.kernels.masks.merge import FIRST_OBJECT, OVERLAP


@dataclass(frozen=True)
class Coverage:
    """Pixel counts of the merged masks of N images with M objects.

    visible: int64 (M,), where each object is on top. covered: int64 (N,), where any object is.
    """

    visible: NDArray[np.int64]
    covered: NDArray[np.int64]

    @classmethod
    def empty(cls, object_offsets: NDArray[np.int64]) -> Self:
        """Start with counts of zero. object_offsets: (N + 1,)."""
        objects, images = object_offsets[-1], len(object_offsets) - 1
        return cls(np.zeros(objects, np.int64), np.zeros(images, np.int64))

    def add_tiles(
        self, tiles: NDArray[np.int64], owners: NDArray[np.int64], pixels: NDArray[np.int64]
    ) -> None:
        """tiles: (T, 3), as `merge` took them. owners, pixels: (T, K), as in `Changes`."""
        _add_tiles(tiles, owners, pixels, self.visible, self.covered)


@kernel
def _add_tiles(
    tiles: NDArray, owners: NDArray, pixels: NDArray, visible: NDArray, covered: NDArray
) -> None:
    for tile in range(len(tiles)):
        covered[tiles[tile, 0]] -= pixels[tile, 0]
        rank = 1
        while owners[tile, rank] != OVERLAP:
            visible[owners[tile, rank] - FIRST_OBJECT] += pixels[tile, rank]
            rank += 1
