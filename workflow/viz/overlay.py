"""A sample's stored masks, tinted and outlined over its image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.viz.class_colours import Colour
from workflow.viz.drawable import DrawableSample

IGNORED: Colour = (235, 235, 235)
_OPACITY = 0.45
_OUTLINE_WHITENING = 0.45  # so that it shows between two objects of one class
_STRIPE_PERIOD, _STRIPE_WIDTH = 8, 2


@dataclass(frozen=True)
class Overlay:
    """Masks (h, w) at the size that is drawn. numbers: `instance`, or zeros without one."""

    labels: NDArray[np.unsignedinteger]
    numbers: NDArray[np.unsignedinteger]
    in_crowd: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: DrawableSample, height: int, width: int, has_instance: bool) -> Self:
        rows = ((np.arange(height) + 0.5) * sample.height / height).astype(np.int64)
        columns = ((np.arange(width) + 0.5) * sample.width / width).astype(np.int64)
        labels = sample.semantic[rows][:, columns, 0]
        numbers = sample.instance[rows][:, columns, 0] if has_instance else np.zeros_like(labels)
        # The last entry serves the ignore index.
        is_crowd = np.concatenate([[False], sample.is_crowd, [False]])
        return cls(labels, numbers, is_crowd.take(numbers, mode="clip"))

    def paint(
        self, background: NDArray[np.uint8], colour_of: Callable[[int], Colour], first_label: int
    ) -> NDArray[np.uint8]:
        """Tint an RGB image (h, w, 3). Crowds are striped one way, and ignored pixels the other."""
        marked = self.labels >= first_label
        labels = self.labels[marked]
        present = np.unique(labels)
        colours = np.array([colour_of(label) for label in present.tolist()], np.float32)
        y, x = np.nonzero(marked)
        is_ignored = labels == np.iinfo(labels.dtype).max
        is_outline = self._outlines()[marked]
        is_solid = (
            is_outline
            | (self.in_crowd[marked] & ((x + y) % _STRIPE_PERIOD < _STRIPE_WIDTH))
            | (is_ignored & ((x - y) % _STRIPE_PERIOD == 0))
        )
        opacity = np.where(is_solid, np.float32(1), np.float32(_OPACITY))[:, None]
        tint = colours.reshape(-1, 3)[np.searchsorted(present, labels)]
        tint[is_outline] += (255 - tint[is_outline]) * _OUTLINE_WHITENING
        painted = background.copy()
        painted[marked] = background[marked] * (1 - opacity) + tint * opacity
        return painted

    def middle_of(self, label: int) -> tuple[int, int] | None:
        """The x and y of the pixel that has the label, and is deepest inside its region."""
        from workflow.kernels.image.opencv import cv2

        region = np.pad(self.labels == label, 1).view(np.uint8)
        _, depth, _, (x, y) = cv2.minMaxLoc(cv2.distanceTransform(region, cv2.DIST_L2, 3))
        return (x - 1, y - 1) if depth else None

    def _outlines(self) -> NDArray[np.bool_]:
        edges = np.zeros(self.labels.shape, np.bool_)
        for values in (self.labels, self.numbers):
            for marks, lines in ((edges, values), (edges.T, values.T)):
                differs = lines[1:] != lines[:-1]
                marks[1:] |= differs
                marks[:-1] |= differs
        return edges
