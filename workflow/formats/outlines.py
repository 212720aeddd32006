"""Read polygons and RLEs from Python values, in any of the forms that tools write them."""

import reprlib
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.formats.values import Invalid, read_number
from workflow.kernels.masks.polygons import Polygons

_FEWEST_NUMBERS = 6  # of a polygon with an area


class Rle(NamedTuple):
    """counts: COCO's compressed text, or the run lengths."""

    counts: bytes | NDArray[np.int64]


class Outlines(NamedTuple):
    """Of M annotations. rles, invalid: by row. short: rows with a polygon of under three points."""

    polygons: Polygons
    rles: dict[int, Rle]
    short: list[int]
    invalid: dict[int, str]


def read_outlines(values: Sequence[Any], size_of: Callable[[int], tuple[int, int]]) -> Outlines:
    """values: M segmentations, each None, polygons, an RLE's dict or an `Rle`.

    size_of: gives the height and width of a row's image.
    """
    numbers, vertex_offsets, ring_offsets = bytearray(), [0], [0]
    rles, short, invalid = {}, [], {}
    for row, value in enumerate(values):
        if value is None:  # as most are, when a format reads its polygons in bulk
            ring_offsets.append(ring_offsets[-1])
            continue
        rings = []
        try:
            if isinstance(value, Rle):
                rles[row] = value
            elif isinstance(value, dict) and "counts" in value:
                rles[row] = _read_rle(value, *size_of(row))
            else:
                try:
                    rings = [_packer(len(ring))(*ring) for ring in value]
                except (TypeError, OverflowError, struct.error):  # It is in one of the rarer forms.
                    read = _read_any(_as_lists(value), *size_of(row))
                    if isinstance(read, Rle):
                        rles[row], read = read, []
                    short += [row] * any(len(ring) < _FEWEST_NUMBERS for ring in read)
                    rings = [_packer(len(r))(*r) for r in read if len(r) >= _FEWEST_NUMBERS]
        except Invalid as error:
            invalid[row] = str(error)
        for ring in rings:
            numbers += ring
            vertex_offsets.append(len(numbers) // 16)
        ring_offsets.append(len(vertex_offsets) - 1)
    vertices = np.ndarray((vertex_offsets[-1], 2), np.float64, numbers)
    polygons = Polygons(vertices, np.array(vertex_offsets), np.array(ring_offsets))
    return Outlines(polygons, rles, short, invalid)


@lru_cache(1024)
def _packer(count: int) -> Callable[..., bytes]:
    """Packs a polygon of so many numbers as float64. NumPy takes three times as long."""
    if count < _FEWEST_NUMBERS or count % 2:
        raise TypeError
    return struct.Struct(f"{count}d").pack


def _as_lists(value: Any) -> Any:
    """With lists in place of the arrays and tuples that a program may give."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _read_any(value: Any, height: int, width: int) -> Rle | list[list[float]]:
    if not value:
        return []
    only = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(only, dict) and "counts" in only:
        return _read_rle(only, height, width)
    if not isinstance(value, list):
        raise Invalid(f"its segmentation {reprlib.repr(value)} is neither polygons nor an RLE")
    is_one_polygon = not isinstance(value[0], list) or all(map(_is_point, value))
    return [_read_polygon(polygon) for polygon in ([value] if is_one_polygon else value) if polygon]


def _is_point(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)


def _read_polygon(polygon: Any) -> list[float]:
    if not isinstance(polygon, list):
        raise Invalid(f"its segmentation has {reprlib.repr(polygon)} where a polygon belongs")
    coordinates: list[Any] = []
    if isinstance(polygon[0], list | dict):
        for point in polygon:
            if isinstance(point, dict) and "x" in point and "y" in point:
                point = [point["x"], point["y"]]
            elif isinstance(point, list) and len(point) == 1:  # OpenCV's contours
                point = point[0]
            if not _is_point(point):
                raise Invalid(f"its polygon has {reprlib.repr(point)} where x and y belong")
            coordinates += point
    else:
        coordinates = polygon
    if len(coordinates) % 2:
        raise Invalid(f"its polygon has an odd number of coordinates ({len(coordinates)})")
    return [read_number(coordinate, "polygon") for coordinate in coordinates]


def _read_rle(rle: dict[str, Any], height: int, width: int) -> Rle:
    size, counts = _as_lists(rle.get("size")), rle["counts"]
    if size and size != [height, width]:
        sides = [read_number(side, "RLE size") for side in size] if isinstance(size, list) else None
        if sides != [height, width]:
            swapped = " (height and width are swapped)" if sides == [width, height] else ""
            raise Invalid(
                f"its RLE has size {reprlib.repr(size)}, but its image is "
                f"[{height}, {width}]{swapped}"
            )
    if isinstance(counts, str | bytes) and counts:
        return Rle(counts.encode() if isinstance(counts, str) else counts)
    if isinstance(counts, list | tuple | np.ndarray) and len(counts):
        if isinstance(counts, np.ndarray) and counts.dtype == np.int64 and counts.ndim == 1:
            return Rle(counts)
        with suppress(struct.error, TypeError):
            return Rle(np.frombuffer(struct.pack(f"{len(counts)}q", *counts), np.int64))
        lengths = [read_number(length, "RLE") for length in counts]
        if all(length.is_integer() and abs(length) < 2**63 for length in lengths):
            return Rle(np.array(lengths, np.int64))
    raise Invalid(f"its RLE counts {reprlib.repr(counts)} are not run lengths")
