"""Build COCO documents for tests."""

import json

import numpy as np
from oracles import CASES
from pycocotools import mask as coco_mask


def clean():
    return json.loads((CASES / "clean.json").read_text(encoding="utf-8"))


def rectangle(x1, y1, x2, y2, **fields):
    polygon = [x1, y1, x2, y1, x2, y2, x1, y2]
    return {"segmentation": [polygon], "bbox": [x1, y1, x2 - x1, y2 - y1], **fields}


def compressed_rle(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def listed_rle(mask):
    edges = np.flatnonzero(np.diff(mask.ravel(order="F").astype(int), prepend=0))
    return {"size": mask.shape, "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


def document(*scenes, categories=(1, 2, 3)):
    """scenes: each ((height, width), annotations). Ids and categories are filled in."""
    images, annotations = [], []
    for image_id, ((height, width), entries) in enumerate(scenes, 1):
        images.append(
            {"id": image_id, "file_name": f"{image_id}.png", "height": height, "width": width}
        )
        for entry in entries:
            defaults = {"id": len(annotations) + 1, "category_id": categories[0], "iscrowd": 0}
            annotations.append({**defaults, "image_id": image_id, **entry})
    listed = [{"id": category, "name": f"class {category}"} for category in categories]
    return {"images": images, "annotations": annotations, "categories": listed}


def random_polygon(random, height, width):
    """Self-crossing, often partly or far outside, often on the fine grid's rounding edges."""
    reach = random.choice([0, 0.2, 1, 20])
    points = random.uniform(-reach, 1 + reach, (random.choice([3, 4, 7, 40]), 2)) * [width, height]
    decimals = random.choice([0, 1, 2, 15])
    return points.round(decimals).ravel().tolist()


def random_segmentation(random, height, width):
    form = random.random()
    if form < 0.75:
        return [random_polygon(random, height, width) for _ in range(random.choice([1, 1, 2, 5]))]
    coarse = random.random((height, width)) < random.choice([0, 0.05, 0.5, 0.98, 1])
    return compressed_rle(coarse) if form < 0.9 else listed_rle(coarse)


def random_document(seed, images=40, sides=(1, 2, 3, 17, 50, 90), categories=(7, 2, 30), most=8):
    random = np.random.default_rng(seed)
    scenes = []
    for _ in range(images):
        size = random.choice(sides, 2).tolist()
        entries = [
            {
                "segmentation": random_segmentation(random, *size),
                "bbox": (random.uniform([-0.3, -0.3, 0.01, 0.01], 1) * np.tile(size[::-1], 2))
                .round(3)
                .tolist(),
                "category_id": int(random.choice(categories)),
                "iscrowd": int(random.random() < 0.15),
            }
            for _ in range(random.integers(most + 1))
        ]
        scenes.append((size, entries))
    result = document(*scenes, categories=categories)
    random.shuffle(result["annotations"])
    return result


def random_boxes(random, *shape, extent=100, whole=False):
    """Corners with an area. Whole coordinates make many IoUs tie."""
    corners = random.uniform(0, extent, (*shape, 2))
    boxes = np.concatenate([corners, corners + random.uniform(1, extent / 2, (*shape, 2))], axis=-1)
    return (np.floor(boxes) if whole else boxes).astype(np.float32)
