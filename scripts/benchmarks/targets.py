"""Time the operators and the proposals job beside torchvision and MXNet. See docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from benchmarks.grow_sample import grow
from benchmarks.measuring import PEERS, best_times, print_comparison, print_machine, run_process
from torchvision.models.detection._utils import (
    BalancedPositiveNegativeSampler,
    BoxCoder,
    Matcher,
    SSDMatcher,
)
from torchvision.models.detection.roi_heads import project_masks_on_boxes
from torchvision.ops import box_iou, roi_align

import workflow
from workflow import ops

SCENES = 60
NEAR_OBJECTS = 0.2  # the share of proposals that lie about an object, as a trained RPN's do


def near(boxes: np.ndarray, count: int, random: np.random.Generator) -> tuple:
    owners = random.integers(len(boxes), size=count)
    sizes = np.tile(boxes[owners, 2:] - boxes[owners, :2], 2)
    return np.float32(boxes[owners] + sizes * random.uniform(-0.2, 0.2, (count, 4))), owners


def propose(sample: workflow.Sample, count: int, random: np.random.Generator) -> np.ndarray:
    corners = np.sort(random.random((count, 2, 2)), axis=1) * [sample.width, sample.height]
    proposals = np.float32(corners.reshape(-1, 4))
    if len(sample.boxes):
        close = int(count * NEAR_OBJECTS)
        proposals[:close] = near(sample.boxes, close, random)[0]
    return proposals


def make_scene(sample: workflow.Sample, random: np.random.Generator) -> dict[str, np.ndarray]:
    rois, matches = near(sample.boxes, 128, random)
    sampled, owners = near(sample.boxes, 512, random)
    proposals, priors = propose(sample, 2000, random), ops.ssd300_priors("coco")
    unit_boxes = sample.boxes_as(normalised=True)
    return {
        "boxes": sample.boxes,
        "masks": sample.masks.view(np.uint8),
        "planes": np.float32(sample.masks[:, None]),
        "rois": rois,
        "matches": matches,
        "indexed": np.float32(np.column_stack([matches, rois])),
        "anchors": ops.fpn_anchors((640, 640)),
        "proposals": proposals,
        "matched": ops.match(sample.boxes, proposals),
        "deltas": np.float32(random.normal(0, 0.3, (2000, 4))),
        "priors": priors,
        "unit_boxes": unit_boxes,
        "ious": ops.box_iou(priors, unit_boxes),
        "ones": np.ones((1, 512), np.float32),
        "owners": owners[None],
        "sampled": sampled[None],
        "refs": sample.boxes[None],
    }


def compare_operators(dataset: workflow.Dataset, folder: Path, mxnet_python: str | None) -> None:
    random = np.random.default_rng(0)
    samples = [sample for sample in dataset if len(sample.boxes)][:SCENES]
    scenes = [make_scene(sample, random) for sample in samples]
    arrays = [SimpleNamespace(**s, index=x.index) for s, x in zip(scenes, samples, strict=True)]
    tensors = [SimpleNamespace(**{k: torch.from_numpy(v) for k, v in s.items()}) for s in scenes]
    mxnet = {}
    if mxnet_python:
        path = folder / "scenes.npz"
        np.savez(
            path, **{f"{i}/{k}": v for i, scene in enumerate(scenes) for k, v in scene.items()}
        )
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MXNET_ENGINE_TYPE": "NaiveEngine"}
        command = [mxnet_python, PEERS / "mxnet_operators.py", path]
        mxnet = json.loads(subprocess.check_output(command, env=environment))

    def compare(work: str, ours, theirs, mxnet_name: str = "", items: int = 1) -> None:
        def on(inputs: list, function):
            return lambda: [function(scene) is None for scene in inputs]

        peers = {"torchvision": on(tensors, theirs)} if theirs else {}
        seconds = best_times({"ours": on(arrays, ours), **peers}, 5)
        if mxnet_name in mxnet:
            seconds["MXNet"] = mxnet[mxnet_name]
        print_comparison(work, seconds, len(scenes) * items, "a RoI" if items > 1 else "an image")

    for name, ratio, peer, mxnet_name in [
        ("ratio 2", 2, lambda s: roi_align(s.planes, s.indexed, 28, sampling_ratio=2), "targets"),
        ("adaptive", -1, lambda s: project_masks_on_boxes(s.masks, s.rois, s.matches, 28), ""),
    ]:
        compare(
            f"ops.mask_targets, {name}",
            lambda s, ratio=ratio: ops.mask_targets(s.rois, s.masks, s.matches, sample_ratio=ratio),
            peer, mxnet_name, 128,
        )  # fmt: skip
        compare(
            f"ds[i].mask_targets, {name}",
            lambda s, r=ratio: dataset[s.index].mask_targets(s.rois, s.matches, sample_ratio=r),
            peer, mxnet_name, 128,
        )  # fmt: skip
    rpn, heads, coder = Matcher(0.7, 0.3, True), Matcher(0.5, 0.5), BoxCoder((10, 10, 5, 5))
    compare(
        "Match 102,300 anchors, with low-quality matches",
        lambda s: ops.match(s.boxes, s.anchors, 0.3, 0.7, True),
        lambda s: rpn(box_iou(s.boxes, s.anchors)),
        "anchors",
    )
    compare(
        "Match 2,000 proposals",
        lambda s: ops.match(s.boxes, s.proposals),
        lambda s: heads(box_iou(s.boxes, s.proposals)),
        "proposals",
    )
    compare(
        "Encode 512 boxes",
        lambda s: ops.box_encode(s.ones, s.owners, s.sampled, s.refs),
        lambda s: coder.encode_single(s.boxes[s.owners[0]], s.sampled[0]),
        "encode",
    )
    compare(
        "Decode 2,000 boxes",
        lambda s: ops.box_decode(s.deltas, s.proposals, clip=4.1, format="corner"),
        lambda s: coder.decode_single(s.deltas, s.proposals),
        "decode",
    )
    compare(
        "IoUs of 2,000 proposals",
        lambda s: ops.box_iou(s.proposals, s.boxes),
        lambda s: box_iou(s.boxes, s.proposals),
        "ious",
    )
    compare(
        "Sample 512 of 2,000",
        lambda s: ops.balanced_sample(s.matched, seed=0),
        lambda s: BalancedPositiveNegativeSampler(512, 0.25)([s.matched + 1]),
    )
    compare(
        "SSD's matching of 8,732 priors",
        lambda s: ops.ssd_match(s.unit_boxes, s.priors, method="torchvision"),
        lambda s: SSDMatcher(0.5)(box_iou(s.unit_boxes, s.priors)),
    )
    compare(
        "Bipartite matching of 8,732 rows",
        lambda s: ops.bipartite_matching(s.ious, threshold=1e-12),
        None,
        "bipartite",
    )


def write_job_input(sample: Path, dataset: workflow.Dataset, folder: Path, images: int) -> tuple:
    """The paths of the grown annotations, and of 1,000 proposals for each of their images."""
    annotations, proposals = folder / "grown.json", folder / "proposals.npz"
    grow(sample, annotations, images)
    random, samples = np.random.default_rng(0), list(dataset)
    boxes = [propose(samples[index % len(samples)], 1000, random) for index in range(images)]
    np.savez(proposals, ids=np.arange(1, images + 1), boxes=boxes)
    return annotations, proposals


def compare_jobs(sample: Path, dataset: workflow.Dataset, folder: Path, images: int) -> None:
    annotations, proposals = write_job_input(sample, dataset, folder, images)
    workflow.run(sample, folder / "warm-up.zarr", config={"targets.rois": "jitter"}, progress=False)
    command = [sys.executable, "-m", "workflow", "run", annotations, "-o", folder / "rois.zarr"]
    ours, peak, _ = run_process([*command, "--set", f"targets.proposals={proposals}"])
    script = PEERS / "torchvision_script.py"
    theirs, *_ = run_process([sys.executable, script, annotations, proposals, folder / "peer"])
    seconds = {"ours": ours, "pycocotools and torchvision": theirs}
    print_comparison("The job, 1,000 proposals and 512 sampled", seconds, images, "an image")
    print(f"    {ours:.1f} s and {theirs:.0f} s; peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("--images", type=int, default=30_000, help="of the job; 0 skips it")
    parser.add_argument("--mxnet-python", help="the Python of an environment that has MXNet")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workflow.run(arguments.sample, scratch / "sample.zarr", progress=False)
        opened = workflow.open(scratch / "sample.zarr")
        compare_operators(opened, scratch, arguments.mxnet_python)
        if arguments.images:
            compare_jobs(arguments.sample, opened, scratch, arguments.images)
