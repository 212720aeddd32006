"""Start or join a Dask cluster, and keep a bounded number of tasks running on it."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed

from workflow.errors import ClusterError, ConfigError, WorkflowError

Result = TypeVar("Result")

_LOOPBACK = "127.0.0.1"
_WAIT_SECONDS = 30
_LOCAL_SETTINGS = {
    # The worker shares this process, so its sampling profiler and alarms would watch the caller.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,
    "distributed.admin.large-graph-warning-threshold": "100GB",
}


@contextmanager
def connect(client: Client | str | None, workers: int | None) -> Iterator[Client]:
    """The caller's client, left as it is; or one for an address, or for a new local cluster."""
    if workers is not None and (client is not None or workers < 1):
        raise ConfigError("workers sizes the local cluster: give at least 1, and no client with it.")
    if client is None:
        with dask.config.set(_LOCAL_SETTINGS), _local_cluster(workers or CPU_COUNT) as cluster:  # noqa: SIM117
            with Client(cluster, set_as_default=False) as local:
                yield local
    elif isinstance(client, str):
        with _join(client) as joined:
            yield joined
    else:
        yield client


def _local_cluster(threads: int) -> LocalCluster:
    """Threads, not processes: the kernels release the GIL, and nothing re-imports `__main__`."""
    return LocalCluster(
        n_workers=1,
        threads_per_worker=threads,
        processes=False,
        memory_limit=0,
        host=_LOOPBACK,
        protocol="tcp",
        dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )


def _join(address: str) -> Client:
    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"{address}: no Dask scheduler answers ({error}). Check the address."
        ) from None


def count_threads(client: Client) -> int:
    try:
        client.wait_for_workers(1, timeout=_WAIT_SECONDS)
    except TimeoutError:
        raise ClusterError(
            f"The cluster has had no workers for {_WAIT_SECONDS} s. Start some, and run again."
        ) from None
    return sum(client.nthreads().values())


def _attempt(task: Callable[..., Result], *arguments: Any) -> Result | WorkflowError:
    """Return the errors that users see, or the worker would log them with a traceback as well."""
    try:
        return task(*arguments)
    except WorkflowError as error:
        return error


def run_tasks(
    client: Client, task: Callable[..., Result], arguments: Iterable[tuple[int, tuple[Any, ...]]]
) -> Iterator[tuple[int, Result]]:
    """Run `task` for each partition, and yield results as they come. Arguments are built late."""
    name = f"{task.__name__}-{uuid.uuid4().hex}"
    waiting = iter(arguments)
    running: dict[Future, int] = {}
    finished = as_completed(loop=client.loop)

    def submit(count: int) -> None:
        for partition, values in islice(waiting, count):
            future = client.submit(_attempt, task, *values, key=(name, partition))
            running[future] = partition
            finished.add(future)

    try:
        submit(2 * count_threads(client) + 1)
        for future in finished:
            result = future.result()
            if isinstance(result, WorkflowError):
                raise result
            partition = running.pop(future)
            future.release()
            submit(1)
            yield partition, result
    except (KilledWorker, CancelledError) as error:
        raise ClusterError(
            f"The cluster lost a task ({error}). Check the workers' logs and memory; the same "
            "command then continues."
        ) from error
    finally:
        for future in running:
            future.release()
