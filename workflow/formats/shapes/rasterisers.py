"""Draw shapes with pycocotools' rule, with OpenCV or with Pillow.

A library draws into a window around the shape, and gives the pixels that it would give on the
whole image. Each is imported on first use.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from workflow.formats.shapes import run_bounds
from workflow.formats.shapes.run_bounds import EMPTY, TOO_MANY_RUNS, Bounds
from workflow.formats.values import Invalid
from workflow.kernels.masks.polygons import Polygons

Vertices = NDArray[np.float64]  # (V, 2), x and y in pixels, within the limit on coordinates


def draw_polygon(rasteriser: str, vertices: Vertices, height: int, width: int) -> Bounds:
    """rasteriser: a value of `masks.rasteriser`."""
    return _POLYGONS[rasteriser](vertices, height, width)


def opencv_ellipse(
    centre: tuple[int, int], radii: tuple[int, int], degrees: float, height: int, width: int
) -> Bounds:
    """Fill an ellipse as CVAT does."""
    from workflow.kernels.image.opencv import cv2

    (x, y), reach = centre, max(radii) + 1
    if not (window := _window(x - reach, y - reach, x + reach, y + reach, height, width)):
        return EMPTY
    left, top, right, bottom = window
    bitmap = np.zeros((bottom - top, right - left), np.uint8)
    cv2.ellipse(bitmap, (x - left, y - top), radii, degrees, 0, 360, 1, -1)
    return run_bounds.from_bitmap(bitmap, left, top, height, width)


def pillow_ellipse(corners: Vertices, height: int, width: int) -> Bounds:
    """Fill the ellipse in a box as LabelMe does. corners: (2, 2)."""
    return _with_pillow("ellipse", corners, height, width)


def _pycocotools_polygon(vertices: Vertices, height: int, width: int) -> Bounds:
    polygons = Polygons(vertices.copy(), np.array([0, len(vertices)]), np.arange(2))
    if (spans := polygons.on_one_image(height, width)) is None:
        raise Invalid(TOO_MANY_RUNS)
    return run_bounds.from_spans(spans.table[: spans.stop[0]], height)


def _opencv_polygon(vertices: Vertices, height: int, width: int) -> Bounds:
    """Fill a polygon as Ultralytics does."""
    from workflow.kernels.image.opencv import cv2

    points = vertices.astype(np.int32)
    left, top, columns, rows = cv2.boundingRect(points)
    if not (window := _window(left, top, left + columns - 1, top + rows - 1, height, width)):
        return EMPTY
    left, top, right, bottom = window
    bitmap = np.zeros((bottom - top, right - left), np.uint8)
    points -= left, top
    cv2.fillPoly(bitmap, [points], 1)
    return run_bounds.from_bitmap(bitmap, left, top, height, width)


def _pillow_polygon(vertices: Vertices, height: int, width: int) -> Bounds:
    """Fill a polygon as LabelMe does."""
    return _with_pillow("polygon", vertices, height, width)


def _with_pillow(method: str, vertices: Vertices, height: int, width: int) -> Bounds:
    from PIL import Image, ImageDraw

    points = vertices.astype(np.int64)
    xs, ys = points.T.tolist()
    if not (window := _window(min(xs), min(ys), max(xs), max(ys), height, width)):
        return EMPTY
    left, top, right, bottom = window
    # Pillow rounds x as a float32, so moving the shape sideways would change some pixels.
    image = Image.new("L", (right, bottom - top))
    points[:, 1] -= top
    getattr(ImageDraw.Draw(image), method)(points.ravel().tolist(), outline=1, fill=1)
    pixels = image.crop((left, 0, *image.size)).tobytes()
    bitmap = np.frombuffer(pixels, np.uint8).reshape(-1, right - left)
    return run_bounds.from_bitmap(bitmap, left, top, height, width)


def _window(
    left: int, top: int, last_x: int, last_y: int, height: int, width: int
) -> tuple[int, int, int, int] | None:
    """The part of a box that is in the image, as x1 y1 x2 y2. None if there is none."""
    window = max(left, 0), max(top, 0), min(last_x + 1, width), min(last_y + 1, height)
    return window if window[0] < window[2] and window[1] < window[3] else None


_POLYGONS: dict[str, Callable[[Vertices, int, int], Bounds]] = {
    "pycocotools": _pycocotools_polygon,
    "opencv": _opencv_polygon,
    "pillow": _pillow_polygon,
}
