"""Find the GPU that paints a collation's masks, and wait for its work."""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from workflow import gpu
from workflow.errors import DeviceError
from workflow.gpu.faults import refuse_forked_process

if TYPE_CHECKING:
    from workflow.gpu.tensors import TorchGpu


def is_cuda(device: Any) -> bool:
    return getattr(device, "type", None) == "cuda"


def wait_for(device: Any) -> None:
    """Sleep until its current stream has done its work. CUDA's own waits keep a core busy."""
    import torch

    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(device))
    done.synchronize()


def painting_gpu(device: Any) -> "TorchGpu | None":
    """The GPU of a torch device, once it has passed its self-check; None unless CuPy can use it."""
    if not (is_cuda(device) and (opened := _open(device.index))):
        return None
    if opened.faults.is_inherited:
        refuse_forked_process()
    if "painting" not in opened.checked:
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
