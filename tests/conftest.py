import itertools
import json
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from host_gpu import HostGpu

import workflow
from workflow import gpu
from workflow.cli import main
from workflow.io import remote
from workflow.tasks import rounds
from workflow.tasks.partition import write_partition

REAL_DATA = Path(
    os.environ.get("MASK_WORKFLOW_SAMPLES", Path(__file__).parents[2] / "shared" / "data")
)

# Trainers download nothing and report nothing.
os.environ |= {
    "ALBUMENTATIONS_NO_TELEMETRY": "1",
    "ALBUMENTATIONS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


def pytest_addoption(parser):
    parser.addoption("--require-torch", action="store_true", help="fail where its tests would skip")


def pytest_configure(config):
    if config.getoption("--require-torch"):
        for name in ("albumentations", "lightning", "rfdetr", "transformers", "ultralytics"):
            assert find_spec(name), f"{name} is not installed."


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_data", "any_gpu"} & set(item.fixturenames) or item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _ultralytics_settings(tmp_path_factory):
    """Ultralytics downloads a font even when offline, unless its folder has one."""
    folder = tmp_path_factory.mktemp("settings")
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics" / "Arial.ttf").touch()
    os.environ["YOLO_CONFIG_DIR"] = str(folder)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the public samples are not beside this checkout")
    return REAL_DATA


@pytest.fixture(scope="session")
def client():
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=False,
            memory_limit=0,
            host="127.0.0.1",
            protocol="tcp",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def _new_connections():
    """Tests give one server other credentials, and one protocol other classes."""
    remote._CONNECTIONS.clear()


@pytest.fixture
def save(tmp_path):
    """Write a document as JSON, and return its path."""
    numbers = itertools.count()

    def write(document):
        path = tmp_path / f"annotations{next(numbers)}.json"
        path.write_text(json.dumps(document))
        return path

    return write


@pytest.fixture
def build(tmp_path, client, save):
    """Run a document or a file, and open the store. Random geometry is allowed to be unusual."""
    numbers = itertools.count()

    def run(source, config=None, **options):
        store = tmp_path / f"store{next(numbers)}.zarr"
        if isinstance(source, dict):
            source = save(source)
            config = {"objects.unusual": "allow", **(config or {})}
        summary = workflow.run(source, store, config=config, client=client, **options)
        dataset = workflow.open(store)
        dataset.path, dataset.summary = store, summary
        return dataset

    return run


@pytest.fixture
def host_gpu(monkeypatch):
    """Returns a function that makes a HostGpu, and makes it this process's GPU."""
    if not shutil.which("g++"):
        pytest.skip("g++ is needed to run the CUDA source on the host")

    def install(**options):
        device = HostGpu(**options)
        monkeypatch.setattr(gpu, "open_gpu", lambda number=0: device)
        return device

    return install


@pytest.fixture
def real_gpu():
    try:
        return gpu.open_gpu()
    except workflow.DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["host", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "host":
        return request.getfixturevalue("host_gpu")()
    return request.getfixturevalue("real_gpu")


@pytest.fixture
def cli():
    def invoke(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture
def late_task(monkeypatch):
    """Returns a function that does the first task that was run, once more."""
    calls = []

    def remember(*arguments, original=rounds.write_partition):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(rounds, "write_partition", remember)
    return lambda: write_partition(replace(calls[0][0], device="cpu"), *calls[0][1:])
