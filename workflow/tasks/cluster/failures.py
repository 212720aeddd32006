"""Report failures on the driver: a task's own, and those of a worker or the scheduler."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from workflow.errors import ClusterError, WorkflowError

Result = TypeVar("Result")


def cluster_failure(cause: object) -> ClusterError:
    return ClusterError(
        f"The cluster lost a task or its scheduler ({cause}). Check their logs and memory; the "
        "same command then continues."
    )


@contextmanager
def failures_explained(of_a_task: bool = False) -> Iterator[None]:
    """Turn Dask's errors into a ClusterError.

    of_a_task: its result is awaited, so most OSErrors are its own and not a connection's.
    """
    broken = CommClosedError if of_a_task else OSError
    try:
        yield
    except (KilledWorker, CancelledError, ClosedClientError, broken) as error:
        raise cluster_failure(error) from error


def ask_workers(
    client: Client, function: Callable[..., Any], *arguments: Any, workers: list[str] | None = None
) -> dict[str, Any]:
    """Call a function on the workers. Returns the answer or exception of each that stays."""
    with failures_explained():
        answers = client.run(function, *arguments, workers=workers, on_error="return")
    return {address: each for address, each in answers.items() if not isinstance(each, OSError)}


def attempt(function: Callable[..., Result], *arguments: Any) -> Result | WorkflowError:
    """Return the errors that users see, or the worker would log them with a traceback as well."""
    try:
        return function(*arguments)
    except WorkflowError as error:
        return error
