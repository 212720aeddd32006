"""What the batching code needs of a GPU: memory, launches, and batches that fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.errors import DeviceError
from workflow.gpu.cuda_kernels import CudaKernel
from workflow.kernels.backend import Backend, Result, next_batch


class Device(Backend, ABC):
    """An abstract GPU. cuda.py has the real one; the tests' one runs kernels.cu on the host."""

    candidates_at_once = 1_000_000

    def __init__(self) -> None:
        self._constants: dict[int, NDArray] = {}

    @abstractmethod
    def on_stream(self, stream: int | None) -> AbstractContextManager:
        """Work on this device, and on the stream with that handle or else CuPy's current one."""

    @abstractmethod
    def on_own_stream(self) -> AbstractContextManager:
        """Work on a stream of this thread's, beside other threads. Failures become DeviceErrors."""

    @abstractmethod
    def address(self, array: NDArray) -> int: ...

    @abstractmethod
    def start(self, kernel: str, threads: int, words: bytes) -> None: ...

    @abstractmethod
    def release_memory(self) -> None: ...

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.int64) -> NDArray:
        return self.xp.empty(shape, dtype)

    def contiguous(self, array: NDArray, dtype: DTypeLike | None = None) -> NDArray:
        """Put a host or device array on the device, in C order."""
        if type(array) is np.ndarray:
            return self.upload(np.ascontiguousarray(array, dtype))
        return self.xp.ascontiguousarray(array, dtype)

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
            held = [self.upload(a) if type(a) is np.ndarray else a for a in arguments]
            name, words = kernel.pack(threads, held, self.address)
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
