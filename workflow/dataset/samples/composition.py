"""A transformed sample as an immutable value: layers in a frame, and a table of objects."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow import limits
from workflow.dataset.samples.affine_maps import Axis, AxisAligned, Geometry
from workflow.dataset.samples.moved_keypoints import move_keypoints
from workflow.dataset.samples.origins import pack_origin
from workflow.dataset.samples.pixel_plan import Padding, PixelPlan, Recolouring, checked_padding
from workflow.dataset.samples.resampling import Rgb
from workflow.dataset.samples.sources import Source
from workflow.errors import InputError
from workflow.ids import Id
from workflow.kernels.boxes.extents import has_area
from workflow.kernels.image.pixel_values import write_planes
from workflow.kernels.image.resample import Interpolation
from workflow.kernels.masks.moved_spans import scale_areas, spans_of_bitmaps
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of


class Normalisation(NamedTuple):
    """(pixel - mean) * scale. mean, scale: float32 (3,), in the order of `channels`."""

    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    channels: Literal["rgb", "bgr"]


_UNIT_RANGE = Normalisation(np.zeros(3, np.float32), np.full(3, 1 / 255, np.float32), "rgb")


class EditedMasks:
    """A source of masks only: those of a composition, with some replaced by the caller's edits."""

    def __init__(self, unedited: "Composition", edits: dict[str, Any]) -> None:
        self._unedited, self.size = unedited, unedited.size
        self._loaded = edits | {"boxes": unedited.objects["boxes"]}

    def get(self, name: str) -> Any:
        """As `Source.get`, for "spans", "semantic", "instance" and "boxes"."""
        if name not in self._loaded:
            self._loaded[name] = getattr(self._unedited, name)()
        return self._loaded[name]


class Layer(NamedTuple):
    """geometry: the source's affine map into the frame, and the part of the frame that shows it."""

    source: Any  # a Source, or among `Composition.mask_layers` also EditedMasks
    geometry: Geometry


Layers = tuple[Layer, ...]


class Composition(Struct, frozen=True):
    """Steps return a new one, and touch no pixel or mask. Later layers hide earlier ones.

    layers: the stored images. Polygons, RoIs, ids and columns come from them.
    mask_layers: where masks come from: `layers`, until the caller edits a mask.
    pixel_layers: where pixels come from, with their colours, filters and padding.
    objects: arrays (M, ...) by name. It always has "boxes", and each object's index among all
        those of `layers` as "stored_objects" and of `mask_layers` as "mask_objects"; and
        "keypoints", if the store has any. Any other column is read from the layers, until the
        caller has handled it.
    is_cropped: whether boxes may overlap otherwise than they do in the store.
    """

    size: tuple[int, int]
    layers: Layers
    mask_layers: Layers
    pixel_layers: tuple[PixelPlan, ...]
    objects: dict[str, NDArray]
    normalisation: Normalisation | None = None
    is_cropped: bool = False

    @classmethod
    def of(cls, source: Source) -> Self:
        """One layer that fills the frame."""
        whole, boxes = AxisAligned.whole(*source.size), source.get("boxes").copy()
        layers, rows = (Layer(source, whole),), np.arange(len(boxes))
        objects = {"boxes": boxes, "stored_objects": rows, "mask_objects": rows}
        if source.dataset._layout.keypoints or "keypoints" in source.loaded:
            objects["keypoints"] = source.get("keypoints").copy()
        return cls(
            source.size, layers, layers, (PixelPlan(source.get("photograph"), whole),), objects
        )

    @property
    def source(self) -> Source:
        """The first layer's, which gives the sample its id and its file name."""
        return self.layers[0].source

    def with_columns(self, columns: dict[str, NDArray]) -> Self:
        return replace(self, objects=self.objects | columns)

    def with_image(self, image: Rgb) -> Self:
        return replace(self, pixel_layers=(PixelPlan(image, AxisAligned.whole(*self.size)),))

    def with_masks(self, given: dict[str, NDArray], spans: Spans | None) -> Self:
        """Follow those of "masks", "semantic" and "instance" in `given` that were edited.

        spans: this one's, which are needed only with "masks".
        Unedited ones are not followed, or looking at them would resample them twice.
        """
        edits: dict[str, Any] = {}
        for name, mask in given.items():
            if name == "masks" and spans is not None:
                if not np.array_equal(mask, spans.to_bitmaps(*self.size)):
                    edits["spans"] = spans_of_bitmaps(mask)
            elif not np.array_equal(mask, getattr(self, name)()):
                edits[name] = mask.copy()
        if not edits:
            return self
        layer = Layer(EditedMasks(self, edits), AxisAligned.whole(*self.size))
        rows = np.arange(len(self.objects["boxes"]))
        return replace(self, mask_layers=(layer,), objects=self.objects | {"mask_objects": rows})

    def selected(self, objects: NDArray[np.int64]) -> Self:
        return replace(self, objects=_rows(self.objects, objects))

    def recoloured(self, recolouring: Recolouring) -> Self:
        plans = [plan.recoloured(recolouring) for plan in self.pixel_layers]
        return replace(self, pixel_layers=tuple(plans))

    def normalised(self, normalisation: Normalisation) -> Self:
        return replace(self, normalisation=normalisation)

    def moved(self, step: Geometry, padding: Padding | None = None) -> Self:
        """step: from this frame to the next. padding: of the pixels that it adds, if any."""
        return self._in_frame(step, [plan.moved(step, padding) for plan in self.pixel_layers])

    def resized(self, height: int, width: int, how: Interpolation, may_reduce: bool) -> Self:
        (height, width), (old_height, old_width) = self._checked_size(height, width), self.size
        y = Axis(height, height / old_height, 0, 0, height)
        step = AxisAligned(y, Axis(width, width / old_width, 0, 0, width))
        plans = [plan.resized(step, how, may_reduce) for plan in self.pixel_layers]
        return self._in_frame(step, plans)

    def mirrored(self) -> Self:
        height, width = self.size
        return self.moved(AxisAligned(Axis.whole(height), Axis(width, -1, width, 0, width)))

    def padded(self, left: int, top: int, width: int, height: int, padding: Padding) -> Self:
        old_height, old_width = self.size
        if not (0 <= left <= width - old_width and 0 <= top <= height - old_height):
            raise self._error(
                f"is {old_height} x {old_width}, and at left = {left}, top = {top} it does not "
                f"fit within {height} x {width}. Crop or resize it first."
            )
        return self._window(-float(left), -float(top), width, height, checked_padding(padding))

    def cropped(self, left: int, top: int, width: int, height: int, keep: NDArray | bool) -> Self:
        window = self._window(left, top, width, height, (0, 0, 0))
        boxes = window.clip_boxes(window.objects["boxes"])
        objects = _rows(window.objects | {"boxes": boxes}, (has_area(boxes) & keep).nonzero()[0])
        return replace(window, objects=objects, is_cropped=True)

    def under(self, other: Self) -> Self:
        """With the layers and objects of another of the same size and classes added on top."""
        firsts = {
            "stored_objects": _first_objects(self.layers)[-1],
            "mask_objects": _first_objects(self.mask_layers)[-1],
        }
        objects = {
            name: np.concatenate([self.column(name), other.column(name)])
            for name in self.objects | other.objects
        }
        for name, first in firsts.items():
            objects[name][len(self.objects[name]) :] += first
        return replace(
            self, layers=self.layers + other.layers, objects=objects, is_cropped=True,
            mask_layers=self.mask_layers + other.mask_layers,
            pixel_layers=self.pixel_layers + other.pixel_layers,
        )  # fmt: skip

    # What follows computes the `Sample` attribute of each name, as a new value.

    def column(self, name: str) -> NDArray:
        if name in self.objects:
            return self.objects[name].copy()
        if name == "attributes":
            stored = [each for source, _ in self.layers for each in source.get(name)]
            return np.array(stored, object)[self.objects["stored_objects"]]
        return self.stored_column(name).take(self.objects["stored_objects"], 0)

    def stored_column(self, name: str) -> NDArray:
        """A column of all the layers' objects, dropped ones included. Do not edit it."""
        if len(self.layers) == 1:
            return self.layers[0].source.get(name)
        return np.concatenate([source.get(name) for source, _ in self.layers])

    def clip_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Clip boxes (M, 4) to what the only layer shows, or else to the frame."""
        geometry = self.layers[0].geometry if len(self.layers) == 1 else None
        return (geometry or AxisAligned.whole(*self.size)).clip_boxes(boxes)

    def origin(self) -> NDArray[np.int64]:
        """Its axes are NaN unless it has one axis-aligned layer."""
        (source, geometry), *others = self.layers
        axes = geometry if isinstance(geometry, AxisAligned) and not others else [[np.nan] * 5] * 2
        return pack_origin(source.dataset._fingerprint, source.index, *axes)

    def image(self) -> Rgb:
        image = self.pixel_layers[0].render()
        for plan in self.pixel_layers[1:]:
            np.copyto(image, plan.render(), where=plan.overall_geometry.coverage()[..., None])
        return image

    def write_planes(self, image: Rgb, planes: NDArray[np.float32]) -> None:
        mean, scale, channels = self.normalisation or _UNIT_RANGE
        write_planes(image, mean, scale, channels == "bgr", planes)

    def semantic(self) -> NDArray[np.unsignedinteger]:
        masks = [source.get("semantic") for source, _ in self.mask_layers]
        return self._merged(masks, self.source.dataset.ignore_index)

    def instance(self) -> NDArray[np.unsignedinteger]:
        masks = [source.get("instance") for source, _ in self.mask_layers]
        rows, firsts = self.objects["mask_objects"], _first_objects(self.mask_layers)
        dtype = np.result_type(*masks, np.min_scalar_type(len(rows) + 1))
        ignored = np.iinfo(dtype).max
        is_as_stored = len(masks) == 1 and np.array_equal(rows, np.arange(firsts[-1]))
        if not is_as_stored or masks[0].dtype != dtype:
            numbers = np.full(firsts[-1], ignored, dtype)
            numbers[rows] = np.arange(len(rows)) + 1
            for k, own in enumerate(np.split(numbers, firsts[1:-1])):
                masks[k] = np.hstack([0, own, ignored]).astype(dtype).take(masks[k], mode="clip")
        return self._merged(masks, ignored)

    def spans(self) -> Spans:
        rows = self.objects["mask_objects"]
        if len(self.mask_layers) == 1:
            [(source, geometry)] = self.mask_layers
            return geometry.move_spans(source.get("spans").select(rows), source.size)
        parts, hidden = [], np.zeros(self.size, np.bool_)
        for source, geometry in reversed(self.mask_layers):
            spans, shown = (
                geometry.move_spans(source.get("spans"), source.size),
                geometry.coverage(),
            )
            if len(spans) and (shown & hidden).any():
                spans = spans_of_bitmaps(spans.to_bitmaps(*self.size) & ~hidden)
            parts.append(spans)
            hidden |= shown
        return _joined(parts[::-1]).select(rows)

    def areas(self, spans: Spans, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """spans, boxes: the sample's, as they are now."""
        stored = _joined([source.get("spans") for source, _ in self.layers])
        before, rows = (stored, self.stored_column("boxes")), self.objects["stored_objects"]
        return scale_areas(self.stored_column("areas"), rows, before, (spans, boxes))

    def annotation_ids(self) -> list[Id | None]:
        ids = [id_ for source, _ in self.layers for id_ in source.get("annotation_ids")]
        return [ids[row] for row in self.objects["stored_objects"].tolist()]

    def attributes(self) -> list[dict[str, Any]]:
        return list(map(deepcopy, self.column("attributes")))

    def polygons(self) -> list[list[NDArray[np.float32]]]:
        stored = [
            (geometry.move_points, polygons)
            for source, geometry in self.layers
            for polygons in source.get("polygons")
        ]
        return [list(map(*stored[row])) for row in self.objects["stored_objects"].tolist()]

    def _merged(self, masks: list[NDArray], padding: int) -> NDArray:
        """Merge label maps (h, w, 1), one for each of `mask_layers`, into the frame."""
        merged = self.mask_layers[0].geometry.move_labels(masks[0], padding)
        for mask, (_, geometry) in zip(masks[1:], self.mask_layers[1:], strict=True):
            shown = geometry.coverage()[..., None]
            np.copyto(merged, geometry.move_labels(mask, padding), where=shown)
        return merged

    def _in_frame(self, step: Geometry, pixel_layers: list[PixelPlan]) -> Self:
        layers, moved = _moved(self.layers, step), {"boxes": step.move_boxes(self.objects["boxes"])}
        if "keypoints" in self.objects:
            moved["keypoints"] = self._moved_keypoints(step)
        return type(self)(
            step.size,
            layers,
            layers if self.mask_layers is self.layers else _moved(self.mask_layers, step),
            tuple(pixel_layers),
            self.objects | moved,
            self.normalisation,
            self.is_cropped or not isinstance(step, AxisAligned),
        )

    def _moved_keypoints(self, step: Geometry) -> NDArray[np.float32]:
        keypoints, orders = self.objects["keypoints"], None
        (a, b, _), (c, d, _) = step.matrix.tolist()
        if a * d < b * c:  # In a mirror, a left eye is a right one.
            by_label = self.source.dataset._mirror_orders(keypoints.shape[1])
            orders = by_label.take(self.column("labels"), axis=0, mode="clip")
        return move_keypoints(keypoints, step, orders)

    def _window(self, left: float, top: float, width: int, height: int, padding: Padding) -> Self:
        height, width = self._checked_size(height, width)
        if left % 1 or top % 1:
            raise self._error("cannot be moved by part of a pixel. Round left and top.")
        y = Axis.whole(self.size[0]).then(Axis(height, 1, -int(top), 0, height))
        x = Axis.whole(self.size[1]).then(Axis(width, 1, -int(left), 0, width))
        is_padded = y.high - y.low < height or x.high - x.low < width
        return self.moved(AxisAligned(y, x), padding if is_padded else None)

    def _checked_size(self, height: int, width: int) -> tuple[int, int]:
        """As Python's integers: NumPy's narrow ones would wrap, or round the geometry."""
        most = limits.MAX_SIDE
        if not (1 <= height <= most and 1 <= width <= most) or height % 1 or width % 1:
            raise self._error(
                f"cannot become {height} x {width}. Give it 1 to {most:,} whole pixels a side."
            )
        return int(height), int(width)

    def _error(self, message: str) -> InputError:
        return InputError(f"Image {self.source.get('image_id')!r} {message}")


def _rows(table: dict[str, NDArray], rows: NDArray[np.int64]) -> dict[str, NDArray]:
    return {name: column.take(rows, 0) for name, column in table.items()}


def _moved(layers: Layers, step: Geometry) -> Layers:
    return tuple([Layer(source, geometry.then(step)) for source, geometry in layers])


def _first_objects(layers: Layers) -> NDArray[np.int64]:
    """The index of each layer's first object, and then the number of all."""
    return offsets_of([len(source.get("boxes")) for source, _ in layers])


def _joined(parts: Sequence[Spans]) -> Spans:
    if len(parts) == 1:
        return parts[0]
    firsts = np.repeat(offsets_of([len(each.table) for each in parts])[:-1], list(map(len, parts)))
    table, start, stop = (
        np.concatenate([getattr(each, name) for each in parts])
        for name in ("table", "start", "stop")
    )
    return Spans(table, start + firsts, stop + firsts)
