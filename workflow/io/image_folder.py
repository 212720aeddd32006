"""Find an image's file, and read its size from its header."""

import base64
import errno
import json
import os
import posixpath
import re
import struct
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from workflow.errors import ImageError, InputError
from workflow.io.cache import DiskCache
from workflow.io.compression import gunzip
from workflow.io.files import InputFile
from workflow.io.filesystems import Files
from workflow.io.local import MISSING, stamp_of
from workflow.io.locations import is_url
from workflow.io.urls import shown, without_credentials

if TYPE_CHECKING:
    from PIL.Image import Image

Result = TypeVar("Result")

ORIENTATION, QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
DAMAGED_HEADER = (
    OSError,
    ValueError,
    SyntaxError,
    LookupError,
    TypeError,
    RuntimeError,
    struct.error,
)
FILE_SUFFIX = re.compile(r"(?<=[^/])\.[A-Za-z][A-Za-z0-9]{1,4}$")  # frame.0001 has none
_USUAL_HEADER_BYTES = 4096
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[\w+]+://")
_PILLOWS_LIMIT = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child would wait for ever for a thread that it lacks.
    os.register_at_fork(
        before=_PILLOWS_LIMIT.acquire,
        after_in_parent=_PILLOWS_LIMIT.release,
        after_in_child=_PILLOWS_LIMIT.release,
    )


class Header(NamedTuple):
    """The stored size. is_turned: EXIF says to show it with height and width swapped.

    is_upright: EXIF says neither to turn nor to mirror it.
    """

    height: int
    width: int
    is_turned: bool
    is_upright: bool = True

    @property
    def shown_size(self) -> tuple[int, int]:
        """The height and width with EXIF applied."""
        return (self.width, self.height) if self.is_turned else (self.height, self.width)


def plain_path(name: str) -> str:
    """The form in which file names are compared."""
    return name.replace("\\", "/").removeprefix("./")


def name_one_file(one: str, other: str) -> bool:
    """Whether one path is the end of the other, as COCO's 1.jpg is of LVIS's val2017/1.jpg."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


class ImageFolder:
    """Images at a path or an fsspec URL. Nothing outside it is ever read."""

    def __init__(
        self, location: str, options: dict[str, Any] | None = None, cache: DiskCache | None = None
    ) -> None:
        self.location, self._options, self._cache = location, options, cache
        self._files, self.is_remote = Files(location, options, cache), is_url(location)
        self._prefix = plain_path(without_credentials(location)).rstrip("/") + "/"
        self._shown = shown(self._prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self._options, self._cache)

    def place(self, file_name: str) -> str:
        """For messages."""
        return self._shown + self._keys(file_name)[0]

    def read(self, file_name: str, holder: str | None = None) -> bytes:
        """holder: the name, without its suffix, of a LabelMe file beside the image that holds it.

        If that file is not there, the image's own is read.
        """
        if holder is not None and (content := self._embedded(file_name, holder)):
            return content
        content = self._find(file_name, self._files.read)
        if self._cache and content[:100].lstrip(b"\xef\xbb\xbf \r\n\t")[:1] in (b"", b"<", b"{"):
            self.forget(file_name)  # It is a server's page, such as one for logging in.
        return content

    def forget(self, file_name: str) -> None:
        """Drop a file that proved bad from the cache."""
        for key in self._keys(file_name):
            self._files.forget(key)

    def local_path(self, file_name: str) -> Path:
        """Raises InputError if there is no such file on this machine."""
        return self._find(file_name, lambda key: Path(self._prefix + key).resolve(strict=True))

    def locate(self, file_name: str) -> str | None:
        """The file's path within the folder; None if it is not there."""
        try:
            keys = self._keys(file_name)
        except InputError:
            return None
        system = self._files.system
        files = {key: InputFile(self._shown + key, system, system.path(key)) for key in keys}
        return next((key for key, file in files.items() if file.exists()), None)

    def header(self, file_name: str) -> Header:
        """From a URL, only the blocks that hold it are fetched."""
        return self._find(file_name, self._read_header)

    def start(self, file_name: str, size: int) -> bytes:
        """The file's first bytes, at most so many."""

        def read(key: str) -> bytes:
            with self._files.open(key) as file:
                return file.read(size)

        return self._find(file_name, read)

    def parse(
        self, file_name: str, signatures: tuple[bytes, ...], parser: Callable[[IO[bytes]], Result]
    ) -> Result | None:
        """What `parser` makes of the open file, of which only what it reads is fetched.

        None unless the file starts with one of `signatures`, and `read_ranges` can serve it.
        """

        def read(key: str) -> Result | None:
            try:
                start, _ = self._files.read_range(key, 0, max(map(len, signatures)), False)
            except OSError as error:
                if error.errno == errno.ENOTSUP:
                    return None
                raise
            if not start.startswith(signatures):
                return None
            with self._files.open(key) as file:
                return parser(file)

        return None if "::" in self._files.system.url else self._find(file_name, read)

    def read_ranges(
        self, file_name: str, ranges: list[tuple[int, int]], file_bytes: int
    ) -> list[bytes]:
        """See `Files.read_ranges`."""
        return self._find(file_name, lambda key: self._files.read_ranges(key, ranges, file_bytes))

    def stamp(self, file_name: str) -> Hashable:
        """What changes when a local file does; None at a URL."""
        if self.is_remote:
            return None
        return tuple(stamp_of(self._files.system.path(key)) for key in self._keys(file_name))

    def _embedded(self, file_name: str, holder: str) -> bytes | None:
        start = posixpath.join(posixpath.dirname(plain_path(file_name)), holder)
        for name in (start + suffix for suffix in (".json", ".JSON", ".json.gz")):
            try:
                content = self._files.read(self._keys(name)[-1])
                text = gunzip(content, len(content)) if name.endswith(".gz") else content
                return base64.b64decode(json.loads(text).get("imageData") or "")
            except MISSING:
                continue
            except (*DAMAGED_HEADER, AttributeError, EOFError, zlib.error) as error:
                self.forget(name)
                raise ImageError(
                    f"{self.place(name)}: the image in its imageData cannot be read: {error}. "
                    "Check that file."
                ) from None
        return None

    def _read_header(self, key: str) -> Header:
        with self._files.open(key) as file:
            return header_of(file)

    def _find(self, file_name: str, get: Callable[[str], Result]) -> Result:
        for key in self._keys(file_name):
            try:
                return get(key)
            except MISSING:
                cause = "there is no such file"
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error)
                break
        raise ImageError(
            f"{self.place(file_name)}: cannot be read: {cause}. Check the folder that was given "
            "as --images or images=, and that file."
        )

    def _keys(self, file_name: str) -> list[str]:
        """Where in the folder to look, in order."""
        name = plain_path(file_name)
        if "/" not in name and name.strip("."):
            return [name]
        if _ABSOLUTE.match(name):
            name = name.removeprefix(self._prefix)
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if _ABSOLUTE.match(name) or ".." in parts:
            raise InputError(
                f"The image {file_name!r} is not inside {self._shown}. Make its "
                "file_name relative to that folder."
            )
        # A name such as LVIS's val2017/1.jpg is found from val2017 itself too.
        repeats_folder = len(parts) > 1 and self._prefix.endswith(f"/{parts[0]}/")
        return ["/".join(parts[first:]) for first in range(1 + repeats_folder)]


def read_header(image: InputFile) -> Header:
    try:
        with image.open() as file:
            return header_of(file)
    except ValueError as error:
        raise ImageError(f"{image.name}: {error}. Replace the file, or remove it.") from None


def header_of(file: IO[bytes]) -> Header:
    try:
        if (start := file.read(_USUAL_HEADER_BYTES)).startswith(TIFF_SIGNATURES):
            return _tiff_header(file)
        if start.startswith(b"\xff\xd8") and b"Exif\0" not in start:
            from simplejpeg import decode_jpeg_header

            with suppress(ValueError, KeyError):  # Pillow takes twenty times as long.
                height, width, *_ = decode_jpeg_header(start)
                return Header(height, width, False)
        with open_picture(file) as picture:
            picture.info.pop("xmp", None)  # Pillow would take an orientation from there too.
            # Asking a PNG for EXIF that its header lacks would decode it.
            exif = picture.getexif() if "exif" in picture.info else {}
            orientation = exif.get(ORIENTATION)
            is_turned, is_upright = orientation in QUARTER_TURNS, orientation not in range(2, 9)
            return Header(picture.height, picture.width, is_turned, is_upright)
    except DAMAGED_HEADER as error:
        if getattr(error, "errno", None) == errno.EIO:  # Its bytes did not arrive.
            raise
        raise ValueError("it is not an image that can be decoded") from None


def _tiff_header(file: IO[bytes]) -> Header:
    """The size once oriented. Pillow cannot open a TIFF of many bands, or of deep colours."""
    import tifffile

    with tifffile.TiffFile(file, name="image", offset=0) as tiff:
        page = tiff.pages.first
        height, width = int(page.imagelength), int(page.imagewidth)
        if page.tags.valueof(ORIENTATION) in QUARTER_TURNS:
            height, width = width, height
    if not height * width:
        raise ValueError("it has no size")
    return Header(height, width, False)


@contextmanager
def open_picture(file: Path | IO[bytes], formats: list[str] | None = None) -> Iterator["Image"]:
    """Only the header is read. Pillow's limit on pixels is lower than ours, which callers apply."""
    from PIL import Image

    # Ultralytics puts a function in its place that runs pip for a file that is not an image.
    opener = Image.open.__globals__.get("_image_open", Image.open)
    with _PILLOWS_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            picture = opener(file, formats=formats)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    with picture:
        yield picture
