"""The caller's own pixels, with the methods by which transforms read an `ImageFile`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.images.image_files import Depth, ImageFiles, depth_of
from workflow.images.pixels import Pixels
from workflow.windows import Window


class GivenImage:
    """files: which turn them into RGB; None if they are RGB already."""

    def __init__(self, pixels: Pixels, files: ImageFiles | None = None) -> None:
        values = pixels.values.view()
        values.flags.writeable = False  # so that a result is never the caller's array
        self.described, self.files = replace(pixels, values=values), files
        self.depth: Depth = depth_of(pixels)

    def reduction(self, most: float) -> int:
        return 1

    def values(self, window: Window) -> NDArray:
        return self.described.values[window]

    def rgb(self, window: Window, factor: int) -> NDArray[np.uint8]:
        values = self.values(window)
        return self.files.as_rgb(replace(self.described, values=values)) if self.files else values
