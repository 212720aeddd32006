"""Run the tasks that read a job's input: on the cluster, or on the driver where it must be."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

from workflow.errors import InputError
from workflow.io.files import ReadError
from workflow.io.local import stamp_of
from workflow.io.scratch import Scratch
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.cluster.client import Cluster, Result
from workflow.tasks.cluster.failures import ask_workers
from workflow.tasks.cluster.local_clusters import private_folder
from workflow.tasks.inputs import Inputs
from workflow.tasks.progress import Progress

_REPORTED_BYTES = 16_000_000  # Less than this takes no time worth showing.
_NOT_SHARED = "The workers cannot read the input, so this process indexes it, which is slower."


class InputWorkers:
    """The `Workers` of a job. is_given: the cluster is the user's, and may be on other machines."""

    def __init__(
        self,
        cluster: Callable[[], Cluster],
        is_given: bool,
        inputs: Inputs,
        open_scratch: Callable[[], Scratch],
        progress: Progress,
    ) -> None:
        self.cluster, self.scratch, self.progress = cluster, cache(open_scratch), progress
        self._is_given, self._inputs = is_given, inputs
        self._has_succeeded = False

    @cached_property
    def can_read(self) -> bool:
        """Whether the workers see the input as this process does, as far as is known."""
        if not self._is_given:
            return True
        paths = self._inputs.local_paths()
        seen = ask_workers(self.cluster().client, _stamps, paths) if paths else {}
        if not self._inputs.is_held and all(each == _stamps(paths) for each in seen.values()):
            return True
        self.progress.say(_NOT_SHARED)
        return False

    def map(
        self,
        task: Callable[..., Result],
        arguments: Iterable[Arguments],
        sizes: Sequence[int],
        stage: str = "",
    ) -> Iterator[Result]:
        if not sizes:
            return
        display: AbstractContextManager[Callable[[int], None]] = nullcontext(lambda _: None)
        if stage and sum(sizes) > _REPORTED_BYTES:
            display = self.progress.stage(stage, sum(sizes), unit="MB", scale=10**6)
        # A lone task need not wait for a local cluster to start.
        is_here = (len(sizes) == 1 and not self._is_given) or not self.can_read
        results = (
            (task(*each) for each in arguments) if is_here else self._on_workers(task, arguments)
        )
        with display as advance:
            for result, size in zip(results, sizes, strict=True):
                advance(size)
                yield result

    def _on_workers(
        self, task: Callable[..., Result], arguments: Iterable[Arguments]
    ) -> Iterator[Result]:
        sent: dict[int, Arguments] = {}
        numbered = enumerate(arguments)

        def sendable() -> Iterator[tuple[int, Arguments]]:
            while self.can_read and (following := next(numbered, None)):
                number, sent[number] = following
                yield number, (task, *sent[number])

        early: dict[int, Any] = {}
        due = 0
        for number, outcome in self.cluster().run(_outcome, sendable(), task.__name__):
            early[number] = outcome
            while due in early:
                (result, error), own = early.pop(due), sent.pop(due)
                due += 1
                # A worker may be the only one that cannot reach a file, as if it joined late.
                is_doubtful = isinstance(error, ReadError) or not self._has_succeeded
                if error is None:
                    self._has_succeeded = True
                elif is_doubtful and (self._is_given or not self.cluster().is_this_process):
                    result = task(*own)
                    if self.can_read and not self._has_succeeded:
                        self.can_read = False
                        self.progress.say(_NOT_SHARED)
                else:
                    raise error
                yield result
        yield from (task(*each) for _, each in numbered)


@contextmanager
def temporary_scratch() -> Iterator[Scratch]:
    """For the workers of this machine."""
    with private_folder() as folder:
        yield Scratch(str(folder), None, "job")


def _outcome(task: Callable[..., Result], *arguments: Any) -> tuple[Result | None, Any]:
    try:
        return task(*arguments), None
    except InputError as error:
        return None, error


def _stamps(paths: list[str]) -> list[tuple[int, int] | None]:
    return list(map(stamp_of, paths))
