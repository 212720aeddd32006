"""One image of a store."""

import random
from contextvars import ContextVar
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workflow.dataset.assignments import CHECKED, checked
from workflow.dataset.images.image_files import ImageFile
from workflow.dataset.lazy import derived, lazy
from workflow.dataset.origins import pack_origin
from workflow.dataset.rles import as_rles
from workflow.dataset.rois import Rois
from workflow.errors import StoreError
from workflow.ids import Id
from workflow.store.layout import INSTANCE, SEMANTIC
from workflow.store.reader import StoreReader

if TYPE_CHECKING:
    from workflow.dataset.dataset import Dataset
    from workflow.kernels.masks.spans import Spans

# While a loader runs a transform: for any further samples that it reads, as a mosaic does.
SEEDED: ContextVar["np.random.Generator | None"] = ContextVar("seeded", default=None)


class Sample:
    """An image of H x W pixels with its M objects, in file order. Arrays load on first use.

    Numba and OpenCV are imported only by the attributes that need them.
    """

    dataset: "Dataset"
    index: int
    height: int
    width: int
    _reader: StoreReader
    _partition: int
    _row: int

    def __init__(self, dataset: "Dataset", index: int) -> None:
        reader = dataset.reader
        partition, row = divmod(index, reader.manifest.layout.partition_size)
        vars(self).update(
            dataset=dataset,
            index=index,
            height=reader.item("images/height", partition, row),
            width=reader.item("images/width", partition, row),
            _reader=reader,
            _partition=partition,
            _row=row,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """For callers. Our own code fills `vars` directly, which costs no check."""
        object.__setattr__(self, name, checked(self, name, value) if name in CHECKED else value)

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
        return self._reader.text("images/id", self._partition)[self._row]

    @lazy
    def file_name(self) -> str:
        return self._reader.text("images/file_name", self._partition)[self._row]

    @lazy
    def image(self) -> NDArray[np.uint8]:
        """(H, W, 3), RGB."""
        return self.photograph.decode()

    @lazy
    def photograph(self) -> ImageFile:
        """The stored image's file, whose bytes are `encoded`."""
        size = self.height, self.width
        return self.dataset._image_files.of(self._partition, self._row, self.file_name, size)

    @lazy
    def random(self) -> np.random.Generator:
        """What transforms draw from. A `Loader` seeds it; else Python's generator does, which
        differs in each forked process and in each of torch's workers.
        """
        return SEEDED.get() or np.random.default_rng(random.getrandbits(128))

    @property
    def origin(self) -> NDArray[np.int64]:
        """(12,), the store, the index and each `Axis`: what `to_coco_results` needs to know."""
        y, x = ([side, 1, 0, 0, side] for side in (self.height, self.width))
        return pack_origin(self.dataset._stamp, self.index, y, x)

    @lazy
    def semantic(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1), the label of the object on top."""
        self.dataset.require_masks()
        return self._reader.mask(SEMANTIC, self._partition, self._row, self.height, self.width)

    @lazy
    def instance(self) -> NDArray[np.unsignedinteger]:
        """(H, W, 1), 1 + the index of the object on top, or 0; also 0 on stuff."""
        self.dataset.require_masks()
        self._require(INSTANCE, "instance masks", "masks.instance")
        return self._reader.mask(INSTANCE, self._partition, self._row, self.height, self.width)

    @lazy
    def boxes(self) -> NDArray[np.float32]:
        """(M, 4), x1 y1 x2 y2 in pixels."""
        return self._column("boxes")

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
            boxes /= np.tile(self._extent, 2)
        return boxes

    @lazy
    def labels(self) -> NDArray[np.int64]:
        """(M,)."""
        return self._column("labels").astype(np.int64)

    @property
    def class_names(self) -> list[str]:
        return [self.dataset._classes[label] for label in self.labels.tolist()]

    @property
    def category_ids(self) -> list[Id]:
        """The annotation file's, as `Dataset.category_ids` gives them."""
        return [self.dataset._category_ids[label] for label in self.labels.tolist()]

    @lazy
    def is_crowd(self) -> NDArray[np.bool_]:
        """(M,)."""
        return self._column("is_crowd")

    @lazy
    def is_stuff(self) -> NDArray[np.bool_]:
        """(M,), True for a region such as sky, which has no instance and no RoI."""
        return self._column("is_stuff")

    @lazy
    def is_difficult(self) -> NDArray[np.bool_]:
        """(M,)."""
        return self._column("is_difficult")

    @derived
    def has_mask(self) -> NDArray[np.bool_]:
        """(M,), False where the annotation is only a box."""
        return self._column("has_mask")

    @lazy
    def areas(self) -> NDArray[np.float32]:
        """(M,), the file's `area`, or else the mask's pixels."""
        return self._column("areas")

    @lazy
    def annotation_ids(self) -> list[Id | None]:
        return self._reader.text("objects/id", self._partition)[slice(*self._objects)]

    @derived
    def masks(self) -> NDArray[np.bool_]:
        """(M, H, W), each object whole, with overlaps kept."""
        return self.spans.to_bitmaps(self.height, self.width)

    @derived
    def rles(self) -> list[dict[str, Any]]:
        """Each object's mask as a compressed COCO RLE."""
        return as_rles(*self._rle_text(), self.height, self.width)

    @lazy
    def polygons(self) -> list[list[NDArray[np.float32]]]:
        """Each object's polygons, (vertices, 2) x and y in pixels. An RLE has none."""
        first, last = self._objects
        rings = self._reader.rows("objects/polygon_offsets", self._partition, first, last + 1)
        vertices, offsets = self._lists("vertices", "vertex_offsets", rings[0], rings[-1])
        polygons = [vertices[start:stop] for start, stop in pairwise(offsets)]
        return [polygons[start:stop] for start, stop in pairwise(rings - rings[0])]

    def polygons_as(self, *, normalised: bool = False) -> list[list[NDArray[np.float32]]]:
        """normalised: x over the image's width, and y over its height."""
        scale = self._extent if normalised else np.float32(1)
        return [[polygon / scale for polygon in polygons] for polygons in self.polygons]

    @lazy
    def rois(self) -> Rois:
        self._require("rois/boxes", "RoIs", "targets.rois")
        return Rois(self._reader, self._partition, self._row)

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

        settings = self._reader.manifest.job.settings
        return targets_from_spans(
            self.spans,
            (self.height, self.width),
            rois,
            matches,
            settings["targets.mask_size"] if mask_size is None else mask_size,
            settings["targets.sample_ratio"] if sample_ratio is None else sample_ratio,
            settings["targets.aligned"] if aligned is None else aligned,
        )

    @lazy
    def _objects(self) -> tuple[int, int]:
        return self._reader.bounds("objects/offsets", self._partition, self._row)

    @lazy
    def spans(self) -> "Spans":
        """The objects' masks in the form that the kernels take."""
        from workflow.kernels.masks.rle import spans_from_text

        spans = spans_from_text(*self._rle_text(), self.height, self.width)
        if spans is None:
            raise self._reader.damaged(
                "objects/rle", self._partition, "a mask does not fit its image"
            )
        return spans

    def _rle_text(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        return self._lists("rle", "rle_offsets", *self._objects)

    @property
    def _extent(self) -> NDArray[np.float32]:
        return np.array([self.width, self.height], np.float32)

    def _column(self, name: str) -> NDArray:
        return self._reader.rows(f"objects/{name}", self._partition, *self._objects)

    def _lists(self, values: str, offsets: str, first: int, last: int) -> tuple[NDArray, NDArray]:
        """Lists first..last of a ragged column, with offsets that start at 0."""
        edges = self._reader.rows(f"objects/{offsets}", self._partition, first, last + 1)
        rows = self._reader.rows(
            f"objects/{values}", self._partition, edges.item(0), edges.item(-1)
        )
        return rows, edges - edges[0]

    def _require(self, path: str, what: str, setting: str) -> None:
        if path not in self._reader.arrays:
            raise StoreError(
                f"{self._reader.root}: the store has no {what}. Rebuild it with the default "
                f"{setting}."
            )
