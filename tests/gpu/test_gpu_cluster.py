import ast
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import host_gpu as harness
import psutil
import pytest
from distributed import Client, Worker
from documents import random_document
from oracles import CASES, assert_same_values

import workflow
from workflow import DeviceError
from workflow.tasks.cluster import devices
from workflow.tasks.cluster.client import _sizes_for_a_gpu

CLEAN = CASES / "clean.json"
NO_GPU_MODE = {"DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC": "1", "CUDA_VISIBLE_DEVICES": "0"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
PARTITIONS = {"store.partition_size": 2, "objects.unusual": "allow"}

# It has no __main__ guard, and it tries every address that it or a worker listens on.
SCRIPT = """
import os, sys, listeners, workflow
from workflow.tasks.cluster import client as cluster
from workflow.tasks import driver
cluster._INPUT_IN_A_PROCESS = 0
environment = dict(os.environ)
def finalise(*arguments, original=driver.finalise):
    print(listeners.exposure(listeners.listening(children=True)))
    return original(*arguments)
driver.finalise = finalise
print(*workflow.run(sys.argv[1], "out.zarr", device="cuda", workers=5).devices)
assert os.environ == environment
"""


def run_script(folder, environment):
    (folder / "script.py").write_text(SCRIPT)
    shutil.copy(Path(__file__).parents[1] / "support" / "listeners.py", folder)
    command = [sys.executable, "script.py", CLEAN]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    addresses, device = result.stdout.splitlines()
    assert set(ast.literal_eval(addresses)) == {("127.0.0.1", "refuses strangers")}
    return device


def test_a_mixed_cluster(host_gpu, build, save, tmp_path, monkeypatch):
    dask_cuda = pytest.importorskip("dask_cuda")
    for name, value in NO_GPU_MODE.items():
        monkeypatch.setenv(name, value)
    source = save(random_document(1))

    def run(store, device):
        summary = workflow.run(source, tmp_path / store, None, PARTITIONS, client, device=device)
        assert_same_values(tmp_path / store, expected.path)
        return summary

    expected = build(source, PARTITIONS)
    with (
        dask_cuda.LocalCUDACluster(device_memory_limit=None, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.run(harness.uninstall)
        with pytest.raises(DeviceError, match=r"Worker tcp.*no GPU here.*--device cpu"):
            run("refused", "auto")
        assert not (tmp_path / "refused").exists()

        async def add_plain_worker():
            return await Worker(cluster.scheduler_address, nthreads=1, **LOOPBACK)

        client.run(harness.install)
        client.run(harness.win_after_one_trial)
        monkeypatch.setattr("workflow.gpu.open_gpu", harness.find_none)
        plain = client.sync(add_plain_worker)
        try:
            mixed = run("auto", "auto")
            assert sorted(mixed.devices) == ["CPU", "Host GPU"]
            assert f" images) and Host GPU ({mixed.devices['Host GPU']} images)" in str(mixed)
            assert run("cuda", "cuda").devices == {"Host GPU": 40}
            assert run("cpu", "cpu").devices == {"CPU": 40}
        finally:
            client.sync(plain.close)


@pytest.mark.parametrize(
    ("seconds", "faster"),
    [([9, 9, 0.5, 0.5], "Host GPU"), ([0.1, 0.1, 2, 2], "CPU"), ([0.95] * 4, "CPU")],
)
def test_auto_keeps_the_device_that_proved_faster(host_gpu, monkeypatch, seconds, faster):
    """seconds: the GPU's in the warm-up and each trial, by a clock on which the CPU takes 1."""
    host_gpu().checked.add("job")
    clock, used, durations = [0], [], iter(seconds)

    def work(backend):
        used.append(backend.name)
        clock[0] += 1 if backend.name == "CPU" else next(durations, 1)
        return backend.name

    monkeypatch.setattr(devices, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(devices, "get_worker", lambda: None)
    monkeypatch.setattr(devices, "_is_dask_cuda", lambda worker: True)
    results = [devices.on_a_device("auto", str(seconds), work) for _ in range(6)]
    assert used == ["CPU", "Host GPU"] * 4 + [faster] * 2
    assert results == ["CPU"] * 4 + [faster] * 2
    assert devices.on_a_device("auto", f"another job than {seconds}", work) == "CPU"


def test_auto_does_not_time_tasks_that_began_before_the_code_was_loaded(host_gpu, monkeypatch):
    """The CPU is twice as fast, but goes first, and so each thread's first task waits there."""
    host_gpu().checked.add("job")
    clock, together = threading.local(), threading.Barrier(4, timeout=60)

    def work(is_first, backend):
        if is_first and backend.name == "CPU":
            together.wait()
            clock.now += 10
        clock.now += 1 if backend.name == "CPU" else 2
        return backend.name

    def task(is_first):
        clock.now = 0
        return devices.on_a_device("auto", "a cold start", partial(work, is_first))

    monkeypatch.setattr(devices, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(devices, "get_worker", lambda: None)
    monkeypatch.setattr(devices, "_is_dask_cuda", lambda worker: True)
    monkeypatch.setattr(devices, "_CORES", threading.Semaphore(4))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(task, [True] * 4))
    assert [task(False) for _ in range(5)] == ["CPU"] * 5


@pytest.mark.parametrize(
    ("gpus", "workers", "cores", "is_large", "sizes"),
    [
        (1, None, 16, True, (8, 4)),
        (4, None, 16, True, (4, 4)),
        (1, None, 16, False, (1, 4)),
        (1, 12, 16, True, (6, 2)),
        (2, 6, 16, False, (1, 3)),
    ],
)
def test_a_gpu_gets_tasks_enough_for_every_core(gpus, workers, cores, is_large, sizes):
    assert _sizes_for_a_gpu(gpus, workers, cores, is_large) == sizes


def test_a_job_starts_its_own_cuda_cluster(host_gpu, build, tmp_path):
    pytest.importorskip("dask_cuda")
    (tmp_path / "sitecustomize.py").write_text(
        "import host_gpu, workflow.tasks.cluster.client\n"
        "host_gpu.install()\n"
        "workflow.tasks.cluster.client.count_gpus = lambda: 1\n"
    )
    folders = [str(tmp_path), *sys.path]
    environment = os.environ | NO_GPU_MODE | {"PYTHONPATH": os.pathsep.join(folders)}
    assert run_script(tmp_path, environment) == "Host GPU"
    assert_same_values(tmp_path / "out.zarr", build(CLEAN).path)


@pytest.mark.gpu
def test_a_job_starts_its_own_cuda_cluster_on_a_gpu(real_gpu, build, tmp_path):
    assert run_script(tmp_path, os.environ) == real_gpu.name
    assert_same_values(tmp_path / "out.zarr", build(CLEAN).path)


@pytest.mark.gpu
def test_memory_comes_from_cupys_allocator_and_running_out_is_survived(real_gpu, build):
    cupy, source = real_gpu.xp, random_document(2, images=200)
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(12_000_000)
    cupy.cuda.set_allocator(pool.malloc)
    try:
        assert_same_values(build(source, device="cuda").path, build(source).path)
        assert pool.total_bytes() > 0
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@pytest.mark.parametrize(
    ("missing", "gpus", "message"),
    [
        (["cupy"], 1, "needs cupy. Install"),
        (["cupy", "dask_cuda"], 1, "needs cupy and dask_cuda"),
        ([], 0, "no NVIDIA GPU or driver"),
        ([], 1, "CUDA_VISIBLE_DEVICES= hides every GPU"),
    ],
)
def test_without_a_gpu_nothing_is_started(cli, tmp_path, monkeypatch, missing, gpus, message):
    def find(name):
        return None if name in missing else name

    monkeypatch.setattr("workflow.tasks.cluster.local_clusters.find_spec", find)
    monkeypatch.setattr("distributed.diagnostics.nvml.device_get_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    children = psutil.Process().children()
    result = cli(
        "run", CASES / "stop" / "cut_short.json", "-o", tmp_path / "out", "--device", "cuda"
    )
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []
    assert psutil.Process().children() == children


def test_a_cluster_without_a_gpu_is_refused(client, tmp_path, monkeypatch):
    monkeypatch.setattr("workflow.gpu.open_gpu", harness.find_none)
    with pytest.raises(DeviceError, match="no GPU here"):
        workflow.run(CLEAN, tmp_path / "out", client=client, device="cuda")
    assert not (tmp_path / "out").exists()
    with pytest.raises(workflow.ConfigError, match="auto, cpu or cuda, not 'gpu'"):
        workflow.run(CLEAN, tmp_path / "out", client=client, device="gpu")
