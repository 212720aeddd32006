"""Run a task for each part of a view: on Dask, or on threads for a small store."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.views import View
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.progress import Progress
from workflow.wording import counted

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

# Up to this size in bytes, loading and starting Dask would take about as long as the work.
_LARGEST_WITHOUT_DASK = 200_000_000
_MAX_THREADS = 8  # More would only wait for the GIL.


@dataclass(frozen=True)
class Tasks:
    """Where to run an export's tasks. client, workers, progress: as for `run`."""

    client: "Client | str | None"
    workers: int | None
    progress: bool

    def run(
        self,
        task: Callable[..., Result],
        view: View,
        parts: Iterable[tuple[NDArray[np.int64], View]],
        arguments: Callable[[NDArray[np.int64]], Arguments],
    ) -> Generator[Result, None, None]:
        """Yields `task(part, *arguments(positions))` for each of the view's parts, in order."""
        lengths = []

        def jobs() -> Iterator[tuple[int, Arguments]]:
            for number, (positions, part) in enumerate(parts):
                lengths.append(len(part))
                yield number, (part, *arguments(positions))

        stored = sum(store.reader.manifest.size for store in view.stores)
        size = stored * len(view.whole_images) // sum(store.images for store in view.stores)
        if self.client is not None or self.workers is not None or size > _LARGEST_WITHOUT_DASK:
            results = self._on_dask(task, jobs(), view, size)
        else:
            results = _on_threads(task, jobs())
        finished: dict[int, Result] = {}
        next_number = 0
        with Progress(self.progress).stage("Exporting", len(view)) as advance, closing(results):
            for number, result in results:
                advance(lengths[number])
                finished[number] = result
                while next_number in finished:
                    yield finished.pop(next_number)
                    next_number += 1

    def _on_dask(
        self,
        task: Callable[..., Result],
        jobs: Iterator[tuple[int, Arguments]],
        view: View,
        size: int,
    ) -> Generator[tuple[int, Result], None, None]:
        from workflow.tasks.cluster.client import connect
        from workflow.tasks.cluster.preflight import check_store

        with connect(self.client, self.workers, "cpu", size) as get_cluster:
            if self.client is not None:
                for store in view.stores:
                    check_store(get_cluster().client, store.reader)
            yield from get_cluster().run(task, jobs)


def images_with(views: list[View], what: str) -> str:
    """Word how many images have "voids" or are "stacked"; "" for none. Only stores count them."""
    gathered = [store.reader.manifest.counts.statistics for view in views for store in view.stores]
    count = sum(getattr(statistics, what) for statistics in gathered if statistics)
    if all(view.is_whole_store for view in views):
        return counted(count, "image") if count else ""
    return f"up to {counted(min(count, sum(map(len, views))), 'image')}" if count else ""


def _on_threads(
    task: Callable[..., Result], jobs: Iterator[tuple[int, Arguments]]
) -> Generator[tuple[int, Result], None, None]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(lambda job: (job[0], task(*job[1])), jobs)
