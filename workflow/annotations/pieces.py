"""Read a batch's outlines on a worker: from its formats' pieces, and from attached files."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.findings import Findings
from workflow.annotations.table import Batch
from workflow.formats.documents import Attachment
from workflow.formats.mask_pngs import read_segments
from workflow.formats.outlines import read_outlines
from workflow.formats.protocol import Format
from workflow.formats.segmentations import Segmentations
from workflow.formats.shapes.drawings import Drawing
from workflow.formats.texts import Texts
from workflow.formats.values import Invalid


def read_segmentations(
    batch: Batch,
    heights: NDArray[np.int64],
    widths: NDArray[np.int64],
    findings: Findings,
    rasteriser: str,
) -> Segmentations:
    """heights, widths: (M,), of each annotation's image."""

    def size_of(row: int) -> tuple[int, int]:
        return heights.item(row), widths.item(row)

    annotations = batch.annotations
    values: list[Any] = [None] * len(annotations)
    for attachment, rows in _rows_by_attachment(batch):
        segments = annotations.segment[rows].tolist()
        try:
            for row, rle in zip(
                rows, read_segments(attachment, *size_of(rows[0]), segments), strict=True
            ):
                values[row] = rle
        except Invalid as error:
            findings.reject((row, f"its {attachment.file.name} {error}") for row in rows)
    in_bulk, layers = [], {}
    for format, own in _pieces_by_format(batch):
        is_unread = findings.kept & (np.diff(own.offsets) > 1)
        if (polygons := format.read_polygons(own)) is not None:
            in_bulk.append(polygons)
            is_unread &= np.diff(polygons.ring_offsets) == 0
        for row in np.flatnonzero(is_unread).tolist():
            try:
                value = format.read(own.text(row), *size_of(row))
                if isinstance(value, Drawing):
                    if value.z_orders:
                        layers[row] = value.layers(rasteriser, *size_of(row))
                    value = value.outline(rasteriser, *size_of(row))
                values[row] = value
            except ValueError as error:
                findings.reject([(row, str(error))])
    outlines = read_outlines(values, size_of)
    for polygons in in_bulk:
        outlines = outlines._replace(polygons=polygons.joined(outlines.polygons))
    return replace(Segmentations.of(outlines, findings), layers=layers)


def _rows_by_attachment(batch: Batch) -> Iterator[tuple[Attachment, list[int]]]:
    rows: dict[int, list[int]] = {}
    numbers = batch.annotations.attachment
    for row in np.flatnonzero(numbers >= 0).tolist():
        rows.setdefault(numbers.item(row), []).append(row)
    return ((batch.attachments[number], own) for number, own in rows.items())


def _pieces_by_format(batch: Batch) -> Iterator[tuple[Format, Texts]]:
    """Each format, with all M pieces. Those of other formats are empty."""
    origins, pieces = batch.origins, batch.annotations.pieces
    formats = {type(origin.format): origin.format for origin in origins}
    for kind, format in formats.items():
        if len(formats) == 1:
            yield format, pieces
        else:
            is_own = [
                type(origins[file].format) is kind for file in batch.annotations.file.tolist()
            ]
            yield format, Texts.join([pieces.text(row) * own for row, own in enumerate(is_own)])
