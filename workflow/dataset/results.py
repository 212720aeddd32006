"""A model's predictions as COCO results, in the annotation file's coordinates and ids."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.geometry import Axis, Geometry
from workflow.dataset.rles import as_rles, encode_spans
from workflow.dataset.sample import Sample
from workflow.kernels.moved_spans import spans_of_bitmaps
from workflow.ops.arrays import Call

if TYPE_CHECKING:
    from workflow.dataset.dataset import Dataset

_ORIGIN_SHAPE = (12,)


def coco_results(
    dataset: "Dataset",
    predictions: Sequence[Mapping[str, Any]],
    origins: Sequence[Any],
    normalised: bool,
) -> list[dict[str, Any]]:
    call = Call("to_coco_results")
    if len(predictions) != len(origins):
        raise call.error(
            f"there are {len(predictions)} predictions for {len(origins)} images. Give one each."
        )
    results = []
    for prediction, origin in zip(predictions, origins, strict=True):
        if missing := {"boxes", "labels", "scores"} - prediction.keys():
            raise call.error(f"a prediction lacks {' and '.join(sorted(missing))}.")
        arrays = {name: _on_host(value) for name, value in prediction.items()}
        results += _of_image(call, *_read_origin(call, dataset, origin), arrays, normalised)
    return results


def _on_host(value: Any) -> Any:
    return value.cpu() if hasattr(value, "cpu") else value


def _read_origin(call: Call, dataset: "Dataset", given: Any) -> tuple[Sample, Geometry]:
    origin = given.get("origin") if isinstance(given, Mapping) else getattr(given, "origin", given)
    stamp, index, *axes = call.shaped("an origin", _on_host(origin), _ORIGIN_SHAPE).tolist()
    if stamp != dataset._stamp:
        raise call.error(
            f"these images are not from {dataset.location}. Call it on the dataset that they were "
            "loaded from."
        )
    y, x = (Axis(int(size), *rest) for size, *rest in (axes[:5], axes[5:]))
    canvas = (
        getattr(given.get("boxes"), "canvas_size", None) if isinstance(given, Mapping) else None
    )
    if canvas is not None and tuple(canvas) != (y.size, x.size):
        raise call.error(
            f"the image went from {y.size} x {x.size} to {canvas[0]} x {canvas[1]} after it was "
            "collated, which cannot be undone. Resize it with the loader's transform instead."
        )
    return dataset[int(index)], Geometry(y, x)


def _of_image(
    call: Call, sample: Sample, geometry: Geometry, prediction: dict[str, Any], normalised: bool
) -> list[dict[str, Any]]:
    boxes = call.finite("boxes", call.boxes("boxes", prediction["boxes"]))
    if boxes.size != 4 * len(boxes):
        raise call.error(f"give each image's boxes in the shape (K, 4), not {boxes.shape}.")
    boxes = boxes.reshape(-1, 4)
    labels = call.whole("labels", call.shaped("labels", prediction["labels"], boxes.shape[:1]))
    scores = call.finite("scores", call.shaped("scores", prediction["scores"], boxes.shape[:1]))
    category_ids = sample.dataset.category_ids
    if unknown := set(labels.tolist()) - category_ids.keys():
        raise call.error(
            f"no category has the label {min(unknown)}. Leave out background and padding."
        )
    back = Geometry(geometry.y.inverse(sample.height), geometry.x.inverse(sample.width))
    corners = back.move_boxes(boxes * (geometry.size[::-1] * 2) if normalised else boxes)
    corners[:, 2:] -= corners[:, :2]
    results = [
        {
            "image_id": sample.image_id,
            "category_id": category_ids[label],
            "bbox": box,
            "score": score,
        }
        for label, box, score in zip(
            labels.tolist(), corners.tolist(), scores.tolist(), strict=True
        )
    ]
    if "masks" in prediction and results:
        masks = _bitmaps(call, prediction["masks"], len(results), geometry.size)
        spans = back.move_spans(spans_of_bitmaps(masks), geometry.size)
        rles = as_rles(*encode_spans(spans, *back.size), *back.size)
        for result, rle in zip(results, rles, strict=True):
            result["segmentation"] = rle
    foreign = sample.dataset._foreign_labels
    return [r for r, label in zip(results, labels.tolist(), strict=True) if label not in foreign]


def _bitmaps(call: Call, given: Any, count: int, size: tuple[int, int]) -> NDArray[np.bool_]:
    """(count, *size), from masks in 0..1 that may have an axis for one channel."""
    masks = call.array("masks", given)
    if masks.ndim == 4 and masks.shape[1] == 1:
        masks = masks[:, 0]
    return call.shaped("masks", masks, (count, *size)) > 0.5
