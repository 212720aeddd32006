"""Give a VOC file's objects their masks, from the PNGs of instances and of classes beside it."""

import hashlib
import posixpath
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.errors import InputError
from workflow.formats.colour_maps import MaskClass, read_colour_map
from workflow.formats.documents import VOID, Attachment, Document
from workflow.formats.mask_pngs import Regions, read_regions
from workflow.formats.source import Source
from workflow.formats.values import NO_BOX, Invalid, read_floats
from workflow.formats.voc.instance_matching import match_instances
from workflow.formats.voc.voc_objects import VocObject
from workflow.io.files import InputFile, ReadError
from workflow.io.local import LocalFileSystem
from workflow.kernels.masks.rle import spans_to_text
from workflow.kernels.masks.spans import Spans

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_VOID_INDEX = 255
_BACKGROUND = None  # among the names of a class mask's values, where VOID.name is the void's

# VOC's palette deals an index's bits out to red, green and blue, from their highest bit down.
_BITS = np.arange(8)
_COLOURS = ((np.arange(256)[:, None] >> _BITS & 1) << 8 * (_BITS % 3) + 7 - _BITS // 3).sum(1)
_INDEX_OF = {colour: index for index, colour in enumerate(_COLOURS.tolist())}


def split_at_annotations(path: str) -> tuple[str, str] | None:
    """The folder that holds a file's nearest `Annotations`, and the folders between, if any."""
    folders = path.split("/")[:-1]
    for place in reversed(range(len(folders))):
        if folders[place].lower() == "annotations":
            return "/".join(folders[:place]), "/".join(folders[place + 1 :])
    return None


def add_masks(
    document: Document, source: Source, size: tuple[Any, Any], objects: list[VocObject]
) -> VocObject | None:
    """Set the objects' pieces, and add an object for each mask that has none.

    size: the declared height and width, as text. Returns the void, if there is a PNG.
    """
    beside = _Beside(document, source, size)
    png, read = beside.find("SegmentationObject"), _add_instances
    if png is None and not any(each.piece and not each.columns["is_box"] for each in objects):
        png, read = beside.find("SegmentationClass"), _add_classes
    if png is None:
        return None
    document.is_fully_annotated, void = True, VocObject(VOID.name)
    try:
        void.piece = read(beside, png, objects)
    except Invalid as error:
        for each in *objects, void:
            each.columns.setdefault("invalid", f"its {png.name} {error}")
    return void


class _Beside:
    """Reads the files that go with an XML file, and records each one in its document."""

    def __init__(self, document: Document, source: Source, size: tuple[Any, Any]) -> None:
        self.document, self._xml = document, source.file
        height, width = read_floats([side or 0 for side in size]).tolist()
        self._size = (int(height), int(width)) if 0 < height * width <= limits.MAX_PIXELS else None
        self._png = posixpath.splitext(source.file.base_name)[0] + ".png"
        self._places = [(posixpath.dirname(posixpath.dirname(source.file.path)), "")]
        if (place := split_at_annotations(source.file.path)) and place[1]:
            self._places.append(place)

    def find(self, folder: str) -> InputFile | None:
        return self._first([posixpath.join(a, folder, b, self._png) for a, b in self._places])

    def find_colour_map(self) -> InputFile | None:
        return self._first([posixpath.join(root, "labelmap.txt") for root, _ in self._places])

    def regions(self, png: InputFile, record: list[Attachment]) -> Regions:
        regions = read_regions(self._read(png, record), self._size)
        self._size = regions.size
        return regions

    def classes(self, file: InputFile, record: list[Attachment]) -> tuple[MaskClass, ...]:
        return _parsed_colour_map(file.name, self._read(file, record))

    def _read(self, file: InputFile, record: list[Attachment]) -> bytes:
        content = file.read().tobytes()
        record.append(Attachment(file, hashlib.sha256(content).hexdigest(), ()))
        return content

    def _first(self, paths: list[str]) -> InputFile | None:
        for file in map(self._xml.sibling, paths):
            try:
                if file.exists():
                    return file
            except ReadError as error:
                raise ReadError(
                    f"{error} So it is not known whether {self._xml.name} has masks. If the "
                    "server answers this for any missing file, download the data set first."
                ) from None
            self.document.missing.append(file)
        return None


@lru_cache(4)
def _parsed_colour_map(name: str, content: bytes) -> tuple[MaskClass, ...]:
    return read_colour_map(InputFile(name, LocalFileSystem(""), name, content=content))


def _add_instances(beside: _Beside, png: InputFile, objects: list[VocObject]) -> bytes:
    """Returns the void's piece."""
    if len(objects) >= _VOID_INDEX:
        raise InputError(f"{png.name}: it cannot tell {len(objects)} objects apart. Remove it.")
    document = beside.document
    regions = beside.regions(png, document.attachments)
    numbers = _as_indices(regions)
    if (numbers < 0).any() or numbers[-1] > _VOID_INDEX:
        raise Invalid("has values that are not in VOC's palette, as if it was resized or lossy")
    used = np.union1d(numbers[numbers > 0], _VOID_INDEX)
    masks = regions.masks(np.where(numbers > 0, used.searchsorted(numbers), -1), len(used))
    instances = masks.select(np.arange(len(used) - 1))
    extents, in_order = instances.measure()[1], used[:-1] - 1
    boxes = np.array([each.box or NO_BOX for each in objects]).reshape(-1, 4)
    names = [each.name for each in objects]
    matches, is_sure = match_instances(extents, in_order, boxes, names)
    classes: list[str | None] = [None] * len(instances)

    # The tools that write a colour map also write masks that have no <object>.
    colour_map = beside.find_colour_map()
    if (colour_map or not is_sure) and (class_png := beside.find("SegmentationClass")):
        record: list[Attachment] = []
        with suppress(Invalid):  # It then says nothing.
            class_regions, named, known = _read_classes(
                beside, class_png, colour_map, names, record
            )
            classes = [named[row] or None for row in class_regions.most_under(instances)]
            is_allowed = [
                [c in (None, name) or name not in known for name in names] for c in classes
            ]
            by_box, matches = (
                matches,
                match_instances(extents, in_order, boxes, names, is_allowed)[0],
            )
            if matches != by_box or None in matches:
                document.attachments += record
                record = []
        document.consulted += record

    *pieces, void = _as_pieces(masks, regions.size)
    for number, match, name, piece in zip(in_order, matches, classes, pieces, strict=True):
        if match is None:
            objects.append(VocObject(name))
            if name is None:
                objects[-1].columns["invalid"] = (
                    f"instance {number + 1} of {png.name} lies in the box of no <object>, and no "
                    "SegmentationClass PNG with a labelmap.txt says what it is"
                )
        owner = objects[-1 if match is None else match]
        owner.piece, owner.columns["is_box"] = piece, False
    return void


def _add_classes(beside: _Beside, png: InputFile, objects: list[VocObject]) -> bytes:
    """A class's pixels are its one object's mask, or else a crowd. Returns the void's piece."""
    names, record = [each.name for each in objects], beside.document.attachments
    regions, named, _ = _read_classes(beside, png, beside.find_colour_map(), names, record)
    rows = {VOID.name: 0}
    groups = [-1 if name is None else rows.setdefault(name, len(rows)) for name in named]
    masks = regions.masks(np.array(groups), len(rows))
    pieces = dict(zip(rows, _as_pieces(masks, regions.size), strict=True))
    void = pieces.pop(VOID.name)
    for name, piece in pieces.items():
        if (count := names.count(name)) != 1:
            objects.append(VocObject(name, columns={"is_crowd": count > 1}))
        owner = objects[names.index(name) if count == 1 else -1]
        owner.piece, owner.columns["is_box"] = piece, False
    return void


def _read_classes(
    beside: _Beside,
    png: InputFile,
    colour_map: InputFile | None,
    names: list[str | None],
    record: list[Attachment],
) -> tuple[Regions, list[str | None], set[str]]:
    """Returns a class mask's regions, the name of each, and all the names that it could have.

    names: of the XML's objects. Without a colour map, they must bear out VOC's own numbering.
    """
    regions = beside.regions(png, record)
    usual = {0: _BACKGROUND, _VOID_INDEX: VOID.name}
    keys: list[int] = _as_indices(regions).tolist()
    if colour_map is None:
        table = usual | {index: name for index, name in enumerate(CLASSES, 1) if name in names}
        known, remedy = set(CLASSES), "that the XML does not name, and there is no labelmap.txt"
    else:
        classes = beside.classes(colour_map, record)
        listed = [_BACKGROUND if c.is_background else c.name * (not c.is_void) for c in classes]
        known, remedy = set(filter(None, listed)), f"that {colour_map.name} does not list"
        table = usual | dict(enumerate(listed))
        if regions.colours is not None and any(each.colour is not None for each in classes):
            keys = regions.colours
            table = {_COLOURS.item(index): name for index, name in usual.items()}
            table |= {
                c.colour: n for c, n in zip(classes, listed, strict=True) if c.colour is not None
            }
    if not table.keys() >= set(keys):
        raise Invalid(f"has pixels of a class {remedy}")
    return regions, [table[key] for key in keys], known


def _as_indices(regions: Regions) -> NDArray[np.int64]:
    """Each region's index. A colour stands for its index in VOC's palette, or else for -1."""
    if not regions.is_coloured:
        return regions.values
    return np.array([_INDEX_OF.get(colour, -1) for colour in regions.values.tolist()])


def _as_pieces(masks: Spans, size: tuple[int, int]) -> list[bytes]:
    text, offsets = spans_to_text(masks, *(np.full(len(masks), side) for side in size))
    counts = text.tobytes().decode()
    return [
        msgspec.json.encode({"size": size, "counts": counts[start:stop]})
        for start, stop in pairwise(offsets.tolist())
    ]
