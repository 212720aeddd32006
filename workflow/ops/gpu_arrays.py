"""Operators' arguments and results as CuPy arrays or CUDA tensors. Host arguments are uploaded."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow import gpu
from workflow.kernels.backend import Backend
from workflow.kernels.boxes.regression import LARGEST_VALUE
from workflow.ops.arrays import Array, Call

_NO_WAITING = -1  # DLPack's stream for "none": both libraries are on the same one.


def is_on_gpu(array: Array) -> bool:
    is_cuda = getattr(array, "is_cuda", None)
    return hasattr(array, "__cuda_array_interface__") if is_cuda is None else is_cuda


class GpuCall(Call):
    """A call that runs on its arrays' GPU, on the current stream of their library.

    A check of values only queues a kernel that sets a flag, so that the host waits for the GPU
    once. If the flag is set, the checks are repeated on the CPU, for their error message.
    """

    def __init__(self, name: str, arrays: Sequence[Array]) -> None:
        super().__init__(name)
        numbers = set()
        for array in filter(is_on_gpu, arrays):
            if hasattr(array, "is_cuda"):
                self._torch = sys.modules["torch"]
                numbers.add(array.get_device())
            else:
                numbers.add(array.device.id)
        if len(numbers) > 1:
            raise self.error(f"the arrays are on GPUs {sorted(numbers)}. Move them to one.")
        [number] = numbers
        self._gpu = gpu.open_gpu(number)
        self.xp = self._gpu.xp
        stream = self._torch.cuda.current_stream(number).cuda_stream if self._torch else None
        self._context = self._gpu.on_stream(stream)
        self._flag: Any = None
        self._checks: list[tuple[Callable[..., object], str, NDArray, float]] = []

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)

    @property
    def backend(self) -> Backend:
        """The GPU's kernels, once the checks so far have passed."""
        if self._checks and self._gpu.download(self._flag)[0]:
            for check, argument, values, bound in self._checks:
                check(Call(self.name), argument, self._gpu.download(values), bound)
        self._checks.clear()
        return self._gpu

    def finite(self, argument: str, values: NDArray, limit: float = LARGEST_VALUE) -> NDArray:
        self._gpu.flag_outside(values, limit, self._flag_for(Call.finite, argument, values, limit))
        return values

    def whole(self, argument: str, values: NDArray, end: float = math.inf) -> NDArray[np.int64]:
        self._gpu.flag_not_whole(values, end, self._flag_for(Call.whole, argument, values, end))
        return self.xp.ascontiguousarray(values, np.int64)

    def array(self, argument: str, value: Array) -> NDArray:
        if getattr(value, "is_cuda", False):
            tensor = self._exportable(value.detach() if value.requires_grad else value)
            value = self.xp.from_dlpack(self._torch.utils.dlpack.to_dlpack(tensor))
        elif not is_on_gpu(value):
            return self._gpu.upload(Call(self.name).array(argument, value))
        return self._as_numbers(argument, value)

    def _to_tensor(self, array: NDArray) -> Array:
        return self._torch.from_dlpack(array.__dlpack__(stream=_NO_WAITING))

    def _flag_for(self, *check: Any) -> NDArray:
        if self._flag is None:
            self._flag = self.xp.zeros(1, np.int64)
        self._checks.append(check)
        return self._flag
