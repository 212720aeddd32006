"""Which objects a tile has: for one tile as it is cropped, and for many at once."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.sources import Source
from workflow.dataset.view_masks import object_masks
from workflow.dataset.views import View
from workflow.kernels.boxes.box_pairs import overlapping_pairs
from workflow.kernels.masks.span_overlaps import measure_within
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of

_OBJECTS_AT_ONCE = 20_000  # whose masks are decoded together, unless one image has more


def cropped(
    source: Source, frame: list[int], window: tuple[int, ...], min_visibility: float
) -> Composition:
    """Crop a stored image to a tile's frame. Both that and the window are x1 y1 x2 y2."""
    (left, top, right, bottom), value = frame, Composition.of(source)
    place = left, top, right - left, bottom - top
    value = value.near(value.window(*place))[0]
    boxes, spans = value.objects["boxes"], value.source.get("spans")
    whole, windows = spans.measure()[0], np.full((len(boxes), 4), window)
    keep, boxes = _shown(spans, whole, boxes, windows, min_visibility)
    return value.with_columns({"boxes": boxes}).cropped(*place, keep)


def tile_objects(
    images: View, owners: NDArray[np.int64], frames: NDArray, min_visibility: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Find the objects that `cropped` keeps for each of N tiles.

    owners: (N,), each tile's position in `images`. frames: (N, 4).
    Returns their rows in the columns of `images`, tile after tile; and offsets (N + 1,).
    """
    firsts, order = images.read("objects/offsets"), owners.argsort(kind="stable")
    cuts = [*np.unique(firsts[:-1] // _OBJECTS_AT_ONCE, return_index=True)[1].tolist(), len(images)]
    edges = owners.searchsorted(cuts, sorter=order).tolist()
    found = [np.empty((2, 0), np.int64)]
    for (start, stop), (first, last) in zip(pairwise(cuts), pairwise(edges), strict=True):
        part, tiles = images.take(slice(start, stop)), order[first:last]
        own, rows = _pairs(part, owners[tiles] - start, frames[tiles], min_visibility)
        found.append(np.stack([tiles[own], rows + firsts[start]]))
    tiles, rows = np.hstack(found)
    offsets = offsets_of(np.bincount(tiles, minlength=len(owners)))
    return rows[tiles.argsort(kind="stable")], offsets


def _pairs(
    images: View, owners: NDArray[np.int64], frames: NDArray, min_visibility: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Tiles (P,) and the objects (P,) that they have. The latter rise."""
    limits, groups = np.tile(images.sizes()[:, ::-1], 2), images.object_images()
    windows, boxes = np.minimum(frames, limits[owners]), images.read("objects/boxes")
    whole, tight = (spans := object_masks(images).spans).measure()
    extents = np.where(whole[:, None] > 0, tight, boxes.clip(0, limits[groups]))
    rows, tiles = overlapping_pairs(extents, groups, windows, owners)
    keep, _ = _shown(spans.select(rows), whole[rows], boxes[rows], windows[tiles], min_visibility)
    return tiles[keep], rows[keep]


def _shown(
    spans: Spans, whole: NDArray, boxes: NDArray, windows: NDArray, min_visibility: float
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Whether enough of each mask is in its window, or of the box where there is no mask: (M,).

    whole: (M,), the masks' pixels. boxes, windows: (M, 4).
    Returns the boxes too. One that misses the part of its mask in the window is put around that.
    """
    pixels, tight = measure_within(spans, windows)
    inside = np.minimum(boxes[:, 2:], windows[:, 2:]) - np.maximum(boxes[:, :2], windows[:, :2])
    misses = np.minimum(inside[:, 0], inside[:, 1]) <= 0
    keep = np.where(whole, pixels > 0, ~misses)
    if min_visibility:
        sides = boxes[:, 2:].astype(np.float64) - boxes[:, :2]
        shown, full = np.where(whole, [pixels, whole], [inside.prod(axis=1), sides.prod(axis=1)])
        keep[keep] = shown[keep] / full[keep] >= min_visibility
    return keep, np.where(misses[:, None], tight.astype(np.float32), boxes)
