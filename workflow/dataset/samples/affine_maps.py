"""An image's affine map into a frame, and the part of the frame that shows the image.

Pixel k spans k to k + 1. A mask's new pixel is the old pixel under its centre.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes.moved_boxes import clip_boxes, move_boxes
from workflow.kernels.image.resample import pixels_under
from workflow.kernels.masks.moved_spans import move_spans, spans_of_bitmaps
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
        """Compose two maps. later: from this one's frame to the next."""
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
        """The map from the frame back to the image, which has `size` pixels."""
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


class AxisAligned(NamedTuple):
    """A map that only scales, shifts, and mirrors x: any series of crops, pads and resizes."""

    y: Axis
    x: Axis

    @classmethod
    def whole(cls, height: int, width: int) -> "AxisAligned":
        return cls(Axis.whole(height), Axis.whole(width))

    def then(self, later: "Geometry") -> "Geometry":
        """Compose two maps. later: from this one's frame to the next."""
        if isinstance(later, AxisAligned):
            return AxisAligned(self.y.then(later.y), self.x.then(later.x))
        return GeneralAffine(self.matrix, self.size, self.edges).then(later)

    @property
    def matrix(self) -> NDArray[np.float64]:
        """(2, 3), from the image's x, y, 1 to the frame's x, y."""
        y, x = self
        return np.array([[x.scale, 0, x.offset], [0, y.scale, y.offset]], np.float64)

    @property
    def edges(self) -> NDArray[np.float64]:
        """(4, 3), as `GeneralAffine.edges`."""
        y, x = self
        return np.array([[1, 0, -x.low], [-1, 0, x.high], [0, 1, -y.low], [0, -1, y.high]], float)

    def coverage(self) -> NDArray[np.bool_]:
        """(H, W), the frame's pixels whose centres show the image."""
        is_covered = np.zeros(self.size, np.bool_)
        is_covered[self.covered] = True
        return is_covered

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
        if self == AxisAligned.whole(*size):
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


class GeneralAffine(NamedTuple):
    """Any invertible affine map, such as a rotation. Its methods are those of `AxisAligned`.

    matrix: (2, 3), from the image's x, y, 1 to the frame's x, y. size: the frame's.
    edges: (K, 3). The frame shows the image where all of `edges @ (x, y, 1)` are positive.
    """

    matrix: NDArray[np.float64]
    size: tuple[int, int]
    edges: NDArray[np.float64]

    @classmethod
    def of(cls, matrix: NDArray, old: tuple[int, int], new: tuple[int, int]) -> "Geometry":
        """From a whole image of the `old` height and width to a frame of the `new`."""
        return AxisAligned.whole(*old).then(cls(matrix, new, AxisAligned.whole(*new).edges))

    def then(self, later: "Geometry") -> "Geometry":
        edges = np.vstack([self.edges @ np.linalg.inv(_square(later.matrix)), later.edges])
        return GeneralAffine(later.matrix @ _square(self.matrix), later.size, edges)

    def coverage(self) -> NDArray[np.bool_]:
        is_covered = np.ones(self.size, np.bool_)
        for edge in self.edges:
            is_covered &= self._at_centres(edge) > 0
        return is_covered

    def move_points(self, points: NDArray) -> NDArray[np.float32]:
        return (points @ self.matrix[:, :2].T + self.matrix[:, 2]).astype(np.float32)

    def move_boxes(self, boxes: NDArray) -> NDArray[np.float32]:
        """Returns the boxes that enclose the moved corners."""
        corners = self.move_points(boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        return np.hstack([corners.min(axis=1), corners.max(axis=1)])

    def clip_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Clips them to the frame."""
        return AxisAligned.whole(*self.size).clip_boxes(boxes)

    def move_spans(self, spans: Spans, size: tuple[int, int]) -> Spans:
        if not len(spans):
            return spans
        masks = self.move_labels(spans.to_bitmaps(*size).transpose(1, 2, 0), False)
        return spans_of_bitmaps(masks.transpose(2, 0, 1))

    def move_labels(self, labels: NDArray, padding: int) -> NDArray:
        is_covered, inverse = self.coverage(), np.linalg.inv(_square(self.matrix))
        columns, rows = (
            self._at_centres(row)[is_covered].astype(np.int64).clip(0, side - 1)
            for row, side in zip(inverse, labels.shape[1::-1], strict=False)
        )
        frame = np.full((*self.size, *labels.shape[2:]), padding, labels.dtype)
        frame[is_covered] = labels[rows, columns]
        return frame

    def _at_centres(self, row: NDArray) -> NDArray[np.float64]:
        """(H, W), `row @ (x, y, 1)` at each pixel's centre, moved by TIE in the image."""
        x, y = 0.5 + self.matrix[:, :2] @ (TIE, TIE)
        height, width = self.size
        return (
            row[0] * (np.arange(width) + x) + (row[1] * (np.arange(height) + y) + row[2])[:, None]
        )


Geometry = AxisAligned | GeneralAffine


def _square(matrix: NDArray) -> NDArray[np.float64]:
    """(3, 3), from (2, 3)."""
    return np.vstack([matrix, (0, 0, 1)])
