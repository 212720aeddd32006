"""Make sure of a cluster's workers before they are given work."""

from pathlib import Path

from distributed import Client

import workflow
from workflow.errors import ClusterError
from workflow.store.writer import StoreWriter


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

    for address, version in client.run(version_there, on_error="return").items():
        if isinstance(version, Exception):
            raise lacking_package(f"{address}: {version}")
        if version != workflow.__version__:
            raise other_version(address, version, workflow.__version__)


def check_output(client: Client, workers: list[str] | None, writer: StoreWriter) -> None:
    with writer.open_to_workers() as token:
        outcomes = client.run(_write_beside, token, workers=workers, on_error="return")
    for address, outcome in outcomes.items():
        if isinstance(outcome, OSError):
            raise ClusterError(
                f"{writer.root}: worker {address} cannot read and write there "
                f"({outcome.strerror}). Give a path on a file system that every worker shares."
            )


def _write_beside(token: Path) -> None:
    token.read_bytes()
    token.with_name("answer").write_bytes(b"")
