"""An image's values as its file stores them, and their conversion to 8-bit RGB."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workflow.windows import Window, whole

Bands = tuple[int, int, int]  # those that are shown as red, green and blue, counted from 0
PixelRange = tuple[float, float]  # the values of black and of white

LARGE_PIXELS = 2**21  # An image of more is read by windows. Full HD has just fewer.
_VALUES_AT_ONCE = 2**16
_PATCHES_A_SIDE, _PATCH, _USUAL_TILE = 4, 128, 256


class Undecodable(Exception):
    """The bytes are not a whole image. Its text is the cause, if one is known."""

    def message(self, place: str) -> str:
        """The error message for the file at `place`."""
        cause = f" ({self})" if str(self) else ""
        return f"{place}: not an image that can be decoded{cause}. Replace the file."


@dataclass(frozen=True, slots=True)
class Pixels:
    """A decoded image.

    values: (H, W, bands), of the file's dtype. The first three bands are the colours; of one or
        two bands, the first is grey.
    declared: the range that the file declares.
    shift: how many low bits to drop to bring that range to 8 bits; None to scale and round it.
        The choice for each format is OpenCV's.
    is_inverted: the least value is white. has_alpha: the last band is opacity, and no data.
    """

    values: NDArray
    declared: PixelRange = (0, 255)
    shift: int | None = 0
    is_inverted: bool = False
    has_alpha: bool = False

    @classmethod
    def of_depth(cls, values: NDArray, bits: int) -> "Pixels":
        """values: unsigned, of which the low `bits` bits are in use."""
        return cls(values, (0, 2**bits - 1), bits - 8)

    @property
    def is_deep(self) -> bool:
        """Whether a value has more than 8 bits."""
        return self.values.itemsize > 1

    @property
    def is_multiband(self) -> bool:
        """Whether it is neither grey nor RGB, alpha aside."""
        return self.values.shape[2] - self.has_alpha not in (1, 3)

    @property
    def is_plain(self) -> bool:
        """Whether 8-bit RGB holds all of it, alpha aside."""
        return not (self.is_deep or self.is_multiband)

    @property
    def colours(self) -> NDArray:
        """A view (H, W, 3), or (H, W, 1) of a grey image."""
        return self.values[..., : 3 if self.values.shape[2] >= 3 else 1]

    def showing(self, bands: Bands | None) -> "Pixels":
        """With these bands as its colours. A grey image stays as it is.

        Raises IndexError, with a clause for a message, if it lacks one.
        """
        count = self.values.shape[2]
        if bands is None or count == 1:
            return self
        if max(bands) >= count:
            raise IndexError(
                f"it has {count} bands, counted from 0, but images.bands is {list(bands)}"
            )
        return replace(self, values=np.stack([self.values[..., band] for band in bands], axis=2))

    def applied(self, pixel_range: PixelRange | None) -> PixelRange | None:
        """A data set's range, unless 8 bits cannot hold it: then it is meant for deeper files."""
        black, white = self.declared
        if pixel_range and not self.is_deep and (pixel_range[0] < black or pixel_range[1] > white):
            return None
        return pixel_range

    def as_rgb(self, pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
        """Returns (H, W, 3), which may be `values` itself. NaN is black."""
        if not self.values.size:
            return np.empty((*self.values.shape[:2], 3), np.uint8)
        white = self.declared[1]
        pixel_range = self.applied(pixel_range)
        if pixel_range or self.shift is None:
            shown = _scaled(self.colours, pixel_range or self.declared)
        elif self.is_deep:
            shown = np.empty(self.colours.shape, np.uint8)
            # A large TIFF's depth is confirmed on a sample, so a value may be above it.
            is_full = white == np.iinfo(self.values.dtype).max or self.colours.max() <= white
            colours = self.colours if is_full else np.minimum(self.colours, white)
            np.right_shift(colours, self.shift, out=shown, casting="unsafe")
        else:
            shown = self.colours
        shown = ~shown if self.is_inverted else shown
        if shown.shape[2] == 3:
            return np.ascontiguousarray(shown)
        from workflow.kernels.image.opencv import cv2

        # NumPy repeats a last axis many times more slowly.
        return cv2.cvtColor(shown, cv2.COLOR_GRAY2RGB).astype(np.uint8, copy=False)


def representative(read: Callable[[Window], NDArray], height: int, width: int) -> NDArray:
    """All of a small image's values, or patches from all over a large one: (H, W, bands).

    read: gives a window's values. A patch lies within one tile of the usual sizes.
    """
    if height * width <= LARGE_PIXELS:
        return read(whole(height, width))

    def patches(side: int) -> list[slice]:
        centres = (side * (2 * n + 1) // (2 * _PATCHES_A_SIDE) for n in range(_PATCHES_A_SIDE))
        starts = sorted({centre // _USUAL_TILE * _USUAL_TILE for centre in centres})
        return [slice(start, min(start + _PATCH, side)) for start in starts]

    return np.vstack([np.hstack([read((y, x)) for x in patches(width)]) for y in patches(height)])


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
