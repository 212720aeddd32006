"""What the batching code needs of a GPU: memory, launches, and batches that fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.errors import DeviceError
from workflow.gpu.cuda_kernels import CudaKernel
from workflow.gpu.faults import Faults
from workflow.gpu.pointers import Pointer, places_of
from workflow.kernels.backend import Backend, Result, next_batch


class Device(Backend, ABC):
    """An abstract GPU. cuda.py has the real one; the tests' one runs kernels.cu on the host.

    checked: the parts of the self-check that it has passed.
    """

    candidates_at_once = 1_000_000
    number = 0

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.checked: set[str] = set()
        self._constants: dict[int, NDArray] = {}

    @abstractmethod
    def on_device(self) -> AbstractContextManager:
        """Work on this device, on its arrays' library's current stream."""

    def on_own_stream(self) -> AbstractContextManager:
        """Work on a stream of this thread's, beside other threads. Failures become DeviceErrors."""
        return self.on_device()

    @abstractmethod
    def staging(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray, Callable]:
        """A host array in pinned memory, and a function that queues its copy and returns that.

        Fill the array, call the function once, and then leave the array alone.
        """

    def address(self, array: Any) -> int:
        if type(array) is Pointer:
            return array.address
        if not array.flags.c_contiguous:
            raise TypeError("A kernel was given an array that is not in C order.")
        return self.first_byte(array)

    def first_byte(self, array: Any) -> int:
        return array.data.ptr

    @abstractmethod
    def start(self, kernel: str, threads: int, words: bytes) -> None: ...

    def release_memory(self) -> None:
        """Give back the memory that the allocator keeps for reuse."""

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.int64) -> NDArray:
        return self.xp.empty(shape, dtype)

    def contiguous(self, array: NDArray, dtype: DTypeLike | None = None) -> NDArray:
        """Put an array in C order, on the host or the device, wherever it is."""
        return (np if type(array) is np.ndarray else self.xp).ascontiguousarray(array, dtype)

    def uploaded(self, values: Sequence[Any]) -> Sequence[Any]:
        """Replace the NumPy arrays among `values` by pointers to copies, made in one transfer."""
        arrays = [value for value in values if type(value) is np.ndarray]
        *places, size = places_of(arrays)
        pinned, send = self.staging((size or 1,), np.uint8)
        for array, place in zip(arrays, places, strict=True):
            np.ndarray(array.shape, array.dtype, pinned, place)[...] = array
        sent = send()
        start, places = self.address(sent), places[::-1]
        return [
            Pointer(sent, start + places.pop(), value.shape, value.dtype)
            if type(value) is np.ndarray
            else value
            for value in values
        ]

    def constant(self, table: NDArray) -> NDArray:
        """Upload a module's constant `table` once, for all streams."""
        if id(table) not in self._constants:
            uploaded = self.upload(table)
            self.download(uploaded[:1])  # waits for the upload
            self._constants.setdefault(id(table), uploaded)
        return self._constants[id(table)]

    def launch(self, kernel: CudaKernel, threads: int, *arguments: Any) -> None:
        """Queue `kernel` for threads 0..threads. NumPy arguments are uploaded, as inputs."""
        if threads:
            held = self.uploaded(arguments) if np.ndarray in map(type, arguments) else arguments
            name, words = kernel.pack(self.address, threads, *held)
            self.start(name, threads, words)

    def in_batches(self, costs: NDArray[np.int64], work: Callable[[slice], Result]) -> list[Result]:
        """Run `work` in batches, halving one that runs out of memory. It must be safe to repeat."""
        results: list[Result] = []
        totals, budget, done = np.cumsum(costs), self.budget(), 0
        while done < len(costs) or not results:
            part = next_batch(totals, done, budget)
            try:
                results.append(work(part))
                done = part.stop
                continue
            except MemoryError as error:
                if part.stop - part.start <= 1:
                    raise DeviceError(
                        f"{self.name} is out of memory, even for one item at a time ({error}). "
                        "Free some, or run with --device cpu; the same command then continues."
                    ) from None
            # Only now has the error let go of the batch's arrays.
            self.release_memory()
            budget = int(costs[part].sum()) // 2
        return results
