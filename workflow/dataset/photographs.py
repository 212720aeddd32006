"""Load the photograph that an image's annotations describe."""

import io
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.photographs import ORIENTATION, Folder
from workflow.dataset.lazy import lazy
from workflow.errors import InputError
from workflow.store.reader import StoreReader

Exif = Literal["ignore", "apply"]

_JPEG, _BIG_TIFF = b"\xff\xd8", b"II+\0"
_TIFFS = (b"II*\0", b"MM\0*", _BIG_TIFF)
# To undo each orientation: reverse the rows, reverse the columns, and then swap the two.
_REVERSES_ROWS, _REVERSES_COLUMNS, _SWAPS_AXES = (3, 4, 7, 8), (2, 3, 6, 7), (5, 6, 7, 8)


class Photographs:
    """Where a store's photographs are, and how they are decoded. It can be pickled."""

    def __init__(self, reader: StoreReader, folders: list[Folder], exif: Exif = "ignore") -> None:
        self._reader, self.folders, self._exif = reader, folders, exif

    def of(self, partition: int, row: int, name: str, size: tuple[int, int]) -> "Photograph":
        """That of a partition's image `row`. size: its declared height and width."""
        number = self._reader.item("images/folder", partition, row) if len(self.folders) > 1 else 0
        return Photograph(self.folders[number] if self.folders else None, name, size, self._exif)


class Photograph:
    """One image's file, which is read on first use.

    size: its declared height and width. exif: for an orientation where that size fits either way.
    """

    def __init__(self, folder: Folder | None, name: str, size: tuple[int, int], exif: Exif) -> None:
        self._folder, self._name, self._size, self._exif = folder, name, size, exif

    @lazy
    def encoded(self) -> bytes:
        if self._folder is None:
            raise InputError(
                f"The store does not know where {self._name!r} is. Give the images' folder: "
                "workflow.open(store, images=...)."
            )
        return self._folder.read(self._name)

    def decode(self) -> NDArray[np.uint8]:
        """Returns a new array (height, width, 3), RGB."""
        sizes = []
        for is_oriented in (self._exif == "apply", self._exif != "apply"):
            pixels = self._decode(1, is_oriented)
            if pixels.shape[:2] == self._size:
                return pixels
            sizes.append(pixels.shape)
        raise InputError(
            f"{self._place}: the image is {sizes[0][0]} x {sizes[0][1]} (height x width), but it "
            f"was annotated as {self._size[0]} x {self._size[1]}. Use the images that the "
            "annotations were made on."
        )

    def decode_reduced(self, most: float) -> tuple[NDArray[np.uint8], int]:
        """The pixels, shrunk by a factor of up to `most` if that is quicker, and that factor.

        A side that does not divide ends in a pixel that stands for fewer.
        """
        factor = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        if factor > 1 and self._is_jpeg_as_annotated():
            return self._decode(factor, False), factor
        return self.decode(), 1

    def _is_jpeg_as_annotated(self) -> bool:
        # Image.open would need a lock, which a loader's threads could hold across a fork.
        from PIL.JpegImagePlugin import JpegImageFile

        try:
            with JpegImageFile(io.BytesIO(self.encoded)) as picture:
                is_upright = self._exif == "ignore" or picture.getexif().get(ORIENTATION, 1) == 1
                return is_upright and (picture.height, picture.width) == self._size
        except (OSError, SyntaxError, ValueError):
            return False

    def _decode(self, factor: int, is_oriented: bool) -> NDArray[np.uint8]:
        import cv2

        flags = cv2.IMREAD_COLOR_RGB | (0 if is_oriented else cv2.IMREAD_IGNORE_ORIENTATION)
        if factor > 1:  # Without the flag for colour, these are the bits that reduce.
            flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}")
        encoded = self.encoded
        if encoded.startswith(_JPEG):
            # An interrupted copy may end in zeros, which would decode as pixels.
            encoded = encoded.rstrip(b"\0")
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags) if encoded else None
        if pixels is None:
            raise InputError(f"{self._place}: not an image that can be decoded. Replace the file.")
        if not is_oriented and encoded.startswith(_TIFFS):  # OpenCV orients these regardless.
            pixels = _as_stored(pixels, _tiff_orientation(encoded))
        return pixels.astype(np.uint8, copy=False)

    @property
    def _place(self) -> str:
        return self._folder.place(self._name) if self._folder else self._name


def _tiff_orientation(encoded: bytes) -> int:
    """From the tags alone, because Pillow opens fewer kinds of TIFF than OpenCV."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    file = io.BytesIO(encoded)
    tags = ImageFileDirectory_v2(file.read(16 if encoded.startswith(_BIG_TIFF) else 8))
    file.seek(tags.next)
    tags.load(file)
    return tags.get(ORIENTATION, 1)


def _as_stored(oriented: NDArray, orientation: int) -> NDArray:
    """oriented: (H, W, 3), with the EXIF orientation applied. Returns it without."""
    rows = oriented[::-1] if orientation in _REVERSES_ROWS else oriented
    pixels = rows[:, ::-1] if orientation in _REVERSES_COLUMNS else rows
    return np.ascontiguousarray(pixels.swapaxes(0, 1) if orientation in _SWAPS_AXES else pixels)
