"""The boxes from which an image's RoIs are drawn: jitter, proposals or anchors."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import Batch
from workflow.config import Targets
from workflow.kernels.boxes.sampling import jitter_boxes
from workflow.ops.anchors import fpn_anchors, ssd300_priors

_PADDING = 32  # FPN backbones see images padded to a multiple of this.
_CACHED_PIXELS = 6_000_000  # The usual anchors take four bytes a pixel.


def each_images_candidates(
    batch: Batch,
    boxes: NDArray[np.float32],
    offsets: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    targets: Targets,
) -> Iterator[NDArray[np.float32]]:
    """Yield the candidates (K, 4) of each of N images, one at a time, since anchors are many.

    boxes: (M, 4), of the objects that can be trained on. offsets: (N + 1,). seeds: (N,).
    """
    sizes = np.stack([batch.images.widths, batch.images.heights], axis=1)
    kept = _CACHED_PIXELS // int(sizes.prod(axis=1).max())
    fpn = lru_cache(kept)(partial(_fpn, targets))
    for image, (width, height) in enumerate(sizes.tolist()):
        if batch.proposals is not None:
            proposals, starts = batch.proposals
            yield proposals[starts[image] : starts[image + 1]]
        elif targets.rois == "jitter":
            yield jitter_boxes(
                boxes[offsets[image] : offsets[image + 1]], sizes[image], seeds[image],
                targets.jitter_copies, targets.jitter_scale,
            )  # fmt: skip
        elif targets.anchors.startswith("ssd300"):
            yield _ssd300(targets.anchors) * np.array([width, height] * 2, np.float32)
        else:
            yield fpn(-(-height // _PADDING) * _PADDING, -(-width // _PADDING) * _PADDING)


@lru_cache
def _ssd300(name: str) -> NDArray[np.float32]:
    return ssd300_priors("voc" if name.endswith("voc") else "coco")


def _fpn(targets: Targets, height: int, width: int) -> NDArray[np.float32]:
    return fpn_anchors(
        (height, width),
        targets.anchor_sizes,
        targets.anchor_ratios,
        targets.anchor_strides,
        style="torchvision" if targets.anchors == "fpn-torchvision" else "detectron2",
    )
