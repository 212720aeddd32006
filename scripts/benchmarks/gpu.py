"""Run the tests that need a GPU, then time it beside the CPU and torchvision. See docs/gpu.md."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from benchmarks.grow_sample import TRAIN2017_IMAGES
from benchmarks.measuring import best_times, print_comparison, print_machine, run_process
from benchmarks.targets import near, write_job_input
from torchvision.ops import roi_align

import workflow
from workflow import gpu, ops

BATCHES = [(2, 128), (16, 128), (16, 512), (64, 512)]  # images, and RoIs in each
OBJECTS, SIDE = 8, 640
CALLS = 50


def make_batch(samples: list, rois: int, random: np.random.Generator) -> list[torch.Tensor]:
    """Each image's first objects, padded to one size, and RoIs about them."""
    masks = np.zeros((len(samples), OBJECTS, SIDE, SIDE), np.uint8)
    for padded, sample in zip(masks, samples, strict=True):
        padded[:, : sample.height, : sample.width] = sample.masks[:OBJECTS]
    boxes, matches = zip(*(near(s.boxes[:OBJECTS], rois, random) for s in samples), strict=True)
    return [torch.tensor(np.array(each), device="cuda") for each in (boxes, masks, matches)]


def compare_mask_targets(boxes: torch.Tensor, masks: torch.Tensor, matches: torch.Tensor) -> None:
    first_planes = OBJECTS * torch.arange(len(masks), device="cuda")[:, None]

    def prepare() -> tuple:
        indexed = torch.cat([(matches + first_planes)[..., None], boxes], dim=-1).view(-1, 5)
        return masks.view(-1, 1, SIDE, SIDE).float(), indexed

    def repeated(work):
        return lambda: ([work() is None for _ in range(CALLS)], torch.cuda.synchronize())

    prepared = prepare()
    contenders = {
        "ours": lambda: ops.mask_targets(boxes, masks, matches),
        "torchvision, from the same tensors": lambda: roi_align(*prepare(), 28, sampling_ratio=2),
        "its roi_align alone": lambda: roi_align(*prepared, 28, sampling_ratio=2),
    }
    ours, theirs, _ = (work() for work in contenders.values())
    assert torch.allclose(ours.view(theirs.shape), theirs, atol=1e-3)
    seconds = best_times({name: repeated(work) for name, work in contenders.items()})
    work = f"ops.mask_targets, {len(masks)} images of {matches.shape[1]} RoIs"
    print_comparison(work, seconds, CALLS, "a call")


def compare_jobs(work: str, arguments: list, store: Path, images: int, rounds: int) -> None:
    runs = {"cuda": [], "cpu": []}
    for device in list(runs) * rounds:
        command = ["-m", "workflow", "run", *arguments, "-o", store, "--device", device]
        seconds, _, output = run_process([sys.executable, *command])
        rate = re.findall(r"([\d,]+)/s", output)[-1]
        runs[device].append((seconds, images / int(rate.replace(",", ""))))
        shutil.rmtree(store)
    for part, name in enumerate(["process start to exit", "its rendering stage"]):
        cuda, cpu = (min(run[part] for run in each) for each in runs.values())
        print_comparison(f"{work}, {name}", {"GPU": cuda, "--device cpu": cpu}, images, "an image")
        print(f"    {cuda:.1f} s and {cpu:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("--images", type=int, default=TRAIN2017_IMAGES, help="0 skips the jobs")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each job; the best counts")
    options = parser.parse_args()
    name = gpu.open_gpu().name  # Without one, the tests would skip and seem to pass.
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=root, check=True)
    print_machine()
    print(f"{name}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temporary:
        folder, random = Path(temporary), np.random.default_rng(0)
        workflow.run(options.sample, folder / "sample.zarr", progress=False)
        dataset = workflow.open(folder / "sample.zarr")
        crowded = [sample for sample in dataset if len(sample.boxes) >= OBJECTS]
        for images, rois in BATCHES:
            compare_mask_targets(*make_batch(crowded[:images], rois, random))
        if options.images:
            grown, proposals = write_job_input(options.sample, dataset, folder, options.images)
            for work, arguments in [
                ("The proposals job", [grown, "--set", f"targets.proposals={proposals}"]),
                ("The default job", [grown]),
            ]:
                compare_jobs(work, arguments, folder / "out.zarr", options.images, options.rounds)
            two = [grown, "--set", f"targets.proposals={proposals}", "--workers", 2]
            compare_jobs(
                "The proposals job, --workers 2", two, folder / "out.zarr", options.images, 1
            )
