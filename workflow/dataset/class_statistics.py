"""A store's statistics for each class, and the loss weights that follow from them."""

from copy import copy
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from workflow.errors import StoreError
from workflow.store.stored_counts import Statistics

Weighting = Literal["median-frequency", "inverse", "inverse-sqrt", "inverse-log"]
Measure = Literal["pixels", "objects", "images"]

NOT_GATHERED = (
    "the release that wrote this store gathered no class statistics. Rebuild it with --overwrite "
    "to get them"
)
_ENET_OFFSET = 1.02


@dataclass(frozen=True)
class ClassStatistics:
    """Each array is int64 (num_classes,), by label.

    objects: crowds included. images: those with an object of the class; for the background, those
        with a pixel of it. rois: the positive ones.
    small, medium, large: objects of under 32 x 32 pixels, between, and of 96 x 96 or more.
    pixels: in `semantic`. image_pixels: all pixels of the images whose `semantic` has the label.
    """

    objects: NDArray[np.int64]
    crowds: NDArray[np.int64]
    images: NDArray[np.int64]
    rois: NDArray[np.int64]
    small: NDArray[np.int64]
    medium: NDArray[np.int64]
    large: NDArray[np.int64]
    pixels: NDArray[np.int64]
    image_pixels: NDArray[np.int64]
    ignored_pixels: int
    total_pixels: int

    @classmethod
    def of(cls, root: str, stored: Statistics | None, num_classes: int) -> Self:
        if stored is None:
            raise StoreError(f"{root}: {NOT_GATHERED}.")
        sparse = dict(stored.columns())
        labels = sparse.pop("label")
        sparse["medium"] = sparse["objects"] - sparse["small"] - sparse["large"]
        dense = {name: np.zeros(num_classes, np.int64) for name in sparse}
        for name, values in sparse.items():
            dense[name][labels] = values
        return cls(**dense, ignored_pixels=stored.ignored_pixels, total_pixels=stored.pixels)

    def copy(self) -> Self:
        """The same statistics, in new arrays."""
        return type(self)(*map(copy, vars(self).values()))

    @property
    def pixel_share(self) -> NDArray[np.float64]:
        """(num_classes,), each class's fraction of all pixels, ignored ones included."""
        return self.pixels / max(self.total_pixels, 1)

    def weights(self, method: Weighting, by: Measure) -> NDArray[np.float32]:
        """Loss weights (num_classes,), 0 for an absent label. docs/tools.md has the formulas."""
        for name, value, kind in (("method", method, Weighting), ("by", by, Measure)):
            if value not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
        counts = getattr(self, by)
        occurs = counts > 0
        if not occurs.any():
            raise ValueError(f"No class has any {by} in this data set. Choose another by=.")
        share = counts[occurs] / counts.sum()
        if method == "median-frequency":
            frequency = counts[occurs] / self.image_pixels[occurs] if by == "pixels" else share
            values = np.median(frequency) / frequency
        elif method == "inverse-log":
            values = 1 / np.log(_ENET_OFFSET + share)
        else:
            values = share ** (-1 if method == "inverse" else -0.5)
            values /= values @ share  # so that the loss keeps its scale
        weights = np.zeros(len(counts), np.float32)
        weights[occurs] = values
        return weights
