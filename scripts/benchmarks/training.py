"""Time the loader beside DALI and torchvision, on one core. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice, repeat
from pathlib import Path

import cv2
import msgspec
import numpy as np
import torch
from benchmarks.grow_sample import grow
from benchmarks.measuring import PEERS, best_times, print_comparison, print_machine
from benchmarks.peers import torchvision_samples as torchvision

import workflow
from workflow import training

BATCH = 32
LATENCY = 0.03
CORES = sorted(os.sched_getaffinity(0))


def write_input(sample: Path, originals: Path, folder: Path, images: int, scale: float) -> None:
    """`images` files with objects, at `scale` times the sample's size, and their store."""
    document = json.loads(sample.read_bytes())
    objects = [entry for entry in document["annotations"] if not entry["iscrowd"]]
    annotated = {entry["image_id"] for entry in objects}
    kept, files = [image for image in document["images"] if image["id"] in annotated], []
    for entry in objects:
        entry["bbox"] = [value * scale for value in entry["bbox"]]
        entry["segmentation"] = [
            np.multiply(ring, scale).tolist() for ring in entry["segmentation"]
        ]
    for image in kept:
        image |= {side: round(image[side] * scale) for side in ("height", "width")}
        encoded = (originals / image["file_name"]).read_bytes()
        if scale != 1:
            pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
            encoded = cv2.imencode(".jpg", cv2.resize(pixels, (image["width"], image["height"])))[1]
        files.append(folder / image["file_name"])
        files[-1].write_bytes(encoded)
    (folder / "few.json").write_text(
        json.dumps(document | {"images": kept, "annotations": objects})
    )
    grow(folder / "few.json", folder / "instances.json", images)
    (folder / "images").mkdir()
    for index in range(images):
        os.link(files[index % len(files)], folder / "images" / f"{index + 1:012}.jpg")
    workflow.run(
        folder / "instances.json", folder / "store.zarr", images=folder / "images", progress=False
    )


def peer_inputs(folder: Path) -> tuple[Path, Path]:
    return folder / "instances.json", folder / "images"


def take(items: Iterable, number: int) -> Callable[[], object]:
    iterator = iter(items)
    return lambda: sum(1 for _ in islice(iterator, number))


@contextmanager
def helper(*command: object) -> Iterator[subprocess.Popen]:
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def ssd_loader(
    dataset: workflow.Dataset, kind: str = "preset", threads: int = 0
) -> workflow.Loader:
    distort, expand, crop, resize, *last = training.load_recipe("ssd300-coco").train.steps
    geometric = {
        "preset": [expand, crop, resize],
        "preset, whole": [expand, crop, msgspec.structs.replace(resize, reduced_decoding=False)],
        "plain": [crop, training.Resize(300, 300)],
        "plain, reduced": [crop, training.Resize(300, 300, reduced_decoding=True)],
    }
    steps = [distort, *geometric[kind], *last]
    transform, collate = training.Compose(steps), training.SsdCollation()
    return workflow.Loader(dataset, BATCH, transform=transform, collate=collate, threads=threads)


def compare_ssd(folder: Path, dali: subprocess.Popen | None, batches: int, rounds: int) -> None:
    dataset, inputs = workflow.open(folder / "store.zarr"), peer_inputs(folder)
    titles = {"preset": "SSD300's preset", "plain": "SSD300 without expansion, linear resizing"}
    variants = {
        "preset": ("ours without reduced_decoding", "preset, whole"),
        "plain": ("ours with reduced_decoding", "plain, reduced"),
    }
    for kind, title in titles.items():
        ours = [("ours", kind), variants[kind]]
        contenders = {
            name: take(ssd_loader(dataset, each).forever(), batches) for name, each in ours
        }
        if dali:

            def ask_dali(kind: str = kind) -> float:
                print(kind, batches, file=dali.stdin, flush=True)
                return float(dali.stdout.readline())

            contenders["DALI"] = ask_dali
        steps = torchvision.ssd_steps(kind == "preset")
        samples = torchvision.samples(*inputs, steps, "boxes", "labels")
        stacked = (torch.stack([image for image, _ in islice(s, BATCH)]) for s in repeat(samples))
        contenders["torchvision v2"] = take(stacked, batches)
        print_comparison(title, best_times(contenders, rounds), batches * BATCH, "a sample")


def compare_mask_rcnn(folder: Path, batches: int, rounds: int) -> None:
    dataset, inputs = workflow.open(folder / "store.zarr"), peer_inputs(folder)
    transforms = {
        "stored size": training.Mirror(),
        "shortest side": "mask-rcnn",
        "large-scale jitter": "mask-rcnn-lsj",
    }
    number, collate = batches * BATCH, training.DetectionCollation()
    for kind, transform in transforms.items():
        ours = workflow.Loader(
            dataset, 2, transform=transform, collate=collate, threads=0
        ).forever()
        steps = torchvision.mask_rcnn_steps(kind)
        theirs = torchvision.samples(*inputs, steps, "boxes", "labels", "masks")
        contenders = {"ours": take(ours, number // 2), "torchvision v2": take(theirs, number)}
        print_comparison(f"Mask R-CNN, {kind}", best_times(contenders, rounds), number, "a sample")


def whole_epochs(make_loader: Callable[[], workflow.Loader]) -> Callable[[], object]:
    """From opening the store on, so that no work is done ahead of the clock."""
    epochs = count()
    return lambda: sum(1 for _ in make_loader().epoch(next(epochs)))


def compare_threads(folder: Path, images: int, rounds: int) -> None:
    def with_threads(threads: int) -> Callable[[], object]:
        return whole_epochs(
            lambda: ssd_loader(workflow.open(folder / "store.zarr"), threads=threads)
        )

    os.sched_setaffinity(0, CORES[:2])
    seconds = best_times({"two": with_threads(2), "one thread": with_threads(1)}, rounds)
    os.sched_setaffinity(0, CORES[:1])
    print_comparison("SSD300's preset on two threads", seconds, images, "a sample")


def compare_latency(folder: Path, images: int, rounds: int) -> None:
    def at(root: object) -> Callable[[], object]:
        locations = f"{root}/store.zarr", f"{root}/images"
        return whole_epochs(lambda: ssd_loader(workflow.open(*locations), threads=1))

    with helper(
        sys.executable, Path(__file__).with_name("delayed_server.py"), folder, LATENCY
    ) as server:
        os.sched_setaffinity(server.pid, CORES[-1:])
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        seconds = best_times({"remote": at(url), "local": at(folder)}, rounds)
    print_comparison(f"SSD300's preset behind {LATENCY * 1e3:.0f} ms", seconds, images, "a sample")


if __name__ == "__main__":
    parts = ["ssd", "mask-rcnn", "threads", "latency"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("image_folder", type=Path, help="its images' folder")
    parser.add_argument("--dali-python", help="the Python of an environment that has DALI")
    parser.add_argument("--images", type=int, default=2048, help="in an epoch")
    parser.add_argument("--batches", type=int, default=17, help="of 32, in a round against a peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the images' sides")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_input(given.sample, given.image_folder, scratch, given.images, given.scale)
        os.sched_setaffinity(0, CORES[:1])
        if "ssd" in given.only and given.dali_python:
            with helper(given.dali_python, PEERS / "dali_ssd.py", *peer_inputs(scratch)) as process:
                compare_ssd(scratch, process, given.batches, given.rounds)
        elif "ssd" in given.only:
            compare_ssd(scratch, None, given.batches, given.rounds)
        if "mask-rcnn" in given.only:
            compare_mask_rcnn(scratch, given.batches, given.rounds)
        if "threads" in given.only:
            compare_threads(scratch, given.images, given.rounds)
        if "latency" in given.only:
            compare_latency(scratch, given.images, given.rounds)
