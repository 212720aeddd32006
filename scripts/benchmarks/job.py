"""Time the main job and mask rendering beside their peers. See docs/benchmarks.md."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import rlemasklib
from benchmarks.grow_sample import TRAIN2017_IMAGES, grow
from benchmarks.measuring import (
    PEERS,
    best_times,
    folder_size,
    print_comparison,
    print_machine,
    run_process,
)
from pycocotools import mask as coco_mask

from workflow.kernels.masks.merge import KEEP_OVERLAPS, merged_pixels
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of
from workflow.ops.painting import make_palette

RENDERED_IMAGES = 2000


def compare_jobs(sample: Path, folder: Path, images: int) -> None:
    annotations, store, pngs = folder / "grown.json", folder / "store.zarr", folder / "pngs"
    grow(sample, annotations, images)
    command = [sys.executable, "-m", "workflow", "run"]
    run_process([*command, sample, "-o", folder / "warm-up.zarr"])
    ours = []
    for _ in range(3):
        shutil.rmtree(store, ignore_errors=True)
        ours.append(run_process([*command, annotations, "-o", store])[:2])
    seconds = statistics.median(seconds for seconds, _ in ours)
    libraries, *_ = run_process(
        [sys.executable, PEERS / "library_script.py", annotations, folder / "theirs"]
    )
    usual, *_ = run_process([sys.executable, PEERS / "usual_script.py", annotations, pngs])
    peers = {"the library script": libraries, "the usual script": usual}
    print_comparison("Whole job", {"ours": seconds, **peers}, images, "an image")
    runs = ", ".join(f"{seconds:.1f}" for seconds, _ in ours)
    print(f"    runs of {runs} s; {libraries:.0f} s; {usual:.0f} s")
    print(f"    peak memory {max(peak for _, peak in ours) / 1e9:.2f} GB")
    sizes = [folder_size(output) / images / 1000 for output in (store, pngs)]
    print(f"    store {sizes[0]:.1f} kB an image; PNGs and targets {sizes[1]:.1f} kB")


def compare_rendering(sample: Path, folder: Path, dali_python: str | None) -> None:
    """Polygons to a full mask in which the highest label wins, as DALI has it."""
    path = folder / "polygons.json"
    grow(sample, path, RENDERED_IMAGES)
    document = json.loads(path.read_bytes())
    document["annotations"] = sorted(
        (entry for entry in document["annotations"] if not entry["iscrowd"]),
        key=lambda entry: (entry["image_id"], entry["category_id"]),
    )
    path.write_text(json.dumps(document))
    scenes = [(image["height"], image["width"], []) for image in document["images"]]
    for entry in document["annotations"]:
        rings = [np.array(ring) for ring in entry["segmentation"]]
        scenes[entry["image_id"] - 1][2].append((entry["category_id"], rings))

    renderers = {
        "ours": our_renderer(scenes),
        "rlemasklib": lambda: (with_rlemasklib(*scene) for scene in scenes),
        "pycocotools": lambda: (with_pycocotools(*scene) for scene in scenes),
    }
    for masks in zip(*(render() for render in renderers.values()), strict=True):
        assert all(np.array_equal(masks[0], mask) for mask in masks[1:])
    seconds = best_times(
        {name: lambda r=render: [mask.shape for mask in r()] for name, render in renderers.items()}
    )
    if dali_python:
        command = [dali_python, PEERS / "dali_masks.py", path]
        seconds["DALI"] = float(subprocess.check_output(command).split()[-1])
    print_comparison("A merged mask from parsed polygons", seconds, len(scenes), "an image")


def our_renderer(scenes: list):
    def parse(objects: list) -> tuple[Polygons, np.ndarray]:
        rings = [ring for _, polygon in objects for ring in polygon]
        polygons = Polygons(
            np.concatenate([np.zeros(0), *rings]).reshape(-1, 2),
            offsets_of([len(ring) // 2 for ring in rings]),
            offsets_of([len(polygon) for _, polygon in objects]),
        )
        return polygons, make_palette([label for label, _ in objects], "uint8")

    parsed = [(scene[:2], *parse(scene[2])) for scene in scenes]

    def render():
        for size, polygons, palette in parsed:
            spans = polygons.on_one_image(*size)
            yield merged_pixels(spans, np.arange(len(spans)), size, KEEP_OVERLAPS, palette)[..., 0]

    return render


def with_rlemasklib(height: int, width: int, objects: list) -> np.ndarray:
    mask = np.zeros((height, width), np.uint8, order="F")
    for label, rings in objects:
        for ring in rings:
            rlemasklib.RLEMask.from_polygon(ring, (height, width)).decode_into(mask, label)
    return mask


def with_pycocotools(height: int, width: int, objects: list) -> np.ndarray:
    by_label = {}
    for label, rings in objects:
        by_label.setdefault(label, []).extend(rings)
    mask = np.zeros((height, width), np.uint8, order="F")
    for label, rings in by_label.items():
        painted = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, height, width)))
        np.maximum(mask, painted * np.uint8(label), out=mask)
    return mask


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file, to be grown")
    parser.add_argument("--images", type=int, default=TRAIN2017_IMAGES, help="0 skips the job")
    parser.add_argument("--dali-python", help="the Python of an environment that has DALI")
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        compare_rendering(arguments.sample, Path(scratch), arguments.dali_python)
        if arguments.images:
            compare_jobs(arguments.sample, Path(scratch), arguments.images)
