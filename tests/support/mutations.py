"""Mutate valid files, and require of each a right store or our own error.

test_mutations.py runs this in a process whose kernels check their bounds.
"""

import copy
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from distributed import Client
from documents import random_document
from oracles import object_mask

import workflow
from workflow.tasks.cluster.local_clusters import thread_cluster

ODD_VALUES = [
    None, True, "", "7", "x", -1, 0, 0.5, 1e7, -1e7, 1e300, 2**31, 2**64, float("nan"), [], [[]],
    {}, [None], [1, 2], {"counts": "0"}, {"counts": [], "size": 3},
]  # fmt: skip
CONFIGS = [
    {},
    {"objects.invalid": "skip"},
    {"objects.invalid": "skip", "targets.rois": "jitter", "targets.sample_ratio": 0},
    {"objects.invalid": "skip", "masks.overlap": "ignore", "objects.missing_mask": "box"},
]


def places(value, most=4):
    """Each container, with one of its keys."""
    keys = list(value) if isinstance(value, dict) else range(min(len(value), most))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key], most)


def mutate_text(text, random):
    at = random.integers(len(text) + 1)
    inserted = "".join(map(chr, random.integers(32, 127, random.integers(3))))
    return text[:at] + inserted + text[at + random.integers(3) :]


def mutate(source, random):
    source = copy.deepcopy(source)
    way = random.integers(4)
    shapes = [entry["segmentation"] for entry in source["annotations"]]
    rles = [
        shape for shape in shapes if isinstance(shape, dict) and isinstance(shape["counts"], str)
    ]
    if way == 0:
        return mutate_text(json.dumps(source), random)
    if way == 1 and rles:
        rles[0]["counts"] = mutate_text(rles[0]["counts"], random)
        return json.dumps(source)
    choices = list(places(source))
    container, key = choices[random.integers(len(choices))]
    container[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
    if random.random() < 0.15:
        del container[key]
    return json.dumps(source)


def is_plain(shape):
    """pycocotools walks every edge, so it gets only sound and modest polygons."""
    if isinstance(shape, dict):
        return isinstance(shape.get("counts"), str) and isinstance(shape.get("size"), list)
    return bool(shape) and all(
        isinstance(ring, list)
        and len(ring) >= 6
        and all(type(number) in (int, float) and abs(number) < 1e4 for number in ring)
        for ring in shape
    )


def compare(dataset, source):
    compared = 0
    for sample in dataset:
        assert len(sample.rois.mask_targets) == sample.rois.has_mask.sum()
        if sample.has_mask.any():
            assert np.array_equal(sample.instance[..., 0] > 0, sample.masks.any(axis=0))
        for mask, own_id in zip(sample.masks, sample.annotation_ids, strict=True):
            shapes = [a.get("segmentation") for a in source["annotations"] if a.get("id") == own_id]
            if len(shapes) == 1 and isinstance(shapes[0], dict | list) and is_plain(shapes[0]):
                assert np.array_equal(mask, object_mask(shapes[0], sample.height, sample.width))
                compared += 1
    return compared


def main(folder, rounds, first=0):
    outcomes = Counter()
    with thread_cluster(1) as cluster, Client(cluster) as client:
        for seed in range(first, first + rounds):
            random = np.random.default_rng(seed)
            text = mutate(random_document(seed, images=3, sides=(1, 5, 23), most=4), random)
            (folder / "a.json").write_text(text)
            config = CONFIGS[random.integers(len(CONFIGS))] | {"objects.unusual": "allow"}
            shutil.rmtree(folder / "out", ignore_errors=True)
            try:
                workflow.run(
                    folder / "a.json", folder / "out", None, config, client, progress=False
                )
                outcomes["compared"] += compare(workflow.open(folder / "out"), json.loads(text))
            except workflow.InputError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
