"""The order in which overlapping objects are painted, and the values that they get."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.masks.merge import FIRST_OBJECT, NO_OBJECT, OVERLAP

OVERLAP_RULES = ("smallest", "last", "highest-label", "ignore")


def painting_order(
    overlap: str,
    layer: NDArray[np.int64] | int,
    labels: NDArray[np.int64],
    is_crowd: NDArray[np.bool_],
    pixels: NDArray[np.int64],
) -> NDArray[np.int64]:
    """Sort M objects from bottom to top within each layer (an image, or its stuff). All (M,)."""
    if overlap == "smallest":
        priority = np.where(is_crowd, 2**31 - 1, 2**32 - 1) - pixels
    else:
        priority = labels.clip(0) if overlap == "highest-label" else np.zeros_like(labels)
    return (layer << 32 | priority).argsort(kind="stable")


def make_palette(
    values: NDArray | Sequence[int], dtype: str | np.dtype, unlabelled: int = 0
) -> NDArray:
    """Map `merge`'s owners to pixel values. values: (M,), each object's; -1 is the ignore index."""
    palette = np.empty(FIRST_OBJECT + len(values), np.int64)
    palette[NO_OBJECT], palette[OVERLAP], palette[FIRST_OBJECT:] = unlabelled, -1, values
    return palette.astype(dtype)  # -1 wraps round to the ignore index
