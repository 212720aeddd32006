"""The kernels on an NVIDIA GPU. Only `open_gpu` imports CuPy. See docs/gpu.md."""

import os
import threading
from functools import cache
from typing import TYPE_CHECKING

from workflow.errors import DeviceError

if TYPE_CHECKING:
    from workflow.gpu.backend import Gpu
    from workflow.gpu.tensors import TorchGpu

INSTALL = 'Install the extra for your CUDA version: pip install ".[cuda13]", or ".[cuda12]".'
# Threads must share one GPU object, or a fault that is reported to one would be missed on another.
_OPENING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_OPENING._at_fork_reinit)  # type: ignore[attr-defined]


def open_gpu(number: int = 0) -> "Gpu":
    """This process's GPU of that number, with the kernels loaded."""
    with _OPENING:
        return _load(number)


@cache
def _load(number: int) -> "Gpu":
    try:
        from workflow.gpu.cuda import CudaGpu
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported ({error}). {INSTALL}") from None
    return CudaGpu(number)


@cache
def open_for_torch(number: int) -> "TorchGpu":
    """The same GPU, working on torch's tensors."""
    from workflow.gpu.tensors import TorchGpu

    return TorchGpu.load(number, open_gpu)
