"""An image's values as its file stores them, and their conversion to 8-bit RGB."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

PixelRange = tuple[float, float]  # the values of black and of white

_VALUES_AT_ONCE = 2**16


@dataclass(frozen=True, slots=True)
class Pixels:
    """A decoded image.

    values: (H, W, bands), of the file's dtype. The first three bands are the colours; of one or
        two bands, the first is grey.
    declared: the range that the file declares.
    shift: how many low bits to drop to bring that range to 8 bits; None to scale and round it.
        The choice for each format is OpenCV's.
    is_inverted: the least value is white.
    """

    values: NDArray
    declared: PixelRange = (0, 255)
    shift: int | None = 0
    is_inverted: bool = False

    @classmethod
    def of_depth(cls, values: NDArray, bits: int) -> "Pixels":
        """values: unsigned, of which the low `bits` bits are in use."""
        return cls(values, (0, 2**bits - 1), bits - 8)

    @property
    def is_deep(self) -> bool:
        """Whether a value has more than 8 bits."""
        return self.values.itemsize > 1

    @property
    def colours(self) -> NDArray:
        """A view (H, W, 3), or (H, W, 1) of a grey image."""
        return self.values[..., : 3 if self.values.shape[2] >= 3 else 1]

    def as_rgb(self, pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
        """Returns (H, W, 3), which may be `values` itself. NaN is black.

        A range that 8 bits cannot hold is meant for the deeper files of a data set, and is not
        applied to an 8-bit file.
        """
        black, white = self.declared
        if pixel_range and not self.is_deep and (pixel_range[0] < black or pixel_range[1] > white):
            pixel_range = None
        if pixel_range or self.shift is None:
            shown = _scaled(self.colours, pixel_range or self.declared)
        elif self.is_deep:
            shown = np.empty(self.colours.shape, np.uint8)
            np.right_shift(self.colours, self.shift, out=shown, casting="unsafe")
        else:
            shown = self.colours
        shown = ~shown if self.is_inverted else shown
        if shown.shape[2] == 3:
            return np.ascontiguousarray(shown)
        from workflow.kernels.image.opencv import cv2

        # NumPy repeats a last axis many times more slowly.
        return cv2.cvtColor(shown, cv2.COLOR_GRAY2RGB).astype(np.uint8, copy=False)


def _scaled(values: NDArray, pixel_range: PixelRange) -> NDArray[np.uint8]:
    """Scale (H, W, bands) from the range to 0..255, a few rows at a time to bound the memory."""
    black, white = pixel_range
    if values.dtype == np.uint16 and pixel_range == (0, 65535):  # The usual case, more quickly.
        from workflow.kernels.image.opencv import cv2

        scaled = cv2.convertScaleAbs(values.reshape(len(values), -1), alpha=1 / 257)
        return scaled.astype(np.uint8, copy=False).reshape(values.shape)
    shown = np.empty(values.shape, np.uint8)
    step = max(_VALUES_AT_ONCE // values[0].size, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(values), step):
            rows = np.subtract(values[top : top + step], black, dtype=np.float64)
            rows *= 255 / (white - black)
            np.minimum(np.fmax(rows, 0, out=rows), 255, out=rows)  # fmax drops NaN
            shown[top : top + step] = np.rint(rows, out=rows)
    return shown
