"""Connect to a cluster that the user has started."""

import json
import os
from typing import Any

from distributed import Client

from workflow.errors import ClusterError, ConfigError
from workflow.io import local
from workflow.io.urls import scrubbed, shown

_WAIT_SECONDS = 30
NO_WORKERS_SECONDS = 600  # Pre-empted and queued workers take minutes to come.


def connect_to(place: Any) -> Client:
    """Connect to a scheduler's address or file, or a cluster object, with Dask's TLS settings."""
    name = os.fspath(place) if isinstance(place, os.PathLike) else place
    is_file = isinstance(name, str) and "://" not in name
    try:
        if is_file and (name.endswith(".json") or os.path.exists(name)):
            # Dask would wait for a missing file for ever, and trip over an empty one.
            if "address" not in json.loads(local.read_text(name)):
                raise ValueError("the file has no address")
            return Client(scheduler_file=name, set_as_default=False, timeout=10)
        return Client(name, set_as_default=False, timeout=10)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = f"{error}: {error.__cause__}" if error.__cause__ else str(error)
        cause = scrubbed(cause, str(name), {})
        raise ClusterError(
            f"{shown(str(name))}: no Dask scheduler answers ({cause}). Check the address or file, "
            "and for tls:// Dask's settings under distributed.comm.tls."
        ) from None


def wait_for_a_worker(client: Client) -> None:
    if client.asynchronous:
        raise ConfigError("client is asynchronous, and `run` blocks. Give its scheduler's address.")
    if client.nthreads():
        return
    demand = client.submit(int, pure=False)  # An adaptive cluster starts workers only for a task.
    try:
        for seconds in (_WAIT_SECONDS, NO_WORKERS_SECONDS):
            try:
                return client.wait_for_workers(1, timeout=seconds)
            except TimeoutError:
                if not getattr(client.cluster, "requested", None):
                    break
    finally:
        demand.release()
    raise ClusterError(
        f"The cluster has had no workers for {seconds} s. Start some, and run again."
    )
