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
from workflow.gpu.faults import Faults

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


def noise(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xA5
    return array


class _Arrays:
    """NumPy's functions, with their results on the device."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        def function(*arguments, **options):
            assert not any(type(value) is np.ndarray for value in arguments), "a host array"
            result = getattr(np, name)(*map(_plain, arguments), **options)
            if name.startswith("empty"):
                result = noise(result.shape, result.dtype)
            if isinstance(result, tuple):
                return tuple(map(self._device.adopt, result))
            return self._device.adopt(result)

        return function


class HostGpu(Gpu):
    """memory: what it can really hold, in bytes, whatever `budget` says.

    counts: of uploads, of the bytes moved each way, and of waits while work was queued.
    """

    name = "Host GPU"

    def __init__(self, source=SOURCE, budget=1 << 28, memory=1 << 40):
        super().__init__(Faults(np.empty(2, np.int64), self.wait))
        self.xp = _Arrays(self)
        self.launches, self.counts, self.streams = Counter(), Counter(), set()
        self.releases, self._is_busy = 0, False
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
        self.count_upload(array.nbytes)
        return self.adopt(np.array(array, order="C"))

    def count_upload(self, size):
        self.counts.update(uploads=1, uploaded=size)
        self._is_busy = True

    def staging(self, shape, dtype):
        pinned = noise(shape, dtype)
        return pinned, lambda: self.upload(pinned)

    def wait(self):
        self.counts["waits"] += self._is_busy
        self._is_busy = False

    def clear_counts(self):
        self.launches.clear()
        self.counts.clear()

    def download(self, array):
        assert type(array) is DeviceArray
        self.wait()
        self.counts["downloaded"] += array.nbytes
        return np.array(array)

    def first_byte(self, array):
        assert type(array) is DeviceArray
        return array.ctypes.data

    def start(self, kernel, threads, words, stream=None):
        self.launches[kernel] += 1
        self.streams.add(stream)
        self._is_busy = True
        order = np.random.default_rng(threads).permutation(threads + 3)  # as in a last block
        stray = self._library.launch(self._library[kernel], words, order.ctypes.data, len(order))
        assert stray < 0, f"thread {stray} of {kernel} used an index out of range"

    def budget(self):
        return self._budget

    def release_memory(self):
        self.releases += 1

    def is_current(self):
        return True

    def on_device(self):
        return nullcontext()


def install():
    """Make it this process's GPU."""
    device = HostGpu()
    gpu.open_gpu = lambda number=0: device


def win_after_one_trial():
    """Have --device auto choose it, slow as it is."""
    from workflow.tasks.cluster import devices

    devices._TRIALS, devices._LEAST_SPEED_UP = 1, 0


def find_none(number=0):
    raise DeviceError("no GPU here.")


def uninstall():
    gpu.open_gpu = find_none
