"""Each image's height and width: as declared, or else from its file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.index.workers import Workers
from workflow.annotations.table import ImageTable
from workflow.errors import InputError
from workflow.formats.documents import Rows
from workflow.formats.values import read_floats
from workflow.io.files import InputFile
from workflow.io.image_folder import Header, ImageFolder
from workflow.io.threads import mapping
from workflow.wording import counted

_HEADERS_A_TASK, _HEADER_BYTES = 1000, 4000


def check_declared_sizes(file: str, images: Rows) -> None:
    """Make each height and width a whole number, which is 0 if it was not declared."""
    sides = (images.get(side) or [None] * images.count for side in ("height", "width"))
    sizes, corrected = list(zip(*sides, strict=True)), {}
    for size in dict.fromkeys(sizes):
        height, width = read_floats([side or 0 for side in size]).tolist()
        if complaint := _complaint(height, width):
            row = sizes.index(size)
            raise InputError(
                f"{file}: image {images['id'][row]!r} (images[{row}], "
                f"{images['file_name'][row]!r}) has height {size[0]!r} and width {size[1]!r}. "
                f"{complaint}"
            )
        if size != (height, width):
            corrected[size] = int(height), int(width)
    for axis, side in enumerate(("height", "width")) if corrected else ():
        images[side] = [corrected.get(size, size)[axis] for size in sizes]


def find_missing_sizes(
    images: ImageTable,
    files: Sequence[InputFile],
    rows: NDArray[np.int64],
    folders: list[ImageFolder],
    workers: Workers,
) -> tuple[list[int], list[str]]:
    """Fill in these images' sizes from their files. Returns the rows done, and errors."""

    def lacking(row: int) -> str:
        file, name = files[images.file[row]].name, images.file_names[row]
        place = f"{file}: image {images.ids[row]!r} (images[{images.positions[row]}], {name!r})"
        return f"{place} has no declared size"

    if len(rows) and not folders:
        return [], [
            f"{lacking(rows.item(0))} ({counted(len(rows), 'image')} in all). Add its height and "
            "width, or give --images to take them from the files."
        ]
    groups = [rows[at : at + _HEADERS_A_TASK] for at in range(0, len(rows), _HEADERS_A_TASK)]
    arguments = ((folders, images.take(group)) for group in groups)
    found = workers.map(_read_sizes, arguments, [_HEADER_BYTES * len(each) for each in groups])
    done, errors = [], []
    for sizes, group in zip(found, groups, strict=True):
        for row, size in zip(group.tolist(), sizes, strict=True):
            if isinstance(size, str):  # Perhaps only the worker cannot see the folder.
                size = _size_or_error(folders, images, row)
            if isinstance(size, str):
                errors.append(f"{lacking(row)}, and {size}")
            else:
                images.heights[row], images.widths[row] = size
                done.append(row)
    return done, errors


def _read_sizes(folders: list[ImageFolder], images: ImageTable) -> list[tuple[int, int] | str]:
    with mapping(any(folder.is_remote for folder in folders)) as each:
        return list(each(lambda row: _size_or_error(folders, images, row), range(len(images))))


def _size_or_error(
    folders: list[ImageFolder], images: ImageTable, row: int
) -> tuple[int, int] | str:
    try:
        header = folders[images.folders[row]].header(images.file_names[row])
        return _size_of(header, images.columns["applies_exif"][row])
    except InputError as error:
        return str(error)


def _size_of(header: Header, applies_exif: bool) -> tuple[int, int]:
    height, width = header.shown_size if applies_exif else header[:2]
    if header.is_turned and height != width and not applies_exif:
        raise InputError(
            f"its file has an EXIF rotation, so it could be {height} x {width} or {width} x "
            f"{height}. Add the size that was annotated."
        )
    if complaint := _complaint(height, width):
        raise InputError(f"its file is {height} x {width}. {complaint}")
    return height, width


def _complaint(height: float, width: float) -> str | None:
    if not (height >= 0 and width >= 0 and height % 1 == width % 1 == 0):
        return "Give its size in whole pixels."
    if max(height, width) > limits.MAX_SIDE or height * width > limits.MAX_PIXELS:
        return (
            f"The limits are {limits.MAX_SIDE:,} pixels a side and {limits.MAX_PIXELS:,} in all. "
            "Correct the size, or cut the image into tiles."
        )
    return None
