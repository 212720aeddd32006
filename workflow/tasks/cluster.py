"""Start or join a Dask cluster, and keep a bounded number of tasks running on it."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import TypeVar, get_args

from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, get_worker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

import workflow
from workflow.errors import ClusterError, ConfigError, WorkflowError
from workflow.tasks.devices import DeviceChoice, workers_for
from workflow.tasks.helpers import Helpers
from workflow.tasks.local_clusters import count_gpus, cpu_cluster, cuda_cluster, main_left_behind
from workflow.tasks.parcels import Arguments, InFile, InMemory, InMessage, Parcel
from workflow.tasks.preflight import check_versions, lacking_package, other_version

Result = TypeVar("Result")

_WAIT_SECONDS = 30
_DESERTED_SECONDS = 600  # Pre-empted workers take minutes to be replaced.
_SPARE_THREADS = 1  # keeps the cores busy while another thread waits for the disk
_MOST_THREADS = 32  # The driver cannot hand out batches for more.
_MOST_THREADS_A_GPU = 8  # Their helpers take turns on it, and each holds some of its memory.

# Helper processes take two seconds to start, which only enough threads and input repay.
_THREADS_WITHOUT_HELPERS = 4
_INPUT_WITHOUT_HELPERS = 40_000_000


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
        finished: SimpleQueue[Future] = SimpleQueue()

        def submit(count: int) -> None:
            for partition, values in islice(waiting, count):
                parcel = self.pack(values)
                future = self.client.submit(
                    _delegate,
                    workflow.__version__,
                    task,
                    parcel,
                    key=(name, partition),
                    workers=self.workers,
                )
                running[future] = partition, parcel
                future.add_done_callback(finished.put)

        def forget(future: Future) -> int:
            future.release()
            partition, parcel = running.pop(future)
            parcel.discard()
            return partition

        try:
            submit(2 * max(sum(self.client.nthreads(self.workers).values()), 1))
            while running:
                future = self._next(finished)
                result = future.result()
                if isinstance(result, WorkflowError):
                    raise result
                partition = forget(future)
                submit(1)
                yield partition, result
        except ImportError as error:
            raise lacking_package(error) from None
        except (KilledWorker, CancelledError, ClosedClientError, CommClosedError) as error:
            raise ClusterError(
                f"The cluster lost a task or its scheduler ({error}). Check their logs and memory; "
                "the same command then continues."
            ) from error
        finally:
            for future in list(running):
                forget(future)

    def _next(self, finished: SimpleQueue[Future]) -> Future:
        deserted = 0
        while deserted < _DESERTED_SECONDS:
            with suppress(Empty):
                return finished.get(timeout=1)
            if self.client.status != "running":
                raise CommClosedError(f"the client is {self.client.status}")
            is_staffed = self.client.nthreads(self.workers)
            deserted = 0 if is_staffed else deserted + 1
        raise ClusterError(
            f"The cluster has had no workers for {deserted} s. Start some; the same command then "
            "continues."
        )


def _delegate(version: str, task: Callable[..., Result], parcel: Parcel) -> Result | WorkflowError:
    """version: the driver's. Workers that join late are checked here."""
    if version != workflow.__version__:
        return other_version(get_worker().address, workflow.__version__, version)
    helpers = get_worker().plugins.get(Helpers.name)
    return (
        helpers.run(_attempt, task, parcel)
        if isinstance(helpers, Helpers)
        else _attempt(task, parcel)
    )


def _attempt(task: Callable[..., Result], parcel: Parcel) -> Result | WorkflowError:
    """Return the errors that users see, or the worker would log them with a traceback as well."""
    try:
        return task(*parcel.open())
    except WorkflowError as error:
        return error


@contextmanager
def connect(
    client: Client | str | None, threads: int | None, device: DeviceChoice, input_size: int
) -> Iterator[Callable[[], Cluster]]:
    """Yields a function that gives the cluster: the caller's, left as it is, or a local one.

    A missing GPU is reported at once. Local processes take seconds to start, and do so meanwhile.
    input_size: in bytes.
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
            return
        usual = min(CPU_COUNT + _SPARE_THREADS, _MOST_THREADS)
        if device == "cuda":
            gpus = count_gpus()
            threads = -(-(threads or min(usual, _MOST_THREADS_A_GPU * gpus)) // gpus)
        else:
            device, threads = "cpu", threads or usual
        helped = threads > _THREADS_WITHOUT_HELPERS and input_size > _INPUT_WITHOUT_HELPERS
        if device == "cuda" or helped:
            yield background.submit(_start_processes, held, device, threads, helped).result
        else:
            yield cache(partial(_start_threads, held, threads))


def _start_threads(held: ExitStack, threads: int) -> Cluster:
    local = held.enter_context(cpu_cluster(threads))
    return Cluster(held.enter_context(Client(local, set_as_default=False)), "cpu", None, InMemory)


def _start_processes(held: ExitStack, device: DeviceChoice, threads: int, helped: bool) -> Cluster:
    folder = Path(held.enter_context(TemporaryDirectory(prefix="mask-workflow-")))
    held.enter_context(main_left_behind())
    local = held.enter_context((cuda_cluster if device == "cuda" else cpu_cluster)(threads))
    client = held.enter_context(Client(local, set_as_default=False))
    if helped:
        client.register_plugin(Helpers(device))
    return Cluster(client, device, workers_for(client, device), partial(InFile, folder))


def _dial(address: str) -> Client:
    try:
        if "://" in address or not (address.endswith(".json") or os.path.exists(address)):
            return Client(address, set_as_default=False, timeout=10)
        os.stat(address)  # Dask would wait for the file for ever.
        return Client(scheduler_file=address, set_as_default=False, timeout=10)
    except (OSError, ValueError, TypeError) as error:
        raise ClusterError(
            f"{address}: no Dask scheduler answers ({error}). Check the address or file."
        ) from None


def _join(held: ExitStack, given: Client | str, device: DeviceChoice) -> Cluster:
    client = held.enter_context(_dial(given)) if isinstance(given, str) else given
    try:
        client.wait_for_workers(1, timeout=_WAIT_SECONDS)
    except TimeoutError:
        raise ClusterError(
            f"The cluster has had no workers for {_WAIT_SECONDS} s. Start some, and run again."
        ) from None
    check_versions(client)
    return Cluster(client, device, workers_for(client, device), InMessage)
