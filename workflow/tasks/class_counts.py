"""Count one partition's objects, images and pixels for each class."""

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects
from workflow.annotations.table import ImageTable
from workflow.config import Config
from workflow.formats.documents import Role
from workflow.kernels.boxes.extents import areas_of
from workflow.kernels.masks.coverage import Coverage
from workflow.store.stored_counts import Statistics, object_terms, sum_by_label


def semantic_labels(objects: Objects, config: Config) -> NDArray[np.int64]:
    """What each of M objects paints: (M,), -1 for the ignore index."""
    is_ignored_crowd = objects.is_crowd & (config.objects.crowd == "ignore")
    return np.where((objects.roles == Role.VOID) | is_ignored_crowd, -1, objects.labels)


def gather_statistics(
    images: ImageTable,
    painted: Objects,
    coverage: Coverage | None,
    positive_labels: NDArray[np.int64],
    config: Config,
) -> Statistics:
    """coverage: of `painted`; None in a store without masks. positive_labels: (R,), of RoIs."""
    sizes = images.heights * images.widths
    is_object = painted.roles != Role.VOID
    labels, image = painted.labels[is_object], painted.image[is_object]
    areas = np.where(painted.has_mask, painted.pixels, areas_of(painted.boxes))[is_object]
    terms = object_terms(labels, painted.is_crowd[is_object], areas)
    terms["rois"] = positive_labels, 1
    ignored = stacked = 0
    if coverage is not None:
        if config.masks.z_order and painted.z_order.any():
            hidden = painted.image[is_object & (coverage.visible < painted.pixels)]
            stacked = len(np.intersect1d(hidden, painted.image[painted.z_order != 0]))
        shown, where, pixels = semantic_labels(painted, config), painted.image, coverage.visible
        if config.masks.unlabelled == "background":
            bare = np.flatnonzero(coverage.covered < sizes)
            zeros = np.zeros_like(bare)
            shown, where = np.append(shown, zeros), np.append(where, bare)
            pixels = np.append(pixels, (sizes - coverage.covered)[bare])
            labels, image = np.append(labels, zeros), np.append(image, bare)
        counts = (shown >= 0) & (pixels > 0)
        present, among = _distinct_pairs(shown[counts], where[counts])
        terms["pixels"] = shown[counts], pixels[counts]
        terms["image_pixels"] = present, sizes[among]
        ignored = int(sizes.sum() - pixels[counts].sum())
    terms["images"] = _distinct_pairs(labels, image)[0], 1
    return Statistics(
        heights=(int(images.heights.min()), int(images.heights.max())),
        widths=(int(images.widths.min()), int(images.widths.max())),
        pixels=int(sizes.sum()),
        ignored_pixels=ignored,
        voids=int(np.count_nonzero(painted.pixels[~is_object])),
        stacked=stacked,
        by_label=sum_by_label(terms),
    )


def _distinct_pairs(
    labels: NDArray[np.int64], images: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    pairs = np.sort(labels << 32 | images)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return pairs >> 32, pairs & 0xFFFFFFFF
