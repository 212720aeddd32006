"""CVAT's COCO files keep a rotated box unrotated, with `rotation` among its attributes."""

import re

import msgspec
import numpy as np

from workflow.fields import decode_fields, rotation_of
from workflow.formats.documents import Document
from workflow.formats.values import rotated_corners
from workflow.limits import MAX_COORDINATE

_NOT_ZERO = re.compile(rb'"rotation"\s*:\s*+(?!0(?:\.0+)?[\s,}])')
_DIGIT = re.compile(rb"\d")


def rotate_boxes(document: Document) -> None:
    """Give each rotated box without a segmentation its corners as a piece."""
    rows = document.annotations
    if "attributes" not in rows:
        return
    texts = rows["attributes"][:]
    if not (found := texts.matching(_NOT_ZERO)):
        return
    pieces, is_box = list(rows["piece"]), [False] * rows.count
    for row in found:
        x, y, width, height = box = document.boxes[4 * row : 4 * row + 4]
        degrees = rotation_of(decode_fields(texts.text(row)))
        is_usable = any(box) and min(width, height) >= 0 and np.abs(box).max() <= MAX_COORDINATE
        if degrees and is_usable and not _DIGIT.search(pieces[row]):
            corners = rotated_corners(x, y, width, height, degrees)
            pieces[row], is_box[row] = msgspec.json.encode(corners), True
    rows.update(piece=pieces, is_box=is_box)
