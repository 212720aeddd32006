"""Choose where an operator runs: on the GPU if any of its arrays is there."""

import numpy as np

from workflow.ops.arrays import Array, Call
from workflow.ops.gpu_arrays import GpuCall, is_on_gpu


def begin(name: str, *arrays: Array) -> Call:
    """Make the `Call` for the device that `arrays` are on. Enter it with `with`."""
    for array in arrays:
        if type(array) is not np.ndarray and is_on_gpu(array):
            return GpuCall(name, arrays)
    return Call(name)
