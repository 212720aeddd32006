"""Start or join a Dask cluster, and keep a bounded number of tasks running on it."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar, get_args

from distributed import Client, Future, KilledWorker, as_completed

from workflow.errors import ClusterError, ConfigError, WorkflowError
from workflow.tasks.devices import DeviceChoice, workers_for
from workflow.tasks.local_clusters import count_gpus, cpu_cluster, cuda_cluster
from workflow.tasks.parcels import Arguments, InFile, InMemory, InMessage, Parcel

Result = TypeVar("Result")

_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    """workers: the addresses of those that may take tasks, or None for any."""

    client: Client
    device: DeviceChoice
    workers: list[str] | None
    pack: Callable[[Arguments], Parcel]

    def run(
        self, task: Callable[..., Result], arguments: Iterable[tuple[int, Arguments]]
    ) -> Iterator[tuple[int, Result]]:
        """Run `task` for each partition, and yield results as they come.

        `arguments` is consumed only as workers become free, so few batches exist at a time.
        """
        name = f"{task.__name__}-{uuid.uuid4().hex}"
        waiting = iter(arguments)
        running: dict[Future, tuple[int, Parcel]] = {}
        finished = as_completed(loop=self.client.loop)

        def submit(count: int) -> None:
            for partition, values in islice(waiting, count):
                parcel = self.pack(values)
                future = self.client.submit(
                    _attempt, task, parcel, key=(name, partition), workers=self.workers
                )
                running[future] = partition, parcel
                finished.add(future)

        def forget(future: Future) -> int:
            future.release()
            partition, parcel = running.pop(future)
            parcel.discard()
            return partition

        try:
            submit(2 * max(sum(self.client.nthreads(self.workers).values()), 1))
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


def _attempt(task: Callable[..., Result], parcel: Parcel) -> Result | WorkflowError:
    """Return the errors that users see, or the worker would log them with a traceback as well."""
    try:
        return task(*parcel.open())
    except WorkflowError as error:
        return error


@contextmanager
def connect(
    client: Client | str | None, threads: int | None, device: DeviceChoice
) -> Iterator[Callable[[], Cluster]]:
    """Yields a function that gives the cluster: the caller's, left as it is, or a local one.

    A missing GPU is reported at once. Local GPU workers take seconds to start, and do so meanwhile.
    """
    if device not in get_args(DeviceChoice):
        raise ConfigError(f"device must be auto, cpu or cuda, not {device!r}.")
    if threads is not None and (client is not None or threads < 1):
        raise ConfigError(
            "workers sizes the local cluster: give at least 1, and no client with it."
        )
    with ExitStack() as held, ThreadPoolExecutor(1) as background:
        if client is not None:
            joined = cache(partial(_join, held, client, device))
            if device == "cuda":
                joined()
            yield joined
        elif device == "cuda":
            yield background.submit(_start_on_gpus, held, count_gpus(), threads).result
        else:
            yield cache(partial(_start_on_cpu, held, threads))


def _start_on_cpu(held: ExitStack, threads: int | None) -> Cluster:
    local = held.enter_context(cpu_cluster(threads))
    return Cluster(held.enter_context(Client(local, set_as_default=False)), "cpu", None, InMemory)


def _start_on_gpus(held: ExitStack, gpus: int, threads: int | None) -> Cluster:
    folder = Path(held.enter_context(TemporaryDirectory(prefix="mask-workflow-")))
    local = held.enter_context(cuda_cluster(gpus, threads))
    client = held.enter_context(Client(local, set_as_default=False))
    return Cluster(client, "cuda", workers_for(client, "cuda"), partial(InFile, folder))


def _dial(address: str) -> Client:
    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"{address}: no Dask scheduler answers ({error}). Check the address."
        ) from None


def _join(held: ExitStack, given: Client | str, device: DeviceChoice) -> Cluster:
    client = held.enter_context(_dial(given)) if isinstance(given, str) else given
    try:
        client.wait_for_workers(1, timeout=_WAIT_SECONDS)
    except TimeoutError:
        raise ClusterError(
            f"The cluster has had no workers for {_WAIT_SECONDS} s. Start some, and run again."
        ) from None
    return Cluster(client, device, workers_for(client, device), InMessage)
