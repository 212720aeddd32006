"""Label PNGs as they are usually made, written with care: the peer of `export --format png`.

pycocotools merges each class's RLEs and decodes them once, which is its fastest way, and OpenCV
writes grey PNGs at its fastest setting. Higher labels are painted over lower ones.
"""

import multiprocessing
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from usual_script import in_tasks

FASTEST = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]


def write_labels(image_ids: list[int]) -> None:
    for image in coco.loadImgs(image_ids):
        by_label = defaultdict(list)
        for annotation in coco.imgToAnns[image["id"]]:
            by_label[labels[annotation["category_id"]]].append(coco.annToRLE(annotation))
        semantic = np.zeros((image["height"], image["width"]), dtype, order="F")
        for label, rles in by_label.items():
            mask = coco_mask.decode(coco_mask.merge(rles)).astype(dtype, copy=False)
            np.maximum(semantic, np.multiply(mask, label, out=mask), out=semantic)
        name = Path(image["file_name"]).with_suffix(".png")
        cv2.imwrite(f"{output}/{name}", cv2.transpose(semantic.T), FASTEST)


if __name__ == "__main__":
    cv2.setNumThreads(0)
    started = time.perf_counter()
    # Forked processes inherit these, which saves sending them.
    coco, output = COCO(sys.argv[1]), sys.argv[2]
    labels = {category: label for label, category in enumerate(sorted(coco.cats), 1)}
    dtype = np.min_scalar_type(len(labels))
    os.mkdir(output)
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
        pool.map(write_labels, in_tasks(coco), chunksize=1)
    print(time.perf_counter() - started)
