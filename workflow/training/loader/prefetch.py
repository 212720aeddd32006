"""Work ahead of the caller, in order, on a bounded number of items."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield the items, always having taken `count` more from the iterator."""
    items = iter(items)
    taken = deque(islice(items, count))
    for item in items:
        taken.append(item)
        yield taken.popleft()
    while taken:
        yield taken.popleft()


def in_background(
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, depth: int
) -> Iterator[Result]:
    """`map`, with `depth` items submitted ahead. An error is raised in its item's turn."""
    # Unlike `map`, a generator does not take a StopIteration from `work` for the end.
    return (done.result() for done in ahead((pool.submit(work, item) for item in items), depth))
