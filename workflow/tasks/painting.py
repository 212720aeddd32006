"""What the `masks.*` settings mean: who is painted over whom, and with which value."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.annotations.objects import Objects
from workflow.config import Config
from workflow.kernels.merge import Changes, merge


def merge_objects(
    objects: Objects, tiles: NDArray[np.int64], tile_shape: tuple[int, int], config: Config
) -> Changes:
    """tiles: (T, 3), each an image and the row and column of the tile's corner."""
    overlap = config.masks.overlap
    if overlap == "smallest":
        priority = (~objects.is_crowd).astype(np.int64) << 31 | 2**31 - 1 - objects.pixels
    else:
        priority = objects.labels if overlap == "highest-label" else np.zeros_like(objects.labels)
    order = np.argsort(objects.image << 32 | priority, kind="stable")
    return merge(objects.spans, order, objects.offsets, tiles, tile_shape, overlap == "ignore")


def semantic_palette(objects: Objects, dtype: DTypeLike, config: Config) -> NDArray:
    """The value of each owner that `merge` gives: nobody, several objects, then each object."""
    ignore = np.iinfo(np.dtype(dtype)).max
    unlabelled = ignore if config.masks.unlabelled == "ignore" else 0
    labels = np.where(objects.is_crowd & (config.objects.crowd == "ignore"), ignore, objects.labels)
    return np.concatenate([[unlabelled, ignore], labels]).astype(dtype)


def instance_palette(objects: Objects, dtype: DTypeLike) -> NDArray:
    numbers = 1 + np.arange(len(objects.image)) - objects.offsets[objects.image]
    return np.concatenate([[0, np.iinfo(np.dtype(dtype)).max], numbers]).astype(dtype)
