"""One box, segmentation or flag in any of the forms that tools write, normalised or refused.

This is the slow path, for whatever is not a plain list of numbers.
"""

import math
import reprlib
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Invalid(ValueError):
    """What is wrong with one annotation, as a clause."""


@dataclass(frozen=True)
class Rle:
    """counts: the compressed text, or the run lengths."""

    counts: bytes | NDArray[np.int64]


Form = Rle | list[list[float]]


class _Flags(dict[object, int]):
    """1 or 0 for each way of writing a flag, and -1 for anything else."""

    def __missing__(self, key: object) -> int:
        return self.get(key.strip().lower(), -1) if isinstance(key, str) else -1


FLAGS = _Flags(
    dict.fromkeys([None, 0, "0", "0.0", "", "false", "no"], 0)
    | dict.fromkeys([1, "1", "1.0", "true", "yes"], 1)
)


def read_floats(listed: Sequence[Any]) -> NDArray[np.float64]:
    """NaN for each value that is not a number, or a number in text."""

    def convert(value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            return np.nan

    try:
        return np.fromiter(listed, np.float64, len(listed))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(convert, listed), np.float64, len(listed))


def read_box(value: Any) -> list[float]:
    """x, y, width, height; all NaN where there is no box, or a part of it is missing."""
    if not value:
        return [math.nan] * 4
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    if not isinstance(value, list) or len(value) != 4:
        raise Invalid(f"its bbox {reprlib.repr(value)} is not [x, y, width, height]")
    return [math.nan if part in (None, "") else _number(part, "bbox") for part in value]


def read_segmentation(value: Any, height: int, width: int) -> Form:
    """An RLE, or polygons of x, y, x, y, ...; none if there is no mask."""
    if not value:
        return []
    if isinstance(value, list) and len(value) == 1 and _is_rle(value[0]):
        value = value[0]
    if _is_rle(value):
        return _read_rle(value, height, width)
    if not isinstance(value, list):
        raise Invalid(f"its segmentation {reprlib.repr(value)} is neither polygons nor an RLE")
    is_one_polygon = not isinstance(value[0], list) or all(map(_is_point, value))
    return [_read_polygon(polygon) for polygon in ([value] if is_one_polygon else value) if polygon]


def _is_rle(value: Any) -> bool:
    return isinstance(value, dict) and "counts" in value


def _is_point(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)


def _number(value: Any, field: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    shown = "NaN, Infinity or null" if value is None else reprlib.repr(value)
    raise Invalid(f"its {field} has {shown} where a finite number belongs")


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
    return [_number(coordinate, "polygon") for coordinate in coordinates]


def _read_rle(rle: dict[str, Any], height: int, width: int) -> Rle:
    size = rle.get("size")
    if size and size != [height, width]:
        sides = [_number(side, "RLE size") for side in size] if isinstance(size, list) else None
        if sides != [height, width]:
            swapped = " (height and width are swapped)" if sides == [width, height] else ""
            raise Invalid(
                f"its RLE has size {reprlib.repr(size)}, but its image is "
                f"[{height}, {width}]{swapped}"
            )
    counts = rle["counts"]
    if isinstance(counts, str | bytes) and counts:
        return Rle(counts.encode() if isinstance(counts, str) else counts)
    if isinstance(counts, list) and counts:
        with suppress(struct.error):
            return Rle(np.frombuffer(struct.pack(f"{len(counts)}q", *counts), np.int64))
        lengths = [_number(length, "RLE") for length in counts]
        if all(length.is_integer() and abs(length) < 2**63 for length in lengths):
            return Rle(np.array(lengths, np.int64))
    raise Invalid(f"its RLE counts {reprlib.repr(counts)} are not run lengths")
