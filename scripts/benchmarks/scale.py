"""Run the default job on a real cluster at train2017's size and at ten times that.

It prints the time, and the CPU time and peak memory of the driver, the scheduler and the workers,
each a process. A small job's are subtracted. With --baseline, another checkout takes turns with
this one, and both also run on the local cluster.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
from benchmarks.grow_sample import TRAIN2017_IMAGES, grow
from benchmarks.measuring import print_machine
from distributed import Client
from rig import WORKFLOW, Rig

Entry = dict[str, msgspec.Raw]


class Coco(msgspec.Struct):
    images: list[Entry]
    annotations: list[Entry]
    categories: msgspec.Raw


def _copies(entries: list[Entry], copy: int, *ids: str) -> Iterator[dict]:
    for entry in entries:
        moved: dict = {key: int(bytes(entry[key])) + copy * 10**6 for key in ids}
        names = {"file_name": f"{moved['id']:012}.jpg"} if "file_name" in entry else {}
        yield entry | moved | names


def write_one_file(base: Coco, copies: int, path: Path) -> None:
    with path.open("wb") as file:
        file.write(b'{"categories":' + bytes(base.categories))
        for name, ids in {"images": ["id"], "annotations": ["id", "image_id"]}.items():
            for copy in range(copies):
                listed = msgspec.json.encode(list(_copies(getattr(base, name), copy, *ids)))
                file.write(b"," if copy else f',"{name}":['.encode())
                file.write(listed[1:-1])
            file.write(b"]")
        file.write(b"}")


def write_many_files(base: Coco, copies: int, folder: Path) -> None:
    """One for each image, which lists only the categories that it has."""
    folder.mkdir()
    listed = {each["id"]: each for each in msgspec.json.decode(base.categories)}
    parts = [Coco([image], [], base.categories) for image in base.images]
    for entry in base.annotations:
        parts[int(bytes(entry["image_id"])) - 1].annotations.append(entry)
    for copy in range(copies):
        for number, part in enumerate(parts):
            used = {int(bytes(entry["category_id"])) for entry in part.annotations}
            content = {
                "images": list(_copies(part.images, copy, "id")),
                "annotations": list(_copies(part.annotations, copy, "id", "image_id")),
                "categories": [listed[each] for each in sorted(used)],
            }
            (folder / f"{copy}-{number:06}.json").write_bytes(msgspec.json.encode(content))


class Costs(NamedTuple):
    """In seconds and bytes. Memory is a process's peak."""

    seconds: float
    driver: float
    scheduler: float
    workers: float
    driver_memory: float
    worker_memory: float


def _peak(process: psutil.Process) -> int:
    """As Linux has kept it."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) * 1024


def _cpu(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def _run(rig: Rig, source: Path, cluster: list[psutil.Process]) -> Costs:
    """cluster: the scheduler and the workers, or nothing for the local cluster."""
    os.sync()
    where = ("--scheduler", rig.file) if cluster else ()
    started, before = time.perf_counter(), (_cpu(cluster[:1]), _cpu(cluster[1:]))
    driver = rig.start(*WORKFLOW, "run", source, "-o", "out", *where)
    _, status, usage = os.wait4(driver.pid, 0)
    assert status == 0, driver.log.read_text()
    costs = Costs(
        time.perf_counter() - started,
        usage.ru_utime + usage.ru_stime,
        _cpu(cluster[:1]) - before[0],
        _cpu(cluster[1:]) - before[1],
        usage.ru_maxrss * 1024,
        max(map(_peak, cluster[1:]), default=0),
    )
    rmtree(rig.folder / "out")
    return costs


def on_a_cluster(checkout: Path, source: Path, small: Path, images: int, workers: int) -> None:
    with _rig(checkout, source.parent) as rig:
        started = [rig.scheduler(), *(rig.worker("--memory-limit", 0) for _ in range(workers))]
        cluster = [psutil.Process(each.pid) for each in started]
        with Client(scheduler_file=str(rig.file)) as client:
            client.wait_for_workers(workers)
        _run(rig, small, cluster)  # The workers load their kernels.
        fixed = Costs(*np.median([_run(rig, small, cluster) for _ in range(3)], axis=0))
        whole = _run(rig, source, cluster)
    net = Costs(*np.subtract(whole, fixed))
    files = [source] if source.is_file() else list(source.iterdir())
    share = f"{net.driver_memory / len(files):.0f} bytes a file"
    if len(files) < images:
        share = f"{net.driver_memory / sum(file.stat().st_size for file in files):.1%} of the input"
    print(
        f"{checkout.name}, {source.name}, {workers} workers: {whole.seconds:.1f} s, "
        f"{net.seconds / images * 1e6:.0f} µs an image\n"
        f"    CPU: workers {net.workers:.1f} s; driver {net.driver:.2f} s, "
        f"{net.workers / net.driver:.0f}x less; scheduler {net.scheduler:.2f} s, "
        f"{net.workers / net.scheduler:.0f}x less\n"
        f"    Memory: driver +{net.driver_memory / 1e6:.0f} MB, {share}, "
        f"{net.driver_memory / images:.0f} bytes an image; "
        f"a worker {whole.worker_memory / 1e6:.0f} MB",
        flush=True,
    )


def on_this_machine(checkouts: list[Path], source: Path, small: Path, rounds: int = 5) -> None:
    found: dict[Path, list[Costs]] = {checkout: [] for checkout in checkouts}
    for turn in range(rounds + 1):
        for checkout, costs in found.items():
            with _rig(checkout, source.parent) as rig:
                costs.append(_run(rig, source if turn else small, []))
    for checkout, costs in found.items():
        median = Costs(*np.median(costs[1:], axis=0))
        print(
            f"{checkout.name}, {source.name}, the local cluster: {median.seconds:.1f} s, "
            f"{median.driver_memory / 1e6:.0f} MB; median of {rounds}",
            flush=True,
        )


@contextmanager
def _rig(checkout: Path, scratch: Path) -> Iterator[Rig]:
    with (
        tempfile.TemporaryDirectory(dir=scratch) as name,
        Rig(Path(name), {"PYTHONPATH": str(checkout)}) as rig,
    ):
        yield rig


def _write_input(sample: Path, path: Path, copies: int, is_one_file: bool) -> None:
    if not (grown := path.with_name("1x.json")).exists():
        grow(sample, grown, TRAIN2017_IMAGES)
    if not path.exists():
        base = msgspec.json.decode(grown.read_bytes(), type=Coco)
        (write_one_file if is_one_file else write_many_files)(base, copies, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("scratch", type=Path, help="needs 30 GB; inputs that are there are reused")
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10], help="of train2017")
    parser.add_argument("--file-copies", type=int, nargs="*", default=[1], help="a file an image")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    arguments = parser.parse_args()
    scratch, sample = arguments.scratch.absolute(), arguments.sample.absolute()
    scratch.mkdir(exist_ok=True)
    checkouts = [Path(__file__).absolute().parents[2]]
    checkouts += [arguments.baseline.absolute()] if arguments.baseline else []
    print_machine()
    sizes = [(n, True) for n in arguments.copies] + [(n, False) for n in arguments.file_copies]
    for copies, is_one_file in sizes:
        source = scratch / (f"{copies}x.json" if is_one_file else f"{copies}x-files")
        # Apart, since a process's peak memory counts towards that of those it starts.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(_write_input, sample, source, copies, is_one_file).result()
        for checkout in checkouts if copies == 1 else checkouts[:1]:
            on_a_cluster(checkout, source, sample, copies * TRAIN2017_IMAGES, arguments.workers)
        if arguments.baseline and copies == 1 and is_one_file:
            on_this_machine(checkouts, source, sample)


if __name__ == "__main__":
    main()
