"""Test boxes for a width and a height."""

import numpy as np
from numpy.typing import NDArray


def has_area(boxes: NDArray) -> NDArray[np.bool_]:
    """boxes: (M, 4), x1 y1 x2 y2. Returns (M,)."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
