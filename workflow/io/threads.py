"""Wait for many of a server's answers at once."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

REQUESTS_AT_ONCE = 64


@contextmanager
def mapping(is_remote: bool) -> Iterator[Mapper]:
    """A `map` for many reads: on threads if they are remote. Threads would slow local ones down."""
    if not is_remote:
        yield map
        return
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        yield pool.map
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
