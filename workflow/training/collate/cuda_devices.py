"""Find the GPU that paints a collation's masks."""

import threading
import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from workflow import gpu
from workflow.errors import DeviceError

if TYPE_CHECKING:
    from workflow.gpu.tensors import TorchGpu

_FIRST_USE = threading.Lock()


def painting_gpu(device: Any) -> "TorchGpu | None":
    """The GPU of a torch device, once it has passed its self-check; None unless CuPy can use it."""
    if getattr(device, "type", None) != "cuda":
        return None
    with _FIRST_USE:
        opened = _open(device.index)
    if opened and "painting" not in opened.checked:
        from workflow.gpu.self_check import check_once

        check_once(opened, "painting")
    return opened


@cache
def _open(number: int) -> "TorchGpu | None":
    try:
        return gpu.open_for_torch(number)
    except DeviceError as error:
        if find_spec("cupy"):
            warnings.warn(f"Masks are painted on the CPU. {error}", stacklevel=1)
        return None
