"""The formats of semantic and of instance masks. They look alike, so neither is ever guessed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.formats.documents import VOID, Category, Document
from workflow.formats.listings import is_hidden, stem_of
from workflow.formats.mask_folders.classes import BACKGROUND, MaskClasses
from workflow.formats.mask_folders.image_pairs import Pairing, pair_masks
from workflow.formats.mask_folders.value_runs import Regions
from workflow.formats.outlines import Rle
from workflow.formats.protocol import FolderFormat, Pairs
from workflow.formats.source import Source
from workflow.io.files import InputFile

_MASKS = (".png", ".tif", ".tiff")
_SAMPLED = 32  # masks that are not blank
_MARK = b"0"  # A piece must have a digit to count as an outline.
_PALETTE_VOID = 255
_OBJECT, _VOID_ID = [Category(1, "object"), VOID], 2**63 - 1


@dataclass(frozen=True)
class _Shared:
    """allows_strays: `objects.unusual`. classes: of semantic masks."""

    allows_strays: bool
    classes: Any


class _Masks(FolderFormat):
    """A piece is _MARK and then an RLE's run lengths, as int32.

    other_kind: finds the names of the folders that hold the other kind of mask.
    """

    other_kind: re.Pattern[str]

    def list_pairs(self, given: InputFile, choices: Choices) -> Pairs | None:
        if choices.format != self.name:
            listing = given.find() if given.is_folder() else ()
            paths = (path for path, _ in listing if not is_hidden(path, f"{given.path}/"))
            if any(path.lower().endswith(_MASKS) for path in paths):
                raise InputError(
                    f"{given.name}: there is no annotation file there, but there are PNGs or "
                    "TIFFs. If those are masks, give --format semantic-masks where a value is a "
                    "class, or --format instance-masks where it is an object."
                )
            return None
        if (pairing := pair_masks(given, choices, self.other_kind)) is None:
            return None
        classes = self._classes(given, pairing, choices)
        shared = _Shared(choices.config.objects.unusual == "allow", classes)
        return Pairs(pairing.pairs(), pairing.image_folder, shared, pairing.problems)

    def cut(self, source: Source) -> Document:
        regions = _regions(source.name, source.content(), source.shared.allows_strays)
        size, header = (regions.height, regions.width), source.header
        if header and size not in (header[:2], header.shown_size):
            raise InputError(
                f"{source.name}: it is {size[0]} x {size[1]}, but its image {source.image_name!r} "
                f"is {header.height} x {header.width}. Use masks and images that belong together."
            )
        document = Document(is_fully_annotated=True)
        document.add_image(image := stem_of(source.image_name), source.image_name, *size)
        keys, boxes, rles = regions.split(self._keys(source, regions))
        rows = document.annotations
        rows.count = len(keys)
        rows.update(image_id=[image] * len(keys), piece=[_MARK + each for each in rles])
        document.boxes.frombytes(boxes.astype(np.float64).tobytes())
        self._classify(source, document, keys)
        return document

    def read(self, piece: bytes, height: int, width: int) -> Rle:
        return Rle(np.frombuffer(piece, np.int32, offset=len(_MARK)).astype(np.int64))

    def _classes(self, given: InputFile, pairing: Pairing, choices: Choices) -> Any:
        return None

    def _keys(self, source: Source, regions: Regions) -> NDArray[np.int64]:
        """For each run (R,), the annotation that it belongs to; or BACKGROUND."""
        raise NotImplementedError

    def _classify(self, source: Source, document: Document, keys: list[int]) -> None:
        """Add the categories, and give the annotation of each key its own."""
        raise NotImplementedError


class SemanticMasks(_Masks):
    """Each class in a mask is one annotation, of stuff."""

    name = "semantic-masks"
    title = "class masks, with --format semantic-masks"
    other_kind = re.compile("instance|object", re.I)

    def _classes(self, given: InputFile, pairing: Pairing, choices: Choices) -> MaskClasses:
        sample = list(filter(None, islice(_unblank(given, pairing, choices), _SAMPLED)))
        return MaskClasses.of(
            pairing.class_list(), sample, choices.config.masks.unlabelled == "background"
        )

    def _keys(self, source: Source, regions: Regions) -> NDArray[np.int64]:
        return source.shared.classes.keys(source.name, regions)

    def _classify(self, source: Source, document: Document, keys: list[int]) -> None:
        document.categories, document.annotations["category_id"] = source.shared.classes.categories(
            keys
        )


class InstanceMasks(_Masks):
    """Each value or colour but 0 is an object of the one class, and is its annotation's id."""

    name = "instance-masks"
    title = "instance masks, with --format instance-masks"
    other_kind = re.compile("semantic|class", re.I)

    def _keys(self, source: Source, regions: Regions) -> NDArray[np.int64]:
        if not source.shared.allows_strays and (pieces := regions.merged_objects()):
            raise InputError(
                f"{source.name}: its {pieces:,} separate regions have one value, so they would be "
                "one object. Give each its own, as scipy.ndimage.label does, or use --format "
                'semantic-masks. If they are one object, set objects.unusual = "allow".'
            )
        values = regions.values
        is_void = values < 0
        if regions.palette and not (values == _PALETTE_VOID - 1).any():  # as in VOC
            is_void |= values == _PALETTE_VOID
        return np.where(is_void, _VOID_ID, np.where(values == 0, BACKGROUND, values))

    def _classify(self, source: Source, document: Document, keys: list[int]) -> None:
        document.categories = _OBJECT
        document.annotations["id"] = keys
        document.annotations["category_id"] = [VOID.name if k == _VOID_ID else 1 for k in keys]


def _regions(name: str, content: bytes, allows_strays: bool) -> Regions:
    regions = Regions.read(name, content)
    if not allows_strays and regions.looks_like_an_image():
        raise InputError(
            f"{name}: this looks like an image, and not a mask. Give the masks' folder, and the "
            "images' as --images; or, in one folder, end the masks' names with _mask. If it is a "
            'mask, set objects.unusual = "allow".'
        )
    if not allows_strays and (cause := regions.damage()):
        raise InputError(
            f"{name}: it has {len(np.unique(regions.values)):,} values, with strays along its "
            f"edges, {cause}. Export the masks again as PNG, and resize them only by the nearest "
            'neighbour; or set objects.unusual = "allow" to accept them as they are.'
        )
    return regions


def _unblank(given: InputFile, pairing: Pairing, choices: Choices) -> Iterator[Regions | None]:
    """The masks with more than zeros, as if in random order, with only their distinct values.

    A bad one is None here, and is reported when it is indexed.
    """
    allows_strays = choices.config.objects.unusual == "allow"
    for path in pairing.scrambled():
        try:
            regions = _regions(path, given.sibling(path).read().tobytes(), allows_strays)
        except InputError:
            yield None
            continue
        if regions.values.any():
            yield replace(
                regions, starts=regions.starts[:0].copy(), values=np.unique(regions.values)
            )
