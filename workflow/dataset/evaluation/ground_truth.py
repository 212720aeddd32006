"""Build the entries of a COCO instances document, for `to_coco` and for the export."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import workflow
from workflow.dataset.evaluation.coco_ids import Numbering
from workflow.dataset.whole_columns import image_column
from workflow.ids import Id
from workflow.store.reader import StoreReader

if TYPE_CHECKING:
    from workflow.dataset.dataset import Dataset

# What `annotation_entries` needs of a partition: its images' ids, its objects', and the labels'.
PartitionIds = tuple[Sequence[int], Numbering, dict[int, int]]


class _Rle(msgspec.Struct, gc=False):
    size: list[int]
    counts: str


class Annotation(msgspec.Struct, gc=False, omit_defaults=True):
    """segmentation: an empty list for an object that has only a box."""

    id: int
    image_id: int
    category_id: int
    iscrowd: int
    area: float
    bbox: list[float]
    segmentation: _Rle | list[float]
    difficult: int = 0
    original_id: Id | None = None


def coco_document(dataset: "Dataset") -> dict[str, Any]:
    """What `json.load` would give for the exported file. It shares nothing with the data set."""

    def entries(partition: int) -> list[dict[str, Any]]:
        return msgspec.to_builtins(annotation_entries(dataset.reader, partition, *ids[partition]))

    ids = partition_ids(dataset)
    with dataset.reader.mapping() as each:
        annotations = [entry for part in each(entries, range(len(ids))) for entry in part]
    return document_head(dataset) | {"annotations": annotations}


def document_head(dataset: "Dataset") -> dict[str, Any]:
    """All of the document but its annotations."""
    return {
        "info": {"description": f"Exported by mask-workflow {workflow.__version__}"},
        "licenses": [],
        "categories": _categories(dataset),
        "images": _images(dataset),
    }


def partition_ids(dataset: "Dataset") -> list[PartitionIds]:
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
) -> list[Annotation]:
    """One for each of the partition's objects, with its whole mask as RLE."""
    ids, originals = objects

    def column(name: str, length: int = len(ids)) -> NDArray:
        return reader.rows(f"objects/{name}", partition, 0, length)

    sizes = list(map(list, reader.sizes(partition)))
    images = np.repeat(np.arange(len(image_ids)), np.diff(column("offsets", len(image_ids) + 1)))
    edges = column("rle_offsets", len(ids) + 1).tolist()
    text = column("rle", edges[-1]).tobytes().decode()
    corners = column("boxes")
    near = _shortest(corners[:, :2], 0)
    boxes = np.hstack([near, _shortest(corners[:, 2:], near)])
    columns = (
        images, column("labels"), column("is_crowd").view(np.uint8), _shortest(column("areas"), 0),
        boxes, column("has_mask"), column("is_difficult").view(np.uint8),
    )  # fmt: skip
    entries = [
        Annotation(
            id_, image_ids[image], category_ids[label], crowd, area, box,
            _Rle(sizes[image], text[start:stop]) if has_mask else [], difficult,
        )
        for id_, (start, stop), image, label, crowd, area, box, has_mask, difficult in zip(
            ids, pairwise(edges), *(each.tolist() for each in columns), strict=True
        )
    ]  # fmt: skip
    for entry, original in zip(entries, originals, strict=False):
        entry.original_id = original
    return entries


def _shortest(stored: NDArray[np.float32], base: NDArray | int) -> NDArray[np.float64]:
    """What gives `stored` again when added to `base`, of its shape: to two decimals if it can."""
    exact = stored.astype(np.float64) - base
    short = exact.round(2)
    return np.where((base + short).astype(np.float32) == stored, short, exact)


def _images(dataset: "Dataset") -> list[dict[str, Any]]:
    ids, originals = dataset._coco_ids.images
    heights, widths = (image_column(dataset, side).tolist() for side in ("height", "width"))
    images = [
        {"id": id_, "file_name": name, "height": height, "width": width}
        for id_, name, height, width in zip(ids, dataset._file_names, heights, widths, strict=True)
    ]
    for image, original in zip(images, originals, strict=False):
        image["original_id"] = original
    return images


def _categories(dataset: "Dataset") -> list[dict[str, Any]]:
    classes = {entry.label: entry for entry in reversed(dataset._manifest.classes)}
    ids, originals = dataset._coco_ids.categories, dataset._category_ids
    return [
        {"id": id_, "name": classes[label].name, "isthing": int(not classes[label].is_stuff)}
        | ({"original_id": originals[label]} if dataset._coco_ids.has_new_categories else {})
        for label, id_ in ids.items()
    ]
