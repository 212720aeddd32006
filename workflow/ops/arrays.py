"""Convert and validate an operator's arguments, and convert its results back."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.kernels.backend import CPU, Backend
from workflow.kernels.boxes.regression import LARGEST_VALUE, count_outside
from workflow.limits import MAX_COORDINATE

Array = Any  # a NumPy or CuPy array, a torch tensor, or nested sequences of numbers

FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
# Kernels take these as they are.
KERNEL_DTYPES = {FLOAT32, FLOAT64, np.dtype(np.int64), np.dtype(np.uint8), np.dtype(np.bool_)}

# Remedies, for either device's errors.
WITHIN = "Give numbers within ±{:g}."
WHOLE = "Give whole numbers."
AN_OBJECT = "Give whole numbers under {}, the number of objects."
A_REF = "Give whole numbers under {}, the number of refs."
WITH_AREA = "Sample only finite boxes that have a positive width and height."


class Call:
    """Validates the arguments of one call of the operator `name`, which its errors begin with.

    If any argument is a tensor, the results are tensors.
    """

    xp: Any = np
    backend: Backend = CPU
    _torch: Any = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        pass

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")

    def array(self, argument: str, value: Array) -> NDArray:
        """View `value` as an array. Only half-precision and foreign-endian numbers are copied."""
        if type(value) is not np.ndarray:
            value = self._convert(argument, value)
        return value if value.dtype in KERNEL_DTYPES else self._as_numbers(argument, value)

    def boxes(self, argument: str, value: Array, least_axes: int = 2) -> NDArray:
        """Convert to C-contiguous (..., N, 4), float64 if given so, else float32."""
        boxes = self.array(argument, value)
        if boxes.ndim < least_axes or boxes.shape[-1] != 4:
            if boxes.shape != (0,):
                raise self.error(f"{argument} must have the shape (..., N, 4), not {boxes.shape}.")
            boxes = boxes.reshape(0, 4)
        return self.xp.ascontiguousarray(boxes, FLOAT64 if boxes.dtype == FLOAT64 else FLOAT32)

    def finite(self, argument: str, values: NDArray, limit: float = LARGEST_VALUE) -> NDArray:
        """Return `values`, or raise if one is NaN or not within ±limit."""
        if count_outside(values.ravel(), values.dtype.type(limit)):
            place = np.argwhere(~(np.abs(values) <= limit))[0].tolist()
            raise self.error(f"{argument}{place} is {values[tuple(place)]}. {WITHIN.format(limit)}")
        return values

    def both_finite(self, names: tuple[str, str], one: NDArray, other: NDArray) -> None:
        self.finite(names[0], one)
        self.finite(names[1], other)

    def box_pair(
        self, names: tuple[str, str], one: Array, other: Array, least_axes: int = 2
    ) -> tuple[NDArray, NDArray]:
        """Convert two arrays to finite boxes of one dtype."""
        one, other = self.boxes(names[0], one, least_axes), self.boxes(names[1], other, least_axes)
        self.both_finite(names, one, other)
        if one.dtype != other.dtype:
            return one.astype(np.float64, copy=False), other.astype(np.float64, copy=False)
        return one, other

    def shaped(self, argument: str, value: Array, shape: tuple[int, ...]) -> NDArray:
        array = self.array(argument, value)
        if array.shape != shape:
            raise self.error(
                f"{argument} has the shape {array.shape}, but the other arguments need {shape}."
            )
        return array

    def whole(self, argument: str, values: NDArray, end: float = math.inf) -> NDArray[np.int64]:
        """Convert indices under `end`, which MXNet keeps in floats, to C-contiguous int64."""
        if values.dtype.kind != "i" or values.max(initial=-1) >= end:
            wrong = ~((values < min(end, 2.0**63)) & (values > -(2.0**63)))
            if values.dtype.kind == "f":
                wrong |= values != np.floor(values)
            if wrong.any():
                place = np.argwhere(wrong)[0].tolist()
                remedy = AN_OBJECT.format(end) if end < math.inf else WHOLE
                raise self.error(f"{argument}{place} is {values[tuple(place)]}. {remedy}")
        return np.ascontiguousarray(values, np.int64)

    def rois_and_matches(
        self, rois: NDArray, matches: NDArray, objects: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Check and convert the arguments of a kernel for mask targets, which comes next."""
        rois = self.finite("rois", rois, MAX_COORDINATE).astype(FLOAT32, copy=False)
        return rois, self.whole("matches", matches, objects)

    def will_encode(self, shape: tuple[int, ...], refs: int) -> None:
        """Say that `encode_boxes` comes next, for samples of `shape`. It checks its own values."""

    def address(self, array: NDArray) -> int | None:
        """Where the array is on a GPU."""
        return None

    def integer(self, argument: str, value: Any, least: float, most: float = math.inf) -> int:
        try:
            if least <= operator.index(value) <= most:
                return operator.index(value)
        except TypeError:
            pass
        bounds = [
            f"at {word} {n:,}"
            for word, n in (("least", least), ("most", most))
            if abs(n) < math.inf
        ]
        raise self.error(
            ", ".join([f"{argument} must be a whole number", *bounds]) + f", not {value!r}."
        )

    def number(
        self, argument: str, value: Any, least: float = -math.inf, most: float = math.inf
    ) -> float:
        try:
            if least <= value <= most:
                return float(value)
        except (TypeError, ValueError):
            pass
        bounds = f" from {least:g} to {most:g}" if most < math.inf else ""
        raise self.error(f"{argument} must be a number{bounds}, not {value!r}.")

    def four(self, argument: str, value: Array, above: float = -LARGEST_VALUE) -> tuple[float, ...]:
        """Convert to four finite floats, one for each of dx, dy, dw and dh."""
        try:
            x, y, w, h = value.tolist() if hasattr(value, "tolist") else value
            most = LARGEST_VALUE
            if above < x < most and above < y < most and above < w < most and above < h < most:
                return float(x), float(y), float(w), float(h)
        except (TypeError, ValueError):
            pass
        kind = "positive" if above > 0 else "finite"
        raise self.error(f"{argument} must be four {kind} numbers, not {value!r}.")

    def choice(self, argument: str, value: str, allowed: Sequence[str]) -> str:
        if value not in allowed:
            raise self.error(f"{argument} must be one of {', '.join(allowed)}; not {value!r}.")
        return value

    def result(self, array: NDArray, like: Array = None) -> Array:
        """Convert to the caller's array type, and to half precision if `like` has that."""
        dtype = getattr(like, "dtype", None)
        if (torch := self._torch) is None:
            return array.astype(dtype) if dtype is FLOAT16 else array
        tensor = self._to_tensor(array)
        return tensor.to(dtype) if dtype is torch.float16 or dtype is torch.bfloat16 else tensor

    def _convert(self, argument: str, value: Array) -> NDArray:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            try:
                return np.asarray(value)
            except (TypeError, ValueError) as error:
                raise self.error(f"{argument} is not an array of numbers: {error}") from None
        if not value.is_cpu:
            raise self.error(f"{argument} is on {value.device}. Move it to the CPU.")
        self._torch = torch
        return self._exportable(value).numpy(force=True)

    def _exportable(self, tensor: Array) -> Array:
        return tensor.float() if tensor.dtype is self._torch.bfloat16 else tensor

    def _to_tensor(self, array: NDArray) -> Array:
        return self._torch.from_numpy(array)

    def _as_numbers(self, argument: str, value: NDArray) -> NDArray:
        dtype = value.dtype
        if dtype.kind not in "fiub":
            raise self.error(f"{argument} must hold numbers, not {dtype}.")
        if dtype.kind == "f" and dtype.itemsize != 8:
            return value.astype(np.float32, copy=False)
        return value if dtype.isnative else value.astype(dtype.newbyteorder())

    def broadcast(self, result: Array, shape: tuple[int, ...], copy: bool) -> Array:
        """Broadcast a result to `shape`: a view, read-only in NumPy, unless `copy`."""
        if self._torch is None:
            view = self.xp.broadcast_to(result, shape)
            return view.copy() if copy else view
        return result.expand(shape).contiguous() if copy else result.expand(shape)


def stacked(boxes: NDArray) -> NDArray:
    """Reshape (..., N, 4) to (B, N, 4)."""
    return (
        boxes if boxes.ndim == 3 else boxes.reshape(math.prod(boxes.shape[:-2]), *boxes.shape[-2:])
    )
