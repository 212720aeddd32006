"""A GPU made of the shipped CUDA source, built for the host, under the product's batching code.

Its threads run in a shuffled order, its new memory holds noise, and its arrays do not mix with
NumPy's.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import weakref
from collections import Counter
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from workflow import DeviceError, gpu
from workflow.gpu.backend import Gpu

SOURCE = Path(gpu.__file__).with_name("kernels.cu")
SHIM = Path(__file__).with_suffix(".cpp")


@cache
def build(source=SOURCE):
    digest = hashlib.sha256(source.read_bytes() + SHIM.read_bytes()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"mask-workflow-host-gpu-{os.getuid()}-{digest}.so")
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-fwrapv", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-I", source.parent, SHIM, "-o", unfinished], check=True)
        unfinished.rename(library)
    loaded = ctypes.CDLL(library)
    loaded.launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64]
    loaded.launch.restype = ctypes.c_int64
    return loaded


class DeviceArray(np.ndarray):
    __cuda_array_interface__ = None
    device = SimpleNamespace(id=0)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert not any(type(value) is np.ndarray for value in inputs), "a host array was mixed in"
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        return result.view(DeviceArray) if isinstance(result, np.ndarray) else result


def _plain(value):
    return value.view(np.ndarray) if isinstance(value, DeviceArray) else value


class _Arrays:
    """NumPy's functions, with their results on the device."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        def function(*arguments, **options):
            assert not any(type(value) is np.ndarray for value in arguments), "a host array"
            result = getattr(np, name)(*map(_plain, arguments), **options)
            if name.startswith("empty"):
                result.reshape(-1).view(np.uint8)[:] = 0xA5
            if isinstance(result, tuple):
                return tuple(map(self._device.adopt, result))
            return self._device.adopt(result)

        return function


class HostGpu(Gpu):
    """memory: what it can really hold, in bytes, whatever `budget` says."""

    name = "Host GPU"

    def __init__(self, source=SOURCE, budget=1 << 28, memory=1 << 40):
        super().__init__()
        self.xp = _Arrays(self)
        self.launches = Counter()
        self.downloaded = self.releases = 0
        self._library, self._budget, self._memory = build(source), budget, memory
        self._held = {}

    def adopt(self, array):
        if array.flags.owndata and id(array) not in self._held:
            if sum(list(self._held.values())) + array.nbytes > self._memory:
                raise MemoryError(f"{array.nbytes} bytes")
            self._held[id(array)] = array.nbytes
            weakref.finalize(array, self._held.pop, id(array))
        return array.view(DeviceArray)

    def upload(self, array):
        assert type(array) is np.ndarray
        return self.adopt(np.array(array, order="C"))

    def download(self, array):
        assert type(array) is DeviceArray
        self.downloaded += array.nbytes
        return np.array(array)

    def address(self, array):
        assert type(array) is DeviceArray
        return array.ctypes.data

    def start(self, kernel, threads, words):
        self.launches[kernel] += 1
        order = np.random.default_rng(threads).permutation(threads + 3)  # as in a last block
        stray = self._library.launch(self._library[kernel], words, order.ctypes.data, len(order))
        assert stray < 0, f"thread {stray} of {kernel} used an index out of range"

    def budget(self):
        return self._budget

    def release_memory(self):
        self.releases += 1

    def on_stream(self, stream=None):
        return nullcontext()

    def on_own_stream(self):
        return nullcontext()


def install():
    """Make it this process's GPU."""
    device = HostGpu()
    gpu.open_gpu = lambda number=0: device


def find_none(number=0):
    raise DeviceError("no GPU here.")


def uninstall():
    gpu.open_gpu = find_none
