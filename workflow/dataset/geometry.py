"""Where an image lies in a frame, after any crops, pads, resizes and mirrors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes.moved_boxes import clip_boxes, move_boxes
from workflow.kernels.image.resample import pixels_under
from workflow.kernels.masks.moved_spans import move_spans
from workflow.kernels.masks.spans import Spans

# A centre on the edge between two pixels takes the later one, however it was rounded.
TIE = 1e-6


class Axis(NamedTuple):
    """The image's coordinate x is at `x * scale + offset` in a frame of `size` pixels.

    low, high: the part of the frame that shows the image. The rest is padding.
    """

    size: int
    scale: float
    offset: float
    low: float
    high: float

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, 1.0, 0.0, 0.0, size)

    def then(self, later: "Axis") -> "Axis":
        """later: takes this frame for its image."""
        size, scale, offset, low, high = later
        one, other = self.low * scale + offset, self.high * scale + offset
        if scale < 0:
            one, other = other, one
        # min() and max() would double the time of this, which every step of a transform calls.
        low = low if low > one else one if one < size else size
        high = other if other < high else high
        high = high if high > low else low
        return Axis(size, self.scale * scale, self.offset * scale + offset, low, high)

    def inverse(self, size: int) -> "Axis":
        """The frame within the image, which has `size` pixels."""
        return self._replace(scale=1.0, offset=0.0).then(
            Axis(size, 1 / self.scale, -self.offset / self.scale, 0.0, size)
        )

    @property
    def covered(self) -> slice:
        """The frame's pixels whose centres show the image."""
        half = 0.5 + math.copysign(TIE, self.scale)
        return slice(math.ceil(self.low - half), math.ceil(self.high - half))

    @property
    def shown(self) -> slice:
        """The image's pixels of which any part is in the frame."""
        _, scale, offset, low, high = self
        if scale < 0:
            low, high = high, low
        return slice(
            math.floor((low - offset) / scale + TIE), math.ceil((high - offset) / scale - TIE)
        )

    def source(self, coordinate: float) -> float:
        """The image's coordinate at one of the frame's."""
        return (coordinate - self.offset) / self.scale

    def nearest(self) -> NDArray[np.int64]:
        """The image's pixel under the centre of each `covered` one."""
        covered, shown = self.covered, self.shown
        first, count = self.source(covered.start + 0.5) + TIE, covered.stop - covered.start
        return pixels_under(first, 1 / self.scale, count, shown.start, shown.stop)


class Geometry(NamedTuple):
    """Only x is ever mirrored."""

    y: Axis
    x: Axis

    @classmethod
    def whole(cls, height: int, width: int) -> "Geometry":
        return cls(Axis.whole(height), Axis.whole(width))

    def then(self, later: "Geometry") -> "Geometry":
        return Geometry(self.y.then(later.y), self.x.then(later.x))

    @property
    def size(self) -> tuple[int, int]:
        return self.y.size, self.x.size

    @property
    def covered(self) -> tuple[slice, slice]:
        return self.y.covered, self.x.covered

    @property
    def shown(self) -> tuple[slice, slice]:
        return self.y.shown, self.x.shown

    @property
    def is_padded(self) -> bool:
        return self.covered != (slice(0, self.y.size), slice(0, self.x.size))

    @property
    def is_blank(self) -> bool:
        """Whether the frame is all padding."""
        return any(part.start >= part.stop for part in self.covered)

    def move_points(self, points: NDArray) -> NDArray[np.float32]:
        """points: (N, 2), x and y in the image. Returns them in the frame."""
        y, x = self
        return (points * np.array((x.scale, y.scale)) + (x.offset, y.offset)).astype(np.float32)

    def move_boxes(self, boxes: NDArray) -> NDArray[np.float32]:
        """boxes: (M, 4), corners in the image. Returns them in the frame, unclipped."""
        y, x = self
        return move_boxes(boxes, x.scale, y.scale, x.offset, y.offset)

    def clip_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """boxes: (M, 4), corners in the frame. Returns their parts that show the image."""
        y, x = self
        return clip_boxes(boxes, x.low, y.low, x.high, y.high)

    def move_spans(self, spans: Spans, size: tuple[int, int]) -> Spans:
        """As `move_labels`, for the object masks of an image of `size`."""
        if self == Geometry.whole(*size):
            return spans
        y, x = self
        return move_spans(spans, size, y.nearest(), x.nearest(), (y.covered.start, x.covered.start))

    def move_labels(self, labels: NDArray, padding: int) -> NDArray:
        """labels: (H, W, ...). Returns a new array of the frame's size, by nearest neighbour."""
        if self.is_blank:
            return np.full((*self.size, *labels.shape[2:]), padding, labels.dtype)
        rows, columns = self.y.nearest(), self.x.nearest()
        # Picking columns is the slow part, so it is done on as few rows as can be.
        if self.y.scale < 1:
            moved = labels.take(rows, axis=0).take(columns, axis=1)
        else:
            moved = labels[rows[0] : rows[-1] + 1].take(columns, axis=1).take(rows - rows[0], 0)
        if not self.is_padded:
            return moved
        frame = np.full((*self.size, *labels.shape[2:]), padding, labels.dtype)
        frame[self.covered] = moved
        return frame
