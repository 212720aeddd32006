import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from inspect import isfunction
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher
from oracles import CASES

from workflow import kernels

pytestmark = pytest.mark.slow


def test_the_first_run_says_that_it_compiles_and_the_second_does_not(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    said = []
    for store in "ab":
        command = ["-m", "workflow", "run", CASES / "clean.json", "-o", tmp_path / store]
        result = subprocess.run([sys.executable, *command], env=environment, capture_output=True)
        assert result.returncode == 0
        said.append(result.stderr.count(b"Compiling the"))
    assert said == [1, 0]
    # A second form would mean that a child compiled for other types than the job has.
    compiled = [file.name for file in tmp_path.glob("cache/*/*.nbc")]
    assert len(compiled) > 15
    assert all(name.endswith(".1.nbc") for name in compiled), compiled


def test_compiled_code_stays_within_its_module():
    """Numba's cache would not notice a change to a function of another file."""
    checked = 0
    for entry in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        module = importlib.import_module(entry.name)
        pending = [
            value.py_func for value in vars(module).values() if isinstance(value, Dispatcher)
        ]
        while pending:
            function = pending.pop()
            assert function.__module__ == module.__name__
            checked += 1
            called = [vars(module).get(name) for name in function.__code__.co_names]
            called = [getattr(value, "py_func", value) for value in called]
            called = [f for value in called for f in getattr(value, "forms", {0: value}).values()]
            pending += [f for f in called if isfunction(f) and f.__module__.startswith("workflow")]
    assert checked > 30


COUNT_COMPILES = """
import numpy as np
from workflow.kernels import ragged
ragged.take_lists(np.arange(4), np.arange(5), np.arange(2))
print(len(ragged._copy.stats.cache_misses))
"""


def test_processes_that_start_together_compile_once(tmp_path):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE}
    started = [subprocess.Popen([sys.executable, "-c", COUNT_COMPILES], **options) for _ in "abc"]
    assert sorted(int(each.communicate()[0]) for each in started) == [0, 0, 1]


@pytest.mark.parametrize(("home", "compiles"), [("home", [1, 0]), ("a file/home", [1, 1])])
def test_an_install_that_cannot_be_written_to(tmp_path, home, compiles):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(kernels.__file__).parents[1], tmp_path / "workflow", ignore=ignored)
    # A file in a folder's place stops even root from writing there.
    (tmp_path / "workflow/kernels/__pycache__").touch()
    (tmp_path / "a file").touch()
    environment = {"HOME": str(tmp_path / home), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-c", COUNT_COMPILES]
    counts = [subprocess.check_output(command, env=environment, cwd=tmp_path) for _ in "ab"]
    assert list(map(int, counts)) == compiles


def compiles(cache, prelude=""):
    command = [sys.executable, "-c", prelude + COUNT_COMPILES]
    return int(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}))


@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbi", 100), ("nbc", 1000)])
def test_a_cache_file_that_was_cut_short_is_replaced(tmp_path, suffix, kept):
    assert compiles(tmp_path) == 1
    os.truncate(next(tmp_path.rglob(f"ragged._copy*.{suffix}")), kept)
    assert [compiles(tmp_path) for _ in "ab"] == [1, 0]


# Writes fail as on a full disk. The index fits, and the code does not.
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))\n"


def test_a_full_disk_costs_a_compilation_and_leaves_no_stale_code(tmp_path):
    def answer(written, prelude=""):
        if written:
            source = "from workflow.kernels.compiler import kernel\n@kernel\ndef f(): return "
            (tmp_path / "own.py").write_text(source + written)
        command = [sys.executable, "-B", "-c", prelude + "import own; print(own.f())"]
        return int(subprocess.check_output(command, cwd=tmp_path))

    assert [answer("1"), answer("22", FULL), answer(None)] == [1, 22, 22]


def test_loading_a_kernel_imports_nothing_that_only_compiling_needs(tmp_path):
    program = COUNT_COMPILES + "import sys; print('numba.np.linalg' in sys.modules)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    said = [subprocess.check_output([sys.executable, "-c", program], env=environment) for _ in "ab"]
    assert [each.split() for each in said] == [[b"1", b"True"], [b"0", b"False"]]
