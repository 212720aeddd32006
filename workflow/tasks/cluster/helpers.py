"""Processes that do the tasks of a local worker's threads.

The Python between a task's kernels holds the GIL, and that keeps a worker's threads to about three
cores' work, however many there are.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from distributed import Worker, WorkerPlugin

from workflow.errors import ClusterError
from workflow.tasks.cluster.devices import DeviceChoice, worker_backend

Result = TypeVar("Result")


class Helpers(WorkerPlugin):
    """One for each of the worker's threads. They end with the worker, also if it is killed."""

    name = "mask-workflow-helpers"

    def __init__(self, device: DeviceChoice) -> None:
        self._device = device

    def setup(self, worker: Worker) -> None:
        context, count = multiprocessing.get_context("spawn"), worker.state.nthreads
        self._far_end, self._lifeline = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(count, context, _hold, (self._far_end,))
        for _ in range(count):
            self._pool.submit(_warm_up, self._device)  # A failure comes again with a real task.

    def teardown(self, worker: Worker) -> None:
        self._lifeline.close()
        self._pool.shutdown()
        self._far_end.close()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result | ClusterError:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            return ClusterError(
                "One of the job's processes was killed, perhaps for lack of memory. The same "
                "command continues the run; a smaller --workers needs less memory."
            )


def _hold(lifeline: Connection) -> None:
    def exit_once_closed() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to handle.
    threading.Thread(target=exit_once_closed, daemon=True).start()


def _warm_up(device: DeviceChoice) -> None:
    with worker_backend(device):
        pass
