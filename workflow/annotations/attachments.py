"""Fetch the masks that a batch's annotations have in other files: PNGs, or their own JSON."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow.annotations import forms
from workflow.annotations.coco import read_json
from workflow.annotations.findings import Findings
from workflow.annotations.pngs import read_segments
from workflow.annotations.source import Source
from workflow.annotations.table import Attachment, Batch
from workflow.annotations.texts import Texts


def attached_geometry(
    batch: Batch, heights: NDArray[np.int64], widths: NDArray[np.int64], findings: Findings
) -> tuple[Texts, dict[int, forms.Form]]:
    """All M segmentations as text, and by row those that come from PNGs. Sizes are (M,)."""
    annotations = batch.annotations
    texts: dict[int, bytes] = {}
    rles: dict[int, forms.Form] = {}
    for attachment, rows in _rows_by_attachment(batch):
        segments = annotations.segment[rows].tolist()
        if attachment.kind == "json":
            entries = read_json(Source(attachment.file, attachment.read())).annotations
            texts |= {
                row: bytes(entries[k].segmentation) for row, k in zip(rows, segments, strict=True)
            }
            continue
        try:
            size = heights.item(rows[0]), widths.item(rows[0])
            rles.update(zip(rows, read_segments(attachment, *size, segments), strict=True))
        except forms.Invalid as error:
            findings.reject((row, f"its {attachment.file.name} {error}") for row in rows)
    own = annotations.segmentations
    if texts:
        return Texts.join([texts.get(row) or own.text(row) for row in range(len(own))]), rles
    return own, rles


def _rows_by_attachment(batch: Batch) -> Iterator[tuple[Attachment, list[int]]]:
    rows: dict[int, list[int]] = {number: [] for number in batch.attachments}
    numbers = batch.annotations.attachment
    for row in np.flatnonzero(numbers >= 0).tolist():
        rows[numbers.item(row)].append(row)
    return ((batch.attachments[number], own) for number, own in rows.items())
