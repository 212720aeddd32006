"""Time affine maps, mosaics and pastes beside AlbumentationsX, torchvision and rlemasklib, on one
core. See docs/benchmarks.md.
"""

import argparse
import os
import tempfile
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from benchmarks.measuring import best_times, print_comparison, print_machine
from benchmarks.peers import torchvision_samples
from benchmarks.trainers import INPUTS, OFFLINE, Data, prepare
from benchmarks.training import CORES, take
from torchvision.transforms import InterpolationMode, v2

import workflow
from workflow import training

os.environ |= OFFLINE
from benchmarks.peers import albumentations_samples

KINDS = ("affine", "mosaic", "copy-paste")
SIDES = {"coco": 640, "large": 640, "cells": 1024}
SAMPLES = {"coco": 300, "large": 20, "cells": 4}  # in a round


def ours(data: Data, kind: str) -> workflow.Loader:
    side = SIDES[data.name]
    mixing = {"mosaic": [training.Mosaic(side, side)], "copy-paste": [training.CopyPaste(1)]}
    steps = [training.Affine(15, 0.1, (0.5, 1.5)), training.Mirror(), training.Hsv()]
    transform, dataset = training.Compose(mixing.get(kind, []) + steps), workflow.open(data.store)
    return workflow.Loader(dataset, 1, transform=transform, load=["image", "masks"], threads=0)


def compare_samples(data: Data, kind: str, rounds: int) -> None:
    count, files = SAMPLES[data.name], (data.annotations, data.images)
    theirs = albumentations_samples.samples(*files, kind, SIDES[data.name])
    contenders = {
        "ours": take(ours(data, kind).forever(), count),
        "AlbumentationsX": take(theirs, count),
    }
    if kind == "affine":  # It has no mosaic and no paste.
        steps = [
            v2.RandomAffine(15, (0.1, 0.1), (0.5, 1.5), None, InterpolationMode.BILINEAR),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0, 0.7, 0.015),
        ]
        theirs = torchvision_samples.samples(*files, steps, "boxes", "labels", "masks")
        contenders["torchvision v2"] = take(theirs, count)
    print_comparison(
        f"{INPUTS[data.name]}, {kind}", best_times(contenders, rounds), count, "a sample"
    )


def compare_masks(data: Data, rounds: int) -> None:
    """From masks in memory to masks in memory, both as runs."""
    images = albumentations_samples.stored_masks(data.annotations)[:100]
    samples = [training.transformable(each) for each in islice(workflow.open(data.store), 100)]
    random = np.random.default_rng(0)
    matrices = [
        cv2.getRotationMatrix2D((s.width / 2, s.height / 2), *random.uniform((-45, 0.5), (45, 1.5)))
        for s in samples
    ]
    contenders = {
        "ours": lambda: [s.warp(m).spans for s, m in zip(samples, matrices, strict=True)],
        "rlemasklib": lambda: [
            [mask.warp_affine(matrix, mask.shape) for mask in masks]
            for (_, masks), matrix in zip(images, matrices, strict=True)
        ],
    }
    seconds = best_times(contenders, rounds)
    print_comparison(f"{INPUTS[data.name]}, masks alone", seconds, len(samples), "an image")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("image_folder", type=Path, help="its images' folder")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.inputs:
            data = prepare(name, given.sample, given.image_folder, Path(scratch), 1024)
            os.sched_setaffinity(0, CORES[:1])
            for kind in given.kinds:
                compare_samples(data, kind, given.rounds)
            compare_masks(data, given.rounds + 2)
