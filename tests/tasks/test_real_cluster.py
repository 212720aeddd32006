"""A scheduler and workers that are started as users start them, on loopback."""

import json
import shutil
import signal
import sys

import psutil
import pytest
import trustme
from distributed import Client, LocalCluster
from documents import random_document
from oracles import CASES
from rig import WORKFLOW, Rig, wait_until
from soak import FAULTS, Soak

import workflow
from workflow import ClusterError, StoreError

pytestmark = pytest.mark.slow

SETTINGS = ["--set", "store.partition_size=2", "--set", "objects.unusual=allow"]
CONFIG = {"store.partition_size": 2, "objects.unusual": "allow"}


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def remote(rig):
    """A client of a scheduler that has no workers yet."""
    rig.scheduler()
    with Client(scheduler_file=str(rig.file), set_as_default=False) as client:
        yield client


def test_every_fault_leaves_an_undisturbed_runs_bytes(rig, save, tmp_path):
    soak = Soak(rig, [save(random_document(40, images=300)), *SETTINGS], seed=1)
    waiting, jobs = [*FAULTS, "worker", "driver"], 0
    while waiting:
        store = tmp_path / f"{(jobs := jobs + 1)}.zarr"
        for fault in soak.job(str(store), waiting, early=len(waiting) // 3):
            waiting.remove(fault)
        assert workflow.verify(store) == []
        assert not list(store.glob("_workflow/staging*/*/*"))
    assert soak.while_indexing.total() > 0


def test_unfit_workers_are_found_before_anything_is_written(rig, remote, tmp_path, monkeypatch):
    def refused(message):
        with pytest.raises(ClusterError, match=message):
            workflow.run(CASES / "clean.json", tmp_path / "new" / "out", client=remote)
        assert not (tmp_path / "new").exists()

    def lose_the_file_system():
        import pathlib

        pathlib.Path.read_bytes = lambda path: open("/no such folder/file")  # noqa: SIM115

    def change_version():
        sys.modules["workflow"].__version__ = "0.0"

    with monkeypatch.context() as patch:
        patch.setattr("workflow.tasks.cluster.given_clusters._WAIT_SECONDS", 1)
        refused("no workers for 1 s")
    worker = rig.worker()
    workflow.run(CASES / "clean.json", tmp_path / "fine", client=remote)
    remote.run(lose_the_file_system)
    refused("cannot read and write the output")
    remote.run(change_version)
    refused(r"Worker tcp.* has mask-workflow 0\.0,")
    with monkeypatch.context() as patch:  # as for a worker that joins after the checks
        patch.setattr("workflow.tasks.cluster.client.check_versions", lambda _: None)
        patch.setattr("workflow.tasks.driver.check_output", lambda *_: None)
        with pytest.raises(ClusterError, match=r"has mask-workflow 0\.0,"):
            workflow.run(CASES / "clean.json", tmp_path / "late", client=remote)
    remote.run(lambda: sys.modules.update(workflow=None))
    refused("cannot load mask-workflow")

    monkeypatch.setattr("workflow.tasks.cluster.given_clusters.NO_WORKERS_SECONDS", 2)
    monkeypatch.setattr("workflow.tasks.cluster.client.check_versions", lambda _: None)
    monkeypatch.setattr("workflow.tasks.driver.check_output", lambda *_: worker.kill())
    with pytest.raises(ClusterError, match="no workers for 2 s"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=remote, device="cpu")


def test_a_late_worker_with_another_folder_at_that_path_writes_nothing(
    client, tmp_path, monkeypatch
):
    def elsewhere(cluster, writer, *rest, original=workflow.tasks.driver.render):
        (tmp_path / "out").rename(tmp_path / "the driver's")
        (tmp_path / "out").mkdir()
        return original(cluster, writer, *rest)

    monkeypatch.setattr("workflow.tasks.driver.render", elsewhere)
    with pytest.raises(StoreError, match="Every worker must see the same storage"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=client)
    assert not any(tmp_path.glob("out/*"))


def test_an_adaptive_cluster_grows_and_is_left_as_it_was(save, tmp_path):
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(0, 1, processes=False, memory_limit=0, **options) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1000)
        scheduler, in_flight = cluster.scheduler, []
        before = set(scheduler.plugins), set(scheduler.worker_plugins)
        count = scheduler.update_graph

        async def counting(*arguments, **keywords):
            await count(*arguments, **keywords)
            in_flight.append(len(scheduler.tasks))

        scheduler.stream_handlers["update-graph"] = counting
        with Client(cluster, set_as_default=False) as client:
            source = save(random_document(42, images=60))
            assert workflow.run(source, tmp_path / "out", None, CONFIG, client).images == 60
            assert len(in_flight) >= 30
            assert max(in_flight) <= 6
            wait_until(lambda: not scheduler.tasks)
            assert client.status == "running"
            assert before == (set(scheduler.plugins), set(scheduler.worker_plugins))


def test_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    ours = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    ours.write_to_path(tmp_path / "ours.pem")
    roles = {key: {"cert": str(tmp_path / "ours.pem")} for key in ("scheduler", "worker", "client")}
    comm = {"require-encryption": True, "tls": {"ca-file": str(tmp_path / "ca.pem"), **roles}}
    (tmp_path / "dask.json").write_text(json.dumps({"distributed": {"comm": comm}}))
    with Rig(tmp_path, {"DASK_CONFIG": str(tmp_path / "dask.json")}) as rig:
        run = *WORKFLOW, "run", CASES / "clean.json", "-o"
        local = rig.start(*run, "local")
        rig.scheduler("--protocol", "tls")
        rig.worker("--protocol", "tls")
        address = json.loads(rig.file.read_text())["address"]
        assert address.startswith("tls://")
        stranger = rig.start(*run, "refused", "--scheduler", address, DASK_CONFIG="absent")
        for driver in (rig.start(*run, "out", "--scheduler", address), local):
            assert driver.wait(120) == 0, driver.log.read_text()
        assert stranger.wait(60) == 1
        assert "distributed.comm.tls" in stranger.log.read_text()
        assert "Traceback" not in stranger.log.read_text()
    assert workflow.verify(tmp_path / "out") == []


def test_a_disk_that_is_really_full(rig, save, tmp_path):
    private = "unshare", "--map-root-user", "--mount", "sh", "-c"
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or rig.start(*private, "mount -t tmpfs x disk").wait():
        pytest.skip("this machine lets no test make a small disk of its own")
    script = """mount -t tmpfs -o size=1m small disk
        "$@" -o disk/out && exit 2
        mount -o remount,size=64m disk && "$@" -o disk/out && cp -r disk/out copy"""
    source = save(random_document(43, images=60))
    driver = rig.start(*private, script, "sh", *WORKFLOW, "run", source, *SETTINGS)
    assert driver.wait(120) == 0, driver.log.read_text()
    assert "No space left on device. Free some space" in driver.log.read_text()
    assert "Traceback" not in driver.log.read_text()
    assert workflow.verify(tmp_path / "copy") == []


def test_a_missing_scheduler_file(tmp_path):
    with pytest.raises(ClusterError, match="No such file"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=str(tmp_path / "absent.json"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_and_leaves_no_process(rig, save, tmp_path, stop):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    source, store = save(random_document(41, images=600, sides=(9,))), tmp_path / "out"
    driver = rig.start(*WORKFLOW, "run", source, "-o", store, *SETTINGS)
    wait_until(lambda: any(store.glob("_workflow/records/*")))
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(stop)
    assert driver.wait(20) == 1
    assert not any(member.is_running() for member in family)
    assert "Traceback" not in driver.log.read_text()
