"""Grow a COCO instances file to any number of images, for benchmarks.

Images are repeated with every vertex nudged, so that no polygon occurs twice, and the annotations
are shuffled, as they are in COCO's own files.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

TRAIN2017_IMAGES = 118_287


def grow(sample: Path, output: Path, count: int) -> None:
    document = msgspec.json.decode(sample.read_bytes())
    by_image = defaultdict(list)
    for annotation in document["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    random = np.random.default_rng(0)
    images, annotations = [], []
    for image_id in range(1, count + 1):
        original = document["images"][(image_id - 1) % len(document["images"])]
        images.append({**original, "id": image_id, "file_name": f"{image_id:012}.jpg"})
        for annotation in by_image[original["id"]]:
            copy = {**annotation, "id": len(annotations) + 1, "image_id": image_id}
            if isinstance(copy["segmentation"], list):
                copy |= _nudged(copy["segmentation"], random)
            annotations.append(msgspec.Raw(msgspec.json.encode(copy)))
    random.shuffle(order := np.arange(len(annotations)))
    document |= {"images": images, "annotations": [annotations[index] for index in order]}
    output.write_bytes(msgspec.json.encode(document))


def _nudged(polygons: list[list[float]], random: np.random.Generator) -> dict[str, list]:
    moved = [(polygon + random.uniform(-0.5, 0.5, len(polygon))).round(2) for polygon in polygons]
    points = np.concatenate(moved).reshape(-1, 2)
    box = np.concatenate([points.min(axis=0), np.ptp(points, axis=0)]).round(2)
    return {"segmentation": [polygon.tolist() for polygon in moved], "bbox": box.tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=int, default=TRAIN2017_IMAGES)
    arguments = parser.parse_args()
    grow(arguments.sample, arguments.output, arguments.images)
