"""A real GPU, through CuPy."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from workflow.errors import DeviceError
from workflow.gpu.backend import COMPILER_OPTIONS, Gpu
from workflow.gpu.cuda_kernels import WORDS
from workflow.io.filesystems import Files

_FAILURES = (
    cupy.cuda.compiler.CompileException,
    cupy.cuda.driver.CUDADriverError,
    cupy.cuda.runtime.CUDARuntimeError,
)
_WORDS = np.dtype((np.void, 8 * WORDS))
_BUDGET_RANGE = (64 << 20, 2 << 30)
_SHARE_OF_FREE_MEMORY = 16  # A worker's threads each run batches, and others may share the card.

# Threads that each take a whole tile or object branch differently, and would wait for one another
# in a warp. So a launch spreads over this many blocks before any block gets a second thread.
_BLOCKS_FIRST = 2048
_LARGEST_BLOCK = 128


class CudaGpu(Gpu):
    """A GPU whose memory comes from CuPy's allocator: the worker's RMM pool, if it has one."""

    xp = cupy

    def __init__(self, number: int) -> None:
        super().__init__()
        source = Files(str(Path(__file__).parent)).read("kernels.cu").decode()
        self._number = number
        self._threads = threading.local()
        try:
            self.name = cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
            with cupy.cuda.Device(number):
                module = cupy.RawModule(code=source, options=COMPILER_OPTIONS)
                module.compile()
        except (*_FAILURES, RuntimeError, OSError) as error:
            raise DeviceError(
                f"CuPy cannot use a GPU here ({error}). Check the driver with nvidia-smi, and that "
                "CuPy is for its CUDA version."
            ) from None
        self._kernel = cache(module.get_function)

    def on_stream(self, stream: int | None) -> AbstractContextManager:
        if cupy.cuda.runtime.getDevice() == self._number and (
            stream is None or stream == cupy.cuda.get_current_stream().ptr
        ):
            return nullcontext()
        return self._switched_to(stream)

    @contextmanager
    def _switched_to(self, stream: int | None) -> Iterator[None]:
        with cupy.cuda.Device(self._number):
            borrow = cupy.cuda.Stream.from_external
            with nullcontext() if stream is None else borrow(_Handle(stream)):
                yield

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._number):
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

    def download(self, array: NDArray) -> NDArray:
        return cupy.asnumpy(array)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def start(self, kernel: str, threads: int, words: bytes) -> None:
        block = min(1 << (threads // _BLOCKS_FIRST).bit_length() >> 1 or 1, _LARGEST_BLOCK)
        self._kernel(kernel)((-(-threads // block),), (block,), (np.frombuffer(words, _WORDS),))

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
