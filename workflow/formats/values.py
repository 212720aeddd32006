"""Read flags, numbers and boxes, in any of the forms that tools write them."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.schema import Column

Values = list[Any] | NDArray  # one for each row

NO_BOX = (math.nan,) * 4
_SIZED_BOXES = [
    (*corner, *size)
    for corner in (("x", "y"), ("left", "top"), ("xmin", "ymin"))
    for size in (("width", "height"), ("w", "h"))
]
_CORNER_BOXES = [
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
]
OUT_OF_RANGE = f"a coordinate that is not within ±{limits.MAX_COORDINATE:,}"


class Invalid(ValueError):
    """What is wrong with one annotation, as a clause."""


class _Flags(dict[object, int]):
    """1 or 0 for each way of writing a flag, and -1 for anything else."""

    def __missing__(self, key: object) -> int:
        return self.get(key.strip().lower(), -1) if isinstance(key, str) else -1


FLAGS = _Flags(
    dict.fromkeys([None, 0, "0", "0.0", "", "false", "no"], 0)
    | dict.fromkeys([1, "1", "1.0", "true", "yes"], 1)
)


def as_list(values: Iterable[Any]) -> list[Any]:
    if isinstance(values, np.ndarray):
        return values.tolist()
    return values if isinstance(values, list) else list(values)


def read_number(value: Any, field: str) -> float:
    """A number, or a number in text. field: for the message."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        shown = "NaN, Infinity or null" if value is None else reprlib.repr(value)
        raise Invalid(f"its {field} has {shown} where a finite number belongs") from None


def read_floats(values: Values) -> NDArray[np.float64]:
    """Returns (N,), with NaN for each value that is neither a number nor a number in text."""

    def convert(value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            return np.nan

    if isinstance(values, np.ndarray):
        return values.astype(np.float64, copy=False)
    try:
        return np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(convert, values), np.float64, len(values))


def read_box(value: Any) -> Sequence[float]:
    """Read x, y, width and height. A box that is missing is all NaN, and so is a missing part."""
    if not value:
        return NO_BOX
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    if isinstance(value, dict):
        return _read_named_box(value)
    if not isinstance(value, list | tuple) or len(value) != 4:
        raise Invalid(f"its bbox {reprlib.repr(value)} is not [x, y, width, height]")
    return [math.nan if part in (None, "") else read_number(part, "bbox") for part in value]


def _read_named_box(box: dict[Any, Any]) -> Sequence[float]:
    named = {str(key).lower().replace("_", ""): value for key, value in box.items()}
    for names in _SIZED_BOXES + _CORNER_BOXES:
        if all(name in named for name in names):
            x, y, right, bottom = read_box([named[name] for name in names])
            return (
                (x, y, right - x, bottom - y) if names in _CORNER_BOXES else (x, y, right, bottom)
            )
    raise Invalid(f"its bbox {reprlib.repr(box)} names neither x, y, width and height nor corners")


def rotated_corners(
    x: float, y: float, width: float, height: float, degrees: float, pivot: complex | None = None
) -> list[float]:
    """Turn a box clockwise about its centre, or about the point x + yj.

    Returns its corners as a polygon: x, y, x, y, ...
    """
    turn = complex(*(round(side(math.radians(degrees)), 15) for side in (math.cos, math.sin)))
    centre = complex(x + width / 2, y + height / 2)
    centre = centre if pivot is None else pivot + (centre - pivot) * turn
    offsets = (complex(a * width, b * height) / 2 for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1)))
    corners = [centre + offset * turn for offset in offsets]
    return [part for corner in corners for part in (corner.real, corner.imag)]


def look_up(values: Values, codes: Mapping[Any, int]) -> NDArray[np.int32]:
    """Each value's code (N,). An array of integers takes one look-up for each distinct one."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "i" and len(values):
        low = int(values.min())
        if int(values.max()) - low < 8 * len(values):
            table = np.bincount(steps := values - low)  # several times quicker than sorting
            occurring = np.flatnonzero(table)
            table[occurring] = look_up((occurring + low).tolist(), codes)
            return table.astype(np.int32)[steps]
    return np.fromiter(map(codes.__getitem__, as_list(values)), np.int32, len(values))


def read_column(column: Column, values: Values) -> tuple[NDArray, dict[int, str]]:
    """Convert N values to the column's rows (N, *shape). None is missing.

    Also returns what is wrong with a value, by row. A lone float that is no number is missing.
    """
    if column.shape:
        numbers = np.full((len(values), *column.shape.values()), np.nan)
        is_wrong = np.array([not _fill(*pair) for pair in zip(numbers, values, strict=True)], bool)
        rule = f"is not {' x '.join(map(str, numbers.shape[1:]))} numbers"
    elif column.dtype == "bool":
        numbers = look_up(values, FLAGS)
        is_wrong, rule = numbers < 0, "is neither 0 nor 1"
    else:
        numbers, is_wrong, rule = read_floats(values), np.zeros(len(values), bool), ""
        if np.dtype(column.dtype).kind != "f":
            is_wrong = np.isnan(numbers) & [value is not None for value in values]
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = np.where(np.isnan(numbers), column.missing or 0, numbers)
        rows = numbers.astype(column.dtype)
    axes = tuple(range(1, rows.ndim))
    if rows.dtype.kind in "iu":
        is_wrong |= (rows != numbers).any(axes)
        rule = rule or f"is not a whole number that {column.dtype} holds"
    if column.bounds:
        is_wrong |= ~((rows >= column.bounds[0]) & (rows <= column.bounds[1])).all(axes)
        rule = f"{rule}, or " * bool(rule) + "is not from {} to {}".format(*column.bounds)
    rows[is_wrong] = column.missing
    rows[np.isinf(rows)] = column.missing
    name, wrong = column.coco or column.name, np.flatnonzero(is_wrong).tolist()
    values = as_list(values) if wrong else values
    return rows, {row: f"its {name} {reprlib.repr(values[row])} {rule}" for row in wrong}


def _fill(row: NDArray[np.float64], value: Any) -> bool:
    """Whether the value is missing, or has as many numbers as `row`, which then holds them."""
    try:
        row[:] = np.nan if value is None else np.array(value, np.float64).reshape(row.shape)
    except (TypeError, ValueError, OverflowError):
        return False
    return True
