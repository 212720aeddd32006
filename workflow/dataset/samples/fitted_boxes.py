"""Boxes after a rotation, a shear or a paste, which moving a box's corners would leave loose.

They add three columns to a composition's objects. "is_fitted" (M,) marks those whose box follows
the visible mask from then on, and "is_redrawn" (M,) those that the caller has moved in an unknown
way. "corners" (M, 4, 2) is the box as it was before its first rotation.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.affine_maps import Geometry, corners_of
from workflow.kernels.boxes.moved_boxes import turn_boxes
from workflow.kernels.masks.span_regions import Region, without
from workflow.kernels.masks.spans import Spans

Objects = dict[str, NDArray]

_ROUNDING = 0.02  # pixels


def with_fitting(objects: Objects) -> Objects:
    """With those columns."""
    if "corners" in objects:
        return objects
    boxes = objects["boxes"]
    none = np.zeros(len(boxes), np.bool_)
    return objects | {"is_fitted": none, "is_redrawn": none, "corners": corners_of(boxes)}


def with_given_boxes(objects: Objects, boxes: NDArray[np.float32]) -> Objects:
    """With the caller's boxes (M, 4). Those that differ stand as they are."""
    if "corners" in objects and (is_new := (boxes != objects["boxes"]).any(axis=1)).any():
        corners = np.where(is_new[:, None, None], corners_of(boxes), objects["corners"])
        objects = objects | {"is_fitted": objects["is_fitted"] & ~is_new, "corners": corners}
    return objects | {"boxes": boxes}


def with_own_corners(objects: Objects, polygons: list[list[NDArray]]) -> Objects:
    """With the corners of the objects that were annotated as rotated boxes."""
    corners = objects["corners"].copy()
    for row, (rings, box) in enumerate(zip(polygons, objects["boxes"], strict=True)):
        is_box = [len(ring) for ring in rings] == [4]
        if (
            is_box
            and np.abs([*rings[0].min(axis=0), *rings[0].max(axis=0)] - box).max() < _ROUNDING
        ):
            corners[row] = rings[0]
    return objects | {"corners": corners}


def moved_boxes(objects: Objects, step: Geometry) -> Objects:
    """The columns that change in a step, before any fitting."""
    if "corners" not in objects:
        return {"boxes": step.move_boxes(objects["boxes"])}
    boxes, corners = turn_boxes(objects["boxes"], objects["corners"], step.terms)
    return {"boxes": boxes, "corners": corners}


def fitted(objects: Objects, spans: Spans) -> tuple[Objects, NDArray[np.bool_]]:
    """Fit the marked boxes to `spans`. Returns also which of them have no pixel left (M,)."""
    pixels, tight = spans.measure()
    fits, boxes = objects["is_fitted"] & (pixels > 0), tight.astype(np.float32)
    if np.count_nonzero(fits) < len(fits):
        boxes = np.where(fits[:, None], boxes, objects["boxes"])
    return objects | {"boxes": boxes}, objects["is_fitted"] & ~fits


def uncovered(boxes: NDArray[np.float32], region: Region, size: tuple[int, int]) -> NDArray:
    """Shrink the boxes (M, 4) of objects without a mask to the part that a region leaves."""
    whole = np.concatenate([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])], axis=1)
    left, top, right, bottom = whole.clip(0, size[::-1] * 2).astype(np.int64).T
    rectangles = Spans.reserve(widths := np.where(bottom > top, (right - left).clip(0), 0))
    rectangles.stop += widths
    rectangles.table[:] = np.stack([left - rectangles.start, top, bottom], axis=1).repeat(widths, 0)
    rectangles.table[:, 0] += np.arange(widths.sum()).astype(np.uint16)
    (before, _), (after, tight) = rectangles.measure(), without(rectangles, region).measure()
    shrunk = boxes.clip(np.tile(tight[:, :2], 2), np.tile(tight[:, 2:], 2))
    return np.where((after < before)[:, None], shrunk, boxes)
