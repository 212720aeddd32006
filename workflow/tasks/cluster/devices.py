"""Choose the device that a worker computes on."""

import asyncio
import threading
from collections.abc import Callable
from functools import lru_cache
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Literal

from dask.system import CPU_COUNT
from distributed import Client, Worker, get_worker

from workflow import gpu
from workflow.errors import DeviceError
from workflow.kernels.backend import CPU, Backend, Result
from workflow.tasks.cluster.failures import ask_workers
from workflow.tasks.cluster.forks import after_fork

if TYPE_CHECKING:
    from workflow.gpu.backend import Gpu

DeviceChoice = Literal["auto", "cpu", "cuda"]

# Spare threads wait for a core. If they shared the cores, all would reach the disk together.
_CORES = threading.Semaphore(CPU_COUNT)
_TRIALS = 3
_LEAST_SPEED_UP = 1.1  # Timings that are closer than this do not tell.


@after_fork
def _renew_cores() -> None:
    global _CORES
    _CORES = threading.Semaphore(CPU_COUNT)


def on_a_device(device: DeviceChoice, job: str, work: Callable[[Backend], Result]) -> Result:
    """Do one task's `work`, which must be safe to repeat. A GPU has passed its self-check by then.

    For "auto", a dask-cuda worker times a job's first tasks on both devices, and keeps the faster.
    """
    if device == "cuda":
        return _on_gpu(work)
    if device == "cpu" or not _is_dask_cuda(get_worker()):
        return _on_cpu(work)
    trials = _trials(job)
    if len(speed_ups := [each for each in trials if each is not None]) >= _TRIALS:
        return _on_gpu(work) if median(speed_ups) > _LEAST_SPEED_UP else _on_cpu(work)
    # All threads begin at once, and whichever device goes first waits for the host's code to load.
    is_warm = bool(trials)
    _checked_gpu()
    started = perf_counter()
    result = _on_cpu(work)
    between = perf_counter()
    _on_gpu(work)
    trials.append((between - started) / (perf_counter() - between) if is_warm else None)
    return result


def _on_cpu(work: Callable[[Backend], Result]) -> Result:
    with _CORES:
        return work(CPU)


def _on_gpu(work: Callable[[Backend], Result]) -> Result:
    with (checked := _checked_gpu()).on_own_stream():
        return work(checked)


@lru_cache
def _trials(job: str) -> list[float | None]:
    """The GPU's speed-up in each of this process's trials for a job; None for a warm-up."""
    return []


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
    from workflow.gpu.self_check import check_once

    check_once(opened := gpu.open_gpu(), "job")
    return opened
