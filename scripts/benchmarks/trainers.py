"""Time each trainer's own data set beside ours, on default training batches.

Each module scripts/benchmarks/trainer_NAME.py is one trainer, and has:

    BATCH: the samples in each batch, a divisor of 32.
    contenders(data, workers): for a `Data`, a dict of functions by name, ours first. Each builds a
        loader of whole training batches, which is looped over again when it ends. With 0 workers
        it must work in the caller's thread.

Every function is called in a forked process of its own, so `contenders` should leave no thread
running. Building the loader is not timed. See docs/benchmarks.md.
"""

import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import cv2
import psutil
import torch
from benchmarks import inputs
from benchmarks.measuring import print_machine
from benchmarks.training import CORES, take, write_input

import workflow

INPUTS = {"coco": "COCO", "large": "sides x 4", "cells": "300 cells"}
TRAINERS = sorted(
    path.stem.removeprefix("trainer_") for path in Path(__file__).parent.glob("trainer_*.py")
)
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ALBUMENTATIONS_NO_TELEMETRY": "1",
    "ALBUMENTATIONS_OFFLINE": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}
SLOW = 8  # Seconds. Beside a peer's first batches that take this long, its start is negligible.
FORK = multiprocessing.get_context("fork")


class Data(NamedTuple):
    """One input. A trainer's module may write what else it needs into `folder`.

    name: a key of INPUTS. annotations: a COCO file of polygons, without crowds or empty images.
    """

    name: str
    folder: Path
    annotations: Path
    images: Path
    store: Path


class Cost(NamedTuple):
    """seconds, cpu_seconds: for a batch. memory: the peak bytes that the loader added."""

    seconds: float
    cpu_seconds: float
    memory: int


def write_cells(sample: Path, originals: Path, folder: Path, images: int) -> None:
    """300 cells on each of the sample's images at 1,024 x 1,024, and their store."""
    inputs.cells(sample, folder, images, 300)
    files = sorted(originals.glob("*.jpg"))
    for file in files:
        cv2.imwrite(str(folder / file.name), cv2.resize(cv2.imread(str(file)), (1024, 1024)))
    (folder / "images").mkdir()
    for index in range(images):
        os.link(folder / files[index % len(files)].name, folder / "images" / f"{index + 1}.jpg")
    workflow.run(
        folder / "instances.json", folder / "store.zarr", images=folder / "images", progress=False
    )


def prepare(name: str, sample: Path, originals: Path, root: Path, images: int) -> Data:
    folder = root / f"{name}-{images}"
    if not folder.exists():
        folder.mkdir(parents=True)
        scaled = partial(write_input, scale=4 if name == "large" else 1)
        with ProcessPoolExecutor(1, FORK) as pool:  # Its threads must not be forked later.
            write = write_cells if name == "cells" else scaled
            pool.submit(write, sample, originals, folder, images).result()
    return Data(name, folder, folder / "instances.json", folder / "images", folder / "store.zarr")


def family_total(measure: Callable[[psutil.Process], float]) -> float:
    """The sum over this process and its descendants."""
    total, process = 0.0, psutil.Process()
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += measure(member)
    return total


def cpu_seconds() -> float:
    return family_total(lambda process: sum(process.cpu_times()[:4]))


def memory() -> int:
    """Bytes, in which a page that processes share counts once."""
    return int(family_total(lambda process: process.memory_full_info().pss))


def time_batches(
    build: Callable[[], Iterable], workers: int, seconds: float, is_ours: bool, pipe: Connection
) -> None:
    """Send the seconds and the CPU seconds that a batch takes, once the loader is under way."""
    burst = max(workers, 1)  # Workers finish their batches at about the same time.
    os.sched_setaffinity(0, CORES[:burst])
    take_burst = take(chain.from_iterable(repeat(build())), burst)

    def timed(least: float) -> tuple[float, float]:
        used, started, batches = cpu_seconds(), time.perf_counter(), 0
        while not batches or time.perf_counter() - started < least:
            batches += take_burst()
        return (time.perf_counter() - started) / batches, (cpu_seconds() - used) / batches

    first = timed(0)
    taken = first[0] * burst
    if is_ours or taken < seconds:
        timed(seconds / 4)  # This uses up any batches that were made ahead.
    pipe.send(timed(seconds) if is_ours or taken < SLOW else first)


def measure(build: Callable[[], Iterable], workers: int, seconds: float, is_ours: bool) -> Cost:
    before = peak = memory()
    results, pipe = FORK.Pipe(duplex=False)
    process = FORK.Process(target=time_batches, args=(build, workers, seconds, is_ours, pipe))
    process.start()
    while process.is_alive() and not results.poll(0.5):
        peak = max(peak, memory())
    process.join()
    if not results.poll():
        raise SystemExit(f"The loader failed, with the exit code {process.exitcode}.")
    return Cost(*results.recv(), peak - before)


def compare(trainer: str, data: Data, workers: int, seconds: float, rounds: int) -> None:
    module = importlib.import_module(f"benchmarks.trainer_{trainer}")
    contenders = module.contenders(data, workers)
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for place, (name, build) in enumerate(contenders.items()):
            costs[name].append(measure(build, workers, seconds, is_ours=place == 0))
    best = {name: min(each) for name, each in costs.items()}
    ours = next(iter(best.values()))
    print(f"{trainer}, {INPUTS[data.name]}, {f'{workers} workers' if workers else 'one thread'}:")
    for name, cost in best.items():
        print(
            f"    {cost.seconds / ours.seconds:6.1f}x {cost.seconds / module.BATCH * 1e3:8,.1f} ms"
            f" a sample; CPU {cost.cpu_seconds / ours.cpu_seconds:6.1f}x"
            f" {cost.cpu_seconds / module.BATCH * 1e3:8,.1f} ms;"
            f" {cost.memory / max(workers, 1) / 1e6:6,.0f} MB a worker  {name}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("image_folder", type=Path, help="its images' folder")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2], help="0: one thread")
    parser.add_argument("--images", type=int, default=384, help="in an epoch; a multiple of 32")
    parser.add_argument("--seconds", type=float, default=2, help="the least that is timed")
    parser.add_argument("--rounds", type=int, default=1, help="of which the best counts")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs between runs")
    given = parser.parse_args()
    if given.images % 32:
        parser.error("--images must be a multiple of 32, so that every batch is whole.")
    os.environ.update(OFFLINE)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.keep or Path(scratch)).resolve()
        for name in given.inputs:
            data = prepare(name, given.sample, given.image_folder, root, given.images)
            for trainer in given.trainers:
                for workers in given.workers:
                    compare(trainer, data, workers, given.seconds, given.rounds)


if __name__ == "__main__":
    main()
