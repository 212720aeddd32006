"""An image's affine map into a frame, and the part of the frame that shows the image.

Pixel k spans k to k + 1. A mask's new pixel is the old pixel under its centre.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes.moved_boxes import clip_boxes, move_boxes
from workflow.kernels.image.resample import pixels_under
from workflow.kernels.image.warping import warp_nearest
from workflow.kernels.masks.moved_spans import move_spans
from workflow.kernels.masks.spans import Spans
from workflow.kernels.masks.warped_spans import convex_limits, warp_spans

# A centre on the edge between two pixels takes the later one, however it was rounded.
TIE = 1e-6
_CORNERS = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])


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

    @classmethod
    def window(cls, start: int, stop: int) -> "Axis":
        """A step that keeps start..stop."""
        return cls(stop - start, 1, -start, 0, stop - start)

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
    """A map that only scales, shifts and mirrors: any series of crops, pads and resizes."""

    y: Axis
    x: Axis

    @classmethod
    def whole(cls, height: int, width: int) -> "AxisAligned":
        return cls(Axis.whole(height), Axis.whole(width))

    def then(self, later: "Geometry") -> "Geometry":
        """Compose two maps. later: from this one's frame to the next."""
        if isinstance(later, AxisAligned):
            return AxisAligned(self.y.then(later.y), self.x.then(later.x))
        return self.general().then(later)

    def general(self) -> "GeneralAffine":
        return GeneralAffine(self.matrix, self.size, self.edges)

    @property
    def matrix(self) -> NDArray[np.float64]:
        """(2, 3), from the image's x, y, 1 to the frame's x, y."""
        y, x = self
        return np.array([[x.scale, 0, x.offset], [0, y.scale, y.offset]], np.float64)

    @property
    def greatest_scale(self) -> float:
        """The most that it stretches any line."""
        return max(abs(self.y.scale), abs(self.x.scale))

    @property
    def edges(self) -> NDArray[np.float64]:
        """(4, 3), as `GeneralAffine.edges`."""
        y, x = self
        return np.array([[1, 0, -x.low], [-1, 0, x.high], [0, 1, -y.low], [0, -1, y.high]], float)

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
        if y.scale < 0:
            return self.general().move_spans(spans, size)
        return move_spans(spans, size, y.nearest(), x.nearest(), (y.covered.start, x.covered.start))

    def move_labels(self, labels: NDArray, padding: int, frame: NDArray | None = None) -> NDArray:
        """Move `labels` (H, W, 1) by nearest neighbour, into `frame` or else a new, padded one."""
        if self.is_blank:
            return _padded(self.size, labels, padding) if frame is None else frame
        rows, columns = self.y.nearest(), self.x.nearest()
        # Picking columns is the slow part, so it is done on as few rows as can be.
        if self.y.scale < 1:
            moved = labels.take(rows, axis=0).take(columns, axis=1)
        else:
            moved = labels[rows[0] : rows[-1] + 1].take(columns, axis=1).take(rows - rows[0], 0)
        if frame is None and not self.is_padded:
            return moved
        frame = _padded(self.size, labels, padding) if frame is None else frame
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

    def then(self, later: "Geometry") -> "Geometry":
        matrix = later.matrix
        edges = np.concatenate([self.edges @ _inverse(matrix), later.edges])
        return GeneralAffine(matrix @ _square(self.matrix), later.size, edges)

    def general(self) -> "GeneralAffine":
        return self

    @property
    def greatest_scale(self) -> float:
        (a, b, _), (c, d, _) = self.matrix.tolist()
        return (math.hypot(a + d, b - c) + math.hypot(a - d, b + c)) / 2

    @property
    def is_upright(self) -> bool:
        """Whether a box stays a box, as in a quarter turn."""
        return bool(self.matrix[0, 0] == self.matrix[1, 1] == 0)

    def move_points(self, points: NDArray) -> NDArray[np.float32]:
        return (points @ self.matrix[:, :2].T + self.matrix[:, 2]).astype(np.float32)

    def move_boxes(self, boxes: NDArray) -> NDArray[np.float32]:
        """Returns the boxes that enclose the moved corners."""
        return enclosing(self.move_points(corners_of(boxes)))

    def clip_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Clips them to the frame."""
        return clip_boxes(boxes, 0, 0, self.size[1], self.size[0])

    def move_spans(self, spans: Spans, size: tuple[int, int]) -> Spans:
        centres = self._centres()
        limits = convex_limits(self.edges @ centres, self.size[1], self.size[0])
        return warp_spans(spans, self.matrix - centres[:2] * (0, 0, 1), limits)

    def move_labels(self, labels: NDArray, padding: int, frame: NDArray | None = None) -> NDArray:
        frame = _padded(self.size, labels, padding) if frame is None else frame
        warp_nearest(labels, *self.by_rows(), frame)
        return frame

    def by_rows(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Returns the map (2, 3) from a pixel's column, row, 1 to its centre in the image, and
        for each row (H, 2) the first column that shows the image and the one after the last.
        """
        centres = self._centres()
        limits = convex_limits((self.edges @ centres)[:, [1, 0, 2]], *self.size)
        return (_inverse(self.matrix) @ centres)[:2], limits

    def _centres(self) -> NDArray[np.float64]:
        """(3, 3), from a pixel's column, row, 1 to its centre, moved by TIE in the image."""
        (a, b, _), (c, d, _) = self.matrix.tolist()
        return np.array([[1, 0, 0.5 + (a + b) * TIE], [0, 1, 0.5 + (c + d) * TIE], [0, 0, 1]])


Geometry = AxisAligned | GeneralAffine


def affine_map(matrix: NDArray[np.float64], old: tuple[int, int], new: tuple[int, int]) -> Geometry:
    """From a whole image of the `old` height and width to a frame of the `new`. matrix: (2, 3)."""
    (a, b, x), (c, d, y) = matrix.tolist()
    step: Geometry = AxisAligned(Axis(new[0], d, y, 0, new[0]), Axis(new[1], a, x, 0, new[1]))
    if b or c:
        step = GeneralAffine(matrix, new, step.edges)
    return AxisAligned.whole(*old).then(step)


def corners_of(boxes: NDArray) -> NDArray:
    """(M, 4, 2), from (M, 4)."""
    return boxes[:, _CORNERS]


def enclosing(points: NDArray[np.float32]) -> NDArray[np.float32]:
    """The boxes (M, 4) around points (M, N, 2)."""
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)


def _padded(size: tuple[int, int], labels: NDArray, padding: int) -> NDArray:
    return np.full((*size, *labels.shape[2:]), padding, labels.dtype)


def _inverse(matrix: NDArray) -> NDArray[np.float64]:
    """(3, 3), from (2, 3). Unlike NumPy's, its zeros are exact."""
    (a, b, x), (c, d, y) = matrix.tolist()
    scale = a * d - b * c
    return np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y], [0, 0, scale]]) / scale


def _square(matrix: NDArray) -> NDArray[np.float64]:
    """(3, 3), from (2, 3)."""
    return np.array([*matrix.tolist(), (0, 0, 1)])
