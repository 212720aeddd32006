"""Find an image's objects by place, and read only those that are chosen."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workflow.store.memory_cache import Rank, compact_rows
from workflow.store.reader import StoreReader

Chosen = NDArray[np.int64]  # (K,), positions among one image's objects

_CELL = 256  # pixels a side
_TEXT_AT_ONCE = 2**18  # bytes of RLE that are decoded together


class _Grid(NamedTuple):
    """M objects, sorted by the cell of their top left corner. Those larger than a cell come last.

    objects: (M,), their positions. extents: int32 (M, 4), x1 y1 -x2 -y2.
    starts: (down * across + 1,), where each cell's objects start, and then the large ones.
    """

    objects: NDArray[np.uint16]
    extents: NDArray[np.int32]
    starts: NDArray[np.uint16]
    down: int
    across: int

    @classmethod
    def of(cls, extents: NDArray[np.int32], height: int, width: int) -> Self:
        down, across = -(-height // _CELL), -(-width // _CELL)
        x, y = (extents[:, :2] // _CELL).clip(0, (across - 1, down - 1)).T
        is_large = (extents[:, 2:] - extents[:, :2] > _CELL).any(axis=1)
        cells = np.where(is_large, down * across, y * across + x)
        order = np.argsort(cells, kind="stable")
        starts = np.searchsorted(cells[order], np.arange(down * across + 1)).astype(np.uint16)
        signed = extents[order] * np.array([1, 1, -1, -1], np.int32)
        return cls(order.astype(np.uint16), signed, starts, down, across)

    def find(self, x1: float, y1: float, x2: float, y2: float) -> Chosen:
        left, right = (min(max(int(x // _CELL), 0), self.across - 1) for x in (x1 - _CELL, x2))
        top, bottom = (min(max(int(y // _CELL), 0), self.down - 1) for y in (y1 - _CELL, y2))
        start = self.starts.item
        rows = range(top * self.across, bottom * self.across + 1, self.across)
        parts = [slice(start(row + left), start(row + right + 1)) for row in rows]
        parts.append(slice(start(-1), None))
        extents = np.concatenate([self.extents[part] for part in parts])
        objects = np.concatenate([self.objects[part] for part in parts], dtype=np.int64)
        return np.sort(objects[(extents < (x2, y2, -x1, -y1)).all(axis=1)])


class ImageObjects:
    """The objects of a partition's image `row`. Each method returns new values.

    The image's grid and plain columns are kept in the reader's cache.
    """

    def __init__(self, reader: StoreReader, partition: int, row: int) -> None:
        self._reader, self._partition, self._row = reader, partition, row
        self._first, self._last = reader.bounds("objects/offsets", partition, row)

    def __len__(self) -> int:
        return self._last - self._first

    def find(self, x1: float, y1: float, x2: float, y2: float) -> Chosen:
        """The objects whose `extents` overlap this rectangle, in rising order."""
        memory = self._reader.memory
        grid = memory.get(key := ("grid", self._partition, self._row))
        if grid is None:
            grid = _Grid.of(self.extents(), *self._size())
            memory.put(key, grid, sum(array.nbytes for array in grid[:3]), Rank.IMAGE)
        return grid.find(x1, y1, x2, y2)

    def kept(self, name: str, make: Callable[[], tuple[NDArray, ...]]) -> Any:
        """Arrays about these objects, made once while the cache has room. Do not edit them."""
        arrays = self._reader.memory.get(key := (name, self._partition, self._row))
        if arrays is None:
            arrays = make()
            self._reader.memory.put(key, arrays, sum(each.nbytes for each in arrays), Rank.IMAGE)
        return arrays

    def extents(self) -> NDArray[np.int32]:
        """(M, 4), x1 y1 x2 y2: the whole pixels around each box and its mask, at least one."""
        boxes = self._reader.rows("objects/boxes", self._partition, self._first, self._last)
        low, high = np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])
        for part, tight in self._mask_boxes():
            has_pixels = tight[:, 2:3] > 0
            np.minimum(low[part], tight[:, :2], out=low[part], where=has_pixels)
            np.maximum(high[part], tight[:, 2:], out=high[part], where=has_pixels)
        return np.hstack([low, np.maximum(high, low + 1)]).astype(np.int32)

    def rows(self, path: str, chosen: Chosen) -> NDArray:
        """(K, ...), of a plain column such as "objects/boxes", in its stored dtype."""
        if path not in self._reader.arrays or not len(chosen):
            return self._reader.rows(path, self._partition, 0, len(chosen))
        rows = self._column(path, len(self))[chosen]
        return rows.astype(self._reader.arrays[path].dtype, copy=False)

    def entries(self, path: str, chosen: Chosen) -> list[Any]:
        """K items of a JSON column, such as "objects/id"."""
        entries = self._reader.entries(path, self._partition)
        return [entries[index] for index in (chosen + self._first).tolist()]

    def rle_text(self, chosen: Chosen) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The compressed RLEs end to end (T,), and their offsets (K + 1,)."""
        starts, stops = self._ranges("objects/rle_offsets", chosen)
        offsets = np.zeros(len(chosen) + 1, np.int64)
        np.cumsum(stops - starts, out=offsets[1:])
        return self._reader.ranges("objects/rle", self._partition, starts, stops), offsets

    def polygons(self, chosen: Chosen) -> list[list[NDArray[np.float32]]]:
        """Each object's polygons, (V, 2)."""
        rows, polygons = self._reader.rows, []
        for first, last in np.transpose(self._ranges("objects/polygon_offsets", chosen)).tolist():
            edges = rows("objects/vertex_offsets", self._partition, first, last + 1).tolist()
            polygons.append(
                [rows("objects/vertices", self._partition, *e) for e in pairwise(edges)]
            )
        return polygons

    def _size(self) -> tuple[int, int]:
        item, at = self._reader.item, (self._partition, self._row)
        return item("images/height", *at), item("images/width", *at)

    def _ranges(self, path: str, chosen: Chosen) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where the chosen lists start and stop, from a column of offsets."""
        edges = self._column(path, len(self) + 1)
        return edges[chosen].astype(np.int64), edges[chosen + 1].astype(np.int64)

    def _column(self, path: str, count: int) -> NDArray:
        """This image's rows, perhaps of a narrower dtype. They are shared."""
        memory = self._reader.memory
        rows = memory.get(key := ("column", path, self._partition, self._row))
        if rows is None:
            rows = self._reader.rows(path, self._partition, self._first, self._first + count)
            rows, size = compact_rows(rows)
            memory.put(key, rows, size, Rank.OBJECT)
        return rows

    def _mask_boxes(self) -> Iterator[tuple[slice, NDArray[np.int64]]]:
        """The masks' tight boxes, a few objects at a time to bound the memory."""
        from workflow.kernels.masks.rle import spans_from_text

        edges = self._column("objects/rle_offsets", len(self) + 1).astype(np.int64)
        cuts = np.unique(edges[:-1] // _TEXT_AT_ONCE, return_index=True)[1].tolist()
        for first, last in pairwise([*cuts, len(self)]):
            start, stop = edges.item(first), edges.item(last)
            text = self._reader.rows("objects/rle", self._partition, start, stop)
            spans = spans_from_text(text, edges[first : last + 1] - start, *self._size())
            if spans is None:
                raise self._reader.damaged(
                    "objects/rle", self._partition, "a mask does not fit its image"
                )
            yield slice(first, last), spans.measure()[1]
