"""Load the image that a sample's annotations describe."""

import io
import math
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.lazy import lazy
from workflow.errors import ConfigError, InputError
from workflow.images import decoding, depth
from workflow.images.image_reader import ImageReader
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixel_formats import PixelFormat
from workflow.images.pixels import Bands, PixelRange, Pixels, representative
from workflow.io.image_folder import ImageFolder, header_of
from workflow.schema import PIXEL_FORMATS
from workflow.store.codec import Damaged
from workflow.store.layout import PIXELS
from workflow.store.reader import StoreReader
from workflow.windows import Window, checked_window, size_of, whole

Exif = Literal["ignore", "apply"]
# "plain" is grey or RGB of 8 bits, and "deep" of more. "multiband" is neither grey nor RGB.
Depth = Literal["plain", "deep", "multiband"]

_TILE_PIXELS = 1030**2  # the largest usual tile, with a filter's reach
_EMBEDDED, _APPLIES_EXIF = "images/is_embedded", "images/applies_exif"


def depth_of(pixels: Pixels) -> Depth:
    return "multiband" if pixels.is_multiband else "deep" if pixels.is_deep else "plain"


class ImageFiles:
    """Where a store's images are, and how they are decoded. It can be pickled.

    folders: none to use the store's own pixels, if it has them.
    pixel_range: None for the range that each file declares. bands: None for the first three.
    """

    def __init__(
        self,
        reader: StoreReader,
        folders: list[ImageFolder],
        exif: Exif = "ignore",
        pixel_range: PixelRange | None = None,
        bands: Bands | None = None,
    ) -> None:
        self._reader, self.folders, self.cache = reader, folders, PixelCache()
        self.exif, self._pixel_range, self.bands = exif, pixel_range, bands
        self.is_stored = PIXELS in reader.arrays and not folders
        if self.is_stored and exif == "apply":
            raise ConfigError(
                f'{reader.root}: exif="apply" cannot turn the pixels that are in the store. Give '
                "the images' folder too: workflow.open(store, images=...)."
            )
        # Threads that fill these at once get the same values. A lock could be held across a fork.
        self._ranges: dict[int, depth.ValueRange | None] = {}
        self._range_errors: dict[PixelRange, str | None] = {}

    def of(self, partition: int, row: int, name: str, size: tuple[int, int]) -> "ImageFile":
        """The file of a partition's image `row`. size: its declared height and width."""
        if self.is_stored:
            return StoredImage(self, self._reader, partition, row, name, size)
        is_embedded, applies_exif = (
            path in self._reader.arrays and bool(self._reader.item(path, partition, row))
            for path in (_EMBEDDED, _APPLIES_EXIF)
        )
        holder = str(self._reader.entries("images/id", partition)[row]) if is_embedded else None
        number = self._reader.item("images/folder", partition, row) if len(self.folders) > 1 else 0
        folder = self.folders[number] if self.folders else None
        return ImageFile(self, folder, name, size, holder, applies_exif or self.exif == "apply")

    def as_rgb(self, pixels: Pixels) -> NDArray[np.uint8]:
        """Convert to (H, W, 3), by the chosen bands and range.

        Raises ConfigError if a band is missing, or if the data set needs a pixel range.
        """
        pixels = pixels.showing(self.bands and self.bands_of(pixels))
        self.require_range(pixels)
        return pixels.as_rgb(self._pixel_range)

    def bands_of(self, pixels: Pixels) -> Bands | None:
        """The chosen bands. Raises ConfigError if `pixels` lack one."""
        try:
            replace(pixels, values=pixels.values[:0]).showing(self.bands)
        except IndexError as error:
            raise ConfigError(
                f"{self._reader.root}: an image cannot be shown: {error}. Choose others with "
                "workflow.open(store, bands=...)."
            ) from None
        return self.bands

    def range_of(self, pixels: Pixels) -> PixelRange:
        """The values of black and of white, of which black may be the greater."""
        low, high = pixels.applied(self._pixel_range) or pixels.declared
        return (high, low) if pixels.is_inverted else (low, high)

    def require_range(self, pixels: Pixels) -> None:
        """Raise ConfigError if the pixel range of such pixels does not suit the data set."""
        if pixels.is_deep:
            if pixels.declared not in self._range_errors:
                count = self._reader.manifest.layout.images
                sample = map(self._measure, depth.sampled(count, self._name))
                self._range_errors[pixels.declared] = depth.range_error(
                    pixels.declared, self._pixel_range, sample, count
                )
            if error := self._range_errors[pixels.declared]:
                raise ConfigError(f"{self._reader.root}: {error}")

    def _name(self, position: int) -> str:
        partition, row = divmod(position, self._reader.manifest.layout.partition_size)
        return self._reader.entries("images/file_name", partition)[row]

    def _measure(self, position: int) -> depth.ValueRange | None:
        if position not in self._ranges:
            at = divmod(position, self._reader.manifest.layout.partition_size)
            height, width = (
                self._reader.item(f"images/{side}", *at) for side in ("height", "width")
            )
            try:
                sample = self.of(*at, self._name(position), (height, width)).sample()
                self._ranges[position] = depth.measure(
                    sample.showing(self.bands), self._pixel_range
                )
            except (InputError, IndexError):  # It is raised where that image is used.
                self._ranges[position] = None
        return self._ranges[position]


class ImageFile(ImageReader):
    """One image of a data set. It is read on first use."""

    def __init__(
        self,
        files: ImageFiles,
        folder: ImageFolder | None,
        name: str,
        size: tuple[int, int],
        holder: str | None,
        applies_exif: bool,
    ) -> None:
        super().__init__(folder, name, size, holder, applies_exif, files.cache)
        self.files = files
        self._tile: Window | None = None
        self._shared: tuple[threading.Lock, dict[int, NDArray[np.uint8]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "described"} | {
            "_shared": None
        }

    @property
    def fetched(self) -> Self:
        """Itself, after `fetch`. It is for callers that name what they load, such as a loader."""
        self.fetch(self._tile)
        return self

    def expect_tile(self, window: Window) -> None:
        """Note the part that will be read, and that others will read those beside it."""
        if size_of(window) != self.size:
            self._tile, self.is_large = window, True

    def local_path(self) -> Path | None:
        """None if it is at a URL, or embedded in another file."""
        if self._folder is None or self._folder.is_remote or self._holder:
            return None
        return self._folder.local_path(self._name)

    def is_shown_as_annotated(self) -> bool:
        """Whether its header says that a reader that always applies EXIF gets `pixels`."""
        if self.files.bands:
            return False
        if self._folder and not (self._folder.is_remote or self._holder):
            header = self._folder.header(self._name)
        else:
            try:
                header = header_of(io.BytesIO(self.encoded))
            except ValueError:
                return False
        is_applied = self._applies_exif or header.is_upright or self.size != header[:2]
        return is_applied and header.shown_size == self.size

    def decode(self, window: Window | None = None) -> NDArray[np.uint8]:
        """Returns a new array (height, width, 3), RGB, of the window's size if there is one."""
        return self.files.as_rgb(self._read(window, self.files.bands is not None))

    # Transforms read it by what follows. The arrays may be shared, and then are read-only.

    def share(self) -> None:
        """Keep what `rgb` decodes, for the other samples that will show this image."""
        self._shared = self._shared or (threading.Lock(), {})

    @lazy
    def depth(self) -> Depth:
        if (self._folder is None and not self.files.is_stored) or self.is_plain():
            return "plain"
        return depth_of(self.described)

    @lazy
    def described(self) -> Pixels:
        """Pixels with its dtype, bands and range: all of a small image, and none of a large one."""
        pixels = self.pixels(whole(0, 0) if self.is_large else None)
        pixels.values.flags.writeable = False
        return pixels

    def values(self, window: Window) -> NDArray:
        """(height, width, bands), as the file stores them."""
        return self.pixels(window).values if self.is_large else self.described.values[window]

    def reduction(self, most: float) -> int:
        """The factor, up to `most`, by which decoding can shrink it and so be quicker."""
        factor = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        if factor == 1 or self.files.is_stored or self.tiff():
            return 1
        return (
            factor if decoding.reducible_size(self.encoded, self._applies_exif) == self.size else 1
        )

    def rgb(self, window: Window, factor: int) -> NDArray[np.uint8]:
        """A window of the image shrunk by a `reduction`, whose last pixel may cover fewer."""
        if factor == 1 and self.is_large and self._pays_for(window):
            return self.decode(window)
        if self._shared is None:
            return self._whole_rgb(factor)[window]
        lock, decoded = self._shared
        with lock:
            if factor not in decoded:
                decoded[factor] = self._whole_rgb(factor)
                decoded[factor].flags.writeable = False
        return decoded[factor][window]

    def _whole_rgb(self, factor: int) -> NDArray[np.uint8]:
        return self.decode() if factor == 1 else self.files.as_rgb(self._decode(False, factor))

    def _pays_for(self, window: Window) -> bool:
        """Whether to read a window as such. That keeps a JPEG or PNG for the windows to come."""
        if self._tile or self.files.is_stored or self._is_huge or self.tiff():
            return True
        pixels, all_pixels = math.prod(size_of(window)), math.prod(self.size)
        return pixels <= max(all_pixels / 16, min(all_pixels / 2, _TILE_PIXELS))


class StoredImage(ImageFile):
    """An image whose pixels are in the store. It has no file, so nothing may use `encoded`."""

    def __init__(
        self, files: ImageFiles, reader: StoreReader, partition: int, row: int, name: str,
        size: tuple[int, int],
    ) -> None:  # fmt: skip
        super().__init__(files, None, name, size, None, False)
        self._reader, self._partition, self._row = reader, partition, row
        self._fetched: list[tuple[Window | None, Pixels]] = []

    def fetch(self, window: Window | None = None) -> None:
        """From a URL, read ahead the window, or a small image, for the next call that wants it."""
        if self._reader.is_remote and (window or not self.is_large):
            self._fetched = [(window, self._read(window, True))]

    def sample(self) -> Pixels:
        values = representative(lambda part: self.pixels(part).values, *self.size)
        return replace(self.pixels((slice(0, 0), slice(0, 0))), values=values)

    def is_shown_as_annotated(self) -> bool:
        return False

    def is_plain(self) -> bool:
        return self.pixels(whole(0, 0)).is_plain

    def _read(self, window: Window | None, every_band: bool) -> Pixels:
        fetched, self._fetched = self._fetched, []
        for part, pixels in fetched:
            if part == window:
                return pixels
            if part is None:
                return replace(
                    pixels, values=pixels.values[checked_window(window, *self.size)].copy()
                )
        reader, partition = self._reader, self._partition
        values = reader.mask(PIXELS, partition, self._row, *self.size, window=window)
        try:
            return PixelFormat.parse(reader.entries(PIXEL_FORMATS, partition)[self._row]).of(values)
        except Damaged as error:
            raise reader.damaged(PIXEL_FORMATS, partition, error) from None
