"""Scenes for tiles, and what each tile should hold, from pycocotools' whole masks."""

import numpy as np
from documents import compressed_rle, document
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def blobs(seed, size, count, radii=(2, 14)):
    """Annotations of star-shaped polygons, which may overlap, with their masks' tight boxes."""
    random, entries = np.random.default_rng(seed), []
    while len(entries) < count:
        angles = (np.arange(7) + random.random(7)) * 2 * np.pi / 7
        reach = random.uniform(*radii) * random.uniform(0.6, 1, (7, 1))
        points = random.uniform(0, size[::-1]) + reach * np.c_[np.cos(angles), np.sin(angles)]
        polygon = points.clip(0, size[::-1]).round(1).ravel().tolist()
        [rle] = coco_mask.frPyObjects([polygon], *size)
        if coco_mask.area(rle):
            box, label = coco_mask.toBbox(rle).tolist(), int(random.integers(1, 4))
            entries.append({"segmentation": [polygon], "bbox": box, "category_id": label})
    return entries


def of_mask(mask, **fields):
    rle = compressed_rle(mask)
    return {"segmentation": rle, "bbox": coco_mask.toBbox(rle).tolist(), **fields}


def scene():
    """Three images: one with a thin diagonal across many tiles, a tall one, and a small one."""
    first = [*blobs(0, (100, 150), 40), of_mask(np.eye(100, 150) + np.eye(100, 150, 1))]
    return document(
        ((100, 150), first), ((131, 70), blobs(1, (131, 70), 6)), ((30, 35), blobs(2, (30, 35), 3))
    )


def as_coco(content):
    coco = COCO()
    coco.dataset = content
    coco.createIndex()
    return coco


def whole_masks(source):
    """For each image's id, its annotations and their masks (M, H, W)."""
    coco = as_coco(source)
    return {
        id_: (own, np.array([coco.annToMask(each) for each in own], bool))
        for id_, own in coco.imgToAnns.items()
    }


def average_precision(truth, results, kind):
    coco = as_coco(truth)
    evaluation = COCOeval(coco, coco.loadRes([dict(each) for each in results]), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]
