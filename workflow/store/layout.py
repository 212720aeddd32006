"""Which arrays a store has, and how each is cut into shards and chunks. See docs/store.md."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.config import Config
from workflow.schema import COLUMNS, KEYPOINTS, Column, Level

SEMANTIC = "masks/semantic"
INSTANCE = "masks/instance"
MASK_TARGETS = "rois/mask_targets"
PIXELS = "images/pixels"

_LARGEST_TILE = 1024
_MOST_TILES_A_SIDE = 32
_WINDOW_TILE = 256  # a side, where windows are read
_WINDOWED_PIXELS = 2**24  # Masks of more are rarely read whole.
_PIXEL_SHARD_BYTES = 2**25  # of one image, before compression
_TILE_OVERHEAD = 100_000  # the fixed cost of reading a tile, in pixels
_FILE_OVERHEAD = 65_536  # the fixed cost of a shard, in bytes
CHUNK_BYTES = 32_768
# Every sample reads these, and a large store's do not fit in memory, so a read decodes a chunk.
_SMALL_CHUNK_BYTES = {
    "objects/boxes": 8192,
    "objects/areas": 8192,
    "objects/rle": 8192,
    "objects/rle_offsets": 4096,
}


class ArraySpec(msgspec.Struct, frozen=True):
    """One Zarr array. A table's longest partition, shape[1], is 0 until the job is finalised.

    chunk: an inner chunk's shape. chunks_per_shard: along each axis.
    """

    dtype: str
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    chunks_per_shard: tuple[int, ...]
    fill: int = 0

    @property
    def slots(self) -> int:
        """The number of entries in a shard's index."""
        return math.prod(self.chunks_per_shard)

    @property
    def is_table(self) -> bool:
        return self.dimensions[0] == "partition"

    @property
    def rows_chunk(self) -> tuple[int, ...]:
        """A column's chunk without the partition axis: its rows, then one row's shape."""
        return self.chunk[1:] if self.is_table else self.chunk

    def shard_name(self, *position: int) -> str:
        """The file of the shard at `position`; the axes that are left out are at 0."""
        padding = (0,) * (len(self.shape) - len(position))
        return ".".join(map(str, ("c", *position, *padding)))


class Layout(msgspec.Struct, frozen=True):
    images: int
    partition_size: int
    arrays: dict[str, ArraySpec]

    @property
    def partitions(self) -> int:
        return -(-self.images // self.partition_size)

    @property
    def keypoints(self) -> int:
        """How many each object has room for."""
        return self.arrays[KEYPOINTS].shape[2] if KEYPOINTS in self.arrays else 0

    def images_in(self, partition: int) -> int:
        return min(self.partition_size, self.images - partition * self.partition_size)


@lru_cache(4096)
def mask_dtype(largest_label: int) -> np.dtype:
    """The smallest unsigned dtype that holds the label, with its maximum left to mean "ignore"."""
    return np.min_scalar_type(largest_label + 1)


def list_tiles(
    heights: NDArray[np.int64], widths: NDArray[np.int64], tile: Sequence[int]
) -> NDArray[np.int64]:
    """The tiles that images of sizes (N,) reach: (T, 3), image, top row and left column."""
    across = -(-widths // tile[1])
    counts = -(-heights // tile[0]) * across
    image = np.repeat(np.arange(len(counts)), counts)
    row, column = np.divmod(
        np.arange(len(image)) - (np.cumsum(counts) - counts)[image], across[image]
    )
    return np.stack([image, row * tile[0], column * tile[1]], axis=1)


def choose_tile(heights: NDArray[np.int64], widths: NDArray[np.int64]) -> tuple[int, int]:
    """The tile that makes reading cheapest: few tiles, with little padding.

    Each image's cost counts relative to its own size, so a giant has no more say than the others.
    If most images are very large, the tile suits windows of them.
    """
    if np.median(heights * widths) >= _WINDOWED_PIXELS:
        return _WINDOW_TILE, _WINDOW_TILE
    packed, counts = np.unique(heights << 16 | widths, return_counts=True)
    weights = counts / ((packed >> 16) * (packed & 0xFFFF) + _TILE_OVERHEAD)

    def candidates(sides: NDArray[np.int64]) -> set[int]:
        # Even the largest image gets a bounded number of tiles, and so of index entries.
        shortest = -(-int(sides.max()) // _MOST_TILES_A_SIDE)
        usual = np.quantile(sides, [0.5, 0.75, 0.9, 0.99, 1], method="higher")
        pieces = -(-usual // _LARGEST_TILE)
        return {max(int(side), shortest) for side in -(-usual // pieces)}

    def cost(tile: tuple[int, int]) -> float:
        tiles = -(-(packed >> 16) // tile[0]) * -(-(packed & 0xFFFF) // tile[1])
        return math.fsum(tiles * weights) * (tile[0] * tile[1] + _TILE_OVERHEAD)

    return min(sorted((h, w) for h in candidates(heights) for w in candidates(widths)), key=cost)


def _choose_tiles_per_shard(
    heights: NDArray[np.int64], widths: NDArray[np.int64], tile: tuple[int, int], size: int
) -> tuple[int, int]:
    """Trade the files that large images spill into against index entries that all images pay."""
    starts = np.arange(0, len(heights), size)
    down = -(-np.maximum.reduceat(heights, starts) // tile[0])
    across = -(-np.maximum.reduceat(widths, starts) // tile[1])

    def cost(grid: tuple[int, int]) -> int:
        shards = int(-(-down // grid[0]) @ -(-across // grid[1]))
        return shards * (_FILE_OVERHEAD + 16 * size * grid[0] * grid[1])

    sides = range(1, _MOST_TILES_A_SIDE + 1)
    return min(((min(n, int(down.max())), min(n, int(across.max()))) for n in sides), key=cost)


def plan_layout(
    heights: NDArray[np.int64],
    widths: NDArray[np.int64],
    tile: tuple[int, int],
    partition_size: int,
    largest_label: int,
    most_objects: int,
    config: Config,
    has_masks: bool,
    folders: int,
    filled: Mapping[str, int],
) -> Layout:
    """heights, widths: (N,), of the images in store order. most_objects: in any one image.

    folders: how many hold the images. filled: the optional columns to have, each with `open_axis`.
    """
    images = len(heights)
    grid = _choose_tiles_per_shard(heights, widths, tile, partition_size)

    def mask(dtype: np.dtype, fill: int) -> ArraySpec:
        shape = (images, int(heights.max()), int(widths.max()), 1)
        dimensions = ("image", "y", "x", "channel")
        return ArraySpec(
            dtype.name, dimensions, shape, (1, *tile, 1), (partition_size, *grid, 1), fill
        )

    semantic = mask_dtype(largest_label)
    unlabelled = np.iinfo(semantic).max if config.masks.unlabelled == "ignore" else 0
    has_rois = config.targets.rois != "none"
    paths = [
        path
        for path, column in COLUMNS.items()
        if (has_rois or column.level != Level.ROI) and (folders > 1 or path != "images/folder")
        if path in filled or not column.is_optional
    ]
    paths += [MASK_TARGETS] * (has_masks and has_rois)
    arrays = {
        path: column_spec(path, images, partition_size, config, open_axis=filled.get(path, 0))
        for path in paths
    }
    if has_masks:
        arrays[SEMANTIC] = mask(semantic, unlabelled)
    if has_masks and config.masks.instance:
        arrays[INSTANCE] = mask(mask_dtype(most_objects), 0)
    return Layout(images, partition_size, arrays)


def pixel_spec(
    heights: NDArray[np.int64], widths: NDArray[np.int64], dtype: np.dtype, bands: int, size: int
) -> ArraySpec:
    """The array of the images' pixels. heights, widths: (N,). size: of a partition.

    A shard takes whole rows of tiles if it can, so that a TIFF's strips are decoded once.
    """
    height, width = int(heights.max()), int(widths.max())
    tile = min(height, _WINDOW_TILE), min(width, _WINDOW_TILE)
    most = max(_PIXEL_SHARD_BYTES // (math.prod(tile) * bands * dtype.itemsize), 1)
    across = min(-(-width // tile[1]), most)
    down = min(-(-height // tile[0]), most // across)
    shape, dimensions = (len(heights), height, width, bands), ("image", "y", "x", "band")
    return ArraySpec(dtype.name, dimensions, shape, (1, *tile, bands), (size, down, across, 1))


def column_spec(
    path: str,
    images: int,
    partition_size: int,
    config: Config,
    *,
    open_axis: int = 0,
    is_format_1: bool = False,
) -> ArraySpec:
    """The array of one of the schema's columns, or of the mask targets.

    open_axis: the length of the axis that the schema leaves to the job.
    """
    if path == MASK_TARGETS:
        shape = dict(zip("yx", config.targets.mask_size, strict=True))
        column = Column(
            Level.ROI, "mask_targets", config.targets.dtype, shape, rows="target", chunks=512
        )
    else:
        column = COLUMNS[path]
    sides, ones = tuple(n or open_axis for n in column.shape.values()), (1,) * len(column.shape)
    rows = column.rows or column.level.removesuffix("s")
    if rows == "image":
        dimensions = ("image", *column.shape)
        return ArraySpec(
            column.dtype, dimensions, (images, *sides), (partition_size, *sides), (1, *ones)
        )
    size = CHUNK_BYTES if is_format_1 else _SMALL_CHUNK_BYTES.get(path, CHUNK_BYTES)
    length = max(size // (np.dtype(column.dtype).itemsize * math.prod(sides)), 1)
    return ArraySpec(
        column.dtype,
        ("partition", rows, *column.shape),
        (-(-images // partition_size), 0, *sides),
        (1, length, *sides),
        (1, column.chunks * (CHUNK_BYTES // size), *ones),
    )
