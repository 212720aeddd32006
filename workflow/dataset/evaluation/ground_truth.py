"""Build the entries of a COCO instances document, for `to_coco` and for the export."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

import workflow
from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.evaluation.coco_ids import Numbering
from workflow.dataset.views import View
from workflow.fields import NESTED, decode_fields, rotation_of
from workflow.schema import ATTRIBUTES, METADATA, Column, Level, input_columns

# What `annotation_entries` needs of part of a view: its images' ids, its objects', and the labels';
# and the number of keypoints of each label that names them.
PartIds = tuple[Sequence[int], Numbering, dict[int, int], dict[int, int]]

_CATEGORY_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")  # of LVIS's images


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
        *((name, Any, None) for name in ("original_id", "keypoints", "num_keypoints")),
    ],
    rename={each.name: str(each.coco) for each in _OPTIONAL[Level.OBJECT]},
    omit_defaults=True,
    gc=False,
)


def coco_document(dataset: DatasetInfo) -> dict[str, Any]:
    """Build a new COCO dict, equal to what `json.load` gives for the exported file."""

    def entries(part: tuple[NDArray[np.int64], View]) -> list[dict[str, Any]]:
        return msgspec.to_builtins(annotation_entries(part[1], *ids_at(part[0])))

    view, ids_at = dataset._view, part_ids(dataset, dataset._coco_ids.annotations())
    with view.mapping() as each:
        annotations = [entry for part in each(entries, view.in_order()) for entry in part]
    return document_head(dataset) | {"annotations": annotations}


def document_head(dataset: DatasetInfo) -> dict[str, Any]:
    """The COCO document without its annotations."""
    return {
        "info": {"description": f"Exported by mask-workflow {workflow.__version__}"},
        "licenses": [],
        "categories": _categories(dataset),
        "images": _images(dataset),
    }


def part_ids(dataset: DatasetInfo, objects: Numbering) -> Callable[[NDArray[np.int64]], PartIds]:
    """A function that gives the ids for consecutive positions (K,). objects: all of theirs."""
    ids, offsets = dataset._coco_ids, dataset._view.read("objects/offsets")
    named = {
        label: len(fields["keypoints"])
        for label, fields in enumerate(dataset.categories)
        if isinstance(fields.get("keypoints"), list)
    }

    def ids_at(positions: NDArray[np.int64]) -> PartIds:
        start, stop = positions.item(0), positions.item(-1) + 1
        own = objects.part(offsets.item(start), offsets.item(stop))
        return ids.images.ids[start:stop], own, ids.categories, named

    return ids_at


def annotation_entries(
    view: View,
    image_ids: Sequence[int],
    objects: Numbering,
    category_ids: dict[int, int],
    keypoint_counts: dict[int, int],
    polygons: list[list[list[float]]] | None = None,
) -> list[Any]:
    """A COCO annotation for each of the view's objects, with its whole mask as RLE.

    polygons: for each object, those to give in place of its RLE.
    """
    ids, originals = objects

    def column(name: str) -> NDArray:
        return view.read(f"objects/{name}")

    sizes, images = view.sizes().tolist(), view.object_images().tolist()
    corners = column("boxes")
    near = _shortest(corners[:, :2], 0)
    boxes = np.hstack([near, _shortest(corners[:, 2:], near)])
    box_areas = boxes[:, 2:].prod(axis=1).astype(np.float32)
    areas = column("areas")  # COCOeval takes sizes from these, so a box alone gives its own.
    areas = np.where(column("has_mask") | (areas != 0), areas, box_areas)
    masks: Any = polygons
    if masks is None:
        edges = column("rle_offsets").tolist()
        text = column("rle").tobytes().decode("latin-1")
        masks = [
            _Rle(sizes[image], text[start:stop]) if has_mask else []
            for image, (start, stop), has_mask in zip(
                images, pairwise(edges), column("has_mask").tolist(), strict=True
            )
        ]
    fields = (
        ids, [image_ids[image] for image in images],
        [category_ids[label] for label in column("labels").tolist()],
        column("is_crowd").view(np.uint8).tolist(), _shortest(areas, 0).tolist(),
        boxes.tolist(), masks,
        *(_json_values(each, column(each.name)) for each in _OPTIONAL[Level.OBJECT]),
    )  # fmt: skip
    entries = list(map(_Annotation, *fields))
    for entry, original in zip(entries, originals, strict=False):
        entry.original_id = original
    if view.manifest.layout.keypoints:
        named = [keypoint_counts.get(label, 0) for label in column("labels").tolist()]
        _add_keypoints(entries, column("keypoints"), named)
    if ATTRIBUTES in view.manifest.layout.arrays:
        texts = view.read(ATTRIBUTES)
        return list(map(_with_attributes, entries, map(decode_fields, texts)))
    return entries


def _add_keypoints(entries: list[Any], keypoints: NDArray[np.float32], named: list[int]) -> None:
    """keypoints: (M, K, 3). named: how many each object's class names, which COCOeval needs."""
    is_set = keypoints.any(axis=2)
    used = (is_set * np.arange(1, is_set.shape[1] + 1)).max(axis=1).tolist()
    labelled = (keypoints[..., 2] > 0).sum(axis=1).tolist()
    numbers = _shortest(keypoints.reshape(len(entries), 3 * is_set.shape[1]), 0)
    values = numbers.astype(object)
    values[numbers % 1 == 0] = numbers[numbers % 1 == 0].astype(np.int64)
    for entry, own, last, count, shown in zip(entries, values, used, named, labelled, strict=True):
        if length := 3 * (max(last, count) if count or not last else len(own) // 3):
            entry.keypoints = own[:length].tolist() + [0] * (length - len(own))
            entry.num_keypoints = shown


def _with_attributes(entry: Any, fields: dict[str, Any]) -> Any:
    if not fields:
        return entry
    if not entry.segmentation and rotation_of(fields):
        # The bbox encloses the rotated box, so a reader must not turn it again.
        fields["rotation"] = fields[NESTED].pop("rotation")
    own = msgspec.to_builtins(entry)
    return own | fields | own


def _json_values(column: Column, rows: NDArray) -> list[Any]:
    """Each row as a number, or as a flat list if the column has a shape; None if it is missing."""
    rows = rows.reshape(len(rows), math.prod(column.shape.values()))
    is_nan, present = rows != rows, np.flatnonzero(~column.is_missing(rows))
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
    heights, widths = (
        dataset._view.read(f"images/{side}").tolist() for side in ("height", "width")
    )
    images = [
        {"id": id_, "file_name": name, "height": height, "width": width}
        for id_, name, height, width in zip(ids, dataset._file_names, heights, widths, strict=True)
    ]
    for column in _OPTIONAL[Level.IMAGE]:
        values = _json_values(column, dataset._view.read(column.path))
        for image, value in zip(images, values, strict=True):
            if value is not None:
                image[str(column.coco)] = value
    for image, original in zip(images, originals, strict=False):
        image["original_id"] = original
    if METADATA in dataset._layout.arrays:
        pairs = zip(images, dataset._view.read(METADATA), strict=True)
        images = [image | decode_fields(text) | image for image, text in pairs]
        _renumber_category_lists(dataset, images)
    return images


def _renumber_category_lists(dataset: DatasetInfo, images: list[dict[str, Any]]) -> None:
    ids = dataset._coco_ids
    for store, positions, _ in dataset._view.by_store():
        classes = store.reader.manifest.classes
        if ids.has_new_categories or classes != dataset._manifest.classes:
            new = {
                str(entry.category_id): ids.categories[store.labels.item(entry.label)]
                for entry in reversed(classes)
            }
            for position, name in product(positions.tolist(), _CATEGORY_LISTS):
                if isinstance((image := images[position]).get(name), list):
                    image[name] = [new[old] for old in map(str, image[name]) if old in new]


def _categories(dataset: DatasetInfo) -> list[dict[str, Any]]:
    classes = {entry.label: entry for entry in reversed(dataset._manifest.classes)}
    ids, originals = dataset._coco_ids.categories, dataset._category_ids
    fields = dataset.categories
    return [
        {"id": id_, "name": classes[label].name, "isthing": int(not classes[label].is_stuff)}
        | {
            key: value
            for key, value in fields[label].items()
            if key not in ("id", "name", "isthing")
        }
        | ({"original_id": originals[label]} if dataset._coco_ids.has_new_categories else {})
        for label, id_ in ids.items()
    ]
