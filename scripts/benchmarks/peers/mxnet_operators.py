"""Time MXNet's operators on the scenes in an .npz, and print seconds by name as JSON.

Run by benchmark_targets.py with the Python of an environment that has MXNet.
"""

import json
import sys
import time
from collections import defaultdict

import mxnet as mx
import numpy as np

contrib = mx.nd.contrib
MEANS, STDS = mx.nd.zeros(4), mx.nd.array([0.1, 0.1, 0.2, 0.2])


def match(boxes, candidates):
    ious = contrib.box_iou(candidates, boxes)
    return ious.argmax(axis=1), ious.max(axis=1) >= 0.5


WORK = {
    "targets": lambda s: contrib.ROIAlign(s["planes"], s["indexed"], (28, 28), 1, sample_ratio=2),
    "anchors": lambda s: match(s["boxes"], s["anchors"]),
    "proposals": lambda s: match(s["boxes"], s["proposals"]),
    "encode": lambda s: contrib.box_encode(
        s["ones"], s["owners"], s["sampled"], s["refs"], MEANS, STDS
    ),
    "decode": lambda s: contrib.box_decode(
        s["deltas"].expand_dims(0), s["proposals"].expand_dims(0), clip=4.1, format="corner"
    ),
    "ious": lambda s: contrib.box_iou(s["proposals"], s["boxes"]),
    "bipartite": lambda s: contrib.bipartite_matching(s["ious"], threshold=1e-12),
}

if __name__ == "__main__":
    scenes = defaultdict(dict)
    for key, array in np.load(sys.argv[1]).items():
        image, name = key.split("/")
        scenes[image][name] = mx.nd.array(array)
    best = dict.fromkeys(WORK, float("inf"))
    for name in list(WORK) * 5:
        started = time.perf_counter()
        for scene in scenes.values():
            WORK[name](scene)
        mx.nd.waitall()
        best[name] = min(best[name], time.perf_counter() - started)
    print(json.dumps(best))
