"""A worker's preload that makes its next task or write fail, when the soak leaves an order."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

from workflow.annotations.index import indexing
from workflow.tasks import rounds

ORDERS = Path("orders")


def _take(order: str) -> bool:
    """Only one worker gets it."""
    try:
        (ORDERS / order).unlink()
    except FileNotFoundError:
        return False
    return True


def _perhaps_twice(task):
    def run(*arguments):
        if not _take("duplicate"):
            return task(*arguments)
        with ThreadPoolExecutor(1) as twin:
            other = twin.submit(copy_context().run, task, *arguments)
            task(*arguments)
            return other.result()

    return run


def _perhaps_failing(write):
    def run(*arguments):
        for order, code in {"failed-write": errno.EIO, "full-disk": errno.ENOSPC}.items():
            if _take(order):
                raise OSError(code, os.strerror(code))
        return write(*arguments)

    return run


def dask_setup(worker):
    rounds.write_partition = _perhaps_twice(rounds.write_partition)
    indexing.remembered = _perhaps_twice(indexing.remembered)
    os.fsync, os.link = _perhaps_failing(os.fsync), _perhaps_failing(os.link)
