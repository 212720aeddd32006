"""Read one stored image: its file, masks, objects and RoIs."""

import random
from contextvars import ContextVar
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.images.image_files import ImageFile, ImageFiles
from workflow.dataset.samples.origins import pack_origin
from workflow.dataset.samples.rois import Rois
from workflow.errors import StoreError
from workflow.fields import as_attributes, decode_fields
from workflow.ids import Id
from workflow.images.pixels import LARGE_PIXELS
from workflow.schema import ATTRIBUTES, METADATA, Level, input_columns, plain_columns
from workflow.store.image_objects import ImageObjects
from workflow.store.layout import INSTANCE, SEMANTIC
from workflow.windows import Window

if TYPE_CHECKING:
    from workflow.kernels.masks.spans import Spans

OBJECT_COLUMNS, IMAGE_COLUMNS = plain_columns(Level.OBJECT), input_columns(Level.IMAGE)
_MOST_READ_TOGETHER = 64  # objects
_PATHS = {name: column.path for name, column in OBJECT_COLUMNS.items()}

# The generator of the transform that a loader is running. Samples that it reads draw from it too.
SEEDED: ContextVar["np.random.Generator | None"] = ContextVar("seeded", default=None)


class Source:
    """One image of a data set. Each method reads the `Sample` attribute of its name, anew.

    loaded: the values that `get` gives, by name. It starts with those of the sample that a
        transform was given, so that it follows their edits and reads nothing twice.
    """

    _object_rows: tuple[int, int] | None = None

    def __init__(self, dataset: DatasetInfo, index: int, loaded: dict[str, Any]) -> None:
        self.dataset, self.index, self.loaded = dataset, index, loaded
        store, part, row = dataset._view.locate(index)
        self._store, self._partition, self._row = store, part, row
        self._reader = reader = store.reader
        self.size = reader.item("images/height", part, row), reader.item("images/width", part, row)

    @property
    def stored(self) -> "Source":
        """The source of its whole image, with all objects."""
        return self

    @property
    def is_large(self) -> bool:
        """Whether a window of it is worth reading alone."""
        return self.size[0] * self.size[1] > LARGE_PIXELS

    @property
    def is_crowded(self) -> bool:
        """Whether its objects are worth finding by place."""
        return self.is_large and self.count > _MOST_READ_TOGETHER

    @property
    def count(self) -> int:
        """Of its objects."""
        first, last = self._objects()
        return last - first

    @property
    def image_files(self) -> ImageFiles:
        return self._store.image_files

    def with_values(self, loaded: dict[str, Any]) -> "Source":
        """The same image, with these as its `loaded`."""
        source = object.__new__(Source)
        vars(source).update(vars(self), loaded=loaded)
        return source

    def objects_by_place(self) -> ImageObjects:
        return ImageObjects(self._reader, self._partition, self._row)

    def labels_in(self, name: str, window: Window) -> NDArray[np.unsignedinteger]:
        """A window of "semantic" or "instance". Do not edit it."""
        return self.loaded[name][window] if name in self.loaded else getattr(self, name)(window)

    def get(self, name: str) -> Any:
        """An attribute, read only once. It is shared, so do not edit it."""
        if name not in self.loaded:
            is_column = name in OBJECT_COLUMNS
            self.loaded[name] = self.column(name) if is_column else getattr(self, name)()
        return self.loaded[name]

    def column(self, name: str) -> NDArray:
        """(M, ...), one of OBJECT_COLUMNS."""
        column, rows = OBJECT_COLUMNS[name], self._rows_of(path := _PATHS[name])
        if self._store.converted:
            rows = self._store.convert(path, rows)
        return rows.astype(column.read_as) if column.read_as else rows

    def image_column(self, name: str) -> Any:
        """This image's row of one of IMAGE_COLUMNS."""
        column = IMAGE_COLUMNS[name]
        rows = self._reader.rows(column.path, self._partition, self._row, self._row + 1)
        return rows.astype(column.read_as or column.dtype)[0]

    def image_id(self) -> Id:
        return self._reader.entries("images/id", self._partition)[self._row]

    def file_name(self) -> str:
        return self._reader.entries("images/file_name", self._partition)[self._row]

    def photograph(self) -> ImageFile:
        name = self.get("file_name")
        file = self._store.image_files.of(self._partition, self._row, name, self.size)
        if self.dataset._view.is_tiled and (window := self.loaded.get("window")):
            file.expect_tile((slice(*window[1::2]), slice(*window[::2])))
        return file

    def random(self) -> np.random.Generator:
        return SEEDED.get() or np.random.default_rng(random.getrandbits(128))

    def identity(self) -> tuple[int, int, int]:
        """Its store's fingerprint, its index in that store, and its index in the data set."""
        stored = self._partition * self._store.partition_size + self._row
        return self._store.fingerprint, stored, self.index

    def origin(self) -> NDArray[np.int64]:
        y, x = ([side, 1, 0, 0, side] for side in self.size)
        return pack_origin(self.identity(), y, x)

    def semantic(self, window: Window | None = None) -> NDArray[np.unsignedinteger]:
        self.dataset.require_masks()
        return self._mask(SEMANTIC, window)

    def instance(self, window: Window | None = None) -> NDArray[np.unsignedinteger]:
        self.dataset.require_masks()
        self._require(INSTANCE, "instance masks", "masks.instance")
        return self._mask(INSTANCE, window)

    def annotation_ids(self) -> list[Id | None]:
        return self._reader.entries("objects/id", self._partition).part(*self._objects())

    def attributes(self) -> list[dict[str, Any]]:
        return list(map(as_attributes, self._fields(ATTRIBUTES, *self._objects())))

    def metadata(self) -> dict[str, Any]:
        return self._fields(METADATA, self._row, self._row + 1)[0]

    def polygons(self) -> list[list[NDArray[np.float32]]]:
        first, last = self._objects()
        rings = self._reader.rows("objects/polygon_offsets", self._partition, first, last + 1)
        vertices, offsets = self._lists("vertices", "vertex_offsets", rings[0], rings[-1])
        polygons = [vertices[start:stop] for start, stop in pairwise(offsets)]
        return [polygons[start:stop] for start, stop in pairwise(rings - rings[0])]

    def rois(self) -> Rois:
        self._require("rois/boxes", "RoIs", "targets.rois")
        return Rois(self._store, self._partition, self._row)

    def spans(self) -> "Spans":
        from workflow.kernels.masks.rle import spans_from_text

        spans = spans_from_text(*self.rle_text(), *self.size)
        if spans is None:
            raise self._reader.damaged(
                "objects/rle", self._partition, "a mask does not fit its image"
            )
        return spans

    def rle_text(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The objects' compressed RLEs end to end (T,), and their offsets (M + 1,)."""
        return self._lists("rle", "rle_offsets", *self._objects())

    def _rows_of(self, path: str) -> NDArray:
        first, last = self._objects()
        return self._reader.rows(path, self._partition, first, last)

    def _mask(self, path: str, window: Window | None) -> NDArray[np.unsignedinteger]:
        mask = self._reader.mask(path, self._partition, self._row, *self.size, window=window)
        return self._store.convert(path, mask)

    def _objects(self) -> tuple[int, int]:
        if self._object_rows is None:
            self._object_rows = self._reader.bounds("objects/offsets", self._partition, self._row)
        return self._object_rows

    def _fields(self, path: str, first: int, last: int) -> list[dict[str, Any]]:
        if path not in self._reader.arrays:
            return [{} for _ in range(first, last)]
        return list(
            map(decode_fields, self._reader.entries(path, self._partition).part(first, last))
        )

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
