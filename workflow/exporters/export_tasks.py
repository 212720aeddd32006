"""Run a task for each of a store's partitions: on Dask, or on threads for a small store."""

import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from workflow.store.reader import StoreReader
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.progress import Progress

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

# Up to this size in bytes, loading and starting Dask would take about as long as the work.
_LARGEST_WITHOUT_DASK = 200_000_000
_MAX_THREADS = 8  # More would only wait for the GIL.


@dataclass(frozen=True)
class Partitions:
    """A store's partitions, and where to process them. client, workers, progress: as for `run`."""

    reader: StoreReader
    client: "Client | str | None"
    workers: int | None
    progress: bool

    def run(
        self, task: Callable[..., Result], arguments: Callable[[int], Arguments]
    ) -> Generator[Result, None, None]:
        """Yields `task(reader, partition, *arguments(partition))`, in the partitions' order."""
        manifest, layout = self.reader.manifest, self.reader.manifest.layout
        jobs = ((i, (self.reader, i, *arguments(i))) for i in range(layout.partitions))
        wants_dask = self.client is not None or self.workers is not None
        run = self._on_dask if wants_dask or manifest.size > _LARGEST_WITHOUT_DASK else _on_threads
        finished: dict[int, Result] = {}
        next_partition = 0
        with (
            Progress(self.progress).stage("Exporting", layout.images) as advance,
            closing(run(task, jobs)) as results,
        ):
            for partition, result in results:
                advance(layout.images_in(partition))
                finished[partition] = result
                while next_partition in finished:
                    yield finished.pop(next_partition)
                    next_partition += 1

    def _on_dask(
        self, task: Callable[..., Result], jobs: Iterator[tuple[int, Arguments]]
    ) -> Generator[tuple[int, Result], None, None]:
        from workflow.tasks.cluster.client import connect
        from workflow.tasks.cluster.preflight import check_store

        with connect(self.client, self.workers, "cpu", self.reader.manifest.size) as get_cluster:
            if self.client is not None:
                check_store(get_cluster().client, self.reader)
            yield from get_cluster().run(task, jobs)


def _on_threads(
    task: Callable[..., Result], jobs: Iterator[tuple[int, Arguments]]
) -> Generator[tuple[int, Result], None, None]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(lambda job: (job[0], task(*job[1])), jobs)
