"""Load the image that a sample's annotations describe."""

import io
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.images import decoding, depth
from workflow.dataset.images.pixels import PixelRange, Pixels
from workflow.dataset.lazy import lazy
from workflow.errors import ConfigError, ImageError, InputError
from workflow.io.image_folder import ImageFolder, header_of
from workflow.store.reader import StoreReader

Exif = Literal["ignore", "apply"]

_EMBEDDED, _APPLIES_EXIF = "images/is_embedded", "images/applies_exif"


class ImageFiles:
    """Where a store's images are, and how they are decoded. It can be pickled.

    pixel_range: None for the range that each file declares.
    """

    def __init__(
        self,
        reader: StoreReader,
        folders: list[ImageFolder],
        exif: Exif = "ignore",
        pixel_range: PixelRange | None = None,
    ) -> None:
        self._reader, self.folders = reader, folders
        self.exif, self._pixel_range = exif, pixel_range
        # Threads that fill these at once get the same values. A lock could be held across a fork.
        self._ranges: dict[int, depth.ValueRange | None] = {}
        self._range_errors: dict[PixelRange, str | None] = {}

    def of(self, partition: int, row: int, name: str, size: tuple[int, int]) -> "ImageFile":
        """The file of a partition's image `row`. size: its declared height and width."""
        is_embedded, applies_exif = (
            path in self._reader.arrays and bool(self._reader.item(path, partition, row))
            for path in (_EMBEDDED, _APPLIES_EXIF)
        )
        holder = str(self._reader.entries("images/id", partition)[row]) if is_embedded else None
        number = self._reader.item("images/folder", partition, row) if len(self.folders) > 1 else 0
        folder = self.folders[number] if self.folders else None
        return ImageFile(self, folder, name, size, holder, applies_exif or self.exif == "apply")

    def as_rgb(self, pixels: Pixels) -> NDArray[np.uint8]:
        """Convert to (H, W, 3). Raises ConfigError if the data set needs a pixel range."""
        if pixels.is_deep and self._pixel_range is None:
            if pixels.declared not in self._range_errors:
                count = self._reader.manifest.layout.images
                sample = map(self._measure, depth.sampled(count, self._name))
                self._range_errors[pixels.declared] = depth.range_error(
                    pixels.declared, sample, count
                )
            if error := self._range_errors[pixels.declared]:
                raise ConfigError(f"{self._reader.root}: {error}")
        return pixels.as_rgb(self._pixel_range)

    def _name(self, position: int) -> str:
        partition, row = divmod(position, self._reader.manifest.layout.partition_size)
        return self._reader.entries("images/file_name", partition)[row]

    def _measure(self, position: int) -> depth.ValueRange | None:
        if position not in self._ranges:
            at = divmod(position, self._reader.manifest.layout.partition_size)
            try:
                encoded = self.of(*at, self._name(position), (0, 0)).encoded
                self._ranges[position] = depth.measure(decoding.decode(encoded, False))
            except (InputError, decoding.Undecodable):  # It is raised where that image is used.
                self._ranges[position] = None
        return self._ranges[position]


class ImageFile:
    """One image's file, which is read on first use. size: its declared height and width.

    holder: for `ImageFolder.read`. applies_exif: also where the size fits both ways.
    """

    def __init__(
        self,
        files: ImageFiles,
        folder: ImageFolder | None,
        name: str,
        size: tuple[int, int],
        holder: str | None,
        applies_exif: bool,
    ) -> None:
        self._files, self._folder, self._name, self._size = files, folder, name, size
        self._holder, self._applies_exif = holder, applies_exif

    @lazy
    def encoded(self) -> bytes:
        if self._folder is None:
            raise InputError(
                f"The store does not know where {self._name!r} is. Give the images' folder: "
                "workflow.open(store, images=...)."
            )
        return self._folder.read(self._name, self._holder)

    def local_path(self) -> Path | None:
        """None if it is at a URL, or embedded in another file."""
        if self._folder is None or self._folder.is_remote or self._holder:
            return None
        return self._folder.local_path(self._name)

    def is_shown_as_annotated(self) -> bool:
        """Whether its header says that a reader that always applies EXIF gets `pixels`."""
        if self._folder and not (self._folder.is_remote or self._holder):
            header = self._folder.header(self._name)
        else:
            try:
                header = header_of(io.BytesIO(self.encoded))
            except ValueError:
                return False
        is_applied = self._applies_exif or header.is_upright or self._size != header[:2]
        return is_applied and header.shown_size == self._size

    def decode(self) -> NDArray[np.uint8]:
        """Returns a new array (height, width, 3), RGB."""
        return self._files.as_rgb(self.pixels())

    def pixels(self) -> Pixels:
        """The values that the file stores, at the declared size."""
        sizes = []
        for is_oriented in (self._applies_exif, not self._applies_exif):
            pixels = self._decode(is_oriented)
            if pixels.values.shape[:2] == self._size:
                return pixels
            sizes.append(pixels.values.shape)
        raise self._bad_file(
            f"{self._place}: the image is {sizes[0][0]} x {sizes[0][1]} (height x width), but it "
            f"was annotated as {self._size[0]} x {self._size[1]}. Use the images that the "
            "annotations were made on."
        )

    def decode_reduced(self, most: float) -> tuple[NDArray[np.uint8], int]:
        """Decode, shrunk by a factor of up to `most` if that is quicker. Returns the factor too.

        If the factor does not divide a side, the last pixel covers fewer stored ones.
        """
        factor = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        if factor > 1 and decoding.reducible_size(self.encoded, self._applies_exif) == self._size:
            return self._files.as_rgb(self._decode(False, factor)), factor
        return self.decode(), 1

    def _decode(self, is_oriented: bool, factor: int = 1) -> Pixels:
        try:
            return decoding.decode(self.encoded, is_oriented, factor)
        except decoding.Undecodable as error:
            raise self._bad_file(error.message(self._place)) from None

    def _bad_file(self, message: str) -> ImageError:
        if self._folder:
            self._folder.forget(self._name)
        return ImageError(message)

    @property
    def _place(self) -> str:
        return self._folder.place(self._name) if self._folder else self._name
