"""An image's affine map into a frame, and the part of the frame that shows the image.

Pixel k spans k to k + 1. A mask's new pixel is the old pixel under its centre.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.boxes.moved_boxes import clip_boxes, move_boxes, turn_boxes
from workflow.kernels.image.resample import pixels_under
from workflow.kernels.image.warping import warp_nearest
from workflow.kernels.masks.moved_spans import move_spans
from workflow.kernels.masks.spans import Spans
from workflow.kernels.masks.warped_spans import convex_limits, warp_spans
from workflow.windows import Window

# A centre on the edge between two pixels takes the later one, however it was rounded.
TIE = 1e-6
# An affine map's matrix, row by row: (x, y) goes to (a x + b y + x0, c x + d y + y0).
Terms = tuple[float, ...]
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
        (y, x), terms = self, self.terms
        return GeneralAffine(terms, self.size, ((*terms, x.low, x.high, y.low, y.high),))

    @property
    def terms(self) -> Terms:
        y, x = self
        return x.scale, 0.0, x.offset, 0.0, y.scale, y.offset

    @property
    def greatest_scale(self) -> float:
        """The most that it stretches any line."""
        return max(abs(self.y.scale), abs(self.x.scale))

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
        if self.x.scale == 1 and columns[-1] - columns[0] == len(columns) - 1:
            moved = labels[:, columns[0] : columns[-1] + 1][rows]
        elif self.y.scale < 1:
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

    size: the frame's.
    crops: the rectangles that the image was cut to on its way. Each is the terms of the map into
        that step's frame, and then its left, right, top and bottom there.
    """

    terms: Terms
    size: tuple[int, int]
    crops: tuple[tuple[float, ...], ...]

    def then(self, later: "Geometry") -> "GeneralAffine":
        step = later.general()
        crops = [(*_after(crop[:6], self.terms), *crop[6:]) for crop in step.crops]
        return GeneralAffine(_after(step.terms, self.terms), step.size, (*self.crops, *crops))

    def general(self) -> "GeneralAffine":
        return self

    @property
    def greatest_scale(self) -> float:
        a, b, _, c, d, _ = self.terms
        return (math.hypot(a + d, b - c) + math.hypot(a - d, b + c)) / 2

    @property
    def is_upright(self) -> bool:
        """Whether a box stays a box, as in a quarter turn."""
        a, b, _, c, d, _ = self.terms
        return a == d == 0 or b == c == 0

    def move_points(self, points: NDArray) -> NDArray[np.float32]:
        a, b, x, c, d, y = self.terms
        return (points @ np.array([[a, c], [b, d]]) + (x, y)).astype(np.float32)

    def move_boxes(self, boxes: NDArray) -> NDArray[np.float32]:
        """Returns the boxes that enclose the moved corners."""
        return turn_boxes(boxes, corners_of(boxes), self.terms)[0]

    def clip_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Clips them to the frame."""
        return clip_boxes(boxes, 0, 0, self.size[1], self.size[0])

    def move_spans(self, spans: Spans, size: tuple[int, int]) -> Spans:
        (height, width), (a, b, x, c, d, y) = self.size, self._to_centres()
        limits = convex_limits(self.crops, _inverse((a, b, x, c, d, y)), width, height)
        return warp_spans(spans, (a, b, x, c, d, y), limits)

    def move_labels(self, labels: NDArray, padding: int, frame: NDArray | None = None) -> NDArray:
        frame = _padded(self.size, labels, padding) if frame is None else frame
        warp_nearest(labels, *self.by_rows(), frame)
        return frame

    def by_rows(self) -> tuple[Terms, NDArray[np.int64]]:
        """Returns the map from a pixel's column and row to its centre in the image, and for each
        row (H, 2) the first column that shows the image and the one after the last.
        """
        a, b, x, c, d, y = inverse = _inverse(self._to_centres())
        return inverse, convex_limits(self.crops, (b, a, x, d, c, y), *self.size)

    def _to_centres(self) -> Terms:
        """From the image to coordinates in which pixel k's centre, moved by TIE there, is at k."""
        a, b, x, c, d, y = self.terms
        return a, b, x - 0.5 - (a + b) * TIE, c, d, y - 0.5 - (c + d) * TIE


Geometry = AxisAligned | GeneralAffine


def affine_map(terms: Terms, old: tuple[int, int], new: tuple[int, int]) -> Geometry:
    """A step from a frame of the `old` height and width to one of the `new`."""
    (a, b, x, c, d, y), (height, width) = terms, new
    if b or c:
        return GeneralAffine(terms, new, ((*terms, 0, width, 0, height),))
    step = AxisAligned(Axis(height, d, y, 0, height), Axis(width, a, x, 0, width))
    return AxisAligned.whole(*old).then(step)


def window_shown(geometry: Geometry, size: tuple[int, int]) -> Window:
    """A window, of at least one pixel, with all that the frame shows of an image of `size`."""
    if isinstance(geometry, AxisAligned):
        rows, columns = geometry.shown
    else:
        frame = np.array([[0, 0, *geometry.size[::-1]]], np.float32)
        [[x1, y1, x2, y2]] = turn_boxes(frame, corners_of(frame), _inverse(geometry.terms))[
            0
        ].tolist()
        rows, columns = slice(int(y1) - 1, int(y2) + 2), slice(int(x1) - 1, int(x2) + 2)
    top, left = min(max(rows.start, 0), size[0] - 1), min(max(columns.start, 0), size[1] - 1)
    bottom, right = min(max(rows.stop, top + 1), size[0]), min(max(columns.stop, left + 1), size[1])
    return slice(top, bottom), slice(left, right)


def corners_of(boxes: NDArray) -> NDArray:
    """(M, 4, 2), from (M, 4)."""
    return boxes.take(_CORNERS, axis=1)


def _padded(size: tuple[int, int], labels: NDArray, padding: int) -> NDArray:
    return np.full((*size, *labels.shape[2:]), padding, labels.dtype)


def _after(later: Sequence[float], earlier: Terms) -> Terms:
    (a, b, x, c, d, y), (e, f, u, g, h, v) = later, earlier
    x, y = a * u + b * v + x, c * u + d * v + y
    return a * e + b * g, a * f + b * h, x, c * e + d * g, c * f + d * h, y


def _inverse(terms: Terms) -> Terms:
    a, b, x, c, d, y = terms
    area = a * d - b * c
    return d / area, -b / area, (b * y - d * x) / area, -c / area, a / area, (c * x - a * y) / area
