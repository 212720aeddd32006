"""Make sure of a cluster's workers before they are given work."""

from distributed import Client

import workflow
from workflow.errors import ClusterError, StoreError
from workflow.store.writer import StoreWriter
from workflow.tasks.losses import ask_workers


def other_version(worker: str, theirs: str, ours: str) -> ClusterError:
    return ClusterError(
        f"Worker {worker} has mask-workflow {theirs}, and this machine {ours}. Install the same "
        "version on all of them."
    )


def lacking_package(cause: object) -> ClusterError:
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
            raise lacking_package(f"{address}: {version}")
        if version != workflow.__version__:
            raise other_version(address, version, workflow.__version__)


def check_output(client: Client, workers: list[str] | None, writer: StoreWriter) -> None:
    with writer.on_trial():
        outcomes = ask_workers(client, _try_out, writer, workers=workers)
    for address, outcome in outcomes.items():
        if outcome is not None:
            raise ClusterError(f"Worker {address} cannot read and write the output. {outcome}")


def _try_out(writer: StoreWriter) -> StoreError | None:
    try:
        writer.try_out()
    except StoreError as error:
        return error
    return None
