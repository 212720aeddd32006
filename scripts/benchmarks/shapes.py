"""Time each feature, through each interface, on inputs that nothing was tuned to."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import torch
from benchmarks.inputs import SHAPES
from benchmarks.measuring import PEERS, best_times, print_comparison, print_machine, run_process
from benchmarks.per_image import Rows

import workflow
from workflow.exporters.export import export

PER_IMAGE = ("reads", "operators", "targets", "loader")


def compare_jobs(source: Path, store: Path) -> None:
    again, theirs = store.with_name("again.zarr"), store.with_name("theirs")
    shutil.rmtree(store, ignore_errors=True)
    command = run_process([sys.executable, "-m", "workflow", "run", source, "-o", store])
    summary = workflow.run(source, again, progress=False)
    peer = run_process([sys.executable, PEERS / "library_script.py", source, theirs])
    seconds = {"ours": summary.seconds, "libraries": float(peer[2])}
    print_comparison("workflow.run", seconds, summary.images, "an image")
    seconds = {"ours": command[0], "libraries": peer[0]}
    print_comparison("The command, with start-up", seconds, summary.images, "an image")
    print(f"    {command[0]:.2f} s; peak GB {command[1] / 1e9:.2f}, theirs {peer[1] / 1e9:.2f}")
    shutil.rmtree(again)
    shutil.rmtree(theirs)


def compare_exports(source: Path, store: Path) -> None:
    with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
        ours = export(store, f"{scratch}/ours", "png", progress=False)
        peer = run_process([sys.executable, PEERS / "usual_pngs.py", source, f"{scratch}/theirs"])
    seconds = {"ours": ours.seconds, "the usual script": float(peer[2].split()[-1])}
    print_comparison("workflow.export", seconds, ours.images, "an image")


def measure(name: str, sample: Path, folder: Path, parts: list[str]) -> None:
    print(f"\n{name}: {SHAPES[name].__doc__}")
    source, store = folder / "instances.json", folder / "store.zarr"
    if not source.exists():
        folder.mkdir(parents=True)
        SHAPES[name](sample, folder)
    if "job" in parts:
        compare_jobs(source, store)
    elif not store.exists():
        workflow.run(source, store, progress=False)
    if name == "panoptic":  # These peers cannot read it.
        parts = [part for part in parts if part not in ("export", "operators", "loader")]
    if "export" in parts:
        compare_exports(source, store)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rows = Rows(source, store, Path(scratch))
        for part in filter(parts.__contains__, PER_IMAGE):
            for title, images, contenders in getattr(rows, part)():
                print_comparison(title, best_times(contenders, 3), images, "an image")


if __name__ == "__main__":
    every = ["job", "export", *PER_IMAGE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs for next time")
    given = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        workflow.run(given.sample, f"{temporary}/warm-up.zarr", progress=False)
        export(f"{temporary}/warm-up.zarr", f"{temporary}/warm-up", "png", progress=False)
        for shape in given.shapes:
            measure(
                shape, given.sample, Path(given.keep or temporary).absolute() / shape, given.only
            )
