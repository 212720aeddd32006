"""A real GPU, through CuPy."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.errors import DeviceError
from workflow.gpu.backend import COMPILER_OPTIONS, Gpu
from workflow.gpu.cuda_kernels import WORDS
from workflow.gpu.faults import Faults
from workflow.io.filesystems import Files

_FAILURES = (
    cupy.cuda.compiler.CompileException,
    cupy.cuda.driver.CUDADriverError,
    cupy.cuda.runtime.CUDARuntimeError,
)
_WORDS = np.dtype((np.void, 8 * WORDS))
_BUDGET_RANGE = (64 << 20, 2 << 30)
_SHARE_OF_FREE_MEMORY = 32  # That many threads may each run a batch, and others may share the card.

# Threads that each take a whole tile or object branch differently, and would wait for one another
# in a warp. So a launch spreads over this many blocks before any block gets a second thread.
_BLOCKS_FIRST = 2048
_LARGEST_BLOCK = 128


class CudaGpu(Gpu):
    """A GPU whose memory comes from CuPy's allocator: the worker's RMM pool, if it has one."""

    xp = cupy

    def __init__(self, number: int) -> None:
        source = Files(str(Path(__file__).parent)).read("kernels.cu").decode()
        self.number = number
        self._threads = threading.local()
        try:
            self.name = cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
            with cupy.cuda.Device(number) as device:
                module = cupy.RawModule(code=source, options=COMPILER_OPTIONS)
                module.compile()
                # Kernels can write to any pinned memory, at the address that the host has for it.
                super().__init__(Faults(cupyx.empty_pinned(2, np.int64), device.synchronize))
        except (*_FAILURES, RuntimeError, OSError) as error:
            raise DeviceError(
                f"CuPy cannot use a GPU here ({error}). Check the driver with nvidia-smi, and that "
                "CuPy is for its CUDA version."
            ) from None
        self._kernel = cache(lambda name: module.get_function(name).kernel)

    def is_current(self) -> bool:
        return cupy.cuda.runtime.getDevice() == self.number

    def on_device(self) -> AbstractContextManager:
        return nullcontext() if self.is_current() else cupy.cuda.Device(self.number)

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self.number):
                if not hasattr(self._threads, "stream"):
                    self._threads.stream = cupy.cuda.Stream(non_blocking=True)
                with self._threads.stream:
                    yield
        except _FAILURES as error:
            raise DeviceError(
                f"{self.name} failed ({error}). The same command continues the run, also with "
                "--device cpu."
            ) from error

    def upload(self, array: NDArray) -> NDArray:
        return cupy.asarray(array, order="C")

    def staging(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray, Callable]:
        pinned = cupyx.empty_pinned(shape, dtype)
        return pinned, lambda: self.upload(pinned)  # CuPy holds it until the copy is done.

    def download(self, array: NDArray) -> NDArray:
        done = cupy.cuda.Event(block=True, disable_timing=True)
        done.record()
        done.synchronize()  # It sleeps, where the copy's own wait would keep a core busy.
        return cupy.asnumpy(array)

    def start(self, kernel: str, threads: int, words: bytes, stream: int | None = None) -> None:
        """stream: the handle of another library's, in place of CuPy's current one."""
        block = min(1 << (threads // _BLOCKS_FIRST).bit_length() >> 1 or 1, _LARGEST_BLOCK)
        self._kernel(kernel)(
            (-(-threads // block),), (block,), (np.frombuffer(words, _WORDS),), 0,
            None if stream is None else _borrow(stream),
        )  # fmt: skip

    def budget(self) -> int:
        # An RMM pool's memory does not count as free, hence the floor.
        free = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
        return int(np.clip(free // _SHARE_OF_FREE_MEMORY, *_BUDGET_RANGE))

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()


class _Handle(int):
    """A stream's handle with the CUDA stream protocol, which some releases of torch lack."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


@cache
def _borrow(stream: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(stream))
