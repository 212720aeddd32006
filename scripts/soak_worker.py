"""A worker's preload that makes its next task or write fail, when the soak leaves an order."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

from workflow.tasks import rounds

ORDERS = Path("orders")


def _take(order: str) -> bool:
    """Only one worker gets it."""
    try:
        (ORDERS / order).unlink()
    except FileNotFoundError:
        return False
    return True


def _write_partition(*arguments, original=rounds.write_partition):
    if not _take("duplicate"):
        return original(*arguments)
    with ThreadPoolExecutor(1) as twin:
        other = twin.submit(copy_context().run, original, *arguments)
        original(*arguments)
        return other.result()


def _fsync(descriptor, original=os.fsync):
    for order, code in {"failed-write": errno.EIO, "full-disk": errno.ENOSPC}.items():
        if _take(order):
            raise OSError(code, os.strerror(code))
    original(descriptor)


def dask_setup(worker):
    rounds.write_partition, os.fsync = _write_partition, _fsync
