"""Validate an operator's values on the device. A wrong value sets `flag`, int64 (1,), to 1."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import ArrayType, Indices, Reals, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.boxes.regression import is_index, is_within

_Numbers = Annotated[NDArray, ArrayType(1, "int64 float64")]


def flag_outside(gpu: Device, values: NDArray, limit: float, flag: NDArray) -> None:
    """Set `flag` unless all `values`, float32 or float64, are within ±limit."""
    gpu.launch(_flag_outside, values.size, values.ravel(), values.dtype.type(limit), flag)


def flag_not_whole(gpu: Device, values: NDArray, end: float, flag: NDArray) -> None:
    """Set `flag` unless all `values` are whole numbers under `end` that fit int64."""
    numbers = gpu.contiguous(values, np.int64 if values.dtype.kind == "i" else np.float64)
    gpu.launch(_flag_not_whole, values.size, numbers.ravel(), end, flag)


@cuda_kernel
def _flag_outside(index: int, values: Reals, limit: float, flag: Indices) -> None:
    if not is_within(values[index], limit):
        flag[0] = 1


@cuda_kernel
def _flag_not_whole(index: int, values: _Numbers, end: float, flag: Indices) -> None:
    value = values[index]
    if not (value > -(2.0**63) and value < 2.0**63 and is_index(value, end)):
        flag[0] = 1
