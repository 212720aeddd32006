"""The proposals job on pycocotools and torchvision: the peer of `targets.rois = "proposals"`.

It writes what usual_script.py does, but with sampled RoIs, box targets and ROIAlign mask targets.
"""

import argparse
import multiprocessing
from pathlib import Path

import cv2
import numpy as np
import torch
from pycocotools.coco import COCO
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
from torchvision.ops import box_iou, roi_align
from usual_script import in_tasks, write_pngs

MATCHER = Matcher(0.5, 0.5)
SAMPLER = BalancedPositiveNegativeSampler(512, 0.25)
CODER = BoxCoder((10, 10, 5, 5))


def sample_rois(rois: torch.Tensor, annotations: list[dict], masks: list[np.ndarray]) -> list:
    things = [index for index, annotation in enumerate(annotations) if not annotation["iscrowd"]]
    if not things:
        return [rois[torch.randperm(len(rois))[:512]]]
    boxes = torch.tensor([annotations[index]["bbox"] for index in things])
    boxes[:, 2:] += boxes[:, :2]
    rois = torch.cat([rois, boxes])
    matches = MATCHER(box_iou(boxes, rois))
    [positive], [negative] = SAMPLER([(matches >= 0).long()])
    positives, matched = rois[positive.bool()], matches[positive.bool()]
    # pycocotools' masks are column-major, so the transposed problem is solved, without a copy.
    transposed = torch.from_numpy(np.array([masks[index].T for index in things], np.float32))
    indexed = torch.cat([matched[:, None], positives[:, [1, 0, 3, 2]]], dim=1)
    targets = roi_align(transposed[:, None], indexed, 28, sampling_ratio=2).transpose(2, 3)
    box_targets = CODER.encode_single(boxes[matched], positives)
    return [positives, rois[negative.bool()], matched, box_targets, (targets * 255).round().byte()]


def write_images(image_ids: list[int]) -> None:
    tables = []
    for image_id in image_ids:
        masks = write_pngs(coco, image_id, output)
        tables.append(sample_rois(proposals[image_id], coco.imgToAnns[image_id], masks))
    torch.save(tables, output / f"{image_ids[0]}-rois.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("proposals")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    output = arguments.output
    coco = COCO(arguments.annotations)
    arrays = np.load(arguments.proposals)
    proposals = dict(zip(arrays["ids"].tolist(), torch.from_numpy(arrays["boxes"]), strict=True))
    output.mkdir()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(write_images, in_tasks(coco), chunksize=1)
