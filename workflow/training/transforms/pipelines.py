"""Run a user's Albumentations pipeline as a transform.

The pipeline does not get a bitmap for each object. It gets one mask that numbers the pixels, which
then says where each new pixel came from, for all objects and for padding alike.
"""

import copy
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Sample
from workflow.errors import ConfigError, InputError
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.kernels.masks.spans import Spans
from workflow.training.transforms.steps import Transform, transformable

_FIRST_PIXEL = 1 << 16  # above any value that a pipeline fills masks with
_BLOCK = 16  # pixels a side, by which an object's new place is looked for


class Albumentations:
    """An `albumentations.Compose`, seeded from the sample. Validation leaves it out."""

    def __init__(self, compose: Any) -> None:
        if not hasattr(compose, "set_random_seed") or not hasattr(compose, "processors"):
            raise ConfigError(
                f"Albumentations: give an albumentations.Compose of version 2, not {compose!r}."
            )
        _require_nearest_masks(compose)
        self.compose, self._copies = compose, threading.local()

    def __repr__(self) -> str:
        return f"Albumentations({self.compose!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.compose,)

    def for_validation(self) -> Transform:
        return transformable

    def __call__(self, sample: Sample) -> Sample:
        sample = transformable(sample)
        sample.require_rgb("Albumentations")
        sample = sample.derive(sample.composition())  # so that `spans` follow edits
        size, processors = (sample.height, sample.width), self.compose.processors
        numbers = np.arange(_FIRST_PIXEL, _FIRST_PIXEL + size[0] * size[1], dtype=np.int32)
        given: dict[str, Any] = {"image": sample.image, "origins": numbers.reshape(size).copy()}
        if sample.dataset.has_masks:
            given["mask"] = sample.semantic[..., 0].copy()  # for the steps that look for objects
        if "bboxes" in processors:
            given |= _boxes_for(processors["bboxes"].params, sample)
        if "keypoints" in processors:
            given |= _keypoints_for(processors["keypoints"].params, sample)
        try:
            result = self._seeded(int(sample.random.integers(2**32)))(**given)
        except KeyError as error:
            error.add_note("A step that looks for boxes needs its Compose to have bbox_params.")
            raise
        image, origins = result["image"], result["origins"]
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
            raise InputError(
                "Albumentations: the pipeline must give uint8 pixels. Leave out Normalize, ToFloat "
                "and ToTensorV2, and follow it with training.Normalise and a collation."
            )
        is_in_place = image.shape[:2] == size and np.array_equal(origins.ravel(), numbers)
        if is_in_place and np.array_equal(result.get("mask", 0), given.get("mask", 0)):
            return sample.replace(image=image)
        return self._moved(sample, result, origins.reshape(image.shape[:2]) - _FIRST_PIXEL)

    def _seeded(self, seed: int) -> Any:
        """This thread's copy of the pipeline, since a pipeline holds its generator."""
        if not hasattr(self._copies, "compose"):
            self._copies.compose = copy.deepcopy(self.compose)
            self._copies.compose.add_targets({"origins": "mask"})
        self._copies.compose.set_random_seed(seed)
        return self._copies.compose

    def _moved(self, sample: Sample, result: dict[str, Any], origins: NDArray) -> Sample:
        """origins: (H, W), each new pixel's index among the old ones, or negative."""
        processors, changes = self.compose.processors, {"image": result["image"]}
        has_mask, spans = sample.has_mask, _moved_spans(sample, origins)
        pixels, boxes = spans.measure()
        value = sample.unedited()
        is_box = ~(has_mask | value.had_masks() | value.column("has_mask"))
        keep, boxes = np.where(is_box, True, has_mask & (pixels > 0)), boxes.astype(np.float32)
        if "bboxes" in processors:
            theirs = _boxes_of(processors["bboxes"].params, result, len(boxes))
            keep &= np.isfinite(theirs[:, 0])
            boxes = np.where((is_box | _is_upright(origins, sample.width))[:, None], theirs, boxes)
        elif is_box.any():
            raise _lacking(
                sample, "objects without a mask", 'bbox_params=A.BboxParams("pascal_voc")'
            )
        if "keypoints" in processors:
            changes["keypoints"] = _keypoints_of(result, sample, origins)[keep]
        elif sample.keypoints.any():
            raise _lacking(sample, "keypoints", 'keypoint_params=A.KeypointParams("xy")')
        if sample.dataset.has_masks:
            changes["masks"] = spans.select(keep)
            changes["semantic"] = _moved_semantic(sample, origins, result["mask"])
        kept = sample.select(keep)
        if sample.dataset.has_masks and sample.dataset.settings["masks.instance"]:
            changes["instance"] = _moved_labels(kept.instance, origins)
        return kept.replace(boxes=boxes[keep], labels=kept.labels, **changes)


def _require_nearest_masks(step: Any) -> None:
    if getattr(step, "mask_interpolation", None) not in (None, 0, 6):  # OpenCV's two nearest
        raise ConfigError(
            f"Albumentations: {type(step).__name__} would blend labels. Leave its "
            "mask_interpolation at cv2.INTER_NEAREST."
        )
    for inner in getattr(step, "transforms", ()):
        _require_nearest_masks(inner)


def _lacking(sample: Sample, what: str, remedy: str) -> InputError:
    return InputError(
        f"Albumentations: the pipeline moved image {sample.image_id!r}, but not its {what}. Give "
        f"its Compose {remedy}."
    )


def _moved_semantic(sample: Sample, origins: NDArray, theirs: NDArray) -> NDArray:
    """(H, W), in which what the pipeline filled is ignored. theirs: the pipeline's result."""
    semantic, is_filled = _moved_labels(sample.semantic, origins), origins < 0
    # OpenCV rounds a few places differently for each dtype.
    if np.mean((semantic != theirs.reshape(origins.shape)) & ~is_filled) > 0.005:
        raise InputError(
            f"Albumentations: the pipeline changed the labels of image {sample.image_id!r}, and "
            "did not only move them. Do that in a function of your own, with sample.replace."
        )
    return semantic


def _moved_labels(mask: NDArray, origins: NDArray) -> NDArray:
    return np.where(origins < 0, np.iinfo(mask.dtype).max, mask.take(origins, mode="clip"))


def _moved_spans(sample: Sample, origins: NDArray) -> Spans:
    """Look up each mask at `origins`, in only the blocks that come from near its box."""
    rows, columns = np.divmod(origins, sample.width)
    starts = [np.arange(0, side, _BLOCK) for side in origins.shape]

    def by_block(reduce: np.ufunc, values: NDArray, otherwise: int) -> NDArray:
        values = np.where(origins < 0, otherwise, values)
        return reduce.reduceat(reduce.reduceat(values, starts[1], axis=1), starts[0], axis=0)

    low_x, low_y = (by_block(np.minimum, each, _FIRST_PIXEL) for each in (columns, rows))
    high_x, high_y = (by_block(np.maximum, each, -1) for each in (columns, rows))
    parts = [Spans.reserve(np.zeros(0, np.int64))]
    for index, (x1, y1, x2, y2) in enumerate(sample.spans.measure()[1].tolist()):
        blocks = np.argwhere((low_x < x2) & (high_x >= x1) & (low_y < y2) & (high_y >= y1))
        (top, left), (bottom, right) = (
            (blocks.min(axis=0) * _BLOCK, (blocks.max(axis=0) + 1) * _BLOCK)
            if len(blocks)
            else ((0, 0), (0, 0))
        )
        [mask] = sample.spans.select(np.array([index])).to_bitmaps(sample.height, sample.width)
        window = origins[top:bottom, left:right]
        parts.append(spans_of_bitmaps((mask.take(window, mode="clip") & (window >= 0))[None]))
        parts[-1].table += np.array([left, top, top], np.uint16)
    return Spans.join(parts)


def _format_of(params: Any) -> str:
    """AlbumentationsX has another name for it."""
    return params.coord_format if hasattr(params, "coord_format") else params.format


def _box_matrix(params: Any, size: tuple[int, ...]) -> NDArray[np.float64]:
    """(4, 4), by which corners in pixels are multiplied to give the pipeline's format."""
    kind = _format_of(params)
    blocks = {"coco": [[1, -1], [0, 1]], "yolo": [[0.5, -1], [0.5, 1]]}
    blocks["cxcywh"] = blocks["yolo"]
    sides = (size[1], size[0]) if kind in ("yolo", "albumentations") else (1, 1)
    return np.kron(blocks.get(kind, np.eye(2)), np.diag(1 / np.array(sides))).astype(np.float64)


def _boxes_for(params: Any, sample: Sample) -> dict[str, Any]:
    """The pipeline's arguments. A fifth number is each box's object."""
    size, boxes = (sample.height, sample.width), sample.clipped_boxes()
    rows = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > 0.01).all(axis=1))
    # Rounding must not carry a box past the image, which the pipeline would refuse.
    inside = boxes[rows].clip(1e-3, np.array(size[::-1] * 2) * (1 - 1e-6))
    fields = dict.fromkeys(params.label_fields or (), sample.labels[rows].tolist())
    return fields | {"bboxes": np.column_stack([inside @ _box_matrix(params, size), rows])}


def _boxes_of(params: Any, result: dict[str, Any], count: int) -> NDArray[np.float32]:
    """(count, 4), corners in pixels; NaN for a box that the pipeline dropped."""
    table = np.reshape(result["bboxes"], (-1, 5))[::-1]  # Of a reflected box, the first wins.
    boxes = np.full((count, 4), np.nan, np.float32)
    inverse = np.linalg.inv(_box_matrix(params, result["image"].shape))
    boxes[table[:, 4].astype(np.int64)] = table[:, :4] @ inverse
    return boxes


def _keypoints_for(params: Any, sample: Sample) -> dict[str, Any]:
    """The pipeline's arguments. It has pixel k at k. A third number is each keypoint's place."""
    if _format_of(params) != "xy":
        raise ConfigError('Albumentations: give keypoints the format "xy".')
    points = sample.keypoints.reshape(-1, 3)
    [places] = points[:, 2].nonzero()
    inside = (points[places, :2] - 0.5).clip(0, (sample.width - 1, sample.height - 1))
    fields = dict.fromkeys(params.label_fields or (), [0] * len(places))
    return fields | {"keypoints": np.column_stack([inside, places])}


def _keypoints_of(result: dict[str, Any], sample: Sample, origins: NDArray) -> NDArray[np.float32]:
    table = np.reshape(result["keypoints"], (-1, 3))[::-1] + np.array([0.5, 0.5, 0])
    table = table[((table[:, :2] >= 0) & (table[:, :2] <= origins.shape[::-1])).all(axis=1)]
    keypoints, places = np.zeros_like(sample.keypoints), table[:, 2].astype(np.int64)
    visibility = sample.keypoints.reshape(-1, 3)[places, 2]
    keypoints.reshape(-1, 3)[places] = np.column_stack([table[:, :2], visibility])
    if keypoints.size and _is_mirrored(origins, sample.width):
        return np.take_along_axis(keypoints, sample.unedited().mirror_orders()[..., None], axis=1)
    return keypoints


def _steps(origins: NDArray, width: int) -> NDArray[np.int64]:
    """(4, N): at places all over the image, how old x and y change to the right, and downwards."""
    step = max(min(origins.shape) // _BLOCK, 1)
    grid = origins[::step, ::step].astype(np.int64)
    corners = np.array([grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1]])
    y, x = np.divmod(corners[:, (corners >= 0).all(axis=0)], width)
    return np.array([x[1] - x[0], y[1] - y[0], x[2] - x[0], y[2] - y[0]])


def _is_upright(origins: NDArray, width: int) -> bool:
    """Whether a box stays a box."""
    a, c, b, d = map(np.any, _steps(origins, width))
    return not (b or c) or not (a or d)


def _is_mirrored(origins: NDArray, width: int) -> bool:
    a, c, b, d = _steps(origins, width)
    return bool(np.sign(a * d - b * c).sum() < 0)
