"""The product works with every build of its dependencies, and imports no others."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from oracles import CASES, assert_same_values

import workflow

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"
PACKAGE = Path(workflow.__file__).parent
MODULES = {"opencv-python-headless": "cv2", "pillow": "PIL", "pyyaml": "yaml"}
BROUGHT_BY_OTHERS = {"aiohttp", "dask"}
OPTIONAL = {"cupy", "cupyx", "dask_cuda", "pycocotools", "torch", "torchvision", "albumentations"}
OPTIONAL |= {"lightning", "pytorch_lightning", "rfdetr", "transformers", "ultralytics"}


def test_what_is_imported_is_what_is_required():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    names = [re.match(r"[\w-]+", each)[0] for each in project["dependencies"]]
    required = {MODULES.get(name, name.replace("-", "_")) for name in names}
    imported = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {"workflow", *sys.stdlib_module_names, *BROUGHT_BY_OTHERS, *OPTIONAL}
    assert imported == required


def test_zstandards_plainest_backend_is_enough(build, tmp_path):
    """Like conda-forge's and Debian's builds, it lacks the calls that take many buffers."""
    program = (
        "import sys, workflow, zstandard; assert not zstandard.backend_features;"
        "workflow.run(sys.argv[1], 'out'); assert workflow.verify('out') == [];"
        "print([sample.instance.tolist() for sample in workflow.open('out')])"
    )
    environment = os.environ | {"PYTHON_ZSTANDARD_IMPORT_POLICY": "cffi"}
    command = [sys.executable, "-c", program, CLEAN]
    read = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    expected = build(CLEAN)
    assert ast.literal_eval(read) == [sample.instance.tolist() for sample in expected]
    assert_same_values(tmp_path / "out", expected.path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("raise ImportError('libGL.so.1: no such file')", "libGL.so.1"), ("", "IMREAD_COLOR_RGB")],
)
def test_a_broken_opencv_is_explained(tmp_path, source, cause):
    (tmp_path / "cv2.py").write_text(source)
    command = [sys.executable, "-c", "import workflow.kernels.image.opencv"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.search(f"WorkflowError: OpenCV is .*{cause}.*pip install opencv", result.stderr)
