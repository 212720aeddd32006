"""The kernels on torch's tensors: in its memory, and on its current stream.

torch reuses a tensor's memory only for later work on the stream that it was made on, and pinned
memory only after the copies from it. So nothing here has to outlive its launch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from workflow.gpu.backend import Gpu
from workflow.gpu.pointers import Pointer

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_TORCH_DTYPES: dict[Any, torch.dtype] = {
    key: theirs for theirs, dtype in _NUMPY_DTYPES.items() for key in (dtype, dtype.type)
}
_AS_IT_IS = nullcontext()


class TensorPointer(Pointer):
    """All of a contiguous tensor, which is its `owner`, perhaps in another shape."""

    __slots__ = ()

    def __getitem__(self, index: int) -> "TensorPointer":
        part = self.tensor()[index]
        return TensorPointer(part, part.data_ptr(), self.shape[1:], self.dtype)

    def __neg__(self) -> "TensorPointer":
        return point_to(-self.tensor())

    def argsort(self, kind: str) -> "TensorPointer":
        return point_to(self.tensor().argsort(stable=kind == "stable"))

    def astype(self, dtype: DTypeLike, copy: bool = False) -> "TensorPointer":
        if self.dtype == dtype and not copy:
            return self
        return point_to(self.tensor().to(_TORCH_DTYPES[np.dtype(dtype)], copy=True))

    def tensor(self) -> torch.Tensor:
        tensor = self.owner
        return tensor if tensor.shape == self.shape else tensor.view(self.shape)


def point_to(tensor: torch.Tensor) -> Any:
    """tensor: of one of _NUMPY_DTYPES. It is copied unless it is contiguous."""
    if tensor.requires_grad or not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    return TensorPointer(
        tensor, tensor.data_ptr(), tuple(tensor.shape), _NUMPY_DTYPES[tensor.dtype]
    )


class _Tensors:
    """The few of NumPy's functions that operators call. dtypes: those that `asarray` takes."""

    asarray, dtypes = staticmethod(point_to), _NUMPY_DTYPES.keys() - {torch.float16}

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, shape: Any, dtype: DTypeLike = np.int64) -> Any:
        shape, theirs = shape if type(shape) is tuple else (shape,), _TORCH_DTYPES[dtype]
        tensor = torch.empty(shape, dtype=theirs, device=self._device)
        return TensorPointer(tensor, tensor.data_ptr(), shape, _NUMPY_DTYPES[theirs])

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
        return point_to(torch.zeros(shape, dtype=_TORCH_DTYPES[dtype], device=self._device))

    def empty_like(self, array: Pointer) -> Any:
        return self.empty(array.shape, array.dtype)

    def ascontiguousarray(self, array: TensorPointer, dtype: DTypeLike | None = None) -> Any:
        return array if dtype is None or dtype is array.dtype else array.astype(dtype)


class TorchGpu(Gpu):
    """A GPU whose arrays are `TensorPointer`s. `loaded` only launches its kernels."""

    address = attrgetter("address")  # type: ignore[assignment]

    def __init__(self, loaded: Any) -> None:
        super().__init__(loaded.faults)
        self.name, self.number, self.loaded = loaded.name, loaded.number, loaded
        self.device = torch.device("cuda", self.number)
        self.xp = _Tensors(self.device)
        # As Triton does. `torch.cuda.current_stream` makes an object, which takes microseconds.
        self._start, self._stream = loaded.start, torch._C._cuda_getCurrentRawStream
        self.empty = self.xp.empty  # type: ignore[method-assign]

    @classmethod
    def load(cls, number: int, open_gpu: Callable[[int], Gpu]) -> "TorchGpu":
        with torch.cuda.device(number):
            return cls(open_gpu(number))

    def on_device(self) -> AbstractContextManager:
        # On leaving, CuPy's switch would make a context on the thread's earlier device.
        return _AS_IT_IS if self.loaded.is_current() else torch.cuda.device(self.number)

    def staging(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray, Callable]:
        theirs = _TORCH_DTYPES[np.dtype(dtype)]
        pinned = torch.empty(shape, dtype=theirs, device="cpu", pin_memory=True)
        # The copy is from this very tensor, or torch might not see that its memory is in use.
        return pinned.numpy(), lambda: point_to(pinned.to(self.device, non_blocking=True))

    def upload(self, array: NDArray) -> Any:
        pinned, send = self.staging(array.shape, array.dtype)
        pinned[...] = array
        return send()

    def download(self, array: Any) -> NDArray:
        return array.tensor().cpu().numpy()

    def start(self, kernel: str, threads: int, words: bytes) -> None:
        self._start(kernel, threads, words, self._stream(self.number))
