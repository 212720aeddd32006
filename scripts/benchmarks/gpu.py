"""Run the tests that need a GPU, then time it beside the CPU and torchvision. See docs/gpu.md."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from benchmarks.gpu_calls import operator_calls, print_call_times
from benchmarks.grow_sample import TRAIN2017_IMAGES
from benchmarks.inputs import _cell
from benchmarks.measuring import best_times, print_comparison, print_machine, run_process
from benchmarks.targets import near, write_job_input
from torchvision.ops import roi_align

import workflow
from workflow import gpu, ops, training
from workflow.ops.annotation_spans import spans_of
from workflow.ops.arrays import Call

# Images, RoIs in each, and the speed-up that is aimed at.
BATCHES = [(2, 128, "2x"), (16, 128, ""), (16, 512, ""), (64, 512, "5x")]
OBJECTS, SIDE = 8, 640
CALLS = 50


def compare(work: str, target: str, contenders: dict, calls: int, unit: str) -> None:
    def repeated(call):
        return lambda: ([call() is None for _ in range(calls)], torch.cuda.synchronize())

    seconds = best_times({name: repeated(call) for name, call in contenders.items()})
    print_comparison(f"{work} (target {target})" if target else work, seconds, calls, unit)


def compare_mask_targets(samples: list, rois: int, target: str) -> None:
    """Each image's first objects, padded to one size, and RoIs about them."""
    random, samples = np.random.default_rng(0), [s.select(range(OBJECTS)) for s in samples]
    bitmaps = np.stack([s.spans.to_bitmaps(SIDE, SIDE) for s in samples]).view(np.uint8)
    drawn = zip(*(near(s.boxes, rois, random) for s in samples), strict=True)
    boxes, matches, masks = (torch.from_numpy(np.array(a)).to("cuda") for a in (*drawn, bitmaps))
    runs = ops.MaskRuns.of(samples, (SIDE, SIDE)).to("cuda")
    first_planes = (OBJECTS * torch.arange(len(masks))[:, None]).to("cuda")

    def prepare() -> tuple:
        indexed = torch.cat([(matches + first_planes)[..., None], boxes], dim=-1).view(-1, 5)
        return masks.view(-1, 1, SIDE, SIDE).float(), indexed

    prepared = prepare()
    contenders = {
        "ours": lambda: ops.mask_targets(boxes, runs, matches),
        "ours, from bitmaps": lambda: ops.mask_targets(boxes, masks, matches),
        "torchvision, from those bitmaps": lambda: roi_align(*prepare(), 28, sampling_ratio=2),
        "its roi_align alone": lambda: roi_align(*prepared, 28, sampling_ratio=2),
    }
    results = [call().view(-1, 28, 28) for call in contenders.values()]
    assert all(torch.allclose(results[0], other, atol=1e-3) for other in results)
    work = f"Mask targets from runs, {len(masks)} images of {rois} RoIs"
    compare(work, target, contenders, CALLS, "a call")


def compare_painting(work: str, target: str, masks: list, sizes: list) -> None:
    """From a batch's runs on the host to its uint8 bitmaps on the device."""
    on_gpu, on_cpu = training.Collation(device="cuda"), training.Collation(device="cpu")

    def painted() -> list[torch.Tensor]:
        return on_cpu._batch_masks(masks, sizes, np.uint8)

    contenders = {
        "ours": lambda: on_gpu._batch_masks(masks, sizes, np.uint8),
        "painting on the CPU and uploading": lambda: [each.to("cuda") for each in painted()],
        "the same through pinned memory": lambda: [
            each.pin_memory().to("cuda", non_blocking=True) for each in painted()
        ],
    }
    ours, theirs, _ = (call() for call in contenders.values())
    assert all(map(torch.equal, ours, theirs))
    compare(f"A batch's masks on the device, {work}", target, contenders, 3, "a batch")


def compare_batches(dataset: workflow.Dataset) -> None:
    crowded = [sample for sample in dataset if len(sample.boxes) >= OBJECTS]
    for images, rois, target in BATCHES:
        samples = [training.transformable(s) for s in islice(cycle(crowded), images)]
        compare_mask_targets(samples, rois, target)
    samples = [training.ShortestSide(800, 1333)(sample) for sample in dataset[:8]]
    sizes = [(sample.height, sample.width) for sample in samples]
    compare_painting("8 of COCO's", "3x", [sample.spans for sample in samples], sizes)
    random = np.random.default_rng(0)
    cells = [{"segmentation": [_cell(random, 1024, 12)[0].ravel().tolist()]} for _ in range(300)]
    spans = spans_of(Call("cells"), cells, 1024, 1024)
    compare_painting("2 of 300 cells", "20x", [spans] * 2, [(1024, 1024)] * 2)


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
        folder = Path(temporary)
        workflow.run(options.sample, folder / "sample.zarr", progress=False)
        dataset = workflow.open(folder / "sample.zarr")
        print_call_times(operator_calls("cuda"), torch.cuda.synchronize)
        compare_batches(dataset)
        if options.images:
            grown, proposals = write_job_input(options.sample, dataset, folder, options.images)
            for work, arguments in [
                (
                    "The proposals job (target 2x)",
                    [grown, "--set", f"targets.proposals={proposals}"],
                ),
                ("The default job", [grown]),
            ]:
                compare_jobs(work, arguments, folder / "out.zarr", options.images, options.rounds)
            two = [grown, "--set", f"targets.proposals={proposals}", "--workers", 2]
            compare_jobs(
                "The proposals job, --workers 2", two, folder / "out.zarr", options.images, 1
            )
