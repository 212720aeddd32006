"""Read in shuffled order from stores of 10,000 and of 1.2 million images, and stack large objects.

Times are CPU time. Each kind of read has a process of its own, whose added memory is printed.
"""

import argparse
import json
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from operator import attrgetter
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import psutil
from benchmarks.grow_sample import TRAIN2017_IMAGES, grow
from benchmarks.measuring import print_machine, run_process
from benchmarks.scale import Coco, write_one_file
from rig import WORKFLOW

import workflow
from workflow import ops, training

FIRST_READS, READS, ROUNDS = 30_000, 1000, 8
ATTRIBUTES = {
    "semantic": ("semantic",),
    "boxes and labels": ("boxes", "labels"),
    "object masks": ("masks",),
    "RoIs' mask targets": ("rois.mask_targets",),
    "file name and id": ("file_name", "image_id"),
}
LOADERS: dict[str, Callable[[], dict[str, Any]]] = {
    "Loader, annotations only": dict,
    "Loader, Mask R-CNN": lambda: {
        "transform": "mask-rcnn",
        "collate": training.DetectionCollation(device=None),
    },
}
STACK_SIDE = 256


def make_stores(sample: Path, scratch: Path) -> list[Path]:
    small, large = stores = [scratch / "small.zarr", scratch / "large.zarr"]
    grown, tenfold = scratch / "grown.json", scratch / "tenfold.json"
    if not small.exists():
        grow(sample, grown, 10_000)
        run_process([*WORKFLOW, "run", grown, "-o", small])
    if not large.exists():
        grow(sample, grown, TRAIN2017_IMAGES)
        write_one_file(msgspec.json.decode(grown.read_bytes(), type=Coco), 10, tenfold)
        run_process([*WORKFLOW, "run", tenfold, "-o", large])
    for path in (grown, tenfold):
        path.unlink(missing_ok=True)
    return stores


def seconds_of(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e6


def open_with_images(store: Path) -> workflow.Dataset:
    """Every image is a blurred noise of its size, as a JPEG from memory."""
    sizes = {(each.height, each.width) for each in workflow.open(store)[:10_000]}
    noise = cv2.blur(np.random.default_rng(0).integers(256, size=(640, 640, 3), dtype="u1"), (5, 5))
    files = {size: cv2.imencode(".jpg", cv2.resize(noise, size[::-1]))[1] for size in sizes}
    dataset = workflow.open(store, images=store)
    image_files = dataset._view.stores[0].image_files
    of = image_files.of

    def file_of(partition: int, row: int, name: str, size: tuple[int, int]) -> Any:
        file = of(partition, row, name, size)
        file.encoded = files[size].tobytes()
        return file

    image_files.of = file_of
    return dataset


def reader_of(kind: str, store: Path, *, is_dry: bool = False) -> Callable[[int], None]:
    """A function that reads the next so many images of one shuffled order.

    is_dry: it only has to touch the same bytes of the store.
    """
    if kind in LOADERS:
        options = {} if is_dry else LOADERS[kind]()
        dataset = open_with_images(store) if options else workflow.open(store)
        batches = training.Loader(dataset, 8, threads=0, **options).forever()
        return lambda count: sum(next(batches) is None for _ in range(count // 8))
    dataset, get = workflow.open(store), attrgetter(*ATTRIBUTES[kind])
    random = np.random.default_rng(0)

    def read(count: int) -> None:
        for index in random.integers(len(dataset), size=count).tolist():
            get(dataset[index])

    return read


def touch(kind: str, store: Path, count: int) -> None:
    reader_of(kind, store, is_dry=True)(count)


def measure(kind: str, stores: list[Path], first: int) -> str:
    reader_of(kind, stores[0])(200)  # This loads the kernels.
    readers = [reader_of(kind, store) for store in stores]
    before = resident()
    early = [seconds_of(partial(readers[1], first)) / first]
    added = resident() - before
    early.insert(0, seconds_of(partial(readers[0], first)) / first)
    rounds = [[seconds_of(partial(read, READS)) / READS for read in readers] for _ in range(ROUNDS)]
    figures = [
        f"{small * 1e6:,.1f} µs, {large * 1e6:,.1f} µs, {large / small:.2f}x"
        for small, large in (np.min(rounds, axis=0), early)
    ]
    return f"{kind}: {figures[0]}. The first {first:,}: {figures[1]}. Adds {added:.0f} MB."


def send_batches(store: Path) -> str:
    """Pickle each batch, as a DataLoader's worker does, and use it as the main process would."""
    dataset, collate = workflow.open(store), training.TransformAndCollate(training.Mirror(), list)
    batches = np.random.default_rng(0).integers(len(dataset), size=(2000, 8)).tolist()
    before = most = started = 0.0
    for batch in batches:
        for sample in pickle.loads(pickle.dumps(collate([dataset[index] for index in batch]))):
            attrgetter("image_id", "boxes", "labels", "areas", "spans")(sample)
        before, started = before or resident(), started or time.process_time()
        most = max(most, resident())
    each = (time.process_time() - started) / len(batches) / 8
    return f"TransformAndCollate, pickled: {each * 1e6:,.0f} µs. Adds {most - before:.0f} MB."


def find_by_id(store: Path) -> str:
    dataset = workflow.open(store)
    before, image_id = resident(), dataset[-1].image_id
    seconds = seconds_of(partial(dataset.by_id, image_id))
    return f"The first by_id: {seconds:.2f} s. Adds {resident() - before:.0f} MB."


def stacked_objects(count: int) -> list[dict[str, Any]]:
    """Octagons about the image's centre, each over a third of it."""
    random = np.random.default_rng(0)
    angles = np.arange(8) * np.pi / 4 + random.random((count, 1))
    corners = np.stack([np.cos(angles), np.sin(angles)], 2) * random.uniform(60, 110, (count, 1, 1))
    corners += STACK_SIDE / 2 + random.uniform(-15, 15, (count, 1, 2))
    return [
        {"id": number, "image_id": 1, "category_id": 1, "segmentation": [outline]}
        for number, outline in enumerate(corners.round(2).reshape(count, -1).tolist(), 1)
    ]


def stack(scratch: Path, count: int) -> str:
    source, store = scratch / "stack.json", scratch / "stack.zarr"
    objects, size = stacked_objects(count), (STACK_SIDE, STACK_SIDE)
    image = {"id": 1, "file_name": "1.jpg", "height": STACK_SIDE, "width": STACK_SIDE}
    categories = [{"id": 1, "name": "object"}]
    source.write_text(
        json.dumps({"images": [image], "categories": categories, "annotations": objects})
    )
    config = {"objects.unusual": "allow"}
    works = {
        "the job": lambda: workflow.run(
            source, store, config=config, overwrite=True, progress=False
        ),
        "render_semantic": lambda: ops.render_semantic(objects, *size),
        "spans": lambda: workflow.open(store)[0].spans,
        "a crop's mask targets": lambda: (
            workflow.open(store)[0].crop(20, 20, 200, 200).rois.mask_targets
        ),
    }
    best = {name: min(seconds_of(work) for _ in range(3)) for name, work in works.items()}
    figures = ", ".join(f"{name} {seconds / count * 1e6:.1f}" for name, seconds in best.items())
    return f"{count:,} stacked objects, µs each: {figures}"


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("scratch", type=Path, help="needs 20 GB; stores that are there are reused")
    parser.add_argument("--only", default="", help="the lines whose name has this text")
    parser.add_argument("--stacks", type=int, nargs="*", default=[4000, 16_000, 64_000])
    arguments = parser.parse_args()
    scratch, only = arguments.scratch.absolute(), arguments.only
    scratch.mkdir(exist_ok=True)
    stores = make_stores(arguments.sample, scratch)
    print_machine()
    print("A read among 10,000 images, one among 1.2 million, and their ratio")
    for kind in (kind for kind in (*ATTRIBUTES, *LOADERS) if only in kind):
        first = FIRST_READS // (15 if "R-CNN" in kind else 1)
        # The disk's speed is not the subject, so the page cache gets those bytes first.
        for store in stores:
            in_new_process(touch, kind, store, first + READS * ROUNDS)
        print(in_new_process(measure, kind, stores, first), flush=True)
    for name, work in {"TransformAndCollate": send_batches, "by_id": find_by_id}.items():
        if only in name:
            print(in_new_process(work, stores[1]), flush=True)
    for count in arguments.stacks if only in "stacked objects" else []:
        print(in_new_process(stack, scratch, count), flush=True)


if __name__ == "__main__":
    main()
