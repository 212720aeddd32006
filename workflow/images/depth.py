"""Detect data sets whose declared bit depth would give almost blank 8-bit images."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from workflow.images.pixels import PixelRange, Pixels

_CANDIDATES, _SAMPLED = 256, 16
_MEASURED_PIXELS = 2**18
_OUTLIERS = 1e-4  # of the values at each end, such as hot pixels
_FEWEST_LEVELS = 32  # 12 bits of 16 leave 16
_MOST_CLIPPED, _NEARLY_ALL = 0.25, 0.98
_MARGIN = 0.1  # of the range: reflectances and filtered images overshoot a little
_FLOAT_NO_DATA = -9999, 1e30


class ValueRange(NamedTuple):
    """The values of one image of over 8 bits, beside the range that its file declares.

    low, high: its values, without outliers and no-data values.
    clipped: the share of its values, other than 0, that are well outside the range.
    """

    declared: PixelRange
    low: float
    high: float
    clipped: float

    @property
    def is_low_contrast(self) -> bool:
        """Whether almost nothing is left of the image in 8 bits."""
        black, white = self.declared
        levels = (min(self.high, white) - max(self.low, black)) * 255 / (white - black)
        return levels < _FEWEST_LEVELS or self.clipped > _MOST_CLIPPED

    def __str__(self) -> str:
        return (
            f"values from {self.low:.7g} to {self.high:.7g}, where black is "
            f"{self.declared[0]:.10g} and white is {self.declared[1]:.10g}"
        )


def measure(pixels: Pixels, pixel_range: PixelRange | None = None) -> ValueRange | None:
    """Measure an image's range of values. Returns None for an 8-bit or a blank image.

    pixel_range: to measure against, in place of the declared one.
    """
    if not pixels.is_deep:
        return None
    colours, (black, white) = pixels.colours, pixel_range or pixels.declared
    step = math.ceil(math.sqrt(colours.shape[0] * colours.shape[1] / _MEASURED_PIXELS))
    values = colours[::step, ::step].astype(np.float64)
    if colours.dtype.kind == "f":
        least, most = _FLOAT_NO_DATA
    else:  # Saturated pixels and no-data values are at the ends of the dtype.
        least, most = np.iinfo(colours.dtype).min or -1, np.iinfo(colours.dtype).max
    values = values[(values > least) & (values < most)]
    if not values.any():
        return None
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    if low == high:  # A flat image has only its brightness.
        low, high = min(low, 0), max(high, 0)
    margin = _MARGIN * (white - black)
    clipped = np.count_nonzero((values < black - margin) | (values > white + margin))
    return ValueRange((black, white), low, high, float(clipped / np.count_nonzero(values)))


def sampled(count: int, name_of: Callable[[int], str]) -> Iterator[int]:
    """The positions of the images to measure. They are measured over the data set, always the same,
    and without JPEGs, which have 8 bits.
    """
    step = round(count * 0.618)
    while math.gcd(step, count) != 1:
        step += 1
    candidates = (number * step % count for number in range(min(count, _CANDIDATES)))
    may_be_deep = (at for at in candidates if not name_of(at).lower().endswith((".jpg", ".jpeg")))
    return islice(may_be_deep, _SAMPLED)


def range_error(
    declared: PixelRange, given: PixelRange | None, sample: Iterable[ValueRange | None], count: int
) -> str | None:
    """The error message if a data set's range, the `given` or else a declared one, does not suit.

    sample: of the `sampled` images, measured against it. count: of the data set's images.
    """
    return _clipping_error(given, sample) if given else _faintness_error(declared, sample, count)


def _faintness_error(
    declared: PixelRange, sample: Iterable[ValueRange | None], count: int
) -> str | None:
    """The error message if the files that declare this range hardly use it; else None.

    sample: of the `sampled` images. It is read only up to the first that uses the range.
    count: how many images the data set has.
    """
    faint = []
    for measured in sample:
        if measured and measured.declared == declared:
            if not measured.is_low_contrast:
                return None
            faint.append(measured)
    if not faint:
        return None
    whole = ValueRange(declared, min(s.low for s in faint), max(s.high for s in faint), 0)
    # A single image may be a dark frame, unless it is the only one and has a wide range of values.
    if len(faint) == 1 and (count > 1 or whole.high - whole.low < 255):
        return None
    black, white = _suggested_range(whole.low, whole.high)
    return (
        f"the sampled images have {whole}, so almost nothing would be left in 8 bits. Set "
        f"images.pixel_range to the values of black and white, such as [{black}, {white}], or "
        f"open the store with pixel_range=({black}, {white})."
    )


def _clipping_error(pixel_range: PixelRange, sample: Iterable[ValueRange | None]) -> str | None:
    """The error message if the user's range has next to none of the values; else None.

    sample: of the `sampled` images, measured against that range. It is read up to one that fits.
    """
    outside = []
    for measured in filter(None, sample):
        if measured.clipped < _NEARLY_ALL:
            return None
        outside.append(measured)
    if not outside:
        return None
    whole = ValueRange(pixel_range, min(s.low for s in outside), max(s.high for s in outside), 1)
    black, white = _suggested_range(whole.low, whole.high)
    return (
        f"the sampled images have {whole}, so they would be blank. Correct images.pixel_range, "
        f"or open the store with pixel_range=({black}, {white})."
    )


def _suggested_range(low: float, high: float) -> tuple[str, str]:
    """The range of a bit depth if the values fill much of it; else their own range."""
    white = 2 ** math.ceil(max(high, 255)).bit_length() - 1
    if low >= 0 and high - low > white / 4:
        return "0", str(white)
    return f"{low:.7g}", f"{high if high > low else low + 1:.7g}"
