import json
import os
import subprocess
import sys

import numpy as np
import pytest
from oracles import CASES
from PIL import Image

import workflow

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"


def test_run_then_info(cli, tmp_path):
    store = tmp_path / "[bold]out.zarr"
    result = cli("run", CLEAN, "-o", store, "--config", "dali", "--set", "targets.mask_size=14")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "3/3 images" in result.stderr
    assert f"Wrote {store}" in result.stderr
    assert "3 images, 4 objects, 4 RoIs" in result.stderr
    assert "targets.mask_size = [14,14]" in cli("info", store).stdout
    described = json.loads(cli("info", store, "--json").stdout)
    assert (described["images"], described["objects"], described["format_version"]) == (3, 4, 2)
    assert described["classes"][0] == {
        "label": 1,
        "name": "crêpe",
        "category_id": 3,
        "is_stuff": False,
    }


def test_a_failure_is_one_message(tmp_path):
    command = ["run", CASES / "stop" / "rle_too_long.json", "-o", tmp_path / "out"]
    result = subprocess.run([sys.executable, "-m", "workflow", *command], capture_output=True)
    assert result.returncode == 1
    [line] = [line for line in result.stderr.decode().splitlines() if "Compiling" not in line]
    assert line.startswith("Error: ") and "annotation 3" in line


@pytest.mark.parametrize(
    "arguments",
    [[], ["-o", "x", "--workers", "0"], ["-o", "x", "--workers", "1", "--scheduler", "x"]],
)
def test_wrong_usage(cli, arguments):
    assert cli("run", CLEAN, *arguments).exit_code == 2


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "workflow", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "numba", "dask", "zarr", "cv2", "rich"}


def test_demo_masks_lie_on_their_shapes(cli, tmp_path):
    for _ in range(2):
        assert cli("demo", tmp_path).exit_code == 0
    dataset = workflow.open(tmp_path / "demo.zarr")
    assert len(dataset) == 48
    assert len(Image.open(tmp_path / "sheet.png").getcolors(1 << 20)) > 100
    for sample in dataset:
        assert np.mean((sample.image.max(axis=2) > 140) == (sample.semantic[..., 0] > 0)) > 0.97


def test_demo_keeps_the_users_files(cli, tmp_path):
    (tmp_path / "instances.json").write_text("mine")
    assert cli("demo", tmp_path).exit_code == 1
    assert (tmp_path / "instances.json").read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "workflow", "run", CLEAN, "-o", tmp_path / "out"]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    subprocess.run(command, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "━" in shown and "3/3 images" in shown
