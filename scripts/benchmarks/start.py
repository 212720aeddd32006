"""Time the commands that are mostly start-up, against importing the libraries."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import best_times, print_machine

WORKFLOW = [sys.executable, "-m", "workflow"]
# Zarr would import CuPy too, if that is installed, and so flatter us.
IMPORTS = "import sys; sys.modules['cupy'] = None; import distributed, numba, zarr"


def quietly(*command: object, **environment: str) -> None:
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def measure(sample: Path, folder: Path) -> None:
    def job(**environment: str) -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        quietly(*WORKFLOW, "run", sample, "-o", folder / "out", **environment)

    contenders = {
        "importing distributed, numba and zarr": lambda: quietly(sys.executable, "-c", IMPORTS),
        "run, warm": job,
        "--help": lambda: quietly(*WORKFLOW, "--help"),
        "info": lambda: quietly(*WORKFLOW, "info", folder / "out"),
    }
    seconds = best_times(contenders)
    imports = next(iter(seconds.values()))
    cache = folder / "kernels"
    seconds |= best_times({"run, compiling": lambda: job(NUMBA_CACHE_DIR=str(cache))}, rounds=1)
    for name, taken in seconds.items():
        print(f"{name}: {taken:.2f} s, {taken / imports:.2f} of the imports")
    print(f"    {len(list(cache.rglob('*.nbc')))} kernels were compiled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args().sample, Path(scratch))
