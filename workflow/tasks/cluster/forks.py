"""Let a forked child run jobs. It inherits Dask's global state, without the parent's threads."""

import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import distributed.utils
from distributed import SpecCluster

_LOCK_TYPES = type(threading.Lock()), type(threading.RLock())


def after_fork(renew: Callable[[], None]) -> Callable[[], None]:
    """Have `renew` called in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)
    return renew


def _dask_globals() -> Iterator[Any]:
    """The values in Dask's modules and in their classes."""
    for name, module in sys.modules.copy().items():
        if module is not None and name.partition(".")[0] in ("dask", "distributed"):
            for value in list(vars(module).values()):
                yield value
                if issubclass(type(value), type) and value.__module__ == name:
                    yield from vars(value).values()


@after_fork
def _renew_dask() -> None:
    # The old executor takes its thread for idle, and so would never start another.
    distributed.utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")
    # At exit, the child would try to end the parent's clusters and their processes.
    SpecCluster._instances.clear()
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    for value in _dask_globals():
        if type(value) in _LOCK_TYPES:
            value._at_fork_reinit()  # In place, since functions hold some as default arguments.


# The fork may have come before this import, in a program that had used Dask itself.
if not all(thread.is_alive() for thread in distributed.utils._offload_executor._threads):
    _renew_dask()
