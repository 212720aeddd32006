"""Start or join a Dask cluster, and keep a bounded number of tasks running on it."""

import logging
import pickle
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed

from workflow.errors import ClusterError, ConfigError, WorkflowError

Result = TypeVar("Result")
Arguments = tuple[Any, ...]

_LOOPBACK = "127.0.0.1"
_WAIT_SECONDS = 30
_LOCAL_SETTINGS = {
    # The worker shares this process, so its profiler and alarms would be watching the caller.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,
}

# The arguments of tasks that run in this process. Only their keys go through the scheduler.
_AT_HAND: dict[Hashable, Arguments] = {}


@dataclass(frozen=True)
class Cluster:
    client: Client
    in_this_process: bool = False

    def run(
        self, task: Callable[..., Result], arguments: Iterable[tuple[int, Arguments]]
    ) -> Iterator[tuple[int, Result]]:
        """Run `task` for each partition, and yield results as they come.

        `arguments` is consumed only as workers become free, so few batches exist at a time.
        """
        name = f"{task.__name__}-{uuid.uuid4().hex}"
        waiting = iter(arguments)
        running: dict[Future, int] = {}
        finished = as_completed(loop=self.client.loop)

        def submit(count: int) -> None:
            for partition, values in islice(waiting, count):
                future = self._submit(task, values, (name, partition))
                running[future] = partition
                finished.add(future)

        def forget(future: Future) -> int:
            _AT_HAND.pop(future.key, None)
            future.release()
            return running.pop(future)

        try:
            submit(2 * self._count_threads())
            for future in finished:
                result = future.result()
                if isinstance(result, WorkflowError):
                    raise result
                partition = forget(future)
                submit(1)
                yield partition, result
        except (KilledWorker, CancelledError) as error:
            raise ClusterError(
                f"The cluster lost a task ({error}). Check the workers' logs and memory; the same "
                "command then continues."
            ) from error
        finally:
            for future in list(running):
                forget(future)

    def _submit(self, task: Callable[..., Any], values: Arguments, key: tuple[str, int]) -> Future:
        if self.in_this_process:
            _AT_HAND[key] = values
            return self.client.submit(_attempt, task, list(key), key=key)
        # As one string: Dask would send each of a batch's many arrays as a frame of its own.
        return self.client.submit(_attempt, task, pickle.dumps(values), key=key)

    def _count_threads(self) -> int:
        try:
            self.client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise ClusterError(
                f"The cluster has had no workers for {_WAIT_SECONDS} s. Start some, and run again."
            ) from None
        return max(sum(self.client.nthreads().values()), 1)


def _attempt(task: Callable[..., Result], parcel: bytes | list[Any]) -> Result | WorkflowError:
    """Return the errors that users see, or the worker would log them with a traceback as well."""
    try:
        if isinstance(parcel, bytes):
            return task(*pickle.loads(parcel))
        return task(*_AT_HAND[parcel[0], parcel[1]])
    except WorkflowError as error:
        return error


@contextmanager
def connect(client: Client | str | None, workers: int | None) -> Iterator[Cluster]:
    """The caller's client, left as it is; or one for an address, or for a new local cluster."""
    if workers is not None and (client is not None or workers < 1):
        raise ConfigError(
            "workers sizes the local cluster: give at least 1, and no client with it."
        )
    if client is None:
        with (
            dask.config.set(_LOCAL_SETTINGS),
            # The spare thread keeps the cores busy while another waits for the disk.
            _local_cluster(workers or CPU_COUNT + 1) as cluster,
            Client(cluster, set_as_default=False) as local,
        ):
            yield Cluster(local, in_this_process=True)
    elif isinstance(client, str):
        with _join(client) as joined:
            yield Cluster(joined)
    else:
        yield Cluster(client)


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
