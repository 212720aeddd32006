"""An image with its objects, as stored or after transforms."""

from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workflow.dataset.images.image_files import ImageFile
from workflow.dataset.lazy import add_columns, lazy
from workflow.dataset.samples.assignments import (
    CHECKED,
    checked,
    checked_matrix,
    require_assignable,
)
from workflow.dataset.samples.rles import as_rles, encode_spans
from workflow.dataset.samples.rois import Rois
from workflow.dataset.samples.sample_pixels import SamplePixels
from workflow.dataset.samples.sources import IMAGE_COLUMNS, OBJECT_COLUMNS, Source
from workflow.errors import InputError
from workflow.ids import Id

if TYPE_CHECKING:
    from workflow.dataset.samples.composition import Composition
    from workflow.dataset.samples.rendering.canvas import Colour, Padding
    from workflow.dataset.samples.rendering.pixel_plan import Recolouring
    from workflow.dataset.samples.rendering.planes import Normalisation
    from workflow.kernels.image.resample import Interpolation
    from workflow.kernels.masks.spans import Spans

# The columns that a step takes over from the sample. The other two follow the masks.
_TABLE = OBJECT_COLUMNS.keys() - {"areas", "has_mask"}
_OF_THE_IMAGE = (*IMAGE_COLUMNS, "metadata")
_MASKS = {"masks", "semantic", "instance"}
# What the first step takes over from a stored sample, and which of that it copies.
_COPIED = {*OBJECT_COLUMNS, "semantic", "instance"}
_PIXELS = {"image", "pixels"}
_ARRAYS = {*_COPIED, *_PIXELS, "masks", "spans", "polygons", "annotation_ids", "attributes", "rois"}
# What each sample computes for itself. Other attributes, such as `random`, go to the next sample.
_OWN = {
    *_ARRAYS,
    *("height", "width", "planes", "rles", "stored_objects", "render_seconds"),
    *("_content", "_source", "_stored", "_checksums"),
}


class Sample(SamplePixels):
    """An image of H x W pixels with its M objects, in file order. Arrays load on first use.

    It computes its attributes from a `Source` in the store or, after a step, from a `Composition`
    of sources. Steps return new samples, which follow this one's edits so far. Numba and OpenCV
    are imported only by what needs them.

    dataset, index: it is, or was made from, `dataset[index]`.
    render_seconds: what decoding and transforming its pixels took, after a step.
    """

    dataset: Any  # a Dataset, which imports this module
    index: int
    # `add_columns`, below, gives these (M,) and the schema's other columns.
    is_crowd: NDArray[np.bool_]
    is_stuff: NDArray[np.bool_]  # a region such as sky, which has no instance and no RoI
    is_difficult: NDArray[np.bool_]
    scores: NDArray[np.float32]  # NaN where there is none
    keypoints: NDArray[np.float32]  # (M, K, 3): x, y and visibility, which is 0 if unlabelled
    render_seconds = 0.0

    def __init__(self, content: "Source | Composition", attributes: dict[str, Any]) -> None:
        """attributes: `dataset`, `index`, and any others that are known already."""
        state = self.__dict__  # Not `__setattr__`, whose checks are for callers.
        state.update(attributes)
        state["height"], state["width"] = content.size
        state["_content"] = content
        state["_source"] = content if isinstance(content, Source) else content.source.stored

    def __setattr__(self, name: str, value: Any) -> None:
        require_assignable(name, self.is_transformed)
        if name in CHECKED:
            value = checked(self.image_id, name, getattr(self, name), value)
        object.__setattr__(self, name, value)
        if name in _PIXELS:
            vars(self).pop("planes", None)
        elif name in _TABLE and self.is_transformed:
            for stale in ("rois", "areas"):
                vars(self).pop(stale, None)

    def __repr__(self) -> str:
        return (
            f"<Sample {self.image_id!r} {self.file_name!r}: {self.height} x {self.width}, "
            f"{len(self.labels)} objects>"
        )

    def _repr_png_(self) -> bytes:
        from workflow.viz.panels import as_notebook_png

        return as_notebook_png(self.dataset, self)

    @lazy
    def image_id(self) -> Id:
        return self._source.image_id()

    @lazy
    def file_name(self) -> str:
        return self._source.file_name()

    @lazy
    def photograph(self) -> ImageFile:
        """The stored image's file, whose bytes are `encoded`."""
        self._source.loaded.setdefault("file_name", self.file_name)  # It may have been assigned.
        return self._source.get("photograph")

    @lazy
    def random(self) -> np.random.Generator:
        """What transforms draw from. A `Loader` seeds it. Otherwise Python's generator does, which
        differs in each forked process and in each of torch's workers.
        """
        return self._source.get("random")

    @property
    def origin(self) -> NDArray[np.int64]:
        """(12,), the store, the index and the geometry, for `to_coco_results`."""
        return self._content.origin()

    @property
    def is_transformed(self) -> bool:
        return self._content is not self._source

    @property
    def stored(self) -> "Sample":
        """The stored sample that it was made from, as that was at the first step; or itself."""
        return self._stored if self.is_transformed else self

    @property
    def sources(self) -> list["Sample"]:
        """The stored samples that it is made from. `stored` is the first."""
        layers = self.unedited().layers[1:] if self.is_transformed else ()
        # The others are read anew, since a loader's samples share them.
        others = [source.stored.loaded for source, _ in layers if isinstance(source, Source)]
        return [self.stored, *(other["dataset"][other["index"]].stored for other in others)]

    @lazy
    def stored_objects(self) -> NDArray[np.int64]:
        """(M,), each object's index among those of all `sources`, in order."""
        if isinstance(self._content, Source):
            return np.arange(len(self.boxes))
        return self._content.column("source_objects")

    @lazy
    def semantic(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1), the label of the object on top. Padding is `ignore_index`."""
        return self._content.semantic()

    @lazy
    def instance(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1), 1 + the index of the object on top, or 0; also 0 on stuff.

        Padding, and objects that were dropped, take the dtype's maximum.
        """
        return self._content.instance()

    @lazy
    def boxes(self) -> NDArray[np.float32]:
        """(M, 4), x1 y1 x2 y2 in pixels."""
        return self._content.column("boxes")

    def boxes_as(
        self, format: Literal["xyxy", "xywh"] = "xyxy", *, normalised: bool = False
    ) -> NDArray[np.float32]:
        """(M, 4). normalised: x over the image's width, and y over its height."""
        if format not in ("xyxy", "xywh"):
            raise ValueError(f'format must be "xyxy" or "xywh", not {format!r}.')
        boxes = self.boxes.copy()
        if format == "xywh":
            boxes[:, 2:] -= boxes[:, :2]
        if normalised:
            boxes /= np.array([self.width, self.height] * 2, np.float32)
        return boxes

    def clipped_boxes(self) -> NDArray[np.float32]:
        """(M, 4), the boxes without their parts in padding or outside the frame."""
        return self.unedited().clip_boxes(self.boxes)

    @lazy
    def labels(self) -> NDArray[np.int64]:
        """(M,)."""
        return self._content.column("labels")

    @property
    def class_names(self) -> list[str]:
        return [self.dataset._classes[label] for label in self.labels.tolist()]

    @property
    def category_ids(self) -> list[Id]:
        """The annotation file's, as `Dataset.category_ids` gives them."""
        return [self.dataset._category_ids[label] for label in self.labels.tolist()]

    @lazy
    def has_mask(self) -> NDArray[np.bool_]:
        """(M,), False where the annotation is only a box, or a step left no pixel of the mask."""
        if isinstance(self._content, Source):
            return self._content.column("has_mask")
        return self.spans.stop > self.spans.start

    @lazy
    def areas(self) -> NDArray[np.float32]:
        """(M,), the file's `area`, or else the mask's pixels. Steps scale it with the mask, or
        else with the box.
        """
        if isinstance(self._content, Source):
            return self._content.column("areas")
        return self._content.areas(self.spans, self.boxes)

    @lazy
    def annotation_ids(self) -> list[Id | None]:
        return self._content.annotation_ids()

    @lazy
    def attributes(self) -> list[dict[str, Any]]:
        """For each object, the fields of its annotation that have no column."""
        return self._content.attributes()

    @lazy
    def metadata(self) -> dict[str, Any]:
        """The image's fields that have no column."""
        return self._source.metadata()

    @lazy
    def spans(self) -> "Spans":
        """The objects' masks in the form that the kernels take."""
        return self._content.spans()

    @lazy
    def masks(self) -> NDArray[np.bool_]:
        """(M, H, W), each object whole, with overlaps kept."""
        return self.spans.to_bitmaps(self.height, self.width)

    @lazy
    def rles(self) -> list[dict[str, Any]]:
        """Each object's mask as a compressed COCO RLE."""
        content, size = self._content, self._content.size
        text = (
            content.rle_text() if isinstance(content, Source) else encode_spans(self.spans, *size)
        )
        return as_rles(*text, *size)

    @lazy
    def polygons(self) -> list[list[NDArray[np.float32]]]:
        """Each object's polygons, (vertices, 2) x and y in pixels, unclipped. An RLE has none."""
        return self._content.polygons()

    def polygons_as(self, *, normalised: bool = False) -> list[list[NDArray[np.float32]]]:
        """normalised: x over the image's width, and y over its height."""
        scale = np.array((self.width, self.height) if normalised else 1, np.float32)
        return [[polygon / scale for polygon in polygons] for polygons in self.polygons]

    @lazy
    def rois(self) -> Rois:
        if isinstance(self._content, Source):
            return self._content.rois()
        from workflow.dataset.samples.moved_rois import MovedRois

        return MovedRois(self._with_columns(self._content), self.spans)

    def mask_targets(
        self,
        rois: ArrayLike,
        matches: ArrayLike,
        *,
        mask_size: int | tuple[int, int] | None = None,
        sample_ratio: int | None = None,
        aligned: bool | None = None,
    ) -> Any:
        """`ops.mask_targets` on this image's objects, without painting their masks.

        rois: (R, 4), x1 y1 x2 y2 in pixels. matches: (R,), an object's index, or negative.
        The other arguments default to the store's settings.
        Returns float32 (R, h, w), not quantised or thresholded; a tensor if given one. It is zeros
        for a negative match, and for an object without a mask (see `has_mask`).
        """
        from workflow.ops.targets import targets_from_spans

        settings = self._source.dataset.reader.manifest.job.settings
        return targets_from_spans(
            self.spans,
            (self.height, self.width),
            rois,
            matches,
            settings["targets.mask_size"] if mask_size is None else mask_size,
            settings["targets.sample_ratio"] if sample_ratio is None else sample_ratio,
            settings["targets.aligned"] if aligned is None else aligned,
        )

    def select(self, objects: ArrayLike) -> "Sample":
        """Keep only these objects: bool (M,), or their indices."""
        chosen = np.asarray(objects)
        rows = np.arange(len(self.boxes))[chosen if chosen.size else []]  # [] would be floats.
        return self.derive(self.composition().selected(rows))

    def recolour(self, recolouring: "Recolouring") -> "Sample":
        """recolouring: takes (h, w, 3) RGB, treats each pixel alone, and returns a new array."""
        self.require_rgb("a change of colours")
        return self.derive(self.composition().recoloured(recolouring))

    def normalise(self, normalisation: "Normalisation") -> "Sample":
        return self.derive(self.composition().normalised(normalisation))

    def resize(
        self,
        height: int,
        width: int,
        interpolation: "Interpolation" = "linear",
        *,
        reduced_decoding: bool = False,
    ) -> "Sample":
        resized = self.composition().resized(height, width, interpolation, reduced_decoding)
        return self.derive(resized)

    def mirror(self, direction: Literal["horizontal", "vertical"] = "horizontal") -> "Sample":
        if direction not in ("horizontal", "vertical"):
            raise InputError(f'direction must be "horizontal" or "vertical", not {direction!r}.')
        return self.derive(self.composition().mirrored(direction == "vertical"))

    def warp(
        self,
        matrix: ArrayLike,
        height: int | None = None,
        width: int | None = None,
        *,
        fill: "Colour" = (0, 0, 0),
        interpolation: "Interpolation | None" = None,
    ) -> "Sample":
        """Move it by an affine map, and drop the objects that leave the frame.

        matrix: (2, 3), from old x, y, 1 to new x, y. Pixel k spans k to k + 1.
        height, width: the new frame's; by default the old one's. fill: RGB.
        interpolation: by default that of an earlier step, or else "linear".
        """
        value = self.composition()
        size = (self.height if height is None else height, self.width if width is None else width)
        matrix, size = checked_matrix(self.image_id, matrix), value.checked_size(*size)
        return self.derive(value.warped(matrix, size, fill, interpolation))

    def paste(self, other: "Sample", objects: ArrayLike | None = None) -> "Sample":
        """Paste another sample's objects on top, each where it is in that sample.

        objects: as for `select`; by default all. One without a visible mask is left out.
        """
        from workflow.dataset.samples.joined_samples import pasted

        if not isinstance(other, Sample) or other.dataset._classes != self.dataset._classes:
            raise InputError(
                f"Image {self.image_id!r} cannot take objects from {other!r}. Paste a sample with "
                "the same classes; workflow.concat matches those of two stores."
            )
        self.dataset.require_masks()
        top = (other if objects is None else other.select(objects)).composition()
        if top.size != (self.height, self.width):
            top = top.cropped(0, 0, self.width, self.height)
        return self.derive(pasted(self.composition(), top))

    def replace(
        self,
        *,
        image: ArrayLike | None = None,
        masks: "ArrayLike | Spans | None" = None,
        semantic: ArrayLike | None = None,
        instance: ArrayLike | None = None,
        boxes: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        keypoints: ArrayLike | None = None,
    ) -> "Sample":
        """A sample with these values, which are shaped as its attributes are, and are copied.

        Boxes and merged masks that are not given follow `masks` and `labels`. An object
        whose mask is an old one's keeps that one's other values, wherever it is in the list.
        """
        from workflow.dataset.samples.replacements import replaced

        given = {"image": image, "masks": masks, "semantic": semantic, "boxes": boxes}
        given |= {"labels": labels, "keypoints": keypoints, "instance": instance}
        given = {name: value for name, value in given.items() if value is not None}
        return self.derive(replaced(self.composition(), given))

    def pad(
        self, left: int, top: int, width: int, height: int, padding: "Padding" = (0, 0, 0)
    ) -> "Sample":
        """Place it on a larger canvas. padding: RGB, "reflect" or "replicate"."""
        return self.derive(self.composition().padded(left, top, width, height, padding))

    def crop(
        self, left: int, top: int, width: int, height: int, keep: NDArray[np.bool_] | bool = True
    ) -> "Sample":
        """Crop to a window, clip the boxes, and drop the objects whose box is then empty.

        keep: (M,), False for further objects to drop.
        """
        return self.derive(self.composition().cropped(left, top, width, height, keep))

    def near(self, left: int, top: int, width: int, height: int) -> "Sample":
        """The sample, less any objects that a crop to this window would drop and need not read."""
        value = self.composition()
        return self.derive(value.near(value.window(left, top, width, height))[0])

    def composition(self, *, shares_image: bool = False) -> "Composition":
        """The sample as an immutable value, with whatever was assigned or edited so far.

        shares_image: do not copy `image`, which will not change while the result is in use.
        """
        state, content = self.__dict__, self._content
        used = _ARRAYS.intersection(state)
        if isinstance(content, Source):
            loaded = self._passed_on()
            loaded["photograph"] = self.photograph
            for name in (n for n in used if n not in _PIXELS or self._may_be_edited(n)):
                loaded[name] = state[name].copy() if name in _COPIED else state[name]
            if "attributes" in used:
                loaded["attributes"] = deepcopy(self.attributes)
            value = _composition_class().of(content.with_values(loaded))
            used -= _COPIED  # The source has these.
        else:
            value = self._with_columns(content) if used else content
        if used & _PIXELS:
            value = self._with_edited_pixels(value, shares_image)
        if masks := used & _MASKS:
            spans = self.spans if "masks" in masks else None
            value = value.with_edited({name: state[name] for name in masks}, spans)
        return value

    def unedited(self) -> "Composition":
        """The value that its attributes are computed from, without edits to this sample."""
        content = self._content
        return _composition_class().of(content) if isinstance(content, Source) else content

    def derive(self, composition: "Composition") -> "Sample":
        """A new sample of `composition`, with this one's identity, generator and own attributes."""
        return Sample(composition, self._passed_on())

    def _passed_on(self) -> dict[str, Any]:
        attributes = {name: value for name, value in self.__dict__.items() if name not in _OWN}
        for name in _OF_THE_IMAGE:
            if name in attributes:
                attributes[name] = deepcopy(attributes[name])
        return attributes

    @lazy
    def _stored(self) -> "Sample":
        return Sample(self._source, self._source.loaded)

    def _with_columns(self, composition: "Composition") -> "Composition":
        state = vars(self)
        columns = {name: state[name].copy() for name in _TABLE if name in state}
        if "attributes" in state:
            columns["attributes"] = np.array(deepcopy(self.attributes), object)
        return composition.with_columns(columns) if columns else composition


add_columns(Sample, OBJECT_COLUMNS, lambda sample, name: sample._content.column(name))
add_columns(Sample, IMAGE_COLUMNS, lambda sample, name: sample._source.image_column(name))


@cache
def _composition_class() -> "type[Composition]":
    """Imported on first use, as it needs Numba and OpenCV."""
    from workflow.dataset.samples.composition import Composition

    return Composition
