"""CVAT's COCO files keep a rotated box unrotated, with `rotation` among its attributes."""

import re

import msgspec
import numpy as np

from workflow.fields import decode_fields, rotation_of
from workflow.formats.documents import Document
from workflow.formats.values import rotated_corners

_NOT_ZERO = re.compile(rb'"rotation"\s*:\s*+(?!0(?:\.0+)?[\s,}])')
_DIGIT = re.compile(rb"\d")


def rotate_boxes(document: Document) -> None:
    """Give each rotated box without a segmentation its corners as a piece."""
    rows = document.annotations
    if "attributes" not in rows:
        return
    texts = rows["attributes"][:]
    places = [found.start() for found in _NOT_ZERO.finditer(texts.content.data)]
    if not places:
        return
    pieces, is_box = list(rows["piece"]), [False] * rows.count
    for row in np.unique(np.searchsorted(texts.offsets, places, "right") - 1).tolist():
        box = document.boxes[4 * row : 4 * row + 4]
        degrees = rotation_of(decode_fields(texts.text(row)))
        is_usable = np.isfinite(box).all() and min(box[2:]) >= 0 and any(box)
        if degrees and is_usable and not _DIGIT.search(pieces[row]):
            pieces[row], is_box[row] = msgspec.json.encode([rotated_corners(*box, degrees)]), True
    rows.update(piece=pieces, is_box=is_box)
