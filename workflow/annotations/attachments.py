"""Fetch the masks that a batch's annotations have in other files: PNGs, or their own JSON."""

import io
from array import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow.annotations import forms
from workflow.annotations.coco import read_json
from workflow.annotations.findings import Findings
from workflow.annotations.photographs import open_picture
from workflow.annotations.source import Source
from workflow.annotations.table import Attachment, Batch
from workflow.annotations.texts import Texts

# VOC's palette deals an index's bits out to red, green and blue, from their highest bit down.
_BITS = np.arange(8)
_VOC_COLOURS = ((np.arange(256)[:, None] >> _BITS & 1) << 8 * (_BITS % 3) + 7 - _BITS // 3).sum(1)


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
            pixels = _decode(attachment, heights.item(rows[0]), widths.item(rows[0]))
            rles.update(zip(rows, _encode(attachment, pixels, segments), strict=True))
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


def _decode(png: Attachment, height: int, width: int) -> NDArray:
    """Each pixel's segment (height, width, 1), or its colour (height, width, 3)."""
    content = io.BytesIO(png.read().data)
    try:
        with open_picture(content, ["PNG"]) as picture:
            if picture.size != (width, height):
                raise forms.Invalid(
                    f"is {picture.height} x {picture.width}, but its image is {height} x {width}"
                )
            is_indexed = picture.mode == "P" and png.kind == "voc"
            if is_indexed or picture.mode in ("L", "I", "I;16", "RGB"):
                return np.atleast_3d(picture)  # type: ignore[call-overload]
            return np.asarray(picture.convert("RGB"))
    except (OSError, SyntaxError) as error:
        raise forms.Invalid(f"is not a whole PNG ({type(error).__name__})") from None


def _runs_down_columns(pixels: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The R runs' edges (R + 1,) and values (R,); a colour is R + 256 G + 65536 B.

    Only the changes are put in column order, which is much less work than turning the picture.
    """
    height, width, channels = pixels.shape
    rows, columns = np.divmod(np.flatnonzero(pixels[1:] != pixels[:-1]) // channels, width)
    starts = np.sort(np.append(columns * height + rows + 1, np.arange(width) * height))
    values = pixels[starts % height, starts // height] @ (256 ** np.arange(channels))
    is_new = np.append(True, values[1:] != values[:-1])
    return np.append(starts[is_new], height * width), values[is_new]


def _encode(png: Attachment, pixels: NDArray, segments: list[int]) -> list[forms.Rle]:
    edges, values = _runs_down_columns(pixels)
    is_coloured = png.kind == "voc" and pixels.shape[2] > 1
    value_of = _VOC_COLOURS.item if is_coloured else int
    if unlisted := set(values.tolist()) - {0, *map(value_of, png.segments)}:
        raise forms.Invalid(f"has pixels of a segment {min(unlisted)}, which is not listed")
    rles = []
    for segment in segments:
        runs = np.flatnonzero(values == value_of(segment))
        bounds = np.empty(2 * len(runs) + 2, np.int64)
        bounds[0], bounds[1:-1:2], bounds[2:-1:2], bounds[-1] = (
            0,
            edges[runs],
            edges[runs + 1],
            edges[-1],
        )
        rles.append(forms.Rle(array("q", (bounds[1:] - bounds[:-1]).tobytes())))
    return rles
