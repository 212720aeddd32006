"""Put the caller's own image, masks, boxes or labels in place of a sample's."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset.samples import fitted_boxes
from workflow.dataset.samples.affine_maps import AxisAligned
from workflow.dataset.samples.assignments import checked, checked_image
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.mask_layers import Layer, count_objects
from workflow.dataset.samples.sources import OBJECT_COLUMNS
from workflow.kernels.masks.merge import KEEP_OVERLAPS, merged_pixels
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.kernels.masks.spans import Spans
from workflow.ops.painting import make_palette, painting_order
from workflow.store.layout import mask_dtype


class NewObjects:
    """A source of objects that no store has. Each is its own RoI."""

    def __init__(self, size: tuple[int, int], columns: dict[str, Any], spans: Spans) -> None:
        boxes, labels, count = columns["boxes"], columns["labels"], len(spans)
        self.size, pixels = size, spans.measure()[0]
        areas = np.where(pixels, pixels, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
        self._values: dict[str, Any] = {
            name: np.full((count, *each.shape.values()), each.missing or 0, each.dtype)
            for name, each in OBJECT_COLUMNS.items()
        }
        self._values |= columns | {
            "areas": areas.astype(np.float32),
            "spans": spans,
            "annotation_ids": [None] * count,
            "attributes": [{} for _ in range(count)],
            "polygons": [[]] * count,
            "rois": SimpleNamespace(boxes=boxes, matches=np.arange(count), labels=labels),
        }

    def get(self, name: str) -> Any:
        return self._values[name]

    column = get


def replaced(old: Composition, given: dict[str, Any]) -> Composition:
    """given: those of `Sample.replace`'s arguments that are not None. `masks` may be `Spans`."""
    size = np.shape(given["image"])[:2] if np.ndim(given.get("image", 0)) > 1 else old.size
    size = old.checked_size(*size)
    edits: dict[str, Any] = {}
    if "masks" in given:
        edits["spans"] = _as_spans(old, given["masks"], size)
    counts = [len(given[name]) for name in ("masks", "boxes", "labels") if name in given]
    count = counts[0] if counts else len(old.objects["boxes"])
    has_new_objects = count != len(old.objects["boxes"])
    _require_all(old, given, size != old.size, has_new_objects)

    columns = _columns(old, given, count)
    new = old if size == old.size else old.resized(*size, "linear", False)
    if "masks" in given and "boxes" not in given:
        columns["boxes"] = _boxes_of(edits["spans"], None if has_new_objects else new)
    if has_new_objects:
        spans = edits.setdefault("spans", Spans.reserve(np.zeros(count, np.int64)))
        new = _with_new_objects(new, columns, spans)
    else:
        new = new.with_columns(columns)
    is_redrawn = "image" in given and bool(given.keys() & {"masks", "boxes", "semantic"})
    if "image" in given:
        new = new.with_image(checked_image(old.source.get("image_id"), given["image"], size).copy())
        new = _redrawn(new) if is_redrawn else new

    if "semantic" in given:
        edits["semantic"] = _as_semantic(old, given["semantic"], size)
    if old.source.dataset.has_masks and given.keys() & {"masks", "labels"}:
        semantic, instance = _painted(new, edits["spans"] if "spans" in edits else new.spans())
        if "semantic" in given:
            semantic = edits["semantic"]
        elif size == old.size:
            _keep_old_labels(semantic, old, is_redrawn)
        if old.source.dataset.has_background:
            instance[semantic == old.source.dataset.ignore_index] = np.iinfo(instance.dtype).max
        edits |= {"semantic": semantic} | ({"instance": instance} if "masks" in given else {})
    if "semantic" in edits:
        new = new.with_columns({"semantic_labels": new.column("labels")})
    return new.with_masks(edits) if edits else new


def _require_all(old: Composition, given: dict[str, Any], is_resized: bool, is_new: bool) -> None:
    """Refuse a change that the values which were not given would not follow."""
    needed = ["masks" if old.source.dataset.has_masks else "boxes"] * (is_resized or is_new)
    has_keypoints = bool(np.any(old.objects.get("keypoints", 0)))
    needed += ["labels"] * is_new + ["keypoints"] * (is_resized and has_keypoints)
    if missing := [name for name in needed if name not in given]:
        change = "an image of another size" if is_resized else "another number of objects"
        step = "a transform, such as Resize" if is_resized else "select, to drop objects"
        raise old.error(f"was given {change}. Give its {' and '.join(missing)} too, or use {step}.")


def _columns(old: Composition, given: dict[str, Any], count: int) -> dict[str, NDArray]:
    columns, image_id = {}, old.source.get("image_id")
    for name in given.keys() & OBJECT_COLUMNS.keys():
        column = OBJECT_COLUMNS[name]
        blank = np.empty((count, *column.shape.values()), column.read_as or column.dtype)
        columns[name] = checked(image_id, name, blank, given[name]).copy()
    classes = old.source.dataset.num_classes
    if "labels" in columns and not ((columns["labels"] >= 0) & (columns["labels"] < classes)).all():
        raise old.error(f"was given a label that is not a class. Give labels below {classes}.")
    return columns


def _as_spans(old: Composition, masks: Any, size: tuple[int, int]) -> Spans:
    old.source.dataset.require_masks()
    if isinstance(masks, Spans):
        return masks
    bitmaps = np.asarray(masks) if len(masks) else np.empty((0, *size), np.bool_)
    if bitmaps.shape[1:] != size or (bitmaps.dtype.kind == "f" and (bitmaps % 1).any()):
        raise old.error(
            f"was given {bitmaps.dtype} masks of the shape {bitmaps.shape}. Give bool "
            f"(objects, {size[0]}, {size[1]})."
        )
    return spans_of_bitmaps(bitmaps.astype(np.bool_, copy=False))


def _as_semantic(old: Composition, semantic: Any, size: tuple[int, int]) -> NDArray:
    labels, dataset = np.asarray(semantic), old.source.dataset
    blank = np.empty((*size, 1), np.min_scalar_type(dataset.ignore_index))
    labels = labels[..., None] if labels.ndim == 2 else labels
    labels = checked(old.source.get("image_id"), "semantic", blank, labels).copy()
    if ((labels >= dataset.num_classes) & (labels != dataset.ignore_index)).any():
        raise old.error(
            f"was given a semantic mask with a label that is not a class. Give labels below "
            f"{dataset.num_classes}, or the ignore index, {dataset.ignore_index}."
        )
    return labels


def _boxes_of(spans: Spans, old: Composition | None) -> NDArray[np.float32]:
    """(M, 4), tight boxes, but the `old` ones for masks that are empty or have the same extent."""
    pixels, tight = spans.measure()
    if old is None:
        return tight.astype(np.float32)
    stays = (pixels == 0) | (tight == old.spans().measure()[1]).all(axis=1)
    return np.where(stays[:, None], old.objects["boxes"], tight.astype(np.float32))


def _with_new_objects(old: Composition, columns: dict[str, NDArray], spans: Spans) -> Composition:
    if "keypoints" in old.objects:
        unlabelled = np.zeros((len(spans), *old.objects["keypoints"].shape[1:]), np.float32)
        columns = {"keypoints": unlabelled} | columns
    layer = Layer(NewObjects(old.size, columns, spans), AxisAligned.whole(*old.size))
    objects = columns | {"stored_objects": count_objects(old.layers) + np.arange(len(spans))}
    return replace(old, layers=(*old.layers, layer), table=objects, is_cropped=True)


def _redrawn(composition: Composition) -> Composition:
    """Mark that the image and its objects may have moved in any way."""
    whole = AxisAligned.whole(*composition.size)
    (source, geometry), *others = composition.layers
    if isinstance(geometry, AxisAligned):  # Boxes may now lie on what was padding.
        y, x = (axis._replace(low=0, high=axis.size) for axis in geometry)
        geometry = whole._replace(y=y, x=x)
    return replace(
        composition, layers=(Layer(source, geometry), *others), is_cropped=True, is_redrawn=True,
        table=fitted_boxes.with_fitting(composition.objects),
    )  # fmt: skip


def _painted(composition: Composition, spans: Spans) -> list[NDArray]:
    """The semantic and the instance mask (H, W, 1) that the store's settings make of `spans`."""
    dataset = composition.source.dataset
    settings = dataset.reader.manifest.job.settings
    overlap = settings["masks.overlap"]
    labels, is_crowd, is_stuff = map(composition.column, ("labels", "is_crowd", "is_stuff"))
    order = painting_order(overlap, np.where(is_stuff, 0, 1), labels, is_crowd, spans.measure()[0])
    clashes = ~is_stuff if overlap == "ignore" else KEEP_OVERLAPS
    if settings["objects.crowd"] == "ignore":
        labels = np.where(is_crowd, -1, labels)
    palettes = [
        make_palette(labels, mask_dtype(dataset.num_classes - 1), dataset.has_background - 1),
        make_palette(np.where(is_stuff, 0, np.arange(len(spans)) + 1), mask_dtype(len(spans))),
    ]
    return [merged_pixels(spans, order, composition.size, clashes, each) for each in palettes]


def _keep_old_labels(semantic: NDArray, old: Composition, is_redrawn: bool) -> None:
    """Keep in a newly painted mask what the objects do not explain, such as ignored pixels."""
    before, painted = old.semantic(), _painted(old, old.spans())[0]
    stays = (before == old.source.dataset.ignore_index) & (before != painted)
    np.copyto(semantic, before, where=stays if is_redrawn else stays | (semantic == painted))
