"""Choose where an operator runs: on the GPU if any of its arrays is there."""

import numpy as np

from workflow.ops.arrays import Array, Call
from workflow.ops.gpu_arrays import GpuCall, TorchCall, is_on_gpu


def begin(name: str, *arrays: Array) -> Call:
    """Make the `Call` for the device that `arrays` are on. Enter it with `with`."""
    kind: type[GpuCall] | None = None
    number = -1
    for array in arrays:
        if type(array) is np.ndarray:
            continue
        if getattr(array, "is_cuda", False):
            kind, own = TorchCall, array.get_device()
        elif is_on_gpu(array):
            kind, own = kind or GpuCall, array.device.id
        else:
            continue
        if own != number >= 0:
            raise Call(name).error(f"the arrays are on GPUs {number} and {own}. Move them to one.")
        number = own
    return kind(name, number) if kind else Call(name)
