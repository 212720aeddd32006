"""Choose the device that a worker computes on."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Literal

from dask.system import CPU_COUNT
from distributed import Client, Worker, get_worker

from workflow import gpu
from workflow.errors import DeviceError
from workflow.kernels.backend import CPU, Backend
from workflow.tasks.cluster.failures import ask_workers
from workflow.tasks.cluster.forks import after_fork

if TYPE_CHECKING:
    from workflow.gpu.backend import Gpu

DeviceChoice = Literal["auto", "cpu", "cuda"]

# Spare threads wait for a core. If they shared the cores, all would reach the disk together.
_CORES = threading.Semaphore(CPU_COUNT)
_FIRST_USE = threading.Lock()


@after_fork
def _renew_locks() -> None:
    global _CORES, _FIRST_USE
    _CORES, _FIRST_USE = threading.Semaphore(CPU_COUNT), threading.Lock()


@contextmanager
def worker_backend(device: DeviceChoice) -> Iterator[Backend]:
    """Yield the backend for one task. A GPU has passed its self-check by then."""
    if device == "cpu" or (device == "auto" and not _is_dask_cuda(get_worker())):
        with _CORES:
            yield CPU
        return
    with (checked := _checked_gpu()).on_own_stream():
        yield checked


def workers_for(client: Client, device: DeviceChoice) -> list[str] | None:
    """The addresses of the workers that may take tasks; None for all, late ones too.

    Raises unless those that are to use a GPU can.
    """
    if device == "cpu":
        return None
    outcomes = ask_workers(client, _try_gpu, device)
    able = [address for address, outcome in outcomes.items() if outcome is None]
    for address, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is not None and (outcome[1] or not able):
            remedy = " Or choose --device cpu." if device == "auto" else ""
            raise DeviceError(f"Worker {address}: {outcome[0]}{remedy}")
    return able if len(able) < len(outcomes) else None


def _is_dask_cuda(worker: Worker) -> bool:
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


async def _try_gpu(device: DeviceChoice, dask_worker: Worker) -> tuple[str, bool] | None:
    """None if all is well. Otherwise what is wrong, and whether that must stop the run.

    A worker without any GPU does not stop it, if dask-cuda did not start that worker.
    """
    has_gpu = _is_dask_cuda(dask_worker)
    if device == "auto" and not has_gpu:
        return None
    try:
        await asyncio.to_thread(gpu.open_gpu)
        has_gpu = True
        await asyncio.to_thread(_checked_gpu)
    except DeviceError as error:
        return str(error), has_gpu
    return None


def _checked_gpu() -> "Gpu":
    with _FIRST_USE:
        return _check_once(gpu.open_gpu())


@cache
def _check_once(opened: "Gpu") -> "Gpu":
    from workflow.gpu.self_check import self_check

    self_check(opened)
    return opened
