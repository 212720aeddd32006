"""What reading the input needs of a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from workflow.io.scratch import Scratch

Result = TypeVar("Result")


class Workers(Protocol):
    def scratch(self) -> Scratch:
        """A folder that every task can read and write."""

    def map(
        self,
        task: Callable[..., Result],
        arguments: Iterable[tuple[Any, ...]],
        sizes: Sequence[int],
        stage: str = "",
    ) -> Iterator[Result]:
        """Yield each task's result in order, or raise the first one's error.

        sizes: the bytes that each reads. stage: what the progress is reported as, if at all.
        """
