"""Check an operator's values where they are. `flag`: int64 (1,), set to 1 by a wrong value."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.device import Device
from workflow.gpu.entries import Indices, Kind, Reals, entry
from workflow.kernels.boxes.regression import is_index, is_within

_Numbers = Annotated[NDArray, Kind(1, "int64 float64")]


def flag_outside(gpu: Device, values: NDArray, limit: float, flag: NDArray) -> None:
    """values: float32 or float64, each of which must be within ±limit."""
    gpu.launch(_flag_outside, values.size, values.ravel(), values.dtype.type(limit), flag)


def flag_not_whole(gpu: Device, values: NDArray, end: float, flag: NDArray) -> None:
    """values: any numbers, each of which must be an int64 under `end`."""
    numbers = gpu.contiguous(values, np.int64 if values.dtype.kind == "i" else np.float64)
    gpu.launch(_flag_not_whole, values.size, numbers.ravel(), end, flag)


@entry
def _flag_outside(index: int, values: Reals, limit: float, flag: Indices) -> None:
    if not is_within(values[index], limit):
        flag[0] = 1


@entry
def _flag_not_whole(index: int, values: _Numbers, end: float, flag: Indices) -> None:
    value = values[index]
    if not (value > -(2.0**63) and value < 2.0**63 and is_index(value, end)):
        flag[0] = 1
