"""Convert a model's predictions to COCO results, in the coordinates and ids of `to_coco`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.samples.affine_maps import Axis, AxisAligned
from workflow.dataset.samples.origins import ORIGIN_SHAPE, unpack_origin
from workflow.dataset.samples.rles import as_rles, encode_spans
from workflow.dataset.samples.sources import Source
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.ops.arrays import Call


def coco_results(
    dataset: DatasetInfo,
    predictions: Sequence[Mapping[str, Any]],
    origins: Sequence[Any],
    normalised: bool,
) -> list[dict[str, Any]]:
    parts = image_results(Call("to_coco_results"), dataset, predictions, origins, normalised)
    return [result for *_, results in parts for result in results]


def image_results(
    call: Call,
    dataset: DatasetInfo,
    predictions: Iterable[Mapping[str, Any]],
    origins: Iterable[Any],
    normalised: bool,
) -> Iterator[tuple[int, int, AxisAligned, list[dict[str, Any]]]]:
    """For each prediction, yield its image's position in `dataset`, its sample's own index, the
    map from the image to that sample, and the results.
    """
    if (
        isinstance(predictions, Sized)
        and isinstance(origins, Sized)
        and len(predictions) != len(origins)
    ):
        raise call.error(
            f"there are {len(predictions)} predictions for {len(origins)} images. Give one each."
        )
    for prediction, origin in zip_longest(predictions, origins):
        if prediction is None or origin is None:
            raise call.error("the predictions and the origins differ in number. Give one each.")
        arrays = {name: on_host(value) for name, value in prediction.items() if value is not None}
        if missing := {"labels", "scores"} - arrays.keys():
            raise call.error(f"a prediction lacks {' and '.join(sorted(missing))}.")
        if not arrays.keys() & {"boxes", "masks"}:
            raise call.error("a prediction lacks boxes and masks. Give either, or both.")
        source, index, geometry = _read_origin(call, dataset, origin)
        yield source.index, index, geometry, _of_image(call, source, geometry, arrays, normalised)


def on_host(value: Any) -> Any:
    return value.cpu() if hasattr(value, "cpu") else value


def _read_origin(call: Call, dataset: DatasetInfo, given: Any) -> tuple[Source, int, AxisAligned]:
    origin = given.get("origin") if isinstance(given, Mapping) else getattr(given, "origin", given)
    origin = call.shaped("an origin", on_host(origin), ORIGIN_SHAPE)
    if origin.dtype != np.int64:
        raise call.error(
            f"an origin was cast to {origin.dtype}, which corrupts it. Keep it as int64, and "
            "cast only floating tensors."
        )
    identity, *axes = unpack_origin(origin)
    index = _position(call, dataset, identity)
    if np.isnan(axes).any():
        raise call.error(
            f"dataset[{identity[2]}] was rotated, sheared or combined with other images, which "
            "cannot be undone. Evaluate with crops, pads, resizes and mirrors only."
        )
    y, x = (Axis(int(size), *rest) for size, *rest in axes)
    canvas = (
        getattr(given.get("boxes"), "canvas_size", None) if isinstance(given, Mapping) else None
    )
    if canvas is not None and tuple(canvas) != (y.size, x.size):
        raise call.error(
            f"the image went from {y.size} x {x.size} to {canvas[0]} x {canvas[1]} after it was "
            "collated, which cannot be undone. Resize it with the loader's transform instead."
        )
    return Source(dataset, index, {}), identity[2], AxisAligned(y, x)


def _position(call: Call, dataset: DatasetInfo, identity: tuple[int, int, int]) -> int:
    """Find an image by its `Source.identity`. It may have been loaded through another view."""
    (fingerprint, stored, index), view = identity, dataset._view
    if index < len(view) and Source(dataset, index, {}).identity() == identity:
        return index
    found = [
        position
        for store in view.stores
        if store.fingerprint == fingerprint and stored < store.images
        for position in view.positions_of(store.start + stored)
    ]
    if len(found) != 1:
        raise call.error(
            f"these images are {'repeated in' if found else 'not from'} {dataset.location}. Call "
            "it on the dataset that they were loaded from."
        )
    return found[0]


def _of_image(
    call: Call, source: Source, geometry: AxisAligned, prediction: dict[str, Any], normalised: bool
) -> list[dict[str, Any]]:
    boxes = _boxes(call, prediction["boxes"]) if "boxes" in prediction else None
    count = call.array("labels", prediction["labels"]).size if boxes is None else len(boxes)
    labels = call.whole("labels", call.shaped("labels", prediction["labels"], (count,))).tolist()
    scores = call.finite("scores", call.shaped("scores", prediction["scores"], (count,))).tolist()
    ids = source.dataset._coco_ids
    if unknown := set(labels) - ids.categories.keys():
        raise call.error(
            f"no category has the label {min(unknown)}. Leave out background and padding."
        )
    image_id = ids.images.ids[source.index]
    results: list[dict[str, Any]] = [
        {"image_id": image_id, "category_id": ids.categories[label], "score": score}
        for label, score in zip(labels, scores, strict=True)
    ]
    back = AxisAligned(*map(Axis.inverse, geometry, source.size))
    # Without a bbox, `loadRes` takes both the box and the area from the mask.
    if boxes is not None:
        corners = back.move_boxes(boxes * (geometry.size[::-1] * 2) if normalised else boxes)
        corners[:, 2:] -= corners[:, :2]
        for result, box in zip(results, corners.tolist(), strict=True):
            result["bbox"] = box
    if "masks" in prediction and results:
        masks = _bitmaps(call, prediction["masks"], count, geometry.size)
        spans = back.move_spans(spans_of_bitmaps(masks), geometry.size)
        rles = as_rles(*encode_spans(spans, *back.size), *back.size)
        for result, rle in zip(results, rles, strict=True):
            result["segmentation"] = rle
    clashing = ids.clashing_labels
    return [r for r, label in zip(results, labels, strict=True) if label not in clashing]


def _boxes(call: Call, given: Any) -> NDArray:
    """Check predicted boxes. Returns (K, 4), finite."""
    boxes = call.finite("boxes", call.boxes("boxes", given))
    if boxes.size != 4 * len(boxes):
        raise call.error(f"give each image's boxes in the shape (K, 4), not {boxes.shape}.")
    return boxes.reshape(-1, 4)


def _bitmaps(call: Call, given: Any, count: int, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Threshold masks in 0..1, which may have an axis for one channel. Returns (count, *size)."""
    masks = call.array("masks", given)
    if masks.ndim == 4 and masks.shape[1] == 1:
        masks = masks[:, 0]
    masks = call.shaped("masks", masks, (count, *size))
    return masks if masks.dtype == np.bool_ else masks > 0.5
