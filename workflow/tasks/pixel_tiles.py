"""Copy a partition's images into the store, as tiles, for `images.store`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import ImageTable
from workflow.errors import ImageError
from workflow.images.image_reader import ImageReader
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixel_formats import PixelFormat
from workflow.io.image_folder import ImageFolder
from workflow.io.threads import mapping
from workflow.store import codec
from workflow.store.layout import PIXELS, ArraySpec
from workflow.store.manifest import Shard
from workflow.store.shards import Chunks
from workflow.store.writer import StoreWriter
from workflow.windows import cover


def image_reader(images: ImageTable, folders: list[ImageFolder], row: int) -> ImageReader:
    """The reader of one of a job's images, with a cache of its own."""
    holder = str(images.ids[row]) if images.columns["is_embedded"][row] else None
    size = int(images.heights[row]), int(images.widths[row])
    folder, applies_exif = folders[images.folders[row]], bool(images.columns["applies_exif"][row])
    return ImageReader(folder, images.file_names[row], size, holder, applies_exif, PixelCache())


def write_pixels(
    writer: StoreWriter, spec: ArraySpec, partition: int, images: ImageTable,
    folders: list[ImageFolder],
) -> tuple[dict[str, Shard], list[PixelFormat]]:  # fmt: skip
    """Write the partition's shards of pixels. Returns them, and each image's format.

    A shard is written once its last image is in it. The largest image comes last, so that its
    tiles never wait in memory.
    """
    _, down, across, _ = spec.chunks_per_shard
    height, width = spec.chunk[1] * down, spec.chunk[2] * across
    sizes = list(zip(images.heights.tolist(), images.widths.tolist(), strict=True))
    due = Counter((y.start, x.start) for size in sizes for y, x in cover(*size, (height, width)))
    waiting: dict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
    written, formats = dict[str, Shard](), {}
    for row, image in _smallest_first(images, folders):
        for (y, x), pixels in image.pieces((height, width)):
            formats[row], corner = PixelFormat.describing(pixels), (y.start, x.start)
            _require_fitting(pixels.values, spec, image.place)
            waiting[corner] |= _frames(pixels.values, spec, row)
            due[corner] -= 1
            if not due[corner]:
                slots, frames = zip(*sorted(waiting.pop(corner).items()), strict=True)
                name = spec.shard_name(partition, y.start // height, x.start // width)
                written |= writer.write_shards(
                    [(PIXELS, Chunks(name, list(frames), np.array(slots)))]
                )
    return written, [formats[row] for row in range(len(images))]


def _smallest_first(
    images: ImageTable, folders: list[ImageFolder]
) -> Iterator[tuple[int, ImageReader]]:
    """Each image with its row. Small ones at a URL are fetched ahead, many at once."""

    def fetched(row: int) -> tuple[int, ImageReader]:
        if not (image := image_reader(images, folders, row)).is_large:
            image.fetch()
        return row, image

    order = np.argsort(images.heights * images.widths, kind="stable").tolist()
    with mapping(any(folder.is_remote for folder in folders)) as each:
        yield from each(fetched, order)


def _require_fitting(values: NDArray, spec: ArraySpec, place: str) -> None:
    if values.shape[2] > spec.chunk[3] or not np.can_cast(values.dtype, spec.dtype):
        raise ImageError(
            f"{place}: its dtype or bands have changed since the run began. Put it back, or pass "
            "--overwrite to start again."
        )


def _frames(values: NDArray, spec: ArraySpec, row: int) -> dict[int, bytes]:
    """A zstd frame of each tile, by slot. values: (H, W, bands), image `row`'s part of a shard."""
    (_, height, width, _), (_, down, across, _) = spec.chunk, spec.chunks_per_shard
    tile, frames = np.empty(spec.chunk[1:], np.dtype(spec.dtype).newbyteorder("<")), {}
    for y, x in cover(len(values), values.shape[1], (height, width)):
        if (part := values[y, x]).shape != tile.shape:
            tile.fill(0)
        tile[tuple(map(slice, part.shape))] = part
        slot = (row * down + y.start // height) * across + x.start // width
        [frames[slot]] = codec.compress([tile])
    return frames
