"""A transformed sample as an immutable value: layers in a frame, and a table of objects."""

from copy import deepcopy
from typing import Any, Self, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow import limits
from workflow.dataset.images.given_images import GivenImage
from workflow.dataset.images.image_files import Depth
from workflow.dataset.samples import fitted_boxes
from workflow.dataset.samples.affine_maps import (
    Axis,
    AxisAligned,
    Geometry,
    Terms,
    affine_map,
    window_shown,
)
from workflow.dataset.samples.fitted_boxes import Objects
from workflow.dataset.samples.mask_layers import (
    Layer,
    Layers,
    flattened,
    merged_labels,
    moved,
    visible_spans,
)
from workflow.dataset.samples.moved_keypoints import move_keypoints
from workflow.dataset.samples.nearby_objects import NearbyObjects, numbered_as_stored
from workflow.dataset.samples.origins import pack_origin
from workflow.dataset.samples.rendering.canvas import (
    Canvas,
    Colour,
    Padding,
    checked_colour,
    checked_padding,
)
from workflow.dataset.samples.rendering.pixel_plan import Recolouring
from workflow.dataset.samples.rendering.planes import Normalisation
from workflow.dataset.samples.rendering.resampling import Rgb
from workflow.dataset.samples.sources import Source
from workflow.errors import InputError
from workflow.ids import Id
from workflow.images.pixels import Pixels
from workflow.kernels.boxes.extents import has_area
from workflow.kernels.image.resample import Interpolation
from workflow.kernels.masks.moved_spans import scale_areas, spans_of_bitmaps
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of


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


class Composition(Struct, frozen=True):
    """Steps return a new one, and touch no pixel.

    layers: the stored images. Polygons, RoIs, ids and columns come from them.
    mask_layers: where masks come from: `layers`, until a paste or the caller's edit of a mask.
    canvas: where pixels come from, with their colours, filters and padding.
    table: `objects`; or None while they are all those of a crowded image, and a crop would not
        need them all.
    objects: arrays (M, ...) by name. It always has "boxes", and each object's index among all
        those of `layers` as "stored_objects" and of `mask_layers` as "mask_objects"; and
        "keypoints", if the store has any. Any other column is read from the layers, until the
        caller has handled it. `fitted_boxes` adds three.
    is_cropped: whether boxes may overlap otherwise than they do in the store.
    is_redrawn: whether the caller has moved the image and masks in a way that is not known.
    known_spans: the objects' masks, if a step has needed them.
    """

    size: tuple[int, int]
    layers: tuple[Layer, ...]
    mask_layers: Layers
    canvas: Canvas
    table: Objects | None
    normalisation: Normalisation | None = None
    is_cropped: bool = False
    is_redrawn: bool = False
    known_spans: Spans | None = None

    @classmethod
    def of(cls, source: Source) -> Self:
        """One layer that fills the frame."""
        whole = AxisAligned.whole(*source.size)
        layers, canvas = (Layer(source, whole),), Canvas.of(source.get("photograph"), whole)
        is_unread = source.is_crowded and not source.loaded.keys() & {"boxes", "keypoints"}
        return cls(source.size, layers, layers, canvas, None if is_unread else _table_of(source))

    @property
    def objects(self) -> Objects:
        if self.table is not None:
            return self.table
        [(source, geometry)] = self.layers
        return replace(self, table=_table_of(source))._moved_objects(geometry)

    @property
    def source(self) -> Source:
        """The first layer's, which gives the sample its id and its file name."""
        return self.layers[0].source

    def with_columns(self, columns: Objects) -> Self:
        boxes = columns.get("boxes", self.objects["boxes"])
        return replace(self, table=fitted_boxes.with_given_boxes(self.objects, boxes) | columns)

    def with_image(self, image: Rgb) -> Self:
        return self.with_source(GivenImage(Pixels(image)))

    def with_source(self, pixels: GivenImage) -> Self:
        return replace(self, canvas=Canvas.of(pixels, AxisAligned.whole(*self.size)))

    def depth(self) -> Depth:
        """The most that its pixels have beyond those of `image`."""
        plans = self.canvas.plans
        if len(plans) == 1 and getattr(plans[0].source, "depth", None) == "plain":
            return "plain"  # the usual case, quickly
        depths = {source.depth for source in self.canvas.sources()}
        if depths == {"plain"} or self.canvas.is_recoloured:
            return "plain"
        return "multiband" if "multiband" in depths else "deep"

    def near(self, step: Geometry) -> tuple[Self, NDArray[np.int64] | None]:
        """Without the objects of a crowded image that are far from what a step would show.

        Returns too which objects are left, if it has read them all and left some out.
        """
        source, geometry = self.layers[0]
        if len(self.layers) > 1 or self.mask_layers is not self.layers or not source.is_crowded:
            return self, None
        rows, columns = window_shown(geometry.then(step), source.size)
        found = source.objects_by_place().find(columns.start, rows.start, columns.stop, rows.stop)
        kept, narrowed = None, self
        if self.table is not None:  # The caller may have moved a box into the frame.
            stored, frame = self.table["stored_objects"], AxisAligned.whole(*step.size)
            is_shown = has_area(frame.clip_boxes(step.move_boxes(self.table["boxes"])))
            [kept] = (is_shown | np.isin(stored, found)).nonzero()
            found, numbers = np.unique(stored[kept], return_inverse=True)
            narrowed = self.selected(kept).with_columns(
                {"stored_objects": numbers, "mask_objects": numbers}
            )
        layers = (Layer(NearbyObjects(source, found), geometry),)
        narrowed = replace(narrowed, layers=layers, mask_layers=layers)
        return replace(narrowed, table=narrowed.objects), kept

    def with_masks(self, edits: dict[str, Any]) -> Self:
        """edits: any of "spans", "semantic" and "instance", in this frame."""
        layer = Layer(EditedMasks(self, edits), AxisAligned.whole(*self.size))
        objects = self.objects | {"mask_objects": np.arange(len(self.objects["boxes"]))}
        return replace(self, mask_layers=(layer,), table=objects, known_spans=None)

    def with_edited(self, given: dict[str, NDArray], spans: Spans | None) -> Self:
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
        return self.with_masks(edits) if edits else self

    def selected(self, rows: NDArray[np.int64]) -> Self:
        objects = {name: column.take(rows, 0) for name, column in self.objects.items()}
        spans = None if self.known_spans is None else self.known_spans.select(rows)
        return replace(self, table=objects, known_spans=spans)

    def recoloured(self, recolouring: Recolouring) -> Self:
        return replace(self, canvas=self.canvas.recoloured(recolouring))

    def normalised(self, normalisation: Normalisation) -> Self:
        return replace(self, normalisation=normalisation)

    def resized(self, height: int, width: int, how: Interpolation, may_reduce: bool) -> Self:
        (height, width), (old_height, old_width) = self.checked_size(height, width), self.size
        y = Axis(height, height / old_height, 0, 0, height)
        step = AxisAligned(y, Axis(width, width / old_width, 0, 0, width))
        return self._in_frame(step, self.canvas.resampled(step, how, may_reduce))._fitted()[0]

    def mirrored(self, is_vertical: bool) -> Self:
        axes = list(map(Axis.whole, self.size))
        side = self.size[not is_vertical]
        axes[not is_vertical] = Axis(side, -1, side, 0, side)
        step = AxisAligned(*axes)
        return self._in_frame(step, self.canvas.moved(step))

    def padded(self, left: int, top: int, width: int, height: int, padding: Padding) -> Self:
        old_height, old_width = self.size
        if not (0 <= left <= width - old_width and 0 <= top <= height - old_height):
            raise self.error(
                f"is {old_height} x {old_width}, and at left = {left}, top = {top} it does not "
                f"fit within {height} x {width}. Crop or resize it first."
            )
        step = self.window(-float(left), -float(top), width, height)
        return self._shifted(step, checked_padding(padding))

    def cropped(
        self,
        left: int,
        top: int,
        width: int,
        height: int,
        keep: NDArray | bool = True,
        fill: Colour = (0, 0, 0),
    ) -> Self:
        step = self.window(left, top, width, height)
        read = self if self.table is not None or keep is True else replace(self, table=self.objects)
        near, kept = read.near(step)
        keep = keep if kept is None else np.broadcast_to(keep, len(read.objects["boxes"]))[kept]
        return near._shifted(step, fill)._clipped(keep)

    def warped(
        self, terms: Terms, size: tuple[int, int], fill: Colour, how: Interpolation | None
    ) -> Self:
        """terms: of an invertible map."""
        step, fill = affine_map(terms, self.size, size), checked_colour(fill)
        before = self.near(step)[0]
        if how is not None and how not in get_args(Interpolation):
            raise self.error(
                f"has no interpolation {how!r}. Choose from {get_args(Interpolation)}."
            )
        is_upright = isinstance(step, AxisAligned) or step.is_upright
        if is_upright and step.greatest_scale == 1 and not any(term % 1 for term in terms):
            canvas = self.canvas.moved(step, fill)
        else:
            canvas = self.canvas.resampled(step, how, False, fill)
        if not is_upright:
            objects, has_mask = fitted_boxes.with_fitting(before.objects), before.had_masks()
            if np.count_nonzero(has_mask) < len(has_mask):
                objects = fitted_boxes.with_own_corners(objects, before.polygons())
            before = replace(before, table=objects | {"is_fitted": has_mask})
        return before._in_frame(step, canvas)._clipped(True)

    # What follows computes the `Sample` attribute of each name, as a new value.

    def column(self, name: str) -> NDArray:
        if name in self.objects:
            return self.objects[name].copy()
        if name == "attributes":
            stored = [each for source, _ in self.layers for each in source.get(name)]
            return np.array(stored, object)[self.objects["stored_objects"]]
        if name == "source_objects":  # As "stored_objects", but among all of each image's.
            return numbered_as_stored([s for s, _ in self.layers], self.objects["stored_objects"])
        if name == "semantic_labels":  # what `semantic` has for each object, whatever was assigned
            labels = [source.column("labels") for source, _ in self.layers]
            return np.concatenate(labels)[self.objects["stored_objects"]]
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
        is_known = isinstance(geometry, AxisAligned) and not others and not self.is_redrawn
        axes = geometry if is_known else [[np.nan] * 5] * 2
        return pack_origin(source.identity(), *axes)

    def semantic(self) -> NDArray[np.unsignedinteger]:
        masks = [layer.labels("semantic") for layer in flattened(self.mask_layers)]
        return merged_labels(self.mask_layers, masks, self.source.dataset.ignore_index)

    def instance(self) -> NDArray[np.unsignedinteger]:
        layers, rows = flattened(self.mask_layers), self.objects["mask_objects"]
        masks = [layer.labels("instance") for layer in layers]
        firsts = offsets_of([len(source.get("boxes")) for source, _ in layers])
        dtype = np.result_type(*(mask for mask, _ in masks), np.min_scalar_type(len(rows) + 1))
        ignored = np.iinfo(dtype).max
        is_as_stored = len(masks) == 1 and np.array_equal(rows, np.arange(firsts[-1]))
        if not is_as_stored or masks[0][0].dtype != dtype:
            numbers = np.full(firsts[-1], ignored, dtype)
            numbers[rows] = np.arange(len(rows)) + 1
            for k, own in enumerate(np.split(numbers, firsts[1:-1])):
                table = np.hstack([0, own, ignored]).astype(dtype)
                masks[k] = table.take(masks[k][0], mode="clip"), masks[k][1]
        return merged_labels(self.mask_layers, masks, ignored)

    def spans(self) -> Spans:
        if self.known_spans is not None:
            return self.known_spans
        return visible_spans(self.mask_layers, self.objects["mask_objects"])

    def areas(self, spans: Spans, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """spans, boxes: the sample's, as they are now."""
        stored = Spans.join([source.get("spans") for source, _ in self.layers])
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
        rows = self.objects["stored_objects"].tolist()
        redrawn = self.objects.get("is_redrawn", [False] * len(rows))
        return [
            [] if gone else list(map(*stored[row])) for row, gone in zip(rows, redrawn, strict=True)
        ]

    def checked_size(self, height: int, width: int) -> tuple[int, int]:
        """As Python's integers: NumPy's narrow ones would wrap, or round the geometry."""
        most = limits.MAX_SIDE
        if not (1 <= height <= most and 1 <= width <= most) or height % 1 or width % 1:
            raise self.error(
                f"cannot become {height} x {width}. Give it 1 to {most:,} whole pixels a side."
            )
        return int(height), int(width)

    def error(self, message: str) -> InputError:
        return InputError(f"Image {self.source.get('image_id')!r} {message}")

    def had_masks(self) -> NDArray[np.bool_]:
        """(M,), whether each object has a mask in its source, shown or not."""
        parts = [source.get("spans") for source, _ in flattened(self.mask_layers)]
        has_mask = np.concatenate([spans.stop > spans.start for spans in parts])
        return has_mask[self.objects["mask_objects"]]

    def _fitted(self) -> tuple[Self, NDArray[np.bool_] | bool]:
        """With its marked boxes fitted to their masks; and which objects have not vanished."""
        if "is_fitted" not in (self.table or ()):
            return self, True
        objects, is_gone = fitted_boxes.fitted(self.objects, spans := self.spans())
        return replace(self, table=objects, known_spans=spans), ~is_gone

    def _clipped(self, keep: NDArray | bool) -> Self:
        """With clipped boxes, and without the objects that do not show."""
        fitted, is_shown = self._fitted()
        boxes = self.clip_boxes(fitted.objects["boxes"])
        if is_shown is not True:  # Clipping to a layer's edge could cut a pixel of the mask.
            np.copyto(boxes, fitted.objects["boxes"], where=fitted.objects["is_fitted"][:, None])
            keep = keep & is_shown
        clipped = replace(fitted, table=fitted.objects | {"boxes": boxes}, is_cropped=True)
        [rows] = (has_area(boxes) & keep).nonzero()
        return clipped if len(rows) == len(boxes) else clipped.selected(rows)

    def _in_frame(self, step: Geometry, canvas: Canvas) -> Self:
        layers = moved(self.layers, step)
        return type(self)(
            step.size,
            layers,
            layers if self.mask_layers is self.layers else moved(self.mask_layers, step),
            canvas,
            None if self.table is None else self._moved_objects(step),
            self.normalisation,
            self.is_cropped,
            self.is_redrawn,
        )

    def _moved_objects(self, step: Geometry) -> Objects:
        objects = self.objects | fitted_boxes.moved_boxes(self.objects, step)
        if "keypoints" in objects:
            a, b, _, c, d, _ = step.terms
            orders = self.mirror_orders() if a * d < b * c else None
            objects["keypoints"] = move_keypoints(objects["keypoints"], step, orders)
        return objects

    def mirror_orders(self) -> NDArray[np.int64]:
        """(M, K), which keypoint each one is in a mirror, where a left eye is a right one."""
        by_label = self.source.dataset._mirror_orders(self.objects["keypoints"].shape[1])
        return by_label.take(self.column("labels"), axis=0, mode="clip")

    def window(self, left: float, top: float, width: int, height: int) -> AxisAligned:
        """The step that crops or pads to this rectangle."""
        height, width = self.checked_size(height, width)
        if left % 1 or top % 1:
            raise self.error("cannot be moved by part of a pixel. Round left and top.")
        y = Axis.whole(self.size[0]).then(Axis(height, 1, -int(top), 0, height))
        return AxisAligned(y, Axis.whole(self.size[1]).then(Axis(width, 1, -int(left), 0, width)))

    def _shifted(self, step: AxisAligned, padding: Padding) -> Self:
        y, x = step
        is_padded = y.high - y.low < y.size or x.high - x.low < x.size
        return self._in_frame(step, self.canvas.moved(step, padding if is_padded else None))


def _table_of(source: Source) -> Objects:
    boxes = source.get("boxes").copy()
    rows = np.arange(len(boxes))
    objects = {"boxes": boxes, "stored_objects": rows, "mask_objects": rows}
    if source.dataset._layout.keypoints or "keypoints" in source.loaded:
        objects["keypoints"] = source.get("keypoints").copy()
    return objects
