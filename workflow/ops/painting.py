"""Who is painted over whom, and with which value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.masks.merge import FIRST_OBJECT, NOBODY, SEVERAL

OVERLAP_RULES = ("smallest", "last", "highest-label", "ignore")


def painting_order(
    overlap: str,
    layer: NDArray[np.int64] | int,
    labels: NDArray[np.int64],
    is_crowd: NDArray[np.bool_],
    pixels: NDArray[np.int64],
) -> NDArray[np.int64]:
    """M objects, layer by layer (an image, or its stuff), the lowest first. Arrays are (M,)."""
    if overlap == "smallest":
        priority = np.where(is_crowd, 2**31 - 1, 2**32 - 1) - pixels
    else:
        priority = labels.clip(0) if overlap == "highest-label" else np.zeros_like(labels)
    return (layer << 32 | priority).argsort(kind="stable")


def make_palette(
    values: NDArray | Sequence[int], dtype: str | np.dtype, unlabelled: int = 0
) -> NDArray:
    """The value of each owner that `merge` gives. values: (M,), each object's; -1 is ignored."""
    palette = np.empty(FIRST_OBJECT + len(values), np.int64)
    palette[NOBODY], palette[SEVERAL], palette[FIRST_OBJECT:] = unlabelled, -1, values
    return palette.astype(dtype)  # -1 wraps round to the ignore index
