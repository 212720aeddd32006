import importlib
import re
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from host_gpu import SOURCE
from oracles import CASES

from workflow.gpu.backend import COMPILER_OPTIONS
from workflow.gpu.cuda_kernels import CUDA_KERNELS
from workflow.kernels.compiler import f32

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def compile_with_nvrtc(*options):
    """The PTX of each kernel, by name."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernels.cu", 0, [], [])
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (int(status), log.strip(b"\0 ").decode()) == (0, "")
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return {text.split("(")[0]: text for text in ptx.decode().split(".entry ")[1:]}


def test_the_shipped_source_is_not_stale(script):
    fresh = script("generate_cuda").generate() == SOURCE.read_text(encoding="utf-8")
    assert fresh, "run python scripts/generate_cuda.py"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel_without_fusing(architecture):
    kernels = compile_with_nvrtc(*COMPILER_OPTIONS, f"--gpu-architecture={architecture}")
    assert set(kernels) == {name for entry in CUDA_KERNELS for name in entry.names.values()}
    for name in (
        "rasterise_polygons",
        "span_targets_uint8",
        "encode_boxes_float32",
        "batch_targets",
    ):
        assert not re.search(r"\b(fma|mad)\.\w+\.f(32|64)", kernels[name])
    # Without a rounding mode, the assembler would be free to fuse them later.
    assert "mul.rn.f64" in kernels["rasterise_polygons"]
    assert not re.search(r"\b(mul|add)\.f64", kernels["rasterise_polygons"])


def test_it_is_the_option_that_prevents_fusing():
    kernels = compile_with_nvrtc("--std=c++17", "--gpu-architecture=compute_90")
    assert "fma.rn.f64" in kernels["rasterise_polygons"]


def test_the_docs_say_of_each_kernel_whether_it_has_run_on_hardware():
    page = (SCRIPTS.parent / "docs" / "gpu.md").read_text(encoding="utf-8")
    table = page.split("| State | Kernels |")[1].split("\n\n")[0]
    names = [kernel.function.__name__.lstrip("_") for kernel in CUDA_KERNELS]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(names)


def changes_type(values):
    total = 0
    total += values[0]
    return total


def counts_from_the_end(values):
    return values[-1]


def reads_a_finished_loop(values):
    for index in range(3):
        values[index] = 0
    return index


def chains_comparisons(values):
    return 0 < values[0] < 1


def divides_floats(values):
    return values[0] // f32(2)


def allocates(values):
    return np.zeros(len(values))


@pytest.mark.parametrize(
    "function",
    [
        changes_type,
        counts_from_the_end,
        reads_a_finished_loop,
        chains_comparisons,
        divides_floats,
        allocates,
    ],
)
def test_what_c_would_do_differently_is_refused(script, function, monkeypatch):
    monkeypatch.setattr(function, "__module__", "tests.examples")
    argument = script("cuda_expressions").Value("values", numba.float32[::1])
    with pytest.raises(SystemExit, match=r"test_gpu_source.py:\d+: cannot be translated"):
        script("cuda_functions").Program().call(function, [argument])


def test_work_on_the_cpu_imports_no_cupy(build, tmp_path):
    """zarr-python, which only a job imports, tries CuPy on its own account."""
    (tmp_path / "cupy.py").write_text("raise SystemExit('imported')")
    program = f"""
import sys, workflow
sample = workflow.open({str(build(CASES / "clean.json").path)!r})[0]
workflow.ops.mask_targets(sample.boxes, sample.masks, [0] * len(sample.boxes))
sys.modules["cupy"] = None
workflow.run({str(CASES / "clean.json")!r}, "out.zarr")
assert "workflow.gpu.backend" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
