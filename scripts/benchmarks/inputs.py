"""Inputs unlike COCO's, made from a COCO sample's outlines. Each is written as instances.json."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path

import cv2
import msgspec
import numpy as np
from benchmarks.grow_sample import grow
from pycocotools import mask as coco_mask

Rings = list[np.ndarray]
Scene = tuple[int, int, list[Rings]]  # height, width, and each object's polygons


def outlines(sample: Path) -> Iterator[Scene]:
    document, objects = json.loads(sample.read_bytes()), defaultdict(list)
    for entry in document["annotations"]:
        if not entry["iscrowd"]:
            rings = [np.reshape(ring, (-1, 2)) for ring in entry["segmentation"]]
            objects[entry["image_id"]].append(rings)
    return cycle([(i["height"], i["width"], objects[i["id"]]) for i in document["images"]])


def resized(scene: Scene, height: int, width: int, detail: int = 1) -> Scene:
    """detail: the vertices that each edge gets, as a finer picture is outlined more finely."""
    scale, random = [width / scene[1], height / scene[0]], np.random.default_rng(0)

    def refine(ring: np.ndarray) -> np.ndarray:
        steps = np.arange(detail)[:, None] / detail
        fine = (ring[:, None] + (np.roll(ring, -1, 0) - ring)[:, None] * steps).reshape(-1, 2)
        return fine * scale + random.uniform(-0.5, 0.5, fine.shape)

    return height, width, [[refine(ring) for ring in rings] for rings in scene[2]]


def _cell(random: np.random.Generator, side: int, radius: float) -> Rings:
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    reach = radius * random.uniform(0.6, 1.2) * random.uniform(0.85, 1.15, (16, 1))
    centre = random.uniform(radius, side - radius, 2)
    return [centre + reach * np.stack([np.cos(angles), np.sin(angles)], axis=1)]


def _polygons(rings: Rings, *_: int) -> dict:
    rings = [ring.round(2) for ring in rings]
    points = np.concatenate(rings)
    box = np.concatenate([points.min(axis=0), np.ptp(points, axis=0)]).round(2).tolist()
    outline = [ring.ravel().tolist() for ring in rings]
    return {"segmentation": outline, "bbox": box, "area": round(box[2] * box[3] / 2, 2)}


def _rle(rings: Rings, height: int, width: int) -> dict:
    outline = [ring.ravel().tolist() for ring in rings]
    rle = coco_mask.merge(coco_mask.frPyObjects(outline, height, width))
    measures = {"bbox": coco_mask.toBbox(rle).tolist(), "area": int(coco_mask.area(rle))}
    return {"segmentation": rle | {"counts": rle["counts"].decode()}, **measures}


def _image(number: int, height: int, width: int) -> dict:
    return {"id": number, "file_name": f"{number}.jpg", "height": height, "width": width}


def _write(
    folder: Path, scenes: Iterable[Scene], classes: int = 80, form: Callable = _polygons
) -> None:
    random, images, annotations = np.random.default_rng(0), [], []
    for number, (height, width, objects) in enumerate(scenes, 1):
        images.append(_image(number, height, width))
        for rings in objects:
            category = int(random.integers(classes)) + 1
            entry = {"id": len(annotations), "image_id": number, "category_id": category}
            entry |= form(rings, height, width) | {"iscrowd": 0}
            annotations.append(msgspec.Raw(msgspec.json.encode(entry)))
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, classes + 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_bytes(msgspec.json.encode(document))


def coco(sample: Path, folder: Path) -> None:
    """10,000 images like the sample's, for comparison"""
    grow(sample, folder / "instances.json", 10_000)


def ten(sample: Path, folder: Path) -> None:
    """10 images"""
    _write(folder, islice(outlines(sample), 10))


def tiny(_: Path, folder: Path) -> None:
    """1,000,000 images of 32 x 32, with one object"""
    random = np.random.default_rng(0)
    _write(folder, ((32, 32, [_cell(random, 32, 8)]) for _ in range(1_000_000)))


def lvis(sample: Path, folder: Path) -> None:
    """10,000 images with 1,203 classes and fine outlines"""
    scenes = islice(outlines(sample), 10_000)
    _write(folder, (resized(scene, *scene[:2], detail=3) for scene in scenes), classes=1203)


def sa1b(sample: Path, folder: Path) -> None:
    """400 images of 1,500 x 2,250, with 100 RLE masks"""
    objects = (rings for each in outlines(sample) for rings in resized(each, 1500, 2250, 4)[2])
    _write(folder, ((1500, 2250, list(islice(objects, 100))) for _ in range(400)), 1, _rle)


def phone(sample: Path, folder: Path) -> None:
    """600 images of 12 megapixels"""
    sizes = cycle([(3024, 4032), (3024, 4032), (4032, 3024)])
    _write(folder, (resized(each, *next(sizes), 3) for each in islice(outlines(sample), 600)))


def cells(_: Path, folder: Path, images: int = 400, count: int = 1000) -> None:
    """400 images of 1,024 x 1,024, with 1,000 cells"""
    random = np.random.default_rng(0)
    scenes = ((1024, 1024, [_cell(random, 1024, 12) for _ in range(count)]) for _ in range(images))
    _write(folder, scenes, classes=3)


def giant(sample: Path, folder: Path) -> None:
    """one image of 20,000 x 20,000 among 10,000 of 200 x 300"""
    scenes = [resized(each, 200, 300) for each in islice(outlines(sample), 10_000)]
    busiest = max(scenes, key=lambda scene: len(scene[2]))
    _write(folder, [*scenes[:5000], resized(busiest, 20_000, 20_000, 8), *scenes[5000:]])


def panoptic(sample: Path, folder: Path) -> None:
    """4,000 panoptic PNGs"""
    random, images, annotations = np.random.default_rng(0), [], []
    (folder / "instances").mkdir()
    for number, (height, width, objects) in enumerate(islice(outlines(sample), 4000), 1):
        places = np.zeros((height, width), np.uint8)
        places[height // 2 :] = 1
        for place, rings in enumerate(objects, 2):
            cv2.fillPoly(places, [ring.round().astype(np.int32) for ring in rings], place)
        ids = random.choice(2**24 - 1, 256, replace=False) + 1
        colours = ids.astype("<u4").view(np.uint8).reshape(-1, 4)[:, 2::-1]
        cv2.imwrite(f"{folder}/instances/{number}.png", colours[places])
        segments = [
            {
                "id": int(ids[place]),
                "category_id": place + 81 if place < 2 else int(random.integers(80)) + 1,
                "bbox": cv2.boundingRect((places == place).view(np.uint8)),
                "area": int(area),
                "iscrowd": 0,
            }
            for place, area in enumerate(np.bincount(places.ravel()))
            if area
        ]
        images.append(_image(number, height, width))
        entry = {"image_id": number, "file_name": f"{number}.png", "segments_info": segments}
        annotations.append(entry)
    categories = [{"id": n, "name": f"class {n}", "isthing": int(n <= 80)} for n in range(1, 83)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_bytes(msgspec.json.encode(document))


SHAPES = {
    each.__name__: each for each in (coco, ten, tiny, lvis, sa1b, phone, cells, giant, panoptic)
}
