"""The clusters that a job starts for itself. They listen on loopback only."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

import dask
from distributed import LocalCluster

from workflow.errors import ClusterError, DeviceError
from workflow.gpu import INSTALL

_LOOPBACK = "127.0.0.1"
_OPTIONS: dict[str, Any] = {
    "memory_limit": 0,
    "host": _LOOPBACK,
    "protocol": "tcp",
    "dashboard_address": f"{_LOOPBACK}:0",
    "scheduler_kwargs": {"dashboard": False},  # Loading it takes half a second.
    "silence_logs": logging.CRITICAL,
}
_SETTINGS = {
    # The scheduler shares this process, so its profiler and alarms would be watching the caller.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,
}
_WORKER_PROCESS_SETTINGS = {
    "distributed.worker.daemon": False,  # so that it may have helpers
    # Dask's value makes malloc return every large array to the system, and fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


def _options() -> dict[str, Any]:
    """Where Dask's settings demand encryption, the cluster gets certificates of its own."""
    if not dask.config.get("distributed.comm.require-encryption"):
        return _OPTIONS
    if find_spec("cryptography") is None:
        raise ClusterError(
            "Dask's settings require encryption, for which a local cluster needs `pip install "
            "cryptography`. Or give --scheduler."
        )
    return _OPTIONS | {"protocol": "tls", "security": True}


@contextmanager
def cpu_cluster(threads: int) -> Iterator[LocalCluster]:
    """One worker in this process, which starts at once."""
    with (
        dask.config.set(_SETTINGS),
        LocalCluster(
            n_workers=1, threads_per_worker=threads, processes=False, **_options()
        ) as local,
    ):
        yield local


def count_gpus() -> int:
    """How many GPUs a local cluster would have. It raises, saying what is missing, rather than 0.

    This process gets no CUDA context from it.
    """
    if missing := [name for name in ("cupy", "dask_cuda") if find_spec(name) is None]:
        raise DeviceError(f"--device cuda needs {' and '.join(missing)}. {INSTALL}")
    from distributed.diagnostics.nvml import device_get_count

    remedy = "Run on a machine that has one, or choose --device cpu."
    if not (count := device_get_count()):
        raise DeviceError(
            f"--device cuda: no NVIDIA GPU or driver was found (nvidia-smi). {remedy}"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        raise DeviceError(
            f"--device cuda: CUDA_VISIBLE_DEVICES={visible} hides every GPU. Unset it."
        )
    return count if visible is None else len(visible.split(","))


@contextmanager
def cuda_cluster(threads: int) -> Iterator[LocalCluster]:
    """A worker process for each GPU, with that many threads."""
    from dask_cuda import LocalCUDACluster

    with dask.config.set(_SETTINGS | _WORKER_PROCESS_SETTINGS), _environment_restored():
        try:
            cluster = LocalCUDACluster(
                threads_per_worker=threads, device_memory_limit=None, **_options()
            )
        except Exception as error:  # from the driver, NVML or a worker, each with its own types
            raise DeviceError(
                f"dask-cuda could not start its workers ({error.__cause__ or error!r}). Check the "
                "GPUs with nvidia-smi, and CUDA_VISIBLE_DEVICES."
            ) from error
        with cluster:
            yield cluster


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Dask sets variables for its workers here, which the caller's own processes would inherit."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def main_left_behind() -> Iterator[None]:
    """Keep new processes from running the caller's script, which may have no `__main__` guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
