"""A scheduler, workers and an S3 server as real processes on loopback, for the soak and tests."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

DASK = (sys.executable, "-m", "dask")
WORKFLOW = (sys.executable, "-m", "workflow")
_LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")


class Process(subprocess.Popen):
    log: Path


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.01)


def s3_environment(endpoint: str) -> dict[str, str]:
    """With dummy keys, and no look-up of the machine's own."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Rig:
    """Logs go to `folder`. Whatever it has started ends with it."""

    def __init__(self, folder: Path, environment: Mapping[str, str] | None = None) -> None:
        self.folder, self.environment = folder, dict(environment or {})
        self.file = folder / "scheduler.json"
        self.processes: list[Process] = []

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, *command: object, **environment: str) -> Process:
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            process = Process(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=os.environ | self.environment | environment,
            )
        process.log = log
        self.processes.append(process)
        return process

    def scheduler(self, *options: object) -> Process:
        self.file.unlink(missing_ok=True)
        shared = "--scheduler-file", self.file, *_LOOPBACK
        process = self.start(*DASK, "scheduler", "--port", 0, *shared, *options)
        wait_until(lambda: self.file.exists() and self.file.stat().st_size)
        return process

    def worker(self, *options: object, **environment: str) -> Process:
        shared = "--scheduler-file", self.file, *_LOOPBACK, "--local-directory", self.folder
        command = "worker", "--no-nanny", "--nthreads", 1, *shared, *options
        return self.start(*DASK, *command, **environment)

    def s3_server(self) -> str:
        """Returns its endpoint."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        endpoint = f"http://127.0.0.1:{port}"
        command = sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port
        server = self.start(*command, **s3_environment(endpoint))
        wait_until(lambda: "Running on" in server.log.read_text())
        return endpoint
