"""Find an image's photograph, and read its size from its header."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, TYPE_CHECKING, NamedTuple

from workflow.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_PILLOWS_LIMIT = threading.Lock()


class Header(NamedTuple):
    """The stored size. is_turned: EXIF says to show it with height and width swapped."""

    height: int
    width: int
    is_turned: bool


def plain_path(name: str) -> str:
    """The form in which file names are compared."""
    return name.replace("\\", "/").removeprefix("./")


def name_one_file(one: str, other: str) -> bool:
    """Whether one path is the end of the other, as COCO's 1.jpg is of LVIS's val2017/1.jpg."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


def photograph_path(folder: str, file_name: str) -> Path:
    """Always within the folder."""
    name = PureWindowsPath(file_name)  # understands both kinds of slash
    path = Path(folder, *name.parts)
    if name.anchor:
        path = Path(file_name) if Path(file_name).is_relative_to(folder) else Path(folder, "..")
    if ".." in path.relative_to(folder).parts:
        raise InputError(
            f"The image {file_name!r} is not inside {folder}. Make its file_name relative to that "
            "folder."
        )
    # A name such as LVIS's val2017/1.jpg is found from val2017 itself too.
    if name.parts[:1] == (Path(folder).name,) and not path.parent.is_dir():
        return Path(folder, *name.parts[1:])
    return path


@contextmanager
def open_picture(file: Path | IO[bytes], formats: list[str] | None = None) -> Iterator["Image"]:
    """Only the header is read. Pillow's limit on pixels is lower than ours, which callers apply."""
    from PIL import Image

    with _PILLOWS_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            picture = Image.open(file, formats=formats)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    with picture:
        yield picture


def read_header(folder: str, file_name: str) -> Header:
    path = photograph_path(folder, file_name)
    try:
        with open_picture(path) as picture:
            # Asking a PNG for EXIF that its header lacks would decode it.
            exif = picture.getexif() if "exif" in picture.info else {}
            return Header(picture.height, picture.width, exif.get(_ORIENTATION) in _QUARTER_TURNS)
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it is not an image that can be decoded"
        raise InputError(
            f"{path}: cannot be read: {cause}. Check --images, and that file."
        ) from None
