"""Count a view's objects, RoIs and pixels, as a store of just its images would have them."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.open_stores import OpenStore
from workflow.dataset.views import View, as_array
from workflow.kernels.boxes.extents import areas_of
from workflow.problems import Kind
from workflow.store.layout import SEMANTIC
from workflow.store.manifest import Counts
from workflow.store.stored_counts import Statistics, Terms, object_terms, sum_by_label

_Sums = tuple[dict[str, int], Terms]  # totals by name, and the counts by label


def count_view(view: View, problems: dict[Kind, int]) -> Counts:
    """It starts from each store's own counts, and reads only the images that the view has more or
    less often than most. So for nine tenths of a store it reads one tenth. Tiles are all read.

    The store does not say which images have void or stacked objects, so those counts are 0.
    """
    totals: dict[str, int] = defaultdict(int)
    classes = view.manifest.num_classes
    columns: dict[str, Any] = defaultdict(lambda: np.zeros(classes, np.int64))

    def add(sums: _Sums, times: int) -> None:
        for name, total in sums[0].items():
            totals[name] += times * total
        for name, (labels, values) in sums[1].items():
            np.add.at(columns[name], labels, times * values)

    def measure(images: View, times: int) -> None:
        with view.mapping() as each:
            for sums in each(lambda part: _measured(part[1]), images.by_partition()):
                add(sums, times)

    for store, _, own in view.by_store():
        if view.is_tiled and len(own):
            measure(own, 1)
            continue
        uses = np.bincount(as_array(own.rows) - store.start, minlength=store.images)
        if statistics := store.reader.manifest.counts.statistics:
            add(_stored(store, statistics), usual := int(np.bincount(uses).argmax()))
            uses -= usual
        for times in np.unique(uses[uses != 0]).tolist():
            measure(view.all_of([store]).take(np.flatnonzero(uses == times)), times)
    heights, widths = (
        (int(sides.min()), int(sides.max())) if len(sides) else (0, 0) for sides in view.sizes().T
    )
    terms: Terms = {name: (np.flatnonzero(n), n[n != 0]) for name, n in columns.items()}
    by_label = sum_by_label({"objects": (np.arange(0), 0)} | terms)
    statistics = Statistics(heights, widths, totals["pixels"], totals["ignored"], 0, by_label)
    return Counts(
        len(view), totals["objects"], totals["rois"], totals["targets"], problems, statistics
    )


def _stored(store: OpenStore, statistics: Statistics) -> _Sums:
    counts, columns = store.reader.manifest.counts, dict(statistics.columns())
    labels = store.labels[columns.pop("label")]
    totals = {
        "objects": counts.objects,
        "rois": counts.rois,
        "targets": counts.mask_targets,
        "pixels": statistics.pixels,
        "ignored": statistics.ignored_pixels,
    }
    return totals, {name: (labels, values) for name, values in columns.items()}


def _measured(view: View) -> _Sums:
    """view: of one partition."""
    from workflow.dataset.view_masks import object_masks  # It needs Numba.

    arrays, sizes = view.manifest.layout.arrays, view.sizes().prod(axis=1)
    labels, images = view.read("objects/labels").astype(np.int64), view.object_images()
    pixels = object_masks(view).spans.measure()[0]
    areas = np.where(view.read("objects/has_mask"), pixels, areas_of(view.read("objects/boxes")))
    totals = {"objects": len(labels), "pixels": int(sizes.sum())}
    terms = object_terms(labels, view.read("objects/is_crowd"), areas)
    pairs = labels << 32 | images
    if "rois/boxes" in arrays:
        is_positive = view.read("rois/matches") >= 0
        terms["rois"] = view.read("rois/labels")[is_positive], 1
        totals |= {"rois": len(is_positive), "targets": view.read("rois/mask_offsets").item(-1)}
    if SEMANTIC in arrays:
        values, counts = zip(*map(_pixel_counts, view.masks(SEMANTIC)), strict=True)
        where = np.repeat(np.arange(len(view)), list(map(len, values)))
        shown, pixels = np.concatenate(values), np.concatenate(counts)
        terms |= {"pixels": (shown, pixels), "image_pixels": (shown, sizes[where])}
        totals["ignored"] = int(sizes.sum() - pixels.sum())
        pairs = np.append(pairs, where[shown == 0])  # The background has pixels, but no objects.
    terms["images"] = np.unique(pairs) >> 32, 1
    return totals, terms


def _pixel_counts(mask: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The labels (K,) in a mask and their pixels (K,). Counting runs is quicker than pixels."""
    flat = mask.ravel()
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), len(flat) - 1)
    labels, lengths = flat[ends], np.diff(ends, prepend=-1)
    is_counted = labels != np.iinfo(mask.dtype).max
    counts = np.bincount(labels[is_counted], lengths[is_counted]).astype(np.int64)
    return np.flatnonzero(counts), counts[counts > 0]
