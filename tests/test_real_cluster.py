"""A scheduler and workers that are started as users start them, on loopback."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from distributed import Client
from documents import random_document
from oracles import CASES

import workflow
from workflow import ClusterError

SETTINGS = ["--set", "store.partition_size=2", "--set", "objects.unusual=allow"]
DASK = [sys.executable, "-m", "dask"]


@pytest.fixture
def start(tmp_path):
    started = []

    def process(*command, **environment):
        (log := tmp_path / f"{len(started)}.log").touch()
        with log.open("w") as output:
            options = {"stderr": output, "cwd": tmp_path, "env": os.environ | environment}
            started.append(subprocess.Popen(list(map(str, command)), **options))
        started[-1].log = log
        return started[-1]

    yield process
    for each in started:
        each.kill()
        each.wait()


@pytest.fixture
def cluster(start, tmp_path):
    class Cluster:
        file = tmp_path / "scheduler.json"
        shared = ("--scheduler-file", file, "--host", "127.0.0.1")
        quiet = ("--dashboard-address", "127.0.0.1:0", "--no-dashboard")
        scheduler = start(*DASK, "scheduler", "--port", 0, *shared, *quiet)

        def add_worker(self, *options, **environment):
            command = ["worker", "--no-nanny", "--nthreads", 1, *self.shared, *self.quiet, *options]
            return start(*DASK, *command, **environment)

    wait_until(Cluster.file.exists)
    return Cluster()


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def shards(store):
    return {path.relative_to(store): path.read_bytes() for path in store.glob("*/*/c.*")}


@pytest.mark.parametrize("victim", ["worker", "scheduler", "driver"])
def test_a_run_continues_after_a_death(cluster, start, save, cli, tmp_path, victim):
    source, store = save(random_document(40, images=200)), tmp_path / "out"
    workers = [cluster.add_worker(), cluster.add_worker()]
    command = ["run", source, "-o", store, *SETTINGS]
    driver = start(sys.executable, "-m", "workflow", *command, "--scheduler", cluster.file)
    wait_until(lambda: len(list(store.glob("_workflow/records/*"))) > 10)
    records = {path: path.stat().st_mtime_ns for path in store.glob("_workflow/records/*")}
    {"worker": workers[0], "scheduler": cluster.scheduler, "driver": driver}[victim].kill()
    assert driver.wait(60) == {"worker": 0, "scheduler": 1, "driver": -9}[victim]
    if victim == "scheduler":
        assert "the same command then continues" in driver.log.read_text()
        assert "Traceback" not in driver.log.read_text()
    assert cli(*command).exit_code == 0
    assert cli("run", source, "-o", tmp_path / "undisturbed", *SETTINGS).exit_code == 0
    assert shards(store) == shards(tmp_path / "undisturbed")
    assert workflow.verify(store) == []
    assert {path: path.stat().st_mtime_ns for path in records} == records


def test_unfit_workers_are_found_before_anything_is_written(cluster, tmp_path, monkeypatch):
    def refused(message):
        with pytest.raises(ClusterError, match=message):
            workflow.run(CASES / "clean.json", tmp_path / "new" / "out", client=client)
        assert not (tmp_path / "new").exists()

    def lose_the_file_system():
        import pathlib

        pathlib.Path.read_bytes = lambda path: open("/no such folder/file")  # noqa: SIM115

    def change_version():
        sys.modules["workflow"].__version__ = "0.0"

    with Client(scheduler_file=str(cluster.file), set_as_default=False) as client:
        with monkeypatch.context() as patch:
            patch.setattr("workflow.tasks.cluster._WAIT_SECONDS", 1)
            refused("no workers for 1 s")
        cluster.add_worker()
        workflow.run(CASES / "clean.json", tmp_path / "fine", client=client)
        client.run(lose_the_file_system)
        refused("cannot read and write there")
        client.run(change_version)
        refused(r"Worker tcp.* has mask-workflow 0\.0,")
        client.run(lambda: sys.modules.update(workflow=None))
        refused("cannot load mask-workflow")


def test_a_cluster_that_loses_every_worker_says_so(cluster, save, tmp_path, monkeypatch):
    monkeypatch.setattr("workflow.tasks.cluster._DESERTED_SECONDS", 2)
    worker = cluster.add_worker()
    monkeypatch.setattr("workflow.tasks.job.check_output", lambda *_: worker.kill())
    with pytest.raises(ClusterError, match="no workers for 2 s"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=str(cluster.file))


def test_a_missing_scheduler_file(tmp_path):
    with pytest.raises(ClusterError, match="No such file"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=str(tmp_path / "absent.json"))


def test_sigterm_stops_a_run_and_leaves_no_process(start, save, tmp_path):
    source, store = save(random_document(41, images=600, sides=(9,))), tmp_path / "out"
    driver = start(sys.executable, "-m", "workflow", "run", source, "-o", store, *SETTINGS)
    wait_until(lambda: any(store.glob("_workflow/records/*")))
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(signal.SIGTERM)
    assert driver.wait(20) == 1
    assert not any(member.is_running() for member in family)
    assert "Traceback" not in driver.log.read_text()
