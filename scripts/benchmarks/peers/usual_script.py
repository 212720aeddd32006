"""The way this job is usually done, written with care: the peer of `mask-workflow run`.

pycocotools indexes the file and renders the masks. Each image gets two level-1 PNGs, semantic and
instance, and each object a 28 x 28 target rasterised from its polygons, as in Detectron2.
"""

import argparse
import multiprocessing
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

SIZE = 28
IMAGES_PER_TASK = 256
FAST_PNG = [cv2.IMWRITE_PNG_COMPRESSION, 1]


def polygon_target(polygons: list[list[float]], box: list[float]) -> np.ndarray:
    scale = SIZE / np.maximum(box[2:], 0.1)
    moved = [((np.reshape(polygon, (-1, 2)) - box[:2]) * scale).ravel() for polygon in polygons]
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(moved, SIZE, SIZE)))


def write_pngs(coco: COCO, image_id: int, output: Path) -> list[np.ndarray]:
    """Returns the objects' masks."""
    image, annotations = coco.imgs[image_id], coco.imgToAnns[image_id]
    masks = [coco.annToMask(annotation) for annotation in annotations]
    instance = np.zeros((image["height"], image["width"]), np.uint8, order="F")
    palette = np.zeros(256, np.uint8)
    ranked = sorted(enumerate(annotations), key=lambda a: (-a[1]["iscrowd"], -a[1]["area"]))
    for index, annotation in ranked:
        np.copyto(instance, index + 1, where=masks[index].view(bool))
        palette[index + 1] = annotation["category_id"]
    instance = cv2.transpose(instance.T)
    cv2.imwrite(f"{output}/{image_id}-semantic.png", cv2.LUT(instance, palette), FAST_PNG)
    cv2.imwrite(f"{output}/{image_id}-instance.png", instance, FAST_PNG)
    return masks


def write_images(image_ids: list[int]) -> None:
    targets = []
    for image_id in image_ids:
        write_pngs(coco, image_id, output)
        things = [entry for entry in coco.imgToAnns[image_id] if not entry["iscrowd"]]
        targets += [polygon_target(entry["segmentation"], entry["bbox"]) for entry in things]
    np.save(f"{output}/{image_ids[0]}-targets.npy", np.array(targets))


def in_tasks(coco: COCO) -> list[list[int]]:
    ids = list(coco.imgs)
    return [ids[start : start + IMAGES_PER_TASK] for start in range(0, len(ids), IMAGES_PER_TASK)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    # Forked processes inherit these two, which saves sending them.
    output = arguments.output
    coco = COCO(arguments.annotations)
    output.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(write_images, in_tasks(coco), chunksize=1)
