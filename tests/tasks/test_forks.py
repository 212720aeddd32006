"""Jobs in the children of a process that has run, or is running, one of its own."""

import os
import subprocess
import sys

import pytest
from oracles import CASES, assert_same_values

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"
PRELUDE = """
import faulthandler, multiprocessing, os, sys, threading, workflow
def run(store, **options):
    faulthandler.dump_traceback_later(100, exit=True)  # so that a child that hangs is not left
    workflow.run(sys.argv[1], store, progress=False, **options)
    faulthandler.cancel_dump_traceback_later()
def run_in_a_fork():
    if not os.fork():
        run("child")
        sys.exit()  # which runs the exit handlers that it inherited
    assert os.wait()[1] == 0
"""
SCRIPTS = {
    "after a job": """
run("parent")
run_in_a_fork()
""",
    "after the program's own use of Dask": """
import asyncio, distributed.utils
async def offload():
    await distributed.utils.offload(int)
asyncio.run(offload())
run_in_a_fork()
run("parent")
""",
    "during a job that holds every lock": """
import contextlib, dask.config, dask.tokenize, distributed.utils, time
from numba.core.compiler_lock import global_compiler_lock
from workflow.tasks.cluster import client as cluster
from workflow.tasks.cluster import devices
from workflow.tasks import driver
cluster._INPUT_WITHOUT_HELPERS = 0
holding, forked = threading.Event(), threading.Event()
def build(*arguments, original=driver._build):
    driver._build = original
    locks = [dask.config.config_lock, dask.tokenize.tokenize_lock, workflow.gpu._OPENING]
    with contextlib.ExitStack() as held:
        for lock in [*locks, distributed.utils.LoopRunner._lock]:
            held.enter_context(lock)
        for _ in range(devices.CPU_COUNT):
            held.enter_context(devices._CORES)
        with global_compiler_lock:
            holding.set()
            time.sleep(0.5)
        forked.wait()
    return original(*arguments)
driver._build = build
options = {"progress": False, "workers": 5}
parent = threading.Thread(None, workflow.run, None, (sys.argv[1], "parent"), options, daemon=True)
parent.start()
holding.wait()
run_in_a_fork()
forked.set()
parent.join()
""",
    "in a Pool's daemonic worker, with helper processes": """
from workflow.tasks.cluster import client as cluster
run("parent")
cluster._INPUT_WITHOUT_HELPERS = 0
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(run, ["child"], {"workers": 5}).get(110)
""",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("when", SCRIPTS)
def test_a_forked_child_runs_a_job(when, build, tmp_path):
    expected = build(CLEAN).path
    (tmp_path / "script.py").write_text(PRELUDE + SCRIPTS[when])
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "script.py", CLEAN]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    for store in ("parent", "child"):
        assert_same_values(tmp_path / store, expected)
