"""Build the entries of a COCO instances document, for `to_coco` and for the export."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import workflow
from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.evaluation.coco_ids import Numbering
from workflow.dataset.whole_columns import image_column
from workflow.schema import Column, Level, input_columns
from workflow.store.reader import StoreReader

# What `annotation_entries` needs of a partition: its images' ids, its objects', and the labels'.
PartitionIds = tuple[Sequence[int], Numbering, dict[int, int]]


class _Rle(msgspec.Struct, gc=False):
    size: list[int]
    counts: str


# COCO requires these two, so they are written even where they have the missing value.
_REQUIRED = ("iscrowd", "area")
_OPTIONAL = {
    level: [each for each in input_columns(level).values() if each.coco not in (None, *_REQUIRED)]
    for level in (Level.IMAGE, Level.OBJECT)
}
# segmentation: an empty list for an object that has only a box. A field that is None is left out.
_Annotation: Any = msgspec.defstruct(
    "_Annotation",
    [
        *("id", "image_id", "category_id", *_REQUIRED, "bbox", "segmentation"),
        *((each.name, Any, None) for each in _OPTIONAL[Level.OBJECT]),
        ("original_id", Any, None),
    ],
    rename={each.name: str(each.coco) for each in _OPTIONAL[Level.OBJECT]},
    omit_defaults=True,
    gc=False,
)


def coco_document(dataset: DatasetInfo) -> dict[str, Any]:
    """Build a new COCO dict, equal to what `json.load` gives for the exported file."""

    def entries(partition: int) -> list[dict[str, Any]]:
        return msgspec.to_builtins(annotation_entries(dataset.reader, partition, *ids[partition]))

    ids = partition_ids(dataset)
    with dataset.reader.mapping() as each:
        annotations = [entry for part in each(entries, range(len(ids))) for entry in part]
    return document_head(dataset) | {"annotations": annotations}


def document_head(dataset: DatasetInfo) -> dict[str, Any]:
    """The COCO document without its annotations."""
    return {
        "info": {"description": f"Exported by mask-workflow {workflow.__version__}"},
        "licenses": [],
        "categories": _categories(dataset),
        "images": _images(dataset),
    }


def partition_ids(dataset: DatasetInfo) -> list[PartitionIds]:
    ids, size = dataset._coco_ids, dataset._layout.partition_size
    return [
        (ids.images.ids[partition * size : (partition + 1) * size], objects, ids.categories)
        for partition, objects in enumerate(ids.annotations())
    ]


def annotation_entries(
    reader: StoreReader,
    partition: int,
    image_ids: Sequence[int],
    objects: Numbering,
    category_ids: dict[int, int],
) -> list[Any]:
    """A COCO annotation for each of the partition's objects, with its whole mask as RLE."""
    ids, originals = objects

    def column(name: str, length: int = len(ids)) -> NDArray:
        return reader.rows(f"objects/{name}", partition, 0, length)

    sizes = list(map(list, reader.sizes(partition)))
    counts = np.diff(column("offsets", len(image_ids) + 1))
    images = np.repeat(np.arange(len(image_ids)), counts).tolist()
    edges = column("rle_offsets", len(ids) + 1).tolist()
    text = column("rle", edges[-1]).tobytes().decode("latin-1")
    corners = column("boxes")
    near = _shortest(corners[:, :2], 0)
    boxes = np.hstack([near, _shortest(corners[:, 2:], near)])
    masks: list[Any] = [
        _Rle(sizes[image], text[start:stop]) if has_mask else []
        for image, (start, stop), has_mask in zip(
            images, pairwise(edges), column("has_mask").tolist(), strict=True
        )
    ]
    fields = (
        ids, [image_ids[image] for image in images],
        [category_ids[label] for label in column("labels").tolist()],
        column("is_crowd").view(np.uint8).tolist(), _shortest(column("areas"), 0).tolist(),
        boxes.tolist(), masks,
        *(_json_values(each, column(each.name)) for each in _OPTIONAL[Level.OBJECT]),
    )  # fmt: skip
    entries = list(map(_Annotation, *fields))
    for entry, original in zip(entries, originals, strict=False):
        entry.original_id = original
    return entries


def _json_values(column: Column, rows: NDArray) -> list[Any]:
    """Each row as a number, or as a flat list if the column has a shape; None if it is missing."""
    rows = rows.reshape(len(rows), math.prod(column.shape.values()))
    is_nan = rows != rows
    present = np.flatnonzero(~(is_nan | (rows == column.missing)).all(axis=1))
    kept = rows[present]
    if kept.dtype == np.float32:
        kept = _shortest(kept, 0)
    kept = (kept.view(np.uint8) if kept.dtype == np.bool_ else kept).astype(object)
    kept[is_nan[present]] = None  # JSON has no NaN.
    values = [None] * len(rows)
    for row, value in zip(present.tolist(), kept.tolist(), strict=True):
        values[row] = value if column.shape else value[0]
    return values


def _shortest(stored: NDArray[np.float32], base: NDArray | int) -> NDArray[np.float64]:
    """`stored - base`, rounded to two decimals wherever adding `base` still gives `stored`."""
    exact = stored.astype(np.float64) - base
    short = exact.round(2)
    return np.where((base + short).astype(np.float32) == stored, short, exact)


def _images(dataset: DatasetInfo) -> list[dict[str, Any]]:
    ids, originals = dataset._coco_ids.images
    heights, widths = (image_column(dataset.reader, side).tolist() for side in ("height", "width"))
    images = [
        {"id": id_, "file_name": name, "height": height, "width": width}
        for id_, name, height, width in zip(ids, dataset._file_names, heights, widths, strict=True)
    ]
    for column in _OPTIONAL[Level.IMAGE]:
        values = _json_values(column, image_column(dataset.reader, column.name))
        for image, value in zip(images, values, strict=True):
            if value is not None:
                image[str(column.coco)] = value
    for image, original in zip(images, originals, strict=False):
        image["original_id"] = original
    return images


def _categories(dataset: DatasetInfo) -> list[dict[str, Any]]:
    classes = {entry.label: entry for entry in reversed(dataset._manifest.classes)}
    ids, originals = dataset._coco_ids.categories, dataset._category_ids
    return [
        {"id": id_, "name": classes[label].name, "isthing": int(not classes[label].is_stuff)}
        | ({"original_id": originals[label]} if dataset._coco_ids.has_new_categories else {})
        for label, id_ in ids.items()
    ]
