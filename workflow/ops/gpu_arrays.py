"""Operators' arguments and results as CuPy arrays or CUDA tensors. Host arguments are uploaded."""

import math
import sys
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow import gpu
from workflow.gpu.pointers import nothing
from workflow.kernels.boxes.regression import LARGEST_VALUE
from workflow.limits import MAX_COORDINATE
from workflow.ops.arrays import A_REF, AN_OBJECT, FLOAT32, WHOLE, WITH_AREA, WITHIN, Array, Call

# The GPU that stands in for torch's while a call is recorded.
RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)
_INT64 = np.dtype(np.int64)
# The part of the self-check that has an operator's kernels, if that is not "boxes".
_PARTS = dict.fromkeys(["mask_targets", "mrcnn_mask_target", "Sample.mask_targets"], "targets")


def is_on_gpu(array: Array) -> bool:
    is_cuda = getattr(array, "is_cuda", None)
    return hasattr(array, "__cuda_array_interface__") if is_cuda is None else is_cuda


class GpuCall(Call):
    """A call that runs on the GPU of that number, on CuPy's current stream, and does not wait.

    Kernels check the values, and are safe with any. What they find is raised by a later call.
    """

    backend: Any

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.backend = device = self._open(number)
        self.xp, self._faults, self._context = device.xp, device.faults, device.on_device()

    def __enter__(self) -> Self:
        self._faults.raise_any()
        if (part := _PARTS.get(self.name, "boxes")) not in self.backend.checked:
            from workflow.gpu.self_check import check_once

            check_once(self.backend, part)
        self._context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)

    def finite(self, argument: str, values: NDArray, limit: float = LARGEST_VALUE) -> NDArray:
        self._faults.expect(self.name, (argument, values.shape, WITHIN, limit))
        self.backend.flag_outside(self.backend.contiguous(values), nothing(1, values.dtype), limit)
        return values

    def both_finite(self, names: tuple[str, str], one: NDArray, other: NDArray) -> None:
        if one.dtype != other.dtype:
            return super().both_finite(names, one, other)
        self._faults.expect(
            self.name,
            (names[0], one.shape, WITHIN, LARGEST_VALUE),
            (names[1], other.shape, WITHIN, LARGEST_VALUE),
        )
        self.backend.flag_outside(one, other, LARGEST_VALUE)

    def whole(self, argument: str, values: NDArray, end: float = math.inf) -> NDArray[np.int64]:
        if values.dtype.kind != "i" or end < math.inf:
            remedy = AN_OBJECT if end < math.inf else WHOLE
            self._faults.expect(self.name, (argument, values.shape, remedy, end))
            self.backend.flag_not_whole(values, end)
        return self.xp.ascontiguousarray(values, _INT64)

    def rois_and_matches(
        self, rois: NDArray, matches: NDArray, objects: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The kernel itself checks them, which saves two launches."""
        if matches.dtype.kind != "i":
            matches = self.whole("matches", matches, objects)
        self._faults.expect(
            self.name,
            ("rois", rois.shape, WITHIN, MAX_COORDINATE),
            ("matches", matches.shape, AN_OBJECT, objects),
        )
        return self.xp.ascontiguousarray(rois, FLOAT32), self.xp.ascontiguousarray(matches, _INT64)

    def will_encode(self, shape: tuple[int, ...], refs: int) -> None:
        checks = ("matches", shape, A_REF, refs), ("samples", shape, WITH_AREA, 0)
        self._faults.expect(self.name, *checks)

    def address(self, array: NDArray) -> int:
        return self.backend.address(array)

    def array(self, argument: str, value: Array) -> NDArray:
        if is_on_gpu(value):
            return self._as_numbers(argument, value)
        return self.backend.upload(Call(self.name).array(argument, value))

    def _open(self, number: int) -> Any:
        return gpu.open_gpu(number)


class TorchCall(GpuCall):
    """The same on torch's current stream, in its memory. Kernels get the tensors' addresses."""

    def array(self, argument: str, value: Array) -> NDArray:
        if not getattr(value, "is_cuda", False):
            if not is_on_gpu(value):
                return super().array(argument, value)
            value = self._torch.from_dlpack(value)
        if value.dtype not in self.xp.dtypes:
            if not value.is_floating_point():
                raise self.error(f"{argument} must hold numbers, not {value.dtype}.")
            value = value.detach().float()
        return self.xp.asarray(value)

    def _open(self, number: int) -> Any:
        self._torch = sys.modules["torch"]
        return RECORDER.get() or gpu.open_for_torch(number)

    def _to_tensor(self, array: Any) -> Array:
        return array.tensor()
