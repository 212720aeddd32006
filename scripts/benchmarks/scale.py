"""Run the default job on a real cluster at train2017's size and at ten times that.

It prints the time, and the peak memory of the driver, the scheduler and a worker, each a process.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from shutil import rmtree

import msgspec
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


def write_many_files(base: Coco, copies: int, folder: Path, images_a_file: int) -> None:
    folder.mkdir()
    starts = range(0, len(base.images), images_a_file)
    parts = [Coco(base.images[at : at + images_a_file], [], base.categories) for at in starts]
    for entry in base.annotations:
        parts[(int(bytes(entry["image_id"])) - 1) // images_a_file].annotations.append(entry)
    for copy in range(copies):
        for number, part in enumerate(parts):
            images = list(_copies(part.images, copy, "id"))
            annotations = list(_copies(part.annotations, copy, "id", "image_id"))
            content = msgspec.json.encode(Coco(images, annotations, base.categories))
            (folder / f"{copy}-{number:06}.json").write_bytes(content)


def _peak(pid: int) -> float:
    """In GB, as Linux has kept it."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) * 1024 / 1e9


def measure(source: Path, workers: int, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as name, Rig(Path(name)) as rig:
        scheduler = psutil.Process(rig.scheduler().pid)
        staff = [rig.worker("--memory-limit", 0) for _ in range(workers)]
        with Client(scheduler_file=str(rig.file)) as client:
            client.wait_for_workers(workers)
        records = rig.folder / "out/_workflow/records"
        started, first, most = time.perf_counter(), None, 0.0
        driver = rig.start(*WORKFLOW, "run", source, "-o", "out", "--scheduler", rig.file)
        watched = psutil.Process(driver.pid)
        while driver.poll() is None:
            most = max(most, _peak(driver.pid))
            spent = [sum(each.cpu_times()[:2]) for each in (watched, scheduler)]
            if first is None and records.exists() and any(records.iterdir()):
                first, before = time.perf_counter(), spent
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        assert driver.returncode == 0, driver.log.read_text()
        written = sorted(each.stat().st_mtime for each in records.iterdir())
        tasks, warm = len(written), 2 * workers  # The first tasks load the kernels.
        costs = [
            f"{(now - then) / tasks * 1e3:.0f}" for now, then in zip(spent, before, strict=True)
        ]
        largest = max(file.stat().st_size for file in [source, *source.glob("*")]) / 1e9
        pace = (written[-1] - written[warm]) / (tasks - 1 - warm)
        print(
            f"{source.name}, {workers} workers: {seconds:.1f} s, {tasks} tasks, one each "
            f"{pace * 1e3:.0f} ms. CPU a task: driver {costs[0]} ms, scheduler {costs[1]} ms.\n"
            f"    Peak GB: driver {most:.2f} (bound {2 * largest + 1:.2f}), scheduler "
            f"{_peak(scheduler.pid):.2f}, a worker {max(_peak(each.pid) for each in staff):.2f}",
            flush=True,
        )
        rmtree(rig.folder / "out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("scratch", type=Path, help="needs 30 GB; inputs that are there are reused")
    parser.add_argument("--images-a-file", type=int, default=1000)
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    arguments = parser.parse_args()
    scratch, size = arguments.scratch.absolute(), arguments.images_a_file
    scratch.mkdir(exist_ok=True)
    if not (grown := scratch / "1x.json").exists():
        grow(arguments.sample, grown, TRAIN2017_IMAGES)
    print_machine()
    for copies in arguments.copies:
        one, many = scratch / f"{copies}x.json", scratch / f"{copies}x-in-files-of-{size}"
        if not one.exists():
            write_one_file(msgspec.json.decode(grown.read_bytes(), type=Coco), copies, one)
        if not many.exists():
            write_many_files(msgspec.json.decode(grown.read_bytes(), type=Coco), copies, many, size)
        for source, workers in [(one, 1)] * (copies == 1) + [(one, 2), (many, 2)]:
            measure(source, workers, scratch)


if __name__ == "__main__":
    main()
