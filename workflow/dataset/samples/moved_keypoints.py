"""Keypoints under transforms. All are (M, K, 3): x, y and visibility, which is 0 if unlabelled."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

# "left" or "right" in a name, or "l" or "r" as a word: left_eye, leftEye, L_Eye, ear.r, LEye.
_SIDE = re.compile(r"(?i:left|right|(?<![a-z])[lr](?![a-z]))|^[LR](?=[A-Z][a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def mirror_orders(categories: list[dict[str, Any]], count: int) -> NDArray[np.int64]:
    """For each label, which of so many keypoints each one is in a mirror: (labels, count).

    A class's `flip_idx` says so, or else its keypoints' names do.
    """
    orders = np.tile(np.arange(count), (len(categories), 1))
    for row, fields in zip(orders, categories, strict=True):
        order = fields.get("flip_idx")
        if not isinstance(order, list) or set(map(str, order)) != set(map(str, range(len(order)))):
            names = fields.get("keypoints")
            order = _order_by_name(list(map(str, names))) if isinstance(names, list) else []
        order = list(map(int, order))[:count]
        row[: len(order)] = [other if other < count else own for own, other in enumerate(order)]
    return orders


def _order_by_name(names: list[str]) -> list[int]:
    places = {name.lower(): place for place, name in enumerate(names)}
    others = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower() for name in names)
    return [
        place if other == names[place].lower() else places.get(other, place)
        for place, other in enumerate(others)
    ]


def move_keypoints(
    keypoints: NDArray[np.float32], step: Any, orders: NDArray[np.int64] | None
) -> NDArray[np.float32]:
    """Move them by a `Geometry`. One that leaves the frame becomes 0, 0, 0.

    orders: (M, K), from `mirror_orders`, for a step that mirrors.
    """
    points = keypoints[..., :2]
    moved = step.move_points(points)
    is_lost = ((moved < 0) | (moved > step.size[::-1])).any(axis=2)
    is_lost |= (keypoints[..., 2] == 0) & ~points.any(axis=2)
    result = np.dstack([moved, keypoints[..., 2]])
    result[is_lost] = 0
    return result if orders is None else np.take_along_axis(result, orders[..., None], axis=1)


def cover_keypoints(keypoints: NDArray[np.float32], region: NDArray[np.int64]) -> NDArray:
    """Mark the visible ones within a `Region` as labelled but hidden, which is COCO's 1."""
    x, y = np.moveaxis(keypoints[..., :2].astype(np.int64), 2, 0)
    is_covered = region.ravel().searchsorted(x << 16 | y, "right") % 2 == 1
    covered = keypoints.copy()
    covered[is_covered & (keypoints[..., 2] == 2), 2] = 1
    return covered
