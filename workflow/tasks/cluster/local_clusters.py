"""The clusters that a job starts for itself.

They listen on loopback only, serve no HTTP, and refuse a peer without the job's certificate.
"""

import asyncio
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import LocalCluster, Nanny, Scheduler, Worker
from distributed.system import MEMORY_LIMIT

from workflow.errors import DeviceError
from workflow.gpu import INSTALL
from workflow.tasks.cluster.certificates import temporary_security

_SETTINGS = {
    # The scheduler shares this process, so its profiler and alarms would be watching the caller.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,
    # Nothing serves them, and they take time to import.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_WORKER_PROCESS_SETTINGS = {
    # A worker keeps no results, so there is nothing to spill, and a paused one would never go on.
    **{f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")},
    # Dask's value makes malloc return every large array to the system, and fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


class _WithoutHttp:
    """Dask has no setting for this. Its HTTP servers answer anyone, and one retires workers."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class _Scheduler(_WithoutHttp, Scheduler):
    pass


class _Worker(_WithoutHttp, Worker):
    pass


class _PrivateCluster(LocalCluster):
    async def _start(self) -> None:
        self.scheduler_spec["cls"] = _Scheduler  # LocalCluster has no argument for it.
        asyncio.get_running_loop().set_exception_handler(_report_unless_timeout)
        await super()._start()


def _report_unless_timeout(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Dask batches its messages by timeouts. One that ends as the loop stops is never awaited."""
    if not isinstance(context.get("exception"), TimeoutError):
        loop.default_exception_handler(context)


def _options(folder: Path) -> dict[str, Any]:
    # Dask puts its folders on sys.path, and by default makes them in one that any user may own.
    scratch = {"local_directory": str(folder)}
    return scratch | {
        "memory_limit": 0,
        "host": "127.0.0.1",
        "protocol": "tls",
        "security": temporary_security(),
        "worker_class": _Worker,
        "dashboard_address": None,
        "scheduler_kwargs": scratch,
        "silence_logs": logging.CRITICAL,
    }


@contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder for this user alone. TemporaryDirectory's would go when a fork exits."""
    folder = tempfile.mkdtemp(prefix="mask-workflow-")
    try:
        yield Path(folder)
    finally:
        # Dask may leave it there, and any user could then make a folder of that name.
        sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(folder)]
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def thread_cluster(threads: int) -> Iterator[LocalCluster]:
    """One worker in this process, which starts at once."""
    with (
        dask.config.set(_SETTINGS),
        private_folder() as folder,
        _PrivateCluster(
            n_workers=1, threads_per_worker=threads, processes=False, **_options(folder)
        ) as local,
    ):
        yield local


@contextmanager
def process_cluster(processes: int, threads: int) -> Iterator[LocalCluster]:
    """Worker processes, each with a nanny that starts it again if it dies or fills the memory."""
    with (
        dask.config.set(_SETTINGS | _WORKER_PROCESS_SETTINGS),
        private_folder() as folder,
        _environment_restored(),
    ):
        own = {"worker_class": partial(Nanny, worker_class=_Worker), "memory_limit": MEMORY_LIMIT}
        options = _options(folder) | own
        with _PrivateCluster(
            n_workers=processes, threads_per_worker=threads, processes=True, **options
        ) as local:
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
def cuda_cluster(processes: int, threads: int) -> Iterator[LocalCluster]:
    """That many worker processes for each GPU, each with that many threads."""
    from dask_cuda import LocalCUDACluster

    class PrivateCudaCluster(_PrivateCluster, LocalCUDACluster):
        def scale(self, *arguments: Any, **options: Any) -> None:  # dask-cuda has no option.
            super().scale(*arguments, **options)
            specs = self.worker_spec.items()
            self.worker_spec |= {f"{n}-{k}": s for n, s in specs for k in range(1, processes)}

    with (
        dask.config.set(_SETTINGS | _WORKER_PROCESS_SETTINGS),
        private_folder() as folder,
        _environment_restored(),
    ):
        try:
            cluster = PrivateCudaCluster(
                threads_per_worker=threads, device_memory_limit=None, **_options(folder)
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
def spawning_allowed() -> Iterator[None]:
    """Let this background thread start processes, which do not run the caller's script.

    That script may have no `__main__` guard. And a daemon, as a Pool's worker is, may start no
    process lest it be orphaned; but ours end with their parent.
    """
    if hasattr(signal, "pthread_sigmask"):
        # Ctrl-C is the driver's to handle. Processes inherit this thread's mask.
        resource_tracker.ensure_running()  # which would clear it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    main, process = sys.modules["__main__"], multiprocessing.current_process()
    before = getattr(main, "__spec__", None), process.daemon
    main.__spec__, process.daemon = ModuleSpec("__main__", None), False
    try:
        yield
    finally:
        main.__spec__, process.daemon = before
