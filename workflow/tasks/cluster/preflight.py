"""Check a cluster's workers before they are given work: their version, and their access."""

from collections.abc import Callable

from distributed import Client

import workflow
from workflow.errors import ClusterError
from workflow.store.reader import StoreReader, read_manifest
from workflow.store.writer import StoreWriter
from workflow.tasks.cluster.failures import ask_workers, attempt


def other_version(worker: str, theirs: str, ours: str) -> ClusterError:
    return ClusterError(
        f"Worker {worker} has mask-workflow {theirs}, and this machine {ours}. Install the same "
        "version on all of them."
    )


def missing_package(cause: object) -> ClusterError:
    return ClusterError(
        f"A worker cannot load mask-workflow ({cause}). Install version {workflow.__version__} on "
        "all of them."
    )


def check_versions(client: Client) -> None:
    # The function travels by value, since a worker may lack the package.
    def version_there() -> str:
        import workflow

        return workflow.__version__

    for address, version in ask_workers(client, version_there).items():
        if isinstance(version, Exception):
            raise missing_package(f"{address}: {version}")
        if version != workflow.__version__:
            raise other_version(address, version, workflow.__version__)


def check_output(client: Client, workers: list[str] | None, writer: StoreWriter) -> None:
    with writer.trial():
        _require(client, workers, "read and write the output", StoreWriter.try_writing, writer)


def check_store(client: Client, reader: StoreReader) -> None:
    _require(client, None, "read the store", _open_again, reader)


def _open_again(reader: StoreReader) -> None:
    read_manifest(reader.location, reader.storage_options)


def _require(
    client: Client, workers: list[str] | None, ability: str, trial: Callable, subject: object
) -> None:
    for address, failure in ask_workers(client, attempt, trial, subject, workers=workers).items():
        if failure is not None:
            raise ClusterError(f"Worker {address} cannot {ability}. {failure}")
