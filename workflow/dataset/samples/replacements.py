"""Put the caller's own image, masks, boxes or labels in place of a sample's."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset.samples import fitted_boxes
from workflow.dataset.samples.affine_maps import AxisAligned
from workflow.dataset.samples.assignments import checked, checked_image
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.joined_samples import with_objects
from workflow.dataset.samples.mask_layers import Layer
from workflow.dataset.samples.sources import OBJECT_COLUMNS
from workflow.kernels.boxes.extents import areas_of
from workflow.kernels.masks.merge import KEEP_OVERLAPS, merged_pixels
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.kernels.masks.span_regions import region_of
from workflow.kernels.masks.spans import Spans
from workflow.ops.painting import make_palette, painting_order
from workflow.store.layout import mask_dtype

_MERGED = ("semantic", "instance")


class NewObjects:
    """A source of objects that no store has. Each is its own RoI."""

    def __init__(self, beside: Composition, columns: dict[str, Any], spans: Spans) -> None:
        boxes, labels, count = columns["boxes"], columns["labels"], len(spans)
        self.size, pixels = beside.size, spans.measure()[0]
        areas = np.where(pixels, pixels, areas_of(boxes))
        self._values: dict[str, Any] = {
            name: np.full((count, *each.shape.values()), each.missing or 0, each.dtype)
            for name, each in OBJECT_COLUMNS.items()
        }
        points = beside.column("keypoints").shape[1:]
        self._values["keypoints"] = np.zeros((count, *points), np.float32)
        self._values |= columns | {
            "areas": areas.astype(np.float32),
            "has_mask": pixels > 0,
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
    spans = _as_spans(old, given["masks"], size) if "masks" in given else None
    counts = [len(given[name]) for name in ("masks", "boxes", "labels") if name in given]
    columns = _columns(old, given, counts[0] if counts else len(old.objects["boxes"]))
    new = old
    if size != old.size:
        _require_for_another_size(old, given)
        new = old.resized(*size, "linear", False)
    is_moved = "image" in given and bool(given.keys() & {"masks", "boxes", "semantic"})
    new = _with_objects(new, columns, spans, is_moved)
    if spans is not None:
        new = _following_masks(new, spans)
    new = new.with_columns(columns)
    if "image" in given:
        new = new.with_image(checked_image(old.source.get("image_id"), given["image"], size).copy())
        new = _redrawn(new) if is_moved else new

    edits = {name: _as_labels(new, name, given[name]) for name in _MERGED if name in given}
    if old.source.dataset.has_masks and given.keys() & {"masks", "labels"}:
        painted = _painted(new, new.spans() if spans is None else spans)
        if size == old.size:
            _keep_old_labels(painted, old, is_moved)
        if spans is None:
            painted.pop("instance", None)
        edits = painted | edits
    if "semantic" in edits:
        new = new.with_columns({"semantic_labels": new.column("labels")})
    edits |= {} if spans is None else {"spans": spans}  # type: ignore[dict-item]
    return new.with_masks(edits) if edits else new


def _require_for_another_size(old: Composition, given: dict[str, Any]) -> None:
    """Refuse to guess where anything went in an image of another size."""
    needed = ["boxes"]
    if old.source.dataset.has_masks:
        painted = _painted(old, old.spans())["semantic"]
        needed = ["masks", *["semantic"] * bool(_only_ignored(old.semantic(), painted).any())]
    needed += ["keypoints"] * bool(np.any(old.objects.get("keypoints", 0)))
    if missing := [name for name in needed if name not in given]:
        raise old.error(
            f"was given an image of another size. Give its {' and '.join(missing)} too, or use a "
            "transform, such as Resize."
        )


def _with_objects(
    old: Composition, columns: dict[str, NDArray], spans: Spans | None, is_moved: bool
) -> Composition:
    """With a row for each given object: an old one's, if its mask or box is the same or if the
    count is, and else a new one.
    """
    count, has_masks = len(old.objects["boxes"]), old.source.dataset.has_masks
    if spans is not None:
        rows = _matches(_keys(old.spans()), _keys(spans))
    elif "boxes" in columns and not has_masks:
        rows = _matches(
            *(list(map(bytes, each)) for each in (old.objects["boxes"], columns["boxes"]))
        )
    elif all(len(column) == count for column in columns.values()):
        return old
    else:
        raise old.error(
            f"was given another number of objects. Give its {'masks' if has_masks else 'boxes'} "
            "too, or use select, to drop objects."
        )
    if len(rows) == count and _keep_their_places(old, rows, columns.get("labels"), is_moved):
        return old
    if (is_new := rows < 0).any():
        _require_nothing_lost(old, np.setdiff1d(np.arange(count), rows), "labels" in columns)
        own = Spans.reserve(np.zeros(len(rows), np.int64)) if spans is None else spans
        columns = {"boxes": own.measure()[1].astype(np.float32)} | columns
        old = with_objects(
            old, NewObjects(old, {n: c[is_new] for n, c in columns.items()}, own.select(is_new))
        )
        rows[is_new] = count + np.arange(is_new.sum())
    return old.selected(rows)


def _keep_their_places(
    old: Composition, rows: NDArray[np.int64], labels: NDArray | None, is_moved: bool
) -> bool:
    """Whether M given objects are the old ones in order. rows: (M,), from `_matches`.

    In a moved image, one object may land exactly where another was, as in a mirrored grid.
    """
    if ((rows == np.arange(len(rows))) | (rows < 0)).all():
        return True
    if not is_moved:
        return False
    if labels is None and (rows >= 0).all():
        raise old.error(
            "was given an image and its old masks or boxes in another order, so the objects may "
            "have moved or been reordered. Give its labels too."
        )
    return labels is None or np.array_equal(labels, old.column("labels"))


def _keys(spans: Spans) -> list[bytes]:
    """A value for each mask that is equal for equal ones."""
    return [region_of(spans.select(np.array([k]))).tobytes() for k in range(len(spans))]


def _matches(old: list[bytes], new: list[bytes]) -> NDArray[np.int64]:
    """For each new key the place of an equal old one, its own if it can be; or -1."""
    rows = [k if old[k : k + 1] == [key] else -1 for k, key in enumerate(new)]
    spare = defaultdict(list)
    for k in sorted(set(range(len(old))) - set(rows), reverse=True):
        spare[old[k]].append(k)
    return np.array(
        [
            spare[key].pop() if row < 0 and key and spare[key] else row
            for row, key in zip(rows, new, strict=True)
        ],
        np.int64,
    )


def _require_nothing_lost(old: Composition, gone: NDArray[np.int64], has_labels: bool) -> None:
    """gone: the old objects that are not among the given ones, of which some are new."""
    for name in ("is_crowd", "is_stuff", "keypoints"):
        if old.column(name)[gone].any():
            raise old.error(
                f"was given changed and added or dropped objects at once, so their {name} cannot "
                "be told. Drop, change and add objects in separate calls."
            )
    if not has_labels:
        raise old.error("was given new objects. Give its labels too.")


def _following_masks(old: Composition, spans: Spans) -> Composition:
    """With tight boxes, and no polygons, for the masks that differ from its own."""
    is_changed = np.array(
        [a != b for a, b in zip(_keys(old.spans()), _keys(spans), strict=True)], np.bool_
    )
    objects, (pixels, tight) = fitted_boxes.with_fitting(old.objects), spans.measure()
    fits = (pixels > 0) & (tight != old.spans().measure()[1]).any(axis=1)
    boxes = np.where(fits[:, None], tight.astype(np.float32), objects["boxes"])
    changes = {"boxes": boxes, "is_redrawn": objects["is_redrawn"] | is_changed}
    return replace(old, table=objects, is_cropped=True).with_columns(changes)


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


def _as_labels(new: Composition, name: str, mask: Any) -> NDArray:
    """Check a "semantic" or an "instance" mask."""
    count = new.source.dataset.num_classes if name == "semantic" else len(new.objects["boxes"]) + 1
    labels, dtype = np.asarray(mask), mask_dtype(count - 1)
    labels, ignored = labels[..., None] if labels.ndim == 2 else labels, np.iinfo(dtype).max
    if name == "instance" and labels.dtype.kind == "u":  # Its dtype goes with its objects.
        labels = np.where(labels == np.iinfo(labels.dtype).max, np.int64(ignored), labels)
    labels = checked(new.source.get("image_id"), name, np.empty((*new.size, 1), dtype), labels)
    if ((labels >= count) & (labels != ignored)).any():
        raise new.error(
            f"was given {name} with a value that is not a class or an object. Give values below "
            f"{count}, or the ignore index, {ignored}."
        )
    return labels.copy()


def _redrawn(composition: Composition) -> Composition:
    """Mark that the image and its objects may have moved in any way."""
    whole = AxisAligned.whole(*composition.size)
    (source, geometry), *others = composition.layers
    if isinstance(geometry, AxisAligned):  # Boxes may now lie on what was padding.
        y, x = (axis._replace(low=0, high=axis.size) for axis in geometry)
        geometry = whole._replace(y=y, x=x)
    objects = fitted_boxes.with_fitting(composition.objects)
    return replace(
        composition, layers=(Layer(source, geometry), *others), is_cropped=True, is_redrawn=True,
        table=objects | {"is_redrawn": np.ones_like(objects["is_redrawn"])},
    )  # fmt: skip


def _painted(composition: Composition, spans: Spans) -> dict[str, NDArray]:
    """The merged masks (H, W, 1) that the store's settings make of `spans`, by name."""
    dataset = composition.source.dataset
    settings = dataset.reader.manifest.job.settings
    overlap = settings["masks.overlap"]
    labels, is_crowd, is_stuff = map(composition.column, ("labels", "is_crowd", "is_stuff"))
    order = painting_order(overlap, np.where(is_stuff, 0, 1), labels, is_crowd, spans.measure()[0])
    clashes = ~is_stuff if overlap == "ignore" else KEEP_OVERLAPS
    numbers = np.where(is_stuff, 0, np.arange(len(spans)) + 1)
    if settings["objects.crowd"] == "ignore":
        labels = np.where(is_crowd, -1, labels)
    unlabelled = dataset.has_background - 1
    palettes = {"semantic": make_palette(labels, mask_dtype(dataset.num_classes - 1), unlabelled)}
    if settings["masks.instance"]:
        palettes["instance"] = make_palette(numbers, mask_dtype(len(spans)))
    return {
        n: merged_pixels(spans, order, composition.size, clashes, p) for n, p in palettes.items()
    }


def _keep_old_labels(painted: dict[str, NDArray], old: Composition, is_moved: bool) -> None:
    """Keep in newly painted masks what the objects do not explain, such as ignored pixels."""
    for name, explained in _painted(old, old.spans()).items():
        mask, before = painted[name], getattr(old, name)()
        if name == "semantic" and not is_moved:
            np.copyto(mask, before, where=mask == explained)
        mask[_only_ignored(before, explained)] = np.iinfo(mask.dtype).max


def _only_ignored(mask: NDArray, painted: NDArray) -> NDArray[np.bool_]:
    """The pixels that a mask ignores, but that painting its objects does not."""
    return (mask == np.iinfo(mask.dtype).max) & (painted != np.iinfo(painted.dtype).max)
