import asyncio
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster, default_client
from documents import random_document
from listeners import exposure, is_answered, listening
from numpy.testing import assert_array_equal
from oracles import CASES, assert_same_values

import workflow
from workflow.tasks.cluster.client import Cluster
from workflow.tasks.cluster.local_clusters import thread_cluster

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"


@pytest.mark.parametrize("command", ["run", "check", "export"])
def test_a_local_run_listens_on_loopback_and_refuses_strangers(
    command, build, tmp_path, monkeypatch
):
    store, before, found = build(CLEAN).path, listening(), []
    path = list(sys.path)

    def run(cluster, *arguments, original=Cluster.run):
        found.append(exposure(listening() - before))
        scratch = [Path(entry) for entry in sys.path if entry not in path]
        assert {each.parents[1].stat().st_mode & 0o777 for each in scratch} == {0o700}
        assert not [file for file in scratch[0].parents[1].rglob("*") if file.suffix == ".pem"]
        return original(cluster, *arguments)

    monkeypatch.setattr(Cluster, "run", run)
    if command == "run":
        workflow.run(CLEAN, tmp_path / "out")
    elif command == "check":
        workflow.check(CLEAN)
    else:
        workflow.export(store, tmp_path / "out", "png", workers=2)
    assert found[0] == [("127.0.0.1", "refuses strangers")] * 2  # the scheduler and its worker
    assert (listening(), sys.path) == (before, path)
    with pytest.raises(ValueError, match="No clients"):
        default_client()


def test_only_the_jobs_own_certificate_is_let_in():
    with thread_cluster(1) as ours, thread_cluster(1) as other:
        address = "127.0.0.1", ours.scheduler.port
        for cluster in (ours, other):
            context = cluster.security.get_connection_args("client")["ssl_context"]
            context.verify_mode = ssl.CERT_NONE  # so that it is the listener that decides
            assert is_answered(address, context) == (cluster is ours)


def test_dasks_tls_settings_do_not_disturb_a_local_run(tmp_path):
    tls = {"ciphers": "ECDHE-RSA-AES128-GCM-SHA256", "max-version": 1.2, "ca-file": "absent"}
    with dask.config.set({f"distributed.comm.tls.{key}": value for key, value in tls.items()}):
        assert workflow.run(CLEAN, tmp_path / "out").objects == 4


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import workflow\nprint(workflow.run({str(CLEAN)!r}, 'out.zarr').objects)")
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path).split() == [b"4"]


# Worker processes are for large input, so this script lowers the bar. It has no __main__ guard.
PROCESSES = """
import os, sys, listeners, psutil, workflow
from workflow.tasks.cluster import client as cluster
from workflow.tasks import driver
cluster._INPUT_IN_A_PROCESS, cluster._THREADS_IN_A_PROCESS = 0, 1
environment = dict(os.environ)
def render(workers, *arguments, original=driver.render):
    pids = list(workers.cluster().client.run(os.getpid).values())
    print(len({os.getpid(), *pids}), *set(listeners.exposure(listeners.listening(children=True))))
    sys.stdout.flush()
    if sys.argv[2] == "ctrl-c":  # A terminal sends it to them all.
        [psutil.Process(pid).send_signal(2) for pid in pids]
    elif sys.argv[2] != "nobody":
        psutil.Process(pids[0] if sys.argv[2] == "worker" else None).kill()
    return original(workers, *arguments)
driver.render = render
config = {"store.partition_size": 3, "objects.unusual": "allow"}
workflow.run(sys.argv[1], "out.zarr", config=config, workers=2, progress=False)
assert os.environ == environment
"""


@pytest.mark.parametrize("killed", ["nobody", "ctrl-c", "worker", "driver"])
def test_worker_processes(build, save, tmp_path, killed):
    source = random_document(15)
    (tmp_path / "script.py").write_text(PROCESSES)
    shutil.copy(Path(__file__).parents[1] / "support" / "listeners.py", tmp_path)
    command = [sys.executable, "script.py", save(source), killed]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(  # It returns once all have ended, since each holds the pipes open.
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100
    )
    assert result.stdout == "3 ('127.0.0.1', 'refuses strangers')\n", result.stderr
    if killed == "driver":
        assert result.returncode == -9
        return
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_values(tmp_path / "out.zarr", build(source, {"store.partition_size": 3}).path)


def test_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        return workflow.run(CLEAN, tmp_path / "out.zarr")

    assert asyncio.run(cell()).objects == 4


def test_worker_processes_need_only_the_output(build, save, tmp_path, monkeypatch, cli):
    source = random_document(13)
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        monkeypatch.chdir(tmp_path)  # The workers stay where they were started.
        config = {"store.partition_size": 5, "objects.unusual": "allow"}
        workflow.run(save(source).name, "out.zarr", config=config, client=client)
        assert client.submit(sum, [1, 2]).result() == 3
        assert cli("run", CLEAN, "-o", "b", "--scheduler", cluster.scheduler_address).exit_code == 0
    for sample, expected in zip(workflow.open("out.zarr"), build(source), strict=True):
        assert_array_equal(sample.instance, expected.instance)
        assert_array_equal(sample.rois.mask_targets, expected.rois.mask_targets)


@pytest.mark.parametrize(("error", "is_logged"), [(TimeoutError, False), (ValueError, True)])
def test_a_timer_that_ends_with_the_cluster_logs_nothing(error, is_logged):
    with thread_cluster(1) as local:
        loop, logged = local.loop.asyncio_loop, []
    loop.default_exception_handler = logged.append
    never_awaited = loop.create_future()
    never_awaited.set_exception(error())
    del never_awaited
    assert any(isinstance(each.get("exception"), error) for each in logged) == is_logged
