"""Operators' arguments and results as CuPy arrays or CUDA tensors. Host arguments are uploaded."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.backend import Backend
from workflow.kernels.boxes import LARGEST_VALUE
from workflow.ops.arrays import Array, Call


def is_on_gpu(array: Array) -> bool:
    is_cuda = getattr(array, "is_cuda", None)
    return hasattr(array, "__cuda_array_interface__") if is_cuda is None else is_cuda


def _is_tensor(array: Array) -> bool:
    return hasattr(array, "is_cuda")


class GpuCall(Call):
    """Runs on its arrays' device, and on the current stream of their library.

    Checks of values only queue a kernel that raises a flag, so that the host waits for the GPU
    once. If the flag is up, the CPU's checks say what is wrong.
    """

    def __init__(self, name: str, arrays: Sequence[Array]) -> None:
        from workflow import gpu

        super().__init__(name)
        on_gpu = [array for array in arrays if is_on_gpu(array)]
        tensors = [array for array in on_gpu if _is_tensor(array)]
        numbers = {a.device.index if _is_tensor(a) else a.device.id for a in on_gpu}
        if len(numbers) > 1:
            raise self.error(f"the arrays are on GPUs {sorted(numbers)}. Move them to one.")
        self._gpu = gpu.open_gpu(numbers.pop())
        self.xp = self._gpu.xp
        stream = None
        if tensors:
            self._torch = sys.modules["torch"]
            stream = self._torch.cuda.current_stream(tensors[0].device)
        self._context = self._gpu.on_stream(stream)
        self._flag: Any = None
        self._explanations: list[tuple[Callable[[NDArray], object], NDArray]] = []

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)

    @property
    def backend(self) -> Backend:
        """The GPU's kernels, once the checks so far have passed."""
        if self._explanations and self._gpu.download(self._flag)[0]:
            for explain, values in self._explanations:
                explain(self._gpu.download(values))
        self._explanations.clear()
        return self._gpu

    def finite(self, argument: str, values: NDArray, limit: float = LARGEST_VALUE) -> NDArray:
        explain = partial(Call(self.name).finite, argument, limit=limit)
        self._gpu.flag_outside(values, limit, self._flag_for(explain, values))
        return values

    def whole(self, argument: str, values: NDArray, end: float = math.inf) -> NDArray[np.int64]:
        explain = partial(Call(self.name).whole, argument, end=end)
        self._gpu.flag_not_whole(values, end, self._flag_for(explain, values))
        return self.xp.ascontiguousarray(values, np.int64)

    def array(self, argument: str, value: Array) -> NDArray:
        if not is_on_gpu(value):
            return self._gpu.upload(Call(self.name).array(argument, value))
        if _is_tensor(value):
            value = self.xp.from_dlpack(self._exportable(value).detach())
        return self._as_numbers(argument, value)

    def _to_tensor(self, array: NDArray) -> Array:
        return self._torch.from_dlpack(array)

    def _flag_for(self, explain: Callable[[NDArray], object], values: NDArray) -> NDArray:
        if self._flag is None:
            self._flag = self.xp.zeros(1, np.int64)
        self._explanations.append((explain, values))
        return self._flag
