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

    def add_tiles(self, tiles: NDArray, starts: NDArray, owners: NDArray, pixels: NDArray) -> None:
        """tiles: (T, 3), as `merge` took them. All four arrays are int64.

        owners, pixels: the rows of those in `Changes`, joined. starts: (T,), where each begins.
        """
        _add_tiles(tiles, starts, owners, pixels, self.visible, self.covered)


@kernel
def _add_tiles(
    tiles: NDArray, starts: NDArray, owners: NDArray, pixels: NDArray, visible: NDArray,
    covered: NDArray,
) -> None:  # fmt: skip
    for tile in range(len(tiles)):
        covered[tiles[tile, 0]] -= pixels[starts[tile]]
        place = starts[tile] + 1
        while owners[place] != OVERLAP:
            visible[owners[place] - FIRST_OBJECT] += pixels[place]
            place += 1
