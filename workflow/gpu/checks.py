"""Validate an operator's values on the device, as `Faults.expect` was last told."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from workflow.gpu.cuda_kernels import ArrayType, Indices, Reals, cuda_kernel
from workflow.gpu.device import Device
from workflow.kernels.boxes.regression import is_index, is_within

_Numbers = Annotated[NDArray, ArrayType(1, "int64 float64")]


def flag_outside(gpu: Device, one: NDArray, other: NDArray, limit: float) -> None:
    """Report any value of two arrays, both float32 or both float64, that is not within ±limit."""
    faults = gpu.faults
    gpu.launch(
        _flag_outside, max(one.size, other.size), one, other, limit, faults.pointer,
        faults.launch.ticket,
    )  # fmt: skip


def flag_not_whole(gpu: Device, values: NDArray, end: float) -> None:
    """Report any of `values` that is not a whole number under `end` that fits int64."""
    numbers = gpu.contiguous(values, np.int64 if values.dtype.kind == "i" else np.float64)
    faults = gpu.faults
    gpu.launch(_flag_not_whole, values.size, numbers, end, faults.pointer, faults.launch.ticket)


def report(faults: NDArray, ticket: int, argument: int, index: int) -> None:
    """Tell the host that the value at a flat `index` of argument 0 or 1 is invalid."""
    faults[0] = ticket + 2 * index + argument


@cuda_kernel
def _flag_outside(
    index: int, one: Reals, other: Reals, limit: float, faults: Indices, ticket: int
) -> None:
    if index < len(one) and not is_within(one[index], one.dtype.type(limit)):
        report(faults, ticket, 0, index)
    if index < len(other) and not is_within(other[index], other.dtype.type(limit)):
        report(faults, ticket, 1, index)


@cuda_kernel
def _flag_not_whole(index: int, values: _Numbers, end: float, faults: Indices, ticket: int) -> None:
    value = values[index]
    if not (value > -(2.0**63) and value < 2.0**63 and is_index(value, end)):
        report(faults, ticket, 0, index)
