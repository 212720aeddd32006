"""The job from the best that libraries offer, assembled with care: the strongest peer of `run`.

msgspec indexes the file and leaves the geometry to the processes. rlemasklib paints both merged
masks and rasterises a 28 x 28 target for each object, and tensorstore writes sharded Zarr. It keeps
no object masks, checks nothing and syncs nothing. It prints its seconds, start-up aside.
"""

import multiprocessing
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import imagecodecs
import msgspec
import numpy as np
import tensorstore
from rlemasklib import RLEMask

SIZE = 28
TILE = 1024
PIXELS_A_TASK = 30_000_000


class Image(msgspec.Struct, gc=False):
    id: int
    height: int
    width: int


class Annotation(msgspec.Struct, gc=False):
    id: int = 0
    image_id: int = 0
    category_id: int = 0
    iscrowd: int = 0
    area: float = 0
    bbox: msgspec.Raw = msgspec.Raw()
    segmentation: msgspec.Raw = msgspec.Raw()
    file_name: str = ""
    segments_info: "list[Annotation] | None" = None


class Coco(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[dict]


def as_rle(segmentation: dict) -> RLEMask:
    key = "ucounts" if isinstance(counts := segmentation["counts"], list) else "counts"
    return RLEMask.from_dict({"size": segmentation["size"], key: counts})


def render(image: Image, entries: list[Annotation], targets: list) -> list[np.ndarray]:
    shape = image.height, image.width
    semantic, instance = (np.zeros(shape, dtype, order="F") for dtype in dtypes)
    for number, entry in sorted(enumerate(entries, 1), key=lambda a: (-a[1].iscrowd, -a[1].area)):
        segmentation = msgspec.json.decode(entry.segmentation)
        x, y, width, height = msgspec.json.decode(entry.bbox)
        scale = np.array([SIZE / max(width, 0.1), SIZE / max(height, 0.1)])
        if isinstance(segmentation, dict):
            parts = [as_rle(segmentation)]
            crops = []
            if not entry.iscrowd and width * height >= 1:
                crops = [parts[0].crop([x, y, width, height]).resize((SIZE, SIZE))]
        else:
            rings = [np.array(ring).reshape(-1, 2) for ring in segmentation]
            parts = [RLEMask.from_polygon(ring, shape) for ring in rings]
            crops = [RLEMask.from_polygon((ring - (x, y)) * scale, (SIZE, SIZE)) for ring in rings]
        for part in parts:
            part.decode_into(semantic, entry.category_id)
            part.decode_into(instance, number)
        if crops:
            targets.append(np.zeros((SIZE, SIZE), np.uint8, order="F"))
        for crop in crops:
            crop.decode_into(targets[-1], 255)
    return [cv2.transpose(mask.T) for mask in (semantic, instance)]


def convert_panoptic(_: Image, entries: list[Annotation], targets: list) -> list[np.ndarray]:
    [entry] = entries
    colours = imagecodecs.png_decode((source.with_suffix("") / entry.file_name).read_bytes())
    ids = cv2.cvtColor(colours, cv2.COLOR_RGB2RGBA).view("<u4")[..., 0]
    labels = np.zeros(256, np.uint8)
    for number, segment in enumerate(entry.segments_info, 1):
        numbers[segment.id], labels[number] = number, segment.category_id
    instance = numbers.take(ids & 0xFFFFFF)
    for number, segment in enumerate(entry.segments_info, 1):
        x, y, width, height = msgspec.json.decode(segment.bbox)
        crop = cv2.compare(instance[y : y + height, x : x + width], number, cv2.CMP_EQ)
        targets.append(cv2.resize(crop, (SIZE, SIZE)))
    return [cv2.LUT(instance, labels), instance]


def write(path: Path, values: np.ndarray, chunk: list[int]) -> tensorstore.Future:
    """An array that is one shard, which is the quickest to write."""
    shard = [-(-side // part) * part for side, part in zip(values.shape, chunk, strict=True)]
    inner = ["bytes", {"name": "zstd", "configuration": {"level": 1}}]
    sharding = {"chunk_shape": chunk, "codecs": inner}
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": metadata}
    spec["context"] = {"file_io_sync": False, "data_copy_concurrency": {"limit": 1}}
    array = tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result()
    return array.write(values, can_reference_source_data_indefinitely=True)


def write_task(task: int) -> None:
    images, targets = tasks[task], []
    extent = max(each.height for each in images), max(each.width for each in images)
    stacks = [np.zeros((len(images), *extent), dtype) for dtype in dtypes]
    for row, image in enumerate(images):
        entries = by_image[image.id]
        work = convert_panoptic if entries and entries[0].segments_info else render
        for stack, mask in zip(stacks, work(image, entries, targets), strict=True):
            stack[row, : image.height, : image.width] = mask
    chunk = [1, *(min(side, TILE) for side in extent)]
    writes = [write(output / f"{task}-{n}", stack, chunk) for n, stack in enumerate(stacks)]
    if targets:
        writes.append(write(output / f"{task}-targets", np.array(targets), [40, SIZE, SIZE]))
    for each in writes:
        each.result()


def in_tasks(images: list[Image]) -> list[list[Image]]:
    """Images of like size go together, so that little is padding. The largest go first."""
    cut: list[list[Image]] = []
    for image in sorted(images, key=lambda each: (each.height, each.width), reverse=True):
        first = cut[-1][0] if cut else None
        if not first or (len(cut[-1]) + 1) * first.height * first.width > PIXELS_A_TASK:
            cut.append([])
        cut[-1].append(image)
    return cut


if __name__ == "__main__":
    cv2.setNumThreads(0)
    started = time.perf_counter()
    # Forked processes inherit all of these, which saves sending them.
    source, output = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
    coco = msgspec.json.decode(source.read_bytes(), type=Coco)
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[annotation.image_id].append(annotation)
    largest = max(each["id"] for each in coco.categories), max(map(len, by_image.values()))
    dtypes, tasks = list(map(np.min_scalar_type, largest)), in_tasks(coco.images)
    numbers = np.zeros(2**24, np.uint8)  # by a panoptic segment's id
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), len(tasks))) as pool:
        pool.map(write_task, range(len(tasks)), chunksize=1)
    print(time.perf_counter() - started)
