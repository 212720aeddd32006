"""Write a partition's objects as the lines of YOLO's label files."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.exporters.contours import mask_polygons
from workflow.kernels.ragged import offsets_of, owners_of
from workflow.store.reader import StoreReader

# Six decimals place a vertex to a thirtieth of a pixel in the largest image.
_PATTERN = np.frombuffer(b" 0.000000", np.uint8)


def label_files(
    reader: StoreReader, partition: int, classes: dict[int, int], as_polygons: bool
) -> tuple[list[bytes], int]:
    """Returns each image's file, and the number of objects that have no line.

    classes: the class index of each label. Unless `as_polygons`, the lines are boxes.
    """
    sizes = np.array(reader.sizes(partition))[:, ::-1]
    objects = reader.rows("objects/offsets", partition, 0, len(sizes) + 1)
    sizes = sizes[owners_of(objects)]
    if as_polygons:
        polygons = mask_polygons(reader, partition, as_one=True)
        offsets = polygons.vertex_offsets[polygons.ring_offsets]
        points = polygons.vertices / sizes[owners_of(offsets)]
    else:
        boxes = reader.rows("objects/boxes", partition, 0, len(sizes)).reshape(-1, 2, 2)
        near, far = (boxes / sizes[:, None]).clip(0, 1).transpose(1, 0, 2)
        has_area = (far > near).all(axis=1)
        offsets = offsets_of(2 * has_area)
        points = np.hstack([(near + far) / 2, far - near])[has_area]
    text, edges = _as_text(points.ravel()), (2 * len(_PATTERN) * offsets).tolist()
    labels = reader.rows("objects/labels", partition, 0, len(sizes)).tolist()
    lines = [
        b"%d%s\n" % (classes[label], text[start:stop]) if stop > start else b""
        for label, (start, stop) in zip(labels, pairwise(edges), strict=True)
    ]
    files = [b"".join(lines[first:last]) for first, last in pairwise(objects.tolist())]
    return files, lines.count(b"")


def _as_text(fractions: NDArray[np.float64]) -> bytes:
    """Format numbers (N,) from 0 to 1 as `_PATTERN` shows."""
    rest, text = np.rint(fractions * 1e6).astype(np.uint32), np.tile(_PATTERN, (len(fractions), 1))
    for place in (8, 7, 6, 5, 4, 3, 1):
        text[:, place] += (rest % 10).astype(np.uint8)
        rest //= 10
    return text.tobytes()
