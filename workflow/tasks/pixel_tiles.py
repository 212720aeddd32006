"""Copy a partition's images into the store, as tiles, for `images.store`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.table import ImageTable
from workflow.errors import ImageError, InputError
from workflow.images.image_reader import ImageReader
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixel_formats import PixelFormat
from workflow.images.pixels import LARGE_PIXELS
from workflow.io.image_folder import ImageFolder
from workflow.io.threads import mapping
from workflow.store import codec
from workflow.store.layout import PIXELS, ArraySpec
from workflow.store.manifest import Shard
from workflow.store.shards import Chunks
from workflow.store.writer import StoreWriter
from workflow.windows import cover

ValueTypes = dict[tuple[np.dtype, int], str]  # each dtype and number of bands, with a file of it


def image_reader(images: ImageTable, folders: list[ImageFolder], row: int) -> ImageReader:
    """The reader of one of a job's images, with a cache of its own."""
    holder = str(images.ids[row]) if images.columns["is_embedded"][row] else None
    size = int(images.heights[row]), int(images.widths[row])
    folder, applies_exif = folders[images.folders[row]], bool(images.columns["applies_exif"][row])
    return ImageReader(folder, images.file_names[row], size, holder, applies_exif, PixelCache())


def value_types(images: ImageTable, folders: list[ImageFolder], decodes: bool) -> ValueTypes:
    """Read the images' headers. Raises ImageError if one is missing or has another size.

    decodes: also if one is damaged.
    """

    def examine(row: int) -> tuple[tuple[np.dtype, int], str]:
        image = image_reader(images, folders, row)
        if decodes:
            for _ in image.pieces():
                pass
        return image.value_type(), image.place

    is_small = (images.heights * images.widths).max() <= LARGE_PIXELS
    with mapping(is_small and any(folder.is_remote for folder in folders)) as each:
        return dict(each(examine, range(len(images))))


def common_type(found: ValueTypes) -> tuple[np.dtype, int]:
    """The dtype that holds every image's values exactly, and the most bands."""
    common = np.result_type(*(dtype for dtype, _ in found))
    for (dtype, bands), place in found.items():
        if bands > limits.MAX_STORED_BANDS:
            raise InputError(
                f"{place}: it has {bands:,} bands, and images.store takes up to "
                f"{limits.MAX_STORED_BANDS:,}. Turn that setting off."
            )
        if dtype.itemsize == 8 and dtype != common:
            raise InputError(
                f"{place}: its values are {dtype}, and no dtype holds both those and the other "
                "images'. Convert the images to one dtype, or turn images.store off."
            )
    return common, max(bands for _, bands in found)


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
