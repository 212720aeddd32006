"""The rows of shapes.py that are timed image by image, on one core."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import tensorstore
import torch
import zarr
from benchmarks.peers import torchvision_samples
from benchmarks.peers.library_script import as_rle
from rlemasklib import RLEMask
from torchvision.ops import roi_align

import workflow
from workflow import ops, training

FAST_PNG = [cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
PIXELS_A_ROUND = 60_000_000
MASK_PIXELS_A_ROUND = 1_000_000_000
MOST_IMAGES = 2000
Row = tuple[str, int, dict[str, Callable[[], object]]]  # a title, its images, and ours first


def each(work: Callable, *columns: list) -> Callable[[], object]:
    return lambda: [work(*row) is None for row in zip(*columns, strict=True)]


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


def blank_masks(entries: list[dict], size: tuple[int, int]) -> None:
    """A huge page is cleared only once it is touched."""
    np.zeros(len(entries) * size[0] * size[1], np.uint8)[:: 2**21] = 1


class Rows:
    """On random images, enough for a round. An outsized one is not among them."""

    def __init__(self, source: Path, store: Path, scratch: Path) -> None:
        self.source, self.store, self.scratch = source, store, scratch
        self.dataset = workflow.open(store)
        order = np.random.default_rng(0).permutation(len(self.dataset))[:MOST_IMAGES].tolist()
        usual = [s for s in self.dataset.read(order) if s.height * s.width < PIXELS_A_ROUND]
        area = np.median([sample.height * sample.width for sample in usual])
        self.samples = usual[: int(PIXELS_A_ROUND // area)]
        self.indices = [sample.index for sample in self.samples]
        self.sizes = [(sample.height, sample.width) for sample in self.samples]
        objects = np.mean([len(sample.labels) for sample in self.samples])
        self.few = slice(max(int(MASK_PIXELS_A_ROUND // (area * objects)), 2))

    @cached_property
    def document(self) -> dict:
        """The chosen images' part of the file."""
        document, wanted = json.loads(self.source.read_bytes()), {s.image_id for s in self.samples}
        document["images"] = [image for image in document["images"] if image["id"] in wanted]
        document["annotations"] = [a for a in document["annotations"] if a["image_id"] in wanted]
        return document

    def reads(self) -> Iterator[Row]:
        dataset, indices, sizes, few = self.dataset, self.indices, self.sizes, self.few
        pngs = [f"{self.scratch}/{index}.png" for index in indices]
        for file, sample in zip(pngs, self.samples, strict=True):
            cv2.imwrite(file, sample.semantic, FAST_PNG)
        stock = zarr.open_array(self.store / "masks/semantic", mode="r")
        spec = {"driver": "zarr3", "kvstore": f"file://{self.store}/masks/semantic"}
        fast = tensorstore.open(spec).result()
        through = {
            "ds[i].semantic": lambda i, _: dataset[i].semantic,
            "Plain Zarr, tensorstore": lambda i, size: (
                fast[i, : size[0], : size[1]].read().result()
            ),
            "Plain Zarr, zarr-python": lambda i, size: stock[i, : size[0], : size[1]],
        }
        png = each(lambda file: cv2.imread(file, cv2.IMREAD_UNCHANGED), pngs)
        for title, read in through.items():
            yield title, len(indices), {"ours": each(read, indices, sizes), "PNG": png}
        rles = [[{"segmentation": rle} for rle in sample.rles] for sample in self.samples[few]]
        contenders = {
            "ours": each(lambda i: dataset[i].masks, indices[few]),
            "rlemasklib": each(object_masks, rles, sizes[few]),
            "clearing as many bytes": each(blank_masks, rles, sizes[few]),
        }
        yield "ds[i].masks", len(rles), contenders

    def operators(self) -> Iterator[Row]:
        by_image = defaultdict(list)
        for entry in self.document["annotations"]:
            by_image[entry["image_id"]].append(entry)
        lists = [by_image[sample.image_id] for sample in self.samples]
        dtype = self.samples[0].semantic.dtype

        def merged(entries: list[dict], size: tuple[int, int]) -> np.ndarray:
            return ops.render_semantic(entries, *size, overlap="last")[..., 0]

        def theirs(entries: list[dict], size: tuple[int, int]) -> np.ndarray:
            mask = np.zeros(size, dtype, order="F")
            for entry in entries:
                for part in parts_of(entry["segmentation"], size):
                    part.decode_into(mask, entry["category_id"])
            return mask

        assert np.array_equal(merged(lists[0], self.sizes[0]), theirs(lists[0], self.sizes[0]))
        works = {
            "ours": merged,
            "rlemasklib": theirs,
            "rlemasklib, turned row-major": lambda own, size: cv2.transpose(theirs(own, size).T),
        }
        contenders = {name: each(work, lists, self.sizes) for name, work in works.items()}
        yield "ops.render_semantic", len(lists), contenders
        works = {
            "ours": lambda own, size: ops.render_objects(own, *size),
            "rlemasklib": object_masks,
        }
        columns = lists[self.few], self.sizes[self.few]
        contenders = {name: each(work, *columns) for name, work in works.items()}
        yield "ops.render_objects", len(columns[0]), contenders

    def targets(self) -> Iterator[Row]:
        """128 RoIs on one image. torchvision is given its float masks ready made."""
        random, times = np.random.default_rng(0), list(range(20))
        sample = max(self.samples[:10], key=lambda each: len(each.labels))
        matches = random.integers(min(len(sample.labels), 32), size=128)
        sides = np.tile(sample.boxes[:, 2:] - sample.boxes[:, :2], 2)[matches]
        rois = (sample.boxes[matches] + sides * random.uniform(-0.2, 0.2, (128, 4))).astype("f")
        masks = self.dataset[sample.index].masks[:32].copy()
        floats = torch.from_numpy(masks).float()[:, None]
        indexed = torch.from_numpy(np.column_stack([matches, rois]).astype("f"))
        peer = each(lambda _: roi_align(floats, indexed, 28, 1, 2), times)
        ours = {
            "ds[i].mask_targets": lambda _: self.dataset[sample.index].mask_targets(rois, matches),
            "ops.mask_targets": lambda _: ops.mask_targets(rois, masks, matches),
        }
        for title, work in ours.items():
            yield title, len(times), {"ours": each(work, times), "torchvision": peer}

    def loader(self) -> Iterator[Row]:
        """Mask R-CNN's samples, mirrored at their stored size, from JPEGs of smooth noise."""
        ids = [sample.image_id for sample in self.samples if (~sample.is_crowd).any()][self.few]
        images = [image for image in self.document["images"] if image["id"] in ids]
        entries = [a for a in self.document["annotations"] if a["image_id"] in ids]
        entries = [entry for entry in entries if not entry["iscrowd"]]
        source, store = self.scratch / "few.json", self.scratch / "few.zarr"
        source.write_text(json.dumps(self.document | {"images": images, "annotations": entries}))
        for image in images:
            height, width = image["height"], image["width"]
            noise = np.random.default_rng(0).integers(256, size=(height // 4, width // 4, 3))
            pixels = cv2.resize(noise.astype(np.uint8), (width, height))
            cv2.imwrite(str(self.scratch / image["file_name"]), pixels)
        workflow.run(source, store, self.scratch, progress=False)
        options = {"transform": training.Mirror(), "collate": training.DetectionCollation()}
        ours = workflow.Loader(workflow.open(store), 2, threads=0, **options).forever()
        steps = torchvision_samples.mask_rcnn_steps("stored size")
        theirs = torchvision_samples.samples(
            source, self.scratch, steps, "boxes", "labels", "masks"
        )
        batches = max(len(ids) // 2, 1)
        contenders = {
            "ours": lambda: sum(1 for _ in islice(ours, batches)),
            "torchvision": lambda: sum(1 for _ in islice(theirs, 2 * batches)),
        }
        yield "Loader", 2 * batches, contenders
