"""A sample after transforms. Whatever it holds follows one geometry, and is computed on use."""

import time
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workflow import limits
from workflow.annotations.objects import has_area
from workflow.dataset import Sample
from workflow.dataset.assignments import COLUMN_TYPES
from workflow.dataset.geometry import Axis, Geometry
from workflow.dataset.lazy import derived, lazy
from workflow.dataset.origins import pack_origin
from workflow.dataset.rles import encode_spans
from workflow.errors import InputError
from workflow.ids import Id
from workflow.kernels.image.pixel_values import write_planes
from workflow.kernels.image.resample import Interpolation
from workflow.kernels.masks.moved_spans import scale_areas
from workflow.kernels.masks.spans import Spans
from workflow.training.transforms.edits import checked_image, detached, snapshot_if_edited
from workflow.training.transforms.moved_rois import MovedRois
from workflow.training.transforms.picture import Padding, Picture, Recolouring, checked_padding
from workflow.training.transforms.resampling import Pixels


class Normalisation(NamedTuple):
    """(pixel - mean) * scale. mean, scale: float32 (3,), in the order of `channels`."""

    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    channels: Literal["rgb", "bgr"]


_UNIT_RANGE = Normalisation(np.zeros(3, np.float32), np.full(3, 1 / 255, np.float32), "rgb")
# One entry for each object.
_COLUMNS = {"stored_objects", "_edited_objects", *COLUMN_TYPES}
# What a sample may hold that would be stale in the next.
_RECOMPUTED = {
    *("image", "planes", "semantic", "instance", "masks", "rles", "polygons", "rois"),
    *("has_mask", "areas", "annotation_ids", "spans", "render_seconds"),
}
# What the caller may edit in place.
_MASKS = {"masks", "semantic", "instance"}
# What is made from each attribute that may be assigned.
_DEPENDANTS = {"image": ("planes",), **dict.fromkeys(COLUMN_TYPES, ("rois", "areas"))}


class TransformedSample(Sample):
    """A `Sample` in a new frame. Its methods return new samples, and leave it as it is.

    stored: a copy of the sample that it was made from. geometry: where that lies in the frame.
    stored_objects: (M,), each object's index in `stored`.
    render_seconds: what decoding and transforming its pixels took.
    """

    stored: Sample
    stored_objects: NDArray[np.int64]
    geometry: Geometry
    normalisation: Normalisation | None
    is_cropped: bool
    render_seconds = 0.0
    _picture: Picture
    # Once the caller has edited masks, they follow these and not `stored`: see `_mask_source`.
    _edited: Sample | None = None
    _edited_objects: NDArray[np.int64]
    _edited_geometry: Geometry

    def __init__(self, sample: Sample, *, shares_image: bool = False) -> None:
        """The same sample, with whatever was assigned to it or edited within it.

        shares_image: the sample's `image` will not change while this one is in use.
        """
        state = vars(self)
        state.update(vars(sample))
        stale = _RECOMPUTED.intersection(state)
        for name in stale:
            del state[name]
        for name in _COLUMNS.intersection(state):
            state[name] = state[name].copy()
        if not isinstance(sample, TransformedSample):
            self._start_from(sample)
            stale -= {"semantic", "instance"}  # Those of `stored` are followed as they are.
        if "image" in stale:
            # Pixels are read later, when the caller may have painted over its own.
            pixels = checked_image(sample) if shares_image else checked_image(sample).copy()
            state["_picture"] = Picture(pixels, Geometry.whole(sample.height, sample.width))
        if (masks := stale & _MASKS) and (edited := snapshot_if_edited(sample, masks)):
            state.update(
                _edited=edited,
                _edited_objects=np.arange(len(sample.boxes)),
                _edited_geometry=Geometry.whole(sample.height, sample.width),
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for stale in _DEPENDANTS.get(name, ()):
            vars(self).pop(stale, None)

    def select(self, objects: ArrayLike) -> "TransformedSample":
        """With only these objects: bool (M,), or their indices."""
        chosen, sample = np.asarray(objects), TransformedSample(self)
        # An empty list would be of floats.
        sample._keep(np.arange(len(self.boxes))[chosen if chosen.size else []])
        return sample

    def recolour(self, recolouring: Recolouring) -> "TransformedSample":
        """recolouring: takes (h, w, 3) RGB, treats each pixel alone, and returns a new array."""
        sample = TransformedSample(self)
        vars(sample)["_picture"] = sample._picture.recoloured(recolouring)
        return sample

    def normalise(self, normalisation: Normalisation) -> "TransformedSample":
        sample, (mean, scale, channels) = TransformedSample(self), normalisation
        # The step that gave these arrays uses them for every later sample.
        vars(sample)["normalisation"] = Normalisation(mean.copy(), scale.copy(), channels)
        return sample

    def resize(
        self,
        height: int,
        width: int,
        interpolation: Interpolation = "linear",
        *,
        reduced_decoding: bool = False,
    ) -> "TransformedSample":
        height, width = self._sides(height, width)
        y = Axis(height, height / self.height, 0, 0, height)
        step = Geometry(y, Axis(width, width / self.width, 0, 0, width))
        sample = self._placed(step)
        vars(sample)["_picture"] = sample._picture.resized(step, interpolation, reduced_decoding)
        return sample

    def mirror(self) -> "TransformedSample":
        step = Geometry(Axis.whole(self.height), Axis(self.width, -1, self.width, 0, self.width))
        sample = self._placed(step)
        vars(sample)["_picture"] = sample._picture.moved(step)
        return sample

    def pad(
        self, left: int, top: int, width: int, height: int, padding: Padding = (0, 0, 0)
    ) -> "TransformedSample":
        """At `left` and `top` on a larger canvas. padding: RGB, "reflect" or "replicate"."""
        if not (0 <= left <= width - self.width and 0 <= top <= height - self.height):
            raise InputError(
                f"Image {self.image_id!r} is {self.height} x {self.width}, and at left = {left}, "
                f"top = {top} it does not fit within {height} x {width}. Crop or resize it first."
            )
        return self._window(-float(left), -float(top), width, height, checked_padding(padding))

    def crop(
        self, left: int, top: int, width: int, height: int, keep: NDArray[np.bool_] | bool = True
    ) -> "TransformedSample":
        """Boxes are clipped to what is left of the image, and objects without one are dropped.

        keep: (M,), False for further objects to drop.
        """
        sample = self._window(left, top, width, height, (0, 0, 0))
        boxes = sample.geometry.clip_boxes(sample.boxes)
        vars(sample).update(boxes=boxes, is_cropped=True)
        sample._keep((has_area(boxes) & keep).nonzero()[0])
        return sample

    @lazy
    def random(self) -> np.random.Generator:
        return self.stored.random

    @property
    def origin(self) -> NDArray[np.int64]:
        return pack_origin(self.dataset._stamp, self.index, *self.geometry)

    @lazy
    def image(self) -> Pixels:
        """(H, W, 3), RGB, before any normalisation."""
        return self._render()

    @derived
    def planes(self) -> NDArray[np.float32]:
        """(3, H, W): the image as `Normalise` says, or else RGB in 0..1."""
        planes = np.empty((3, self.height, self.width), np.float32)
        self.write_planes(planes)
        return planes

    def write_planes(self, planes: NDArray[np.float32]) -> None:
        """Fill the top left of C-contiguous `planes` (3, at least H, at least W)."""
        mean, scale, channels = self.normalisation or _UNIT_RANGE
        if len(planes) != 3 or planes.shape[1] < self.height or planes.shape[2] < self.width:
            raise InputError(f"{self!r} does not fit planes of the shape {planes.shape}.")
        # An image that is not kept leaves its memory, still in the cache, to the next.
        pixels = checked_image(self) if "image" in vars(self) else self._render()
        write_planes(pixels, mean, scale, channels == "bgr", planes)

    @derived
    def semantic(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1). Padding is `ignore_index`."""
        source, _, geometry = self._mask_source()
        return geometry.move_labels(source.semantic, self.dataset.ignore_index)

    @derived
    def instance(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1). Padding, and objects that were dropped, take the dtype's maximum."""
        source, objects, geometry = self._mask_source()
        instance, count = source.instance, len(source.boxes)
        ignored = np.iinfo(instance.dtype).max
        if not np.array_equal(objects, np.arange(count)):
            numbers = np.full(count + 2, ignored, instance.dtype)
            numbers[0], numbers[objects + 1] = 0, np.arange(len(objects)) + 1
            instance = numbers.take(instance, mode="clip")
        return geometry.move_labels(instance, ignored)

    @derived
    def has_mask(self) -> NDArray[np.bool_]:
        """(M,), False also where none of the mask's pixels is left."""
        return self.spans.stop > self.spans.start

    @derived
    def areas(self) -> NDArray[np.float32]:
        """(M,), the stored ones, changed in step with each object's mask, or else its box."""
        stored = self.stored
        before, after = (stored.spans, stored.boxes), (self.spans, self.boxes)
        return scale_areas(stored.areas, self.stored_objects, before, after)

    @lazy
    def annotation_ids(self) -> list[Id | None]:
        return [self.stored.annotation_ids[index] for index in self.stored_objects]

    @derived
    def polygons(self) -> list[list[NDArray[np.float32]]]:
        """Each object's polygons in the frame, unclipped."""
        stored, move = self.stored.polygons, self.geometry.move_points
        return [list(map(move, stored[index])) for index in self.stored_objects]

    @derived
    def rois(self) -> MovedRois:
        return MovedRois(self)

    @lazy
    def spans(self) -> Spans:
        source, objects, geometry = self._mask_source()
        return geometry.move_spans(source.spans.select(objects), (source.height, source.width))

    def _start_from(self, sample: Sample) -> None:
        whole, boxes = Geometry.whole(sample.height, sample.width), sample.boxes
        vars(self).update(
            stored=detached(sample),
            stored_objects=np.arange(len(boxes)),
            boxes=boxes.copy(),
            geometry=whole,
            normalisation=None,
            is_cropped=False,
            _picture=Picture(sample.photograph, whole),
        )

    def _mask_source(self) -> tuple[Sample, NDArray[np.int64], Geometry]:
        """The sample whose masks these follow, each object's index there, and where it lies."""
        if self._edited is None:
            return self.stored, self.stored_objects, self.geometry
        return self._edited, self._edited_objects, self._edited_geometry

    def _rle_text(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        return encode_spans(self.spans, self.height, self.width)

    def _column(self, name: str) -> NDArray:
        return getattr(self.stored, name)[self.stored_objects]

    def _render(self) -> Pixels:
        started = time.perf_counter()
        pixels = self._picture.render()
        vars(self)["render_seconds"] = time.perf_counter() - started
        return pixels

    def _keep(self, objects: NDArray[np.int64]) -> None:
        state = vars(self)
        for name in _COLUMNS.intersection(state):
            state[name] = state[name].take(objects, 0)

    def _window(
        self, left: float, top: float, width: int, height: int, padding: Padding
    ) -> "TransformedSample":
        height, width = self._sides(height, width)
        if left % 1 or top % 1:
            raise InputError(
                f"Image {self.image_id!r} cannot be moved by part of a pixel. Round left and top."
            )
        step = Geometry(
            _shifted(self.height, -int(top), height), _shifted(self.width, -int(left), width)
        )
        is_padded = any(axis.high - axis.low < axis.size for axis in step)
        sample = self._placed(step)
        vars(sample)["_picture"] = sample._picture.moved(step, padding if is_padded else None)
        return sample

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        """As Python's integers: NumPy's narrow ones would wrap, or round the geometry."""
        most = limits.MAX_SIDE
        if not (1 <= height <= most and 1 <= width <= most) or height % 1 or width % 1:
            raise InputError(
                f"Image {self.image_id!r} cannot become {height} x {width}. Give it 1 to "
                f"{most:,} whole pixels a side."
            )
        return int(height), int(width)

    def _placed(self, step: Geometry) -> "TransformedSample":
        sample = TransformedSample(self)
        vars(sample).update(
            height=step.y.size,
            width=step.x.size,
            geometry=self.geometry.then(step),
            boxes=step.move_boxes(self.boxes),
        )
        if sample._edited is not None:
            vars(sample)["_edited_geometry"] = sample._edited_geometry.then(step)
        return sample


def _shifted(size: int, offset: int, new_size: int) -> Axis:
    return Axis.whole(size).then(Axis(new_size, 1, offset, 0, new_size))


def transformable(sample: Any, *, shares_image: bool = False) -> TransformedSample:
    """The sample itself if it has been transformed, or else one like it that can be."""
    if isinstance(sample, TransformedSample):
        return sample
    if not isinstance(sample, Sample):
        raise InputError(
            f"Transforms and collations take samples, not a {type(sample).__name__}. Return "
            "samples from your transform, or give a collate function of your own."
        )
    return TransformedSample(sample, shares_image=shares_image)
