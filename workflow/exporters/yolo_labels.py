"""Write a view's objects as the lines of YOLO's label files."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset
from workflow.dataset.views import View
from workflow.exporters.contours import mask_polygons
from workflow.kernels.ragged import offsets_of, owners_of

Task = Literal["segment", "detect", "obb"]  # Ultralytics' names for the kinds of line
ClassKey = tuple[str, int]  # a name and its count so far, since two classes may have one name

# Six decimals place a vertex to a thirtieth of a pixel in the largest image.
_PATTERN = np.frombuffer(b" 0.000000", np.uint8)


def class_keys(dataset: Dataset) -> dict[int, ClassKey]:
    """What each label's class is matched by, in another store or in a model's names."""
    labels, names = sorted(dataset.category_ids), dataset.classes
    return dict(zip(labels, keys_of(names[label] for label in labels), strict=True))


def keys_of(names: Iterable[str]) -> list[ClassKey]:
    counts, keys = Counter[str](), []
    for name in names:
        counts[name] += 1
        keys.append((name, counts[name]))
    return keys


def count_rotated(view: View) -> tuple[int, int]:
    """Count the rotated boxes, and all boxes. Without masks, only those have a polygon."""
    polygons = np.diff(view.read("objects/polygon_offsets"))
    return int(np.count_nonzero(polygons)), len(polygons)


def label_files(view: View, classes: dict[int, int], task: Task) -> tuple[list[bytes], int, int]:
    """Returns each image's file, the number of objects too empty for a line, and the number of
    oriented boxes with a corner that was moved into the image. Crowds get no line.

    classes: the class index of each label.
    """
    objects, is_crowd = view.read("objects/offsets"), view.read("objects/is_crowd")
    sizes = view.sizes()[owners_of(objects), ::-1]
    moved = 0
    if task == "obb":
        corners = view.read("objects/vertices").reshape(-1, 4, 2)
        inside = (fractions := corners / sizes[:, None]).clip(0, 1)
        has_area = np.ptp(inside, axis=1).all(axis=1) & ~is_crowd
        offsets, points = offsets_of(4 * has_area), inside[has_area]
        moved = int((abs(inside - fractions) > 1e-6)[has_area].any(axis=(1, 2)).sum())
    elif task == "segment":
        polygons = mask_polygons(view, as_one=True)
        offsets = polygons.vertex_offsets[polygons.ring_offsets]
        points = polygons.vertices / sizes[owners_of(offsets)]
    else:
        boxes = view.read("objects/boxes").reshape(-1, 2, 2)
        near, far = (boxes / sizes[:, None]).clip(0, 1).transpose(1, 0, 2)
        has_area = (far > near).all(axis=1)
        offsets = offsets_of(2 * has_area)
        points = np.hstack([(near + far) / 2, far - near])[has_area]
    text, edges = _as_text(points.ravel()), (2 * len(_PATTERN) * offsets).tolist()
    labels = view.read("objects/labels").tolist()
    is_empty = (np.diff(offsets) == 0) & ~is_crowd
    has_line = (~(is_empty | is_crowd)).tolist()
    lines = [
        b"%d%s\n" % (classes[label], text[start:stop]) if is_written else b""
        for label, (start, stop), is_written in zip(labels, pairwise(edges), has_line, strict=True)
    ]
    files = [b"".join(lines[first:last]) for first, last in pairwise(objects.tolist())]
    return files, int(is_empty.sum()), moved


def _as_text(fractions: NDArray[np.float64]) -> bytes:
    """Format numbers (N,) from 0 to 1 as `_PATTERN` shows."""
    rest, text = np.rint(fractions * 1e6).astype(np.uint32), np.tile(_PATTERN, (len(fractions), 1))
    for place in (8, 7, 6, 5, 4, 3, 1):
        text[:, place] += (rest % 10).astype(np.uint8)
        rest //= 10
    return text.tobytes()
