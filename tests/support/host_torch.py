"""Make torch believe in a CUDA device, whose memory is the host's and whose GPU is a HostGpu.

The product's own code for tensors then runs unchanged. A copy to the device counts as a wait
unless it is from pinned memory and told not to block, as on a real one.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from workflow import gpu
from workflow.training.collate import cuda_devices

STREAM = 0xCAFE


class CudaTensor(torch.Tensor):
    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    def get_device(self):
        return 0


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def forget():
    gpu.open_for_torch.cache_clear()
    cuda_devices._open.cache_clear()


def install(monkeypatch, device):
    plain_to = torch.Tensor.to

    def make(function):
        def made(*arguments, pin_memory=False, **options):
            is_cuda = _is_cuda(options.get("device"))
            tensor = function(*arguments, **options | ({"device": "cpu"} if is_cuda else {}))
            if function is torch_empty and (is_cuda or pin_memory):
                tensor.view(-1).view(torch.uint8).fill_(0xA5)
            tensor.was_pinned = pin_memory
            return tensor.as_subclass(CudaTensor) if is_cuda else tensor

        return made

    def to(tensor, *arguments, **options):
        if not _is_cuda(arguments[0] if arguments else options.get("device")):
            return plain_to(tensor, *arguments, **options)
        if tensor.is_cuda:
            return tensor
        device.count_upload(tensor.nbytes)
        if not (options.get("non_blocking") and getattr(tensor, "was_pinned", False)):
            device.wait()
        return tensor.clone().as_subclass(CudaTensor)

    def cpu(tensor):
        device.wait()
        return tensor.as_subclass(torch.Tensor).clone()

    def event(blocking):
        return SimpleNamespace(record=lambda stream: None, synchronize=device.wait)

    torch_empty = torch.empty
    for name in ("empty", "zeros", "full"):
        monkeypatch.setattr(torch, name, make(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "to", to, raising=False)
    monkeypatch.setattr(CudaTensor, "cpu", cpu, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda number: None)
    monkeypatch.setattr(torch.cuda, "Event", event)
    forget()
