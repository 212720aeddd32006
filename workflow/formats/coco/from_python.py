"""Write a program's COCO dict, or its Detectron2 dataset dicts, as COCO JSON.

Entries are written one at a time, so a generator's are never all in memory. Workers then index the
file as they do any other.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.errors import InputError
from workflow.fields import NESTED
from workflow.ids import Id

Records = Iterable[Mapping[str, Any]]

_XYXY, _XYWH, _XYXY_FRACTIONS, _XYWH_FRACTIONS, _ROTATED = range(5)
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")
_MASK_FILES = {"sem_seg_file_name", "pan_seg_file_name"}
_OBJECT_FIELDS = {"bbox", "category_id", "segmentation"}
_OBJECT_LISTS = {
    "annotation", "annotations", "annos", "anns", "bbox", "bboxes", "boxes", "instances", "mask",
    "masks", "objects", "polygons", "segmentation", "shapes",
}  # fmt: skip
_MANY_ROWS = 16  # An array with so many rows and columns is a mask, and not polygons.
_UNFIT = (TypeError, ValueError, OverflowError, RecursionError)


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterator) else str(value)


_encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode


def write_document(name: str, document: Mapping[str, Any], file: IO[bytes]) -> None:
    """name: for messages. Its lists may be any iterables."""
    for number, (key, value) in enumerate(document.items()):
        file.write(b"%s%s:" % (b"," if number else b"{", _encode(str(key))))
        is_listed = key in ("images", "annotations", "categories") and isinstance(value, Iterable)
        if not is_listed or isinstance(value, str):
            file.write(_encoded(f"{name}: {key}", value))
            continue
        file.write(b"[")
        for row, entry in enumerate(value.values() if isinstance(value, Mapping) else value):
            file.write(b"," * (row > 0) + _encoded(f"{name}: {key}[{row}]", entry))
        file.write(b"]")
    file.write(b"}" if document else b"{}")


def write_records(name: str, records: Records, file: IO[bytes]) -> str | None:
    """Write Detectron2's dicts. Returns the folder from which their file names lead to images."""
    classes, folder, written = set[Id](), None, count()
    with tempfile.TemporaryFile() as images:
        file.write(b'{"annotations":[')
        for row, record in enumerate(records):
            image, annotations = _split_record(place := f"{name}[{row}]", record, row)
            images.write(b"," * (row > 0) + _encoded(place, image))
            folder = _folder_with(folder, image.get("file_name"), is_first=not row)
            size = image.get("height"), image.get("width")
            for number, given in enumerate(annotations):
                try:
                    annotation = _as_annotation(given, image)
                    classes.add(annotation["category_id"])
                    text = _encode(_with_plain_rle(annotation, size))
                except _UNFIT as error:
                    raise InputError(
                        f"{place}['annotations'][{number}]: {error}. Correct it."
                    ) from None
                file.write(b"," * (next(written) > 0) + text)
        file.write(b'],"images":[')
        images.seek(0)
        shutil.copyfileobj(images, file)
    file.write(b'],"categories":%s}' % _encode(_categories(classes)))
    return folder


def _encoded(place: str, value: Any) -> bytes:
    try:
        return _encode(_with_plain_rle(value) if isinstance(value, Mapping) else value)
    except _UNFIT as error:
        raise InputError(f"{place}: {error}. Correct it.") from None


def _with_plain_rle(entry: Mapping[str, Any], size: tuple[Any, ...] = ()) -> Mapping[str, Any]:
    """With an RLE's bytes as text, and a bitmap as an RLE. size: its image's, if that is known."""
    value: Any = entry.get("segmentation")
    value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    if isinstance(value, Mapping) and isinstance(value.get("counts"), bytes):
        return {**entry, "segmentation": {**value, "counts": value["counts"].decode()}}
    if (mask := _as_bitmap(entry.get("segmentation"), size)) is None:
        return entry
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    counts = np.diff(edges, prepend=0, append=mask.size)
    return {**entry, "segmentation": {"size": mask.shape, "counts": counts}}


def _as_bitmap(value: Any, size: tuple[Any, ...]) -> NDArray[np.bool_] | None:
    """A segmentation as (H, W), if it is a table of pixels and not of coordinates."""
    if not (is_array := getattr(value, "ndim", 0) == 2) and not _may_be_pixels(value):
        return None
    if (table := np.asarray(value)).dtype == np.bool_:
        return table
    if table.dtype.kind not in "iuf" or not table.size:
        return None
    mask = table != 0
    if (mask == (table == (table.max() or 1 if table.dtype == np.uint8 else 1))).all():
        return mask
    is_large = is_array and min(table.shape) >= _MANY_ROWS
    if min(table.shape) > 2 and (table.shape == size or is_large or not (table > 1).any()):
        raise ValueError(
            f"its segmentation is a mask of {table.shape[0]} x {table.shape[1]} with values other "
            "than 0 and 1, and needs a threshold, as in mask > 0.5"
        )
    return None


def _may_be_pixels(value: Any) -> bool:
    """Whether it is a list of equally long rows: more than two, and longer than a point."""
    if not isinstance(value, list | tuple) or len(value) <= 2:
        return False
    if not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in value):
        return False
    return len(value[0]) > 2 and len(set(map(len, value))) == 1 and np.ndim(value[0][0]) == 0


def _holds_objects(key: Any, value: Any) -> bool:
    """Whether a record's field looks like its annotations under another name."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, Mapping) and first.keys() & _OBJECT_FIELDS:
        return True
    return str(key).lower() in _OBJECT_LISTS and not isinstance(value, str | int | float | None)


def _split_record(place: str, record: Any, row: int) -> tuple[dict[str, Any], Iterable[Any]]:
    """Returns its image as COCO has it, and its annotations."""
    if not isinstance(record, Mapping) or not record.keys() & {"file_name", "annotations"}:
        raise InputError(
            f"{place}: this is not one of Detectron2's dataset dicts. Give a dict for each image, "
            "with its file_name, height, width and annotations."
        )
    image = dict(record)
    annotations = image.pop("annotations", None)
    if annotations is None and (keys := image.keys() & _MASK_FILES):
        raise InputError(
            f"{place}: its {min(keys)} is not read. Give the folder of those masks with "
            'format="semantic-masks", or a panoptic JSON file.'
        )
    for key, value in image.items() if annotations is None else ():
        if _holds_objects(key, value):
            raise InputError(
                f"{place}: it has {key!r}, which is not read, and no 'annotations'. List its "
                "objects under 'annotations', a dict for each; for an image without any, give []."
            )
    if not isinstance(annotations, Iterable | None):
        raise InputError(f"{place}: its annotations are not a list. Correct it.")
    image["id"] = image.pop("image_id", image.get("id", row))
    return image, () if annotations is None else annotations


def _as_annotation(given: Any, image: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError("it is not a dict")
    annotation = {**given, "image_id": image["id"]}
    category: Any = annotation.get("category_id")
    category = category.item() if hasattr(category, "item") else category
    if not isinstance(category, int | float | str):
        raise TypeError("it needs a category_id: a number from 0, or a name")
    annotation["category_id"], mode = category, annotation.pop("bbox_mode", None)
    if (box := annotation.get("bbox")) is None or not len(box):
        return annotation
    mode = _BOX_MODES.index(mode) if mode in _BOX_MODES else getattr(mode, "value", mode)
    if mode not in range(len(_BOX_MODES)):
        raise ValueError(f"its bbox needs a bbox_mode, one of {', '.join(_BOX_MODES)}")
    numbers = list(map(float, box))
    if len(numbers) != 4 + (mode == _ROTATED):
        raise ValueError(f"its bbox has {len(numbers)} numbers, which {_BOX_MODES[mode]} has not")
    if mode in (_XYXY_FRACTIONS, _XYWH_FRACTIONS):
        if not (image.get("width") and image.get("height")):
            raise ValueError("its bbox is relative, so its image needs a height and a width")
        sides = [float(image["width"]), float(image["height"])] * 2
        numbers = [number * side for number, side in zip(numbers, sides, strict=True)]
    x, y, width, height, *angle = numbers
    if mode in (_XYXY, _XYXY_FRACTIONS):
        width, height = width - x, height - y
    elif mode == _ROTATED:  # about its centre, and against the clock
        x, y = x - width / 2, y - height / 2
        if not math.isfinite(angle[0]):
            raise ValueError("its angle is not a finite number")
        annotation[NESTED] = {**annotation.get(NESTED, {}), "rotation": -angle[0] % 360}
    annotation["bbox"] = x, y, width, height
    return annotation


def _categories(used: set[Id]) -> list[dict[str, Id]]:
    """Detectron2 numbers its classes from 0, so those that do not occur are listed too."""
    numbers = {each for each in used if not isinstance(each, str)}
    if numbers and min(numbers) >= 0 and max(numbers) < limits.MAX_CLASSES:
        numbers = set(range(int(max(numbers)) + 1)) | numbers
    return [{"id": each} for each in (*sorted(numbers), *sorted(used - numbers))]


def _folder_with(folder: str | None, name: Any, is_first: bool) -> str | None:
    """The folder that holds the images so far and this one. None if the first is not there."""
    if not isinstance(name, str | os.PathLike) or not (
        os.path.isfile(name) if is_first else folder
    ):
        return None
    if not os.path.isabs(name):
        return os.getcwd()
    own = os.path.dirname(name)
    return own if folder in (None, own) else os.path.commonpath([str(folder), own])
