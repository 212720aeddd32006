"""Start or join a Dask cluster, and keep a bounded number of tasks running on it."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TypeVar, get_args

from dask.system import CPU_COUNT
from distributed import Client, Future, get_worker
from distributed.system import MEMORY_LIMIT

import workflow
from workflow.errors import ClusterError, ConfigError, InputError, StoreError, WorkflowError
from workflow.kernels.compiler import prepare_numba
from workflow.tasks.cluster import given_clusters
from workflow.tasks.cluster.arguments import Arguments, InMemory, InMessage, PackedArguments
from workflow.tasks.cluster.devices import DeviceChoice, workers_for
from workflow.tasks.cluster.failures import attempt, cluster_failure, failures_explained
from workflow.tasks.cluster.given_clusters import connect_to, wait_for_a_worker
from workflow.tasks.cluster.local_clusters import (
    count_gpus,
    cuda_cluster,
    process_cluster,
    spawning_allowed,
    thread_cluster,
)
from workflow.tasks.cluster.preflight import check_versions, missing_package, other_version

Result = TypeVar("Result")

_COUNT_SECONDS = 1
_MOST_WAITING = 256  # The scheduler holds the arguments of each task in flight.
_SPARE_THREADS = 1  # keeps the cores busy while another thread waits for the disk
_BYTES_A_WORKER = 700_000_000
# Processes take turns on a GPU, and each holds some of its memory. A process's threads share its
# turn, as one task's kernels cannot fill a GPU, and compute on the host while others wait.
_MOST_PROCESSES_A_GPU = 8
_THREADS_A_GPU_PROCESS = 4

# The Python between kernels keeps one process to about three cores' work. Worker processes take
# two seconds to start, though, which only enough threads and input repay.
_THREADS_IN_A_PROCESS = 4
_INPUT_IN_A_PROCESS = 40_000_000
_FILES_IN_A_PROCESS = 10_000  # Parsing small files is nearly all Python, so one core's work.


@dataclass(frozen=True)
class Cluster:
    """workers: the addresses of those that may take tasks, or None for any."""

    client: Client
    device: DeviceChoice
    workers: list[str] | None
    pack: Callable[[Arguments], PackedArguments]

    @property
    def is_this_process(self) -> bool:
        return self.pack is InMemory

    def run(
        self,
        task: Callable[..., Result],
        arguments: Iterable[tuple[int, Arguments]],
        name: str = "",
    ) -> Iterator[tuple[int, Result]]:
        """Run `task` for each partition, and yield results as they come.

        `arguments` is consumed only as workers become free, so few batches exist at a time.
        Of several partitions with invalid input, the lowest one's error is raised.
        """
        name = f"{name or task.__name__}-{uuid.uuid4().hex}"
        waiting = iter(arguments)
        running: dict[Future, tuple[int, Callable[[], None]]] = {}
        finished: SimpleQueue[Future] = SimpleQueue()
        errors: dict[int, InputError] = {}
        threads = _ThreadCount(self.client, self.workers)

        def submit() -> None:
            for partition, values in islice(waiting, max(threads.tasks_wanted() - len(running), 0)):
                packed = self.pack(values)
                call = _run_task, workflow.__version__, task, packed
                with failures_explained():
                    future = self.client.submit(*call, key=(name, partition), workers=self.workers)
                running[future] = partition, packed.discard
                future.add_done_callback(finished.put)

        def forget(future: Future) -> int:
            future.release()
            partition, discard = running.pop(future)
            discard()
            return partition

        try:
            submit()
            while running:
                try:
                    future = finished.get(timeout=_COUNT_SECONDS)
                except Empty:
                    submit()
                    continue
                with failures_explained(of_a_task=True):
                    result = future.result()
                partition = forget(future)
                if isinstance(result, InputError):
                    errors[partition], waiting = result, iter(())
                elif isinstance(result, WorkflowError):
                    raise result
                else:
                    submit()
                    yield partition, result
                if errors and all(other > min(errors) for other, _ in running.values()):
                    raise errors[min(errors)]
        except ImportError as error:
            raise missing_package(error) from None
        finally:
            for future in list(running):
                forget(future)


class _ThreadCount:
    """Counts the worker threads, as workers come and go."""

    def __init__(self, client: Client, workers: list[str] | None) -> None:
        self._client, self._workers = client, workers
        self._threads, self._counted, self._last_seen = 0, -math.inf, time.monotonic()

    def tasks_wanted(self) -> int:
        if (now := time.monotonic()) - self._counted >= _COUNT_SECONDS:
            if self._client.status != "running":
                raise cluster_failure(f"the client is {self._client.status}")
            with failures_explained():
                self._threads = sum(self._client.nthreads(self._workers).values())
            self._counted = now
            self._last_seen = now if self._threads else self._last_seen
        if now - self._last_seen > given_clusters.NO_WORKERS_SECONDS:
            raise ClusterError(
                f"The cluster has had no workers for {given_clusters.NO_WORKERS_SECONDS} s. Start "
                "some; the same command then continues."
            )
        return max(self._threads + min(self._threads, _MOST_WAITING), 2)


def _run_task(
    version: str, task: Callable[..., Result], packed: PackedArguments
) -> Result | WorkflowError:
    """version: the driver's. Workers that join late are checked here."""
    if version != workflow.__version__:
        return other_version(get_worker().address, workflow.__version__, version)
    result = attempt(task, *packed.unpack())
    if isinstance(result, StoreError) and not isinstance(packed, InMemory):
        return type(result)(f"{result} This was on the worker {get_worker().address}.")
    return result


@contextmanager
def connect(
    client: Client | str | None,
    threads: int | None,
    device: DeviceChoice,
    input_size: int,
    files: int = 0,
) -> Iterator[Callable[[], Cluster]]:
    """Yields a function that gives the cluster: the caller's, left as it is, or a local one.

    A missing GPU is reported at once. A local cluster starts while the caller reads its input.
    input_size: in bytes. files: how many the input has.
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
        cores = min(CPU_COUNT, max(MEMORY_LIMIT // _BYTES_A_WORKER, 1))
        tasks = threads or cores + _SPARE_THREADS
        is_large = tasks > _THREADS_IN_A_PROCESS and input_size > _INPUT_IN_A_PROCESS
        is_large |= min(tasks, cores) > 1 and files > _FILES_IN_A_PROCESS
        if device == "cuda":
            sizes = _sizes_for_a_gpu(count_gpus(), threads, cores, is_large)
            start = partial(_start_processes, held, device, *sizes)
        elif is_large:
            sizes = (threads, 1) if threads else (cores, 1 + _SPARE_THREADS)
            start = partial(_start_processes, held, "cpu", *sizes)
        else:
            start = partial(_start_threads, held, tasks)
        yield background.submit(start).result


def _sizes_for_a_gpu(gpus: int, tasks: int | None, cores: int, is_large: bool) -> tuple[int, int]:
    """The processes for each GPU, and the threads of each. tasks: in all, if the caller says."""
    share, most = -(-(tasks or cores) // gpus), _MOST_PROCESSES_A_GPU if is_large else 1
    if tasks is None:
        return min(share, most), _THREADS_A_GPU_PROCESS
    threads = -(-share // most)
    return -(-share // threads), threads


def _start_threads(held: ExitStack, threads: int) -> Cluster:
    local = held.enter_context(thread_cluster(threads))
    prepare_numba()
    return Cluster(held.enter_context(Client(local, set_as_default=False)), "cpu", None, InMemory)


def _start_processes(
    held: ExitStack, device: DeviceChoice, processes: int, threads: int
) -> Cluster:
    """processes: in all, or for each GPU. threads: of each."""
    held.enter_context(spawning_allowed())
    local = (cuda_cluster if device == "cuda" else process_cluster)(processes, threads)
    client = held.enter_context(Client(held.enter_context(local), set_as_default=False))
    return Cluster(client, device, workers_for(client, device), InMessage)


def _join(held: ExitStack, given: Client | str, device: DeviceChoice) -> Cluster:
    client = given if isinstance(given, Client) else held.enter_context(connect_to(given))
    with failures_explained():
        wait_for_a_worker(client)
    check_versions(client)
    return Cluster(client, device, workers_for(client, device), InMessage)
