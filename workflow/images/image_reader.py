"""Read an annotated image's pixels from its file: all of them, or a window."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from workflow.errors import ImageError, InputError
from workflow.images import decoding
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixels import LARGE_PIXELS, Pixels, Undecodable, representative
from workflow.images.tiffs import Tiff
from workflow.io.image_folder import QUARTER_TURNS, TIFF_SIGNATURES, ImageFolder
from workflow.store.memory_cache import Rank
from workflow.windows import Window, checked_window, cover, whole

_HUGE_PIXELS = 2**25  # An image of more is neither fetched ahead nor decoded beside another.
_FETCHED_TIFF_BYTES = 2**23  # From a URL, so much takes hardly longer than a window.
_WHOLE_IMAGES_BYTES = 170_000_000  # the room that decoded JPEGs and PNGs ask for
_HEADER_BYTES = 2**16
_PIECE_ROWS = 256


class ImageReader:
    """One image's file, which is read on first use. size: its declared height and width.

    holder: for `ImageFolder.read`. applies_exif: also where the size fits both ways.
    cache: shared by the images of a data set.
    is_large: whether a window costs less than the whole, if only from the second one on.
    """

    def __init__(
        self,
        folder: ImageFolder | None,
        name: str,
        size: tuple[int, int],
        holder: str | None,
        applies_exif: bool,
        cache: PixelCache,
    ) -> None:
        self._folder, self._name, self.size = folder, name, size
        self._holder, self._applies_exif, self._cache = holder, applies_exif, cache
        self._encoded: bytes | None = None
        self.is_large = size[0] * size[1] > LARGE_PIXELS

    @property
    def encoded(self) -> bytes:
        """The whole file."""
        if self._encoded is None:
            self._encoded = self._known_folder.read(self._name, self._holder)
        return self._encoded

    @encoded.setter
    def encoded(self, content: bytes) -> None:
        self._encoded = content

    def fetch(self, window: Window | None = None) -> None:
        """Read ahead: a file of usual size; of a large TIFF, the header and any `window`."""
        if not self.is_large:
            _ = self.encoded
        elif (tiff := self.tiff()) is None:
            if not self._is_huge and self._cache.get(self._key("pixels")) is None:
                _ = self.encoded
        elif self._known_folder.is_remote and window:
            self.pixels(window)
        elif self._known_folder.is_remote and tiff.file_bytes <= _FETCHED_TIFF_BYTES:
            _ = self.encoded

    def pixels(self, window: Window | None = None) -> Pixels:
        """Every band that the file stores, in its dtype: a new array of the window's size."""
        return self._read(window, True)

    def pieces(self, size: tuple[int, int] | None = None) -> Iterator[tuple[Window, Pixels]]:
        """All the pixels, as windows of up to this size. A large TIFF is never in memory whole."""
        tiff = self.tiff()
        pixels = None if tiff else self._whole(True)
        for part in cover(*self.size, size or (_PIECE_ROWS, self.size[1])):
            yield part, replace(pixels, values=pixels.values[part]) if pixels else self.pixels(part)

    def sample(self) -> Pixels:
        """Pixels that stand for the image's values: all, or a few windows of a large TIFF."""
        if tiff := self.tiff():
            read = partial(self._from_tiff, tiff, cache=None)
            values = representative(lambda part: read(part).values, *tiff.size)
            return replace(read(whole(0, 0)), values=values)
        return self._decode(False, every_band=True)

    def value_type(self) -> tuple[np.dtype, int]:
        """The dtype and the number of bands of `pixels`, from the header if it tells."""
        if tiff := self.tiff():
            self._orientation(tiff)
            return tiff.dtype, tiff.bands
        header = decoding.value_type(self._start())
        if header and header[0] == self.size:
            return header[1:]
        values = self.pixels().values
        return values.dtype, values.shape[2]

    def is_plain(self) -> bool:
        """Whether it is grey or RGB of 8 bits, alpha aside. It decodes no pixel."""
        if self._name.lower().endswith((".jpg", ".jpeg")):
            return True
        if tiff := self.tiff():
            return tiff.blank.is_plain
        start = self._start() if self.is_large else self.encoded
        with self._explained():
            return decoding.is_plain(self.encoded if start.startswith(TIFF_SIGNATURES) else start)

    def tiff(self) -> Tiff | None:
        """The header of a large TIFF that can be read by windows; else None."""
        if (
            not self.is_large
            or self._holder
            or self._name.lower().endswith((".jpg", ".jpeg", ".png"))
        ):
            return None

        def parse() -> tuple[list[Tiff], int]:
            with self._explained():
                tiff = self._known_folder.parse(self._name, TIFF_SIGNATURES, Tiff)
            return ([tiff], tiff.nbytes) if tiff and tiff.is_readable else ([], 0)

        key = self._key("header")
        return next(iter(self._cache.once(key, parse, Rank.FOOTER, key)), None)

    def _read(self, window: Window | None, every_band: bool) -> Pixels:
        """every_band: if not, a grey file may give three bands, and alpha may be left out."""
        part = checked_window(window, *self.size)
        is_whole = part == whole(*self.size)
        if is_whole and not self._is_huge:
            return self._whole(every_band)
        if tiff := self.tiff():
            orientation = self._orientation(tiff)
            stored = decoding.unoriented(part, self.size, orientation)
            pixels = self._from_tiff(tiff, stored, None if is_whole else self._cache)
            return replace(pixels, values=decoding.oriented(pixels.values, orientation))
        if is_whole:
            return self._whole(every_band)
        pixels = self._kept_whole() if self.is_large else self._whole(every_band)
        return replace(pixels, values=pixels.values[part].copy())

    def _start(self) -> bytes:
        """The file's first bytes, or more."""
        if self._holder or self._encoded is not None:
            return self.encoded
        key, read = self._key("start"), partial(self._known_folder.start, self._name, _HEADER_BYTES)
        return (
            self._cache.once(key, lambda: (read(), _HEADER_BYTES), Rank.FOOTER, key)
            if self.is_large
            else read()
        )

    def _whole(self, every_band: bool) -> Pixels:
        sizes = []
        for is_oriented in (self._applies_exif, not self._applies_exif):
            pixels = self._decode(is_oriented, every_band=every_band)
            if pixels.values.shape[:2] == self.size:
                return pixels
            sizes.append(pixels.values.shape[:2])
        raise self._wrong_size(*sizes[0])

    def _kept_whole(self) -> Pixels:
        def decode() -> tuple[Pixels, int]:
            pixels, self._encoded = self._whole(True), None
            self._cache.make_room(_WHOLE_IMAGES_BYTES)
            return pixels, pixels.values.nbytes

        key = self._key("pixels")
        return self._cache.once(key, decode, Rank.BULK, "huge" if self._is_huge else key)

    def _from_tiff(self, tiff: Tiff, window: Window, cache: PixelCache | None) -> Pixels:
        folder = self._known_folder
        with self._explained():
            if self._encoded is not None:
                return tiff.pixels(window, partial(decoding.cut, self._encoded), cache)
            read = partial(folder.read_ranges, self._name, file_bytes=tiff.file_bytes)
            return tiff.pixels(window, read, cache, is_remote=folder.is_remote)

    def _orientation(self, tiff: Tiff) -> int:
        """The one that gives the declared size."""
        orientations = [1, tiff.orientation][:: -1 if self._applies_exif else 1]
        sizes = [tiff.size[:: -1 if each in QUARTER_TURNS else 1] for each in orientations]
        if self.size not in sizes:
            raise self._wrong_size(*sizes[0])
        return orientations[sizes.index(self.size)]

    def _decode(self, is_oriented: bool, factor: int = 1, *, every_band: bool = False) -> Pixels:
        try:
            return decoding.decode(self.encoded, is_oriented, factor, every_band=every_band)
        except Undecodable as error:
            raise self._bad_file(error.message(self.place)) from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Undecodable as error:
            raise self._bad_file(error.message(self.place)) from None

    def _key(self, kind: str) -> Hashable:
        """In the cache. A local file that is replaced gets another."""
        folder = self._known_folder
        how = self.size, self._holder, self._applies_exif
        return kind, folder.location, self._name, folder.stamp(self._name), how

    def _wrong_size(self, height: int, width: int) -> ImageError:
        return self._bad_file(
            f"{self.place}: the image is {height} x {width} (height x width), but it was "
            f"annotated as {self.size[0]} x {self.size[1]}. Use the images that the annotations "
            "were made on."
        )

    def _bad_file(self, message: str) -> ImageError:
        if self._folder:
            self._folder.forget(self._name)
        return ImageError(message)

    @property
    def _is_huge(self) -> bool:
        return self.size[0] * self.size[1] > _HUGE_PIXELS

    @property
    def _known_folder(self) -> ImageFolder:
        if self._folder is None:
            raise InputError(
                f"The store does not know where {self._name!r} is. Give the images' folder: "
                "run again with --images and --overwrite, or use workflow.open(store, images=...)."
            )
        return self._folder

    @property
    def place(self) -> str:
        """For messages."""
        return self._folder.place(self._name) if self._folder else self._name
