import importlib
import os
import pkgutil
import subprocess
import sys
from inspect import isfunction

from numba.core.dispatcher import Dispatcher
from oracles import CASES

from workflow import kernels


def test_the_first_run_says_that_it_compiles_and_the_second_does_not(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    said = []
    for store in "ab":
        command = ["-m", "workflow", "run", CASES / "clean.json", "-o", tmp_path / store]
        result = subprocess.run([sys.executable, *command], env=environment, capture_output=True)
        assert result.returncode == 0
        said.append(result.stderr.count(b"Compiling"))
    assert said == [1, 0]


def test_compiled_code_stays_within_its_module():
    """Numba's cache would not notice a change to a function of another file."""
    checked = 0
    for entry in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{entry.name}")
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
