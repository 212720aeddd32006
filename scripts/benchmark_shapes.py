"""Time each feature, through each interface, on inputs that nothing was tuned to."""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import tensorstore
import zarr
from library_script import as_rle
from measuring import best_times, print_comparison, print_machine, run_process
from rlemasklib import RLEMask
from shapes import SHAPES

import workflow
from workflow import ops
from workflow.tools.export import export

SCRIPTS = Path(__file__).parent
PIXELS_A_ROUND = 60_000_000
FAST_PNG = [cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
MOST_IMAGES = 2000
Row = tuple[str, dict[str, Callable[[], object]]]


class Shape:
    """chosen: random images, enough for a round; an outsized one is not among them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.source = folder, folder / "instances.json"
        self.store = folder / "store.zarr"

    def compare_jobs(self) -> None:
        outputs = [self.folder / name for name in ("store.zarr", "python.zarr", "theirs")]
        for output in outputs:
            shutil.rmtree(output, ignore_errors=True)
        ours = run_process([sys.executable, "-m", "workflow", "run", self.source, "-o", outputs[0]])
        summary = workflow.run(self.source, outputs[1], progress=False)
        theirs = run_process(
            [sys.executable, SCRIPTS / "library_script.py", self.source, outputs[2]]
        )
        seconds = {"ours": summary.seconds, "libraries": float(theirs[2])}
        print_comparison("workflow.run", seconds, summary.images, "an image")
        seconds = {"ours": ours[0], "libraries": theirs[0]}
        print_comparison("mask-workflow run, with start-up", seconds, summary.images, "an image")
        print(
            f"    {ours[0]:.2f} s; peak memory {ours[1] / 1e9:.2f} GB, theirs {theirs[1] / 1e9:.2f}"
        )
        for output in outputs[1:]:
            shutil.rmtree(output)

    def compare_exports(self) -> None:
        outputs = self.folder / "our-pngs", self.folder / "their-pngs"
        ours = export(self.store, outputs[0], "png", progress=False)
        theirs = run_process([sys.executable, SCRIPTS / "usual_pngs.py", self.source, outputs[1]])
        seconds = {"ours": ours.seconds, "the usual script": float(theirs[2].split()[-1])}
        print_comparison("workflow.export", seconds, ours.images, "an image")
        for output in outputs:
            shutil.rmtree(output)

    def compare_rows(self, only: list[str]) -> None:
        self.dataset = workflow.open(self.store)
        order = np.random.default_rng(0).permutation(len(self.dataset))[:MOST_IMAGES].tolist()
        areas = np.array([self.dataset[i].height * self.dataset[i].width for i in order])
        usual = [i for i, area in zip(order, areas, strict=True) if area < PIXELS_A_ROUND]
        self.chosen = usual[: int(PIXELS_A_ROUND // np.median(areas))]
        self.samples = [self.dataset[index] for index in self.chosen]
        rows = {"reads": self.reads, "ops": self.operators, "targets": self.targets}
        for part in only:
            for title, contenders in rows.get(part, list)():
                print_comparison(title, best_times(contenders, 3), len(self.chosen), "an image")

    def each(self, work: Callable, *columns: list) -> Callable[[], object]:
        return lambda: [work(*row) is None for row in zip(*columns, strict=True)]

    def reads(self) -> Iterator[Row]:
        dataset, chosen, each = self.dataset, self.chosen, self.each
        (self.folder / "pngs").mkdir(exist_ok=True)
        pngs = [f"{self.folder}/pngs/{index}.png" for index in chosen]
        for file, sample in zip(pngs, self.samples, strict=True):
            cv2.imwrite(file, sample.semantic, FAST_PNG)
        sizes = [(sample.height, sample.width) for sample in self.samples]
        stock = zarr.open_array(self.store / "masks/semantic", mode="r")
        spec = {"driver": "zarr3", "kvstore": f"file://{self.store}/masks/semantic"}
        fast = tensorstore.open(spec, context=tensorstore.Context({"cache_pool": {}})).result()
        png = each(lambda file: cv2.imread(file, cv2.IMREAD_UNCHANGED), pngs)
        yield "ds[i].semantic", {"ours": each(lambda i: dataset[i].semantic, chosen), "PNG": png}
        through = {
            "zarr-python": lambda i, size: stock[i, : size[0], : size[1]],
            "tensorstore": lambda i, size: fast[i, : size[0], : size[1]].read().result(),
        }
        for name, read in through.items():
            yield f"Plain Zarr, {name}", {"ours": each(read, chosen, sizes), "PNG": png}
        rles = [sample.rles for sample in self.samples]
        yield (
            "ds[i].masks",
            {
                "ours": each(lambda i: dataset[i].masks, chosen),
                "rlemasklib": each(
                    object_masks, [[{"segmentation": r} for r in own] for own in rles], sizes
                ),
            },
        )

    def operators(self) -> Iterator[Row]:
        by_image = defaultdict(list)
        wanted = {sample.image_id for sample in self.samples}
        for entry in json.loads(self.source.read_bytes())["annotations"]:
            if entry["image_id"] in wanted:
                by_image[entry["image_id"]].append(entry)
        if "segments_info" in entry:
            return
        lists = [by_image[sample.image_id] for sample in self.samples]
        sizes = [(sample.height, sample.width) for sample in self.samples]
        dtype = self.samples[0].semantic.dtype

        def merged(entries: list[dict], size: tuple[int, int]) -> np.ndarray:
            return ops.render_semantic(entries, *size, overlap="last")[..., 0]

        def theirs(entries: list[dict], size: tuple[int, int]) -> np.ndarray:
            mask = np.zeros(size, dtype, order="F")
            for entry in entries:
                for part in parts_of(entry["segmentation"], size):
                    part.decode_into(mask, entry["category_id"])
            return mask

        assert np.array_equal(merged(lists[0], sizes[0]), theirs(lists[0], sizes[0]))
        yield (
            "ops.render_semantic",
            {
                "ours": self.each(merged, lists, sizes),
                "rlemasklib": self.each(theirs, lists, sizes),
            },
        )
        yield (
            "ops.render_objects",
            {
                "ours": self.each(lambda own, size: ops.render_objects(own, *size), lists, sizes),
                "rlemasklib": self.each(object_masks, lists, sizes),
            },
        )

    def targets(self) -> Iterator[Row]:
        """128 RoIs an image. torchvision is given its float masks ready made, one image's only."""
        import torch
        from torchvision.ops import roi_align

        torch.set_num_threads(1)
        random = np.random.default_rng(0)
        sample = max(self.samples[:10], key=lambda each: len(each.labels))
        matches = random.integers(min(len(sample.labels), 32), size=128)
        sides = np.tile(sample.boxes[:, 2:] - sample.boxes[:, :2], 2)[matches]
        rois = (sample.boxes[matches] + sides * random.uniform(-0.2, 0.2, (128, 4))).astype("f")
        masks, times = sample.masks[:32], range(min(len(self.chosen), 20))
        floats = torch.from_numpy(masks).float()[:, None]
        indexed = torch.from_numpy(np.column_stack([matches, rois]).astype("f"))
        self.chosen = times
        peer = self.each(lambda _: roi_align(floats, indexed, 28, 1, 2), times)
        ours = {
            "ds[i].mask_targets": lambda _: self.dataset[sample.index].mask_targets(rois, matches),
            "ops.mask_targets": lambda _: ops.mask_targets(rois, masks, matches),
        }
        for title, work in ours.items():
            yield title, {"ours": self.each(work, times), "torchvision": peer}


def parts_of(segmentation: list | dict, size: tuple[int, int]) -> list[RLEMask]:
    if isinstance(segmentation, dict):
        return [as_rle(segmentation)]
    return [RLEMask.from_polygon(np.array(ring), size) for ring in segmentation]


def object_masks(entries: list[dict], size: tuple[int, int]) -> np.ndarray:
    """Each mask is column-major, which is rlemasklib's quicker way."""
    masks = np.zeros((len(entries), *size[::-1]), np.uint8)
    for mask, entry in zip(masks, entries, strict=True):
        for part in parts_of(entry["segmentation"], size):
            part.decode_into(mask.T, 1)
    return masks


if __name__ == "__main__":
    parts = ["job", "export", "reads", "ops", "targets"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs for next time")
    given = parser.parse_args()
    cv2.setNumThreads(0)
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        workflow.run(given.sample, f"{scratch}/warm-up.zarr", progress=False)
        for name in given.shapes:
            shape = Shape(Path(given.keep or scratch).absolute() / name)
            print(f"\n{name}: {SHAPES[name].__doc__}")
            if not shape.source.exists():
                shape.folder.mkdir(parents=True)
                SHAPES[name](given.sample, shape.folder)
            if "job" in given.only:
                shape.compare_jobs()
            elif not shape.store.exists():
                workflow.run(shape.source, shape.store, progress=False)
            if "export" in given.only and name != "panoptic":
                shape.compare_exports()
            shape.compare_rows(given.only)
