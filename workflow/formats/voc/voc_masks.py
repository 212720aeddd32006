"""Give a VOC file's objects their masks, from the PNGs of instances and of classes beside it."""

import posixpath
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from workflow.errors import InputError
from workflow.formats.colour_maps import read_colour_map
from workflow.formats.contexts import Context
from workflow.formats.documents import VOID, Attachment, Document
from workflow.formats.listings import is_hidden, stem_of, unpaired
from workflow.formats.mask_pngs import PngMasks, read_masks
from workflow.formats.outlines import Rle
from workflow.formats.source import Source
from workflow.formats.values import Invalid
from workflow.formats.voc.voc_objects import VocObject
from workflow.io.files import InputFile, ReadError
from workflow.io.local import LocalFileSystem
from workflow.io.threads import mapping
from workflow.kernels.boxes.instance_matching import match_instances, most_under
from workflow.kernels.masks.rle import spans_to_text
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import take_ranges
from workflow.problems import Kind, Problem

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_FOLDERS = _INSTANCE_PNGS, _CLASS_PNGS = "SegmentationObject", "SegmentationClass"
_VOID_INDEX = 255
_SIZE = struct.Struct("<cHH")  # a mark, the height and the width
_BACKGROUND = None  # among the names of a class mask's values, where VOID.name is the void's
_USUAL = {0: _BACKGROUND, _VOID_INDEX: VOID.name}

# VOC's palette deals an index's bits out to red, green and blue, from their highest bit down.
_BITS = np.arange(8)
_COLOURS = ((np.arange(256)[:, None] >> _BITS & 1) << 8 * (_BITS % 3) + 7 - _BITS // 3).sum(1)
_INDEX_OF = {colour: index for index, colour in enumerate(_COLOURS.tolist())}


class _Names(NamedTuple):
    """What a colour map calls each value of a class mask. known: the names of its classes."""

    by_index: dict[int, str | None]
    by_colour: dict[int, str | None]
    known: set[str]


def split_at_annotations(path: str) -> tuple[str, str] | None:
    """The folder that holds a file's nearest `Annotations`, and the folders between, if any."""
    folders = path.split("/")[:-1]
    for place in reversed(range(len(folders))):
        if folders[place].lower() == "annotations":
            return "/".join(folders[:place]), "/".join(folders[place + 1 :])
    return None


def masks_without_xml(like: InputFile, paths: Callable[[], Iterable[str]]) -> tuple[Problem, ...]:
    """A problem for each PNG that is among these XML files' masks, but is the mask of none.

    like: any file of their file system. paths: gives the files' anew each time.
    """

    def places(path: str) -> list[tuple[str, str]]:
        return _places_for(path[: path.rfind("/") + 1])

    def pngs_in(top: str) -> list[str]:
        with suppress(ReadError):  # A server need not list its folders.
            listing = folder.find() if (folder := like.sibling(top)).is_folder() else ()
            found = (path for path, _ in listing if path.lower().endswith(".png"))
            return [path for path in found if not is_hidden(path, f"{top}/")]
        return []

    known = {place for path in paths() for place in places(path)}
    tops = {root + kind for root, _ in known for kind in _FOLDERS}
    with mapping(is_remote=not like.is_local) as each:
        pngs = {stem_of(path): path for found in each(pngs_in, tops) for path in found}
    for path in paths() if pngs else ():
        stem = like.sibling(path).stem
        for (root, below), kind in product(places(path), _FOLDERS):
            pngs.pop(f"{root}{kind}/{below}{stem}", None)
    starts = tuple(f"{root}{kind}/{below}" for root, below in known for kind in _FOLDERS)
    left = (path for path in pngs.values() if path.startswith(starts))
    return unpaired(Kind.NO_XML_FILE, map(like.sibling, left))


def add_masks(
    document: Document, xml: Source, stem: str, size: tuple[Any, Any], objects: list[VocObject]
) -> VocObject | None:
    """Set the objects' pieces, and add an object for each mask that has none.

    size: the declared height and width, as text. Returns the void, if there is any.
    """
    beside = _Beside(document, xml, stem, size)
    png, read = beside.find(_INSTANCE_PNGS), _add_instances
    if png is None and not any(each.piece and not each.rare.get("is_box") for each in objects):
        png, read = beside.find(_CLASS_PNGS), _add_classes
    if png is None:
        return None
    document.is_fully_annotated, void = True, VocObject(VOID.name)
    try:
        void.piece = read(beside, png, objects)
    except Invalid as error:
        for each in *objects, void:
            each.rare.setdefault("invalid", f"its {png.name} {error}")
    return void if void.piece or void.rare else None


def read_piece(piece: bytes, height: int, width: int) -> Rle:
    """Read what `_as_pieces` made."""
    if (own := _SIZE.unpack_from(piece)[1:]) != (height, width):
        raise Invalid(f"its PNG is {own[0]} x {own[1]}, but its image is {height} x {width}")
    return Rle(piece[_SIZE.size :])


class _Beside:
    """Reads the files that go with an XML file, and records each one in its document."""

    def __init__(self, document: Document, xml: Source, stem: str, size: Any) -> None:
        self.document, self._xml, self._stem, self._size = document, xml.file, stem, size
        self._places = _places_for(xml.file.path[: xml.file.path.rfind("/") + 1])
        self._context = xml.context

    def find(self, folder: str) -> InputFile | None:
        folders = [f"{root}{folder}/{below}" for root, below in self._places]
        return self._first(f"{each}{self._stem}.png" for each in folders) or self._first(
            f"{each}{self._stem}.PNG" for each in folders if self._is_there(each[:-1])
        )

    def find_colour_map(self) -> InputFile | None:
        roots = [root for root, _ in self._places]
        return self._first(f"{root}labelmap.txt" for root in roots) or self._first(
            filter(self._is_there, (f"{root}labelmap.TXT" for root in roots))
        )

    def masks(self, png: InputFile, record: list[Attachment]) -> PngMasks:
        size = None
        with suppress(TypeError, ValueError, OverflowError):  # The image's own check names those.
            size = int(float(self._size[0])), int(float(self._size[1]))
        found = read_masks(self._read(png, record), size if size and min(size) > 0 else None)
        self._size = found.size
        return found

    def classes(self, file: InputFile, record: list[Attachment]) -> _Names:
        return _parsed_colour_map(file.name, self._read(file, record))

    def _read(self, file: InputFile, record: list[Attachment]) -> bytes:
        content = file.read().tobytes()
        record.append(Attachment.of(file, content))
        return content

    def _is_there(self, path: str) -> bool:
        """Asked once for all the files of one argument, since most have no masks to find."""
        known = _known_paths(id(self._context), self._context)
        if path not in known:
            file, is_there = self._xml.sibling(path), False
            with suppress(ReadError):  # A server need not show its folders.
                is_there = file.is_folder() or file.exists()
            known[path] = is_there
        return known[path]

    def _first(self, paths: Iterable[str]) -> InputFile | None:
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


@lru_cache(16)
def _known_paths(identity: int, context: Context) -> dict[str, bool]:
    """Which paths exist. identity: the context's `id`, as a later run's may equal it."""
    return {}


@lru_cache(64)
def _places_for(folder: str) -> list[tuple[str, str]]:
    """Where the folders of PNGs may be, each with the path within them. All end in slashes."""
    places = [(posixpath.dirname(posixpath.dirname(folder)), "")]
    if (place := split_at_annotations(folder)) and place[1]:
        places.append(place)
    return [(posixpath.join(root, ""), posixpath.join(below, "")) for root, below in places]


@lru_cache(4)
def _parsed_colour_map(name: str, content: bytes) -> _Names:
    classes = read_colour_map(InputFile(name, LocalFileSystem(""), name, content=content))
    listed = [_BACKGROUND if c.is_background else c.name * (not c.is_void) for c in classes]
    colours = {c.colour: n for c, n in zip(classes, listed, strict=True) if c.colour is not None}
    usual = {_COLOURS.item(index): name for index, name in _USUAL.items()}
    by_colour = usual | colours if colours else {}
    return _Names(_USUAL | dict(enumerate(listed)), by_colour, set(filter(None, listed)))


def _add_instances(beside: _Beside, png: InputFile, objects: list[VocObject]) -> bytes:
    """Returns the void's piece."""
    if len(objects) >= _VOID_INDEX:
        raise InputError(f"{png.name}: it cannot tell {len(objects)} objects apart. Remove it.")
    document = beside.document
    found = beside.masks(png, document.attachments)
    row_of = {number: row for row, number in enumerate(_as_indices(found)) if number}
    if not all(0 < number <= _VOID_INDEX for number in row_of):
        raise Invalid("has values that are not in VOC's palette, as if it was resized or lossy")
    void = [row_of.pop(_VOID_INDEX)] if _VOID_INDEX in row_of else []
    numbers = sorted(row_of)
    masks = found.masks.select(np.array([*map(row_of.get, numbers), *void], np.int64))
    boxes, names = [each.box for each in objects], [each.name for each in objects]
    match = partial(match_instances, masks.measure()[1][: len(numbers)], numbers, boxes, names)
    matches, is_sure = match()
    classes: list[str | None] = [None] * len(numbers)

    # The tools that write a colour map also write masks that have no <object>.
    colour_map = beside.find_colour_map()
    if (colour_map or not is_sure) and (class_png := beside.find(_CLASS_PNGS)):
        record: list[Attachment] = []
        with suppress(Invalid):  # It then says nothing.
            own, named, known = _read_classes(beside, class_png, colour_map, names, record)
            classes = [named[row] or None for row in most_under(masks, own.masks)][: len(numbers)]
            by_box, (matches, _) = matches, match(classes, known)
            if matches != by_box or -1 in matches:
                document.attachments += record
                record = []
        document.consulted += record

    pieces = _as_pieces(masks, found.size)
    for number, row, name, piece in zip(numbers, matches, classes, pieces, strict=False):
        if row < 0:
            objects.append(VocObject(name))
            if name is None:
                objects[row].rare["invalid"] = (
                    f"instance {number} of {png.name} lies in the box of no <object>, and no "
                    "SegmentationClass PNG with a labelmap.txt says what it is"
                )
        _set_mask(objects[row], piece)
    return pieces[-1] if void else b""


def _add_classes(beside: _Beside, png: InputFile, objects: list[VocObject]) -> bytes:
    """A class's pixels are its one object's mask, or else a crowd. Returns the void's piece."""
    names, record = [each.name for each in objects], beside.document.attachments
    found, named, _ = _read_classes(beside, png, beside.find_colour_map(), names, record)
    masks, void = found.masks, b""
    for name in dict.fromkeys(each for each in named if each is not _BACKGROUND):
        rows = np.flatnonzero([each == name for each in named])
        table = take_ranges(masks.table, masks.start[rows], masks.stop[rows])[0]
        table = table[np.lexsort((table[:, 1], table[:, 0]))] if len(rows) > 1 else table
        [piece] = _as_pieces(Spans(table, np.array([0]), np.array([len(table)])), found.size)
        if name == VOID.name:
            void = piece
        elif (count := names.count(name)) == 1:
            _set_mask(objects[names.index(name)], piece)
        else:
            objects.append(VocObject(name, piece=piece, rare={"is_crowd": count > 1}))
    return void


def _set_mask(owner: VocObject, piece: bytes) -> None:
    owner.piece = piece
    owner.rare.pop("is_box", None)


def _read_classes(
    beside: _Beside,
    png: InputFile,
    colour_map: InputFile | None,
    names: list[str | None],
    record: list[Attachment],
) -> tuple[PngMasks, list[str | None], set[str]]:
    """Returns a class PNG's masks, the name of each, and all the names that it could have.

    names: of the XML's objects. Without a colour map, they must bear out VOC's own numbering.
    """
    found = beside.masks(png, record)
    keys = _as_indices(found)
    if colour_map is None:
        table = _USUAL | {index: name for index, name in enumerate(CLASSES, 1) if name in names}
        known, remedy = set(CLASSES), "that the XML does not name, and there is no labelmap.txt"
    else:
        table, by_colour, known = beside.classes(colour_map, record)
        remedy = f"that {colour_map.name} does not list"
        if by_colour and (colours := found.colours()):
            keys, table = colours, by_colour
    if not table.keys() >= set(keys):
        raise Invalid(f"has pixels of a class {remedy}")
    return found, [table[key] for key in keys], known


def _as_indices(found: PngMasks) -> list[int]:
    """Each value's index. A colour stands for its index in VOC's palette, or else for -1."""
    return [_INDEX_OF.get(each, -1) for each in found.values] if found.is_coloured else found.values


def _as_pieces(masks: Spans, size: tuple[int, int]) -> list[bytes]:
    """Each is `_SIZE`, and then COCO's compressed counts."""
    text, offsets = spans_to_text(masks, np.full(len(masks), size[0]), np.full(len(masks), size[1]))
    head, counts = _SIZE.pack(b"R", *size), text.tobytes()
    return [head + counts[start:stop] for start, stop in pairwise(offsets.tolist())]
