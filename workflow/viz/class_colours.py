"""The colour of each class, which depends on its label alone."""

import colorsys
from typing import Any

Colour = tuple[int, int, int]

_GOLDEN_ANGLE = (3 - 5**0.5) / 2  # Each hue falls into the widest gap between the earlier ones.
_TONES = ((0.75, 1.0), (0.95, 0.8), (0.45, 1.0))  # saturation and value
_HUES_PER_TONE = 7
_DARKEST = 0.36  # in luminance; a deep blue would vanish into an image's shadows


def class_colour(rank: int) -> Colour:
    """A class's RGB colour. rank: its label, less the lowest that a class can have."""
    saturation, value = _TONES[rank // _HUES_PER_TONE % len(_TONES)]
    pure = colorsys.hsv_to_rgb((0.58 + rank * _GOLDEN_ANGLE) % 1, saturation, value)
    whitening = max(1 - (1 - _DARKEST) / (1 - luminance(pure)), 0)
    red, green, blue = (round(255 * (part + (1 - part) * whitening)) for part in pure)
    return red, green, blue


def luminance(colour: Any) -> Any:
    """The grey value, as Pillow and OpenCV compute it before rounding. colour: (3, ...), RGB."""
    return 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2]
