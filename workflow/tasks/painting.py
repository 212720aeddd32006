"""What the `masks.*` settings mean: who is painted over whom, and with which value."""

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects
from workflow.config import Config


def painting_order(objects: Objects, config: Config) -> NDArray[np.int64]:
    """The objects (M,), image by image, the lowest first."""
    overlap = config.masks.overlap
    if overlap == "smallest":
        priority = (~objects.is_crowd).astype(np.int64) << 31 | 2**31 - 1 - objects.pixels
    else:
        priority = objects.labels if overlap == "highest-label" else np.zeros_like(objects.labels)
    return np.argsort(objects.image << 32 | priority, kind="stable")


def semantic_palette(objects: Objects, dtype: str, config: Config) -> NDArray:
    """The value of each owner that `merge` gives: nobody, several objects, then each object."""
    ignore = np.iinfo(dtype).max
    unlabelled = ignore if config.masks.unlabelled == "ignore" else 0
    labels = np.where(objects.is_crowd & (config.objects.crowd == "ignore"), ignore, objects.labels)
    return np.concatenate([[unlabelled, ignore], labels]).astype(dtype)


def instance_palette(objects: Objects, dtype: str) -> NDArray:
    numbers = 1 + np.arange(len(objects.image)) - objects.offsets[objects.image]
    return np.concatenate([[0, np.iinfo(dtype).max], numbers]).astype(dtype)
