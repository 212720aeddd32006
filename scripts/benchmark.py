"""Time every feature beside its fastest peer, or run one part of that. See docs/benchmarks.md.

python scripts/benchmark.py all DATA [--dali-python PYTHON] [--mxnet-python PYTHON]
python scripts/benchmark.py PART --help

DATA holds instances.json, a COCO sample; and instances_with_images.json with its images/.
PART is start, job, shapes, targets, training or tools; or formats, augmentation, trainers, tiles,
gpu, gpu_calls, scale or reading, which `all` leaves out.
"""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

PARTS = (
    "start",
    "job",
    "shapes",
    "targets",
    "training",
    "augmentation",
    "tools",
    "formats",
    "gpu",
    "gpu_calls",
    "scale",
    "reading",
    "trainers",
    "tiles",
)


def run_all(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--dali-python")
    parser.add_argument("--mxnet-python")
    given = parser.parse_args(arguments)
    sample = given.data / "instances.json"
    dali = ["--dali-python", given.dali_python] if given.dali_python else []
    mxnet = ["--mxnet-python", given.mxnet_python] if given.mxnet_python else []
    for part in (
        ["start", sample],
        ["job", sample, *dali],
        ["shapes", sample],
        ["targets", sample, *mxnet],
        ["training", given.data / "instances_with_images.json", given.data / "images", *dali],
        ["tools", sample],
    ):
        print(f"\n## {part[0]}", flush=True)
        # A process each, since some parts pin themselves to a core.
        subprocess.run([sys.executable, __file__, *part], check=True)


if __name__ == "__main__":
    chosen = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if chosen == "all":
        run_all(sys.argv[1:])
    elif chosen in PARTS:
        runpy.run_module(f"benchmarks.{chosen}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(__doc__)
