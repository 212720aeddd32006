"""A partition's RoIs and their Mask R-CNN targets."""

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects, has_area
from workflow.config import Targets
from workflow.kernels.boxes import encode_boxes
from workflow.kernels.ragged import kept_offsets
from workflow.kernels.roi_align import span_targets


def roi_columns(objects: Objects, targets: Targets) -> dict[str, NDArray]:
    """The `rois` table. In each image the RoIs that have a mask target come first."""
    learnable = ~objects.is_crowd & has_area(objects.boxes)
    matches = np.flatnonzero(learnable)
    rank = 2 * objects.image[matches] + ~objects.has_mask[matches]
    matches = matches[np.argsort(rank, kind="stable")]
    rois = objects.boxes[matches]
    masked = objects.has_mask[matches]
    return {
        "rois/offsets": kept_offsets(objects.offsets, learnable),
        "rois/boxes": rois,
        "rois/matches": matches - objects.offsets[objects.image[matches]],
        "rois/labels": objects.labels[matches],
        "rois/box_targets": encode_boxes(
            rois, objects.boxes, matches, targets.box_means, targets.box_stds
        ),
        "rois/mask_offsets": kept_offsets(objects.offsets, learnable & objects.has_mask),
        "rois/mask_targets": span_targets(
            objects.spans,
            objects.heights,
            objects.widths,
            rois[masked],
            matches[masked],
            mask_size=targets.mask_size,
            sample_ratio=targets.sample_ratio,
            aligned=targets.aligned,
            dtype=targets.dtype,
        ),
    }
