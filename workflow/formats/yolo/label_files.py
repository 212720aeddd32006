"""YOLO's format: a text file for each image, with a line for each object."""

import heapq
import itertools
from array import array
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from workflow import limits
from workflow.errors import InputError
from workflow.fields import encode_fields
from workflow.formats.contexts import Choices
from workflow.formats.documents import Category, Document, Rows, number_repeats
from workflow.formats.listings import rank_of, stem_of, unpaired
from workflow.formats.protocol import MISSING, FolderFormat, Pairs
from workflow.formats.source import Source
from workflow.formats.texts import Texts
from workflow.formats.values import NO_BOX, Invalid
from workflow.formats.yolo.layouts import YAML, Layout, Unpaired, find_layout
from workflow.formats.yolo.lines import BOX, LineForm, read_rows
from workflow.io.files import InputFile
from workflow.io.image_folder import read_header
from workflow.io.threads import mapping
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.ragged import offsets_of, take_ranges
from workflow.problems import Kind
from workflow.wording import counted

_SAMPLED = 64  # label files
_LEAST, _MOST = -0.01, 1.01  # as Ultralytics allows
_MARK = b"0"  # A piece must have a digit to count as an outline.


@dataclass(frozen=True)
class _Shared:
    """classes: None if nothing names them."""

    classes: tuple[Category, ...] | None
    form: LineForm

    @cached_property
    def numbers(self) -> frozenset[Any] | range:
        listed = self.classes
        return frozenset(each.id for each in listed) if listed else range(limits.MAX_CLASSES)

    @cached_property
    def categories(self) -> list[Category]:
        return list(self.classes or ())


class Yolo(FolderFormat):
    """A piece is _MARK and then float64s: the image's width and height, and points in fractions."""

    name = "yolo"
    title = "a YOLO data set's YAML or folder"
    descriptions = (*YAML, ".data")
    extras = ("notes.json",)
    applies_exif = True

    def list_pairs(self, given: InputFile, choices: Choices) -> Pairs | None:
        if (layout := find_layout(given, choices)) is None:
            return None
        description, left, counter = layout.description, Unpaired(), itertools.count()
        labelled = (pair for pair in layout.pairs(left) if pair[1] != MISSING)
        ranked = ((not p[1], rank_of(p[2]), p, next(counter)) for p in labelled)
        sample = _read_sample(layout, [each[2] for each in heapq.nsmallest(_SAMPLED, ranked)])
        count, strays = next(counter), left.labels
        is_sure = description.names is not None or choices.format == self.name
        if not is_sure and not any(_has_objects(text) for text, _, _ in sample):
            return None
        if not count or len(strays) > count or (strays and left.folders):
            raise _mismatch(given, layout, count, left)
        classes = None
        if names := description.names:
            fields = description.fields
            listed = [Category(k, names[k], fields=encode_fields(fields.get(k))) for k in names]
            classes = tuple(number_repeats(listed, range(len(listed))))
        shared = _Shared(classes, LineForm.of(description, sample))
        problems = unpaired(Kind.NO_IMAGE, map(layout.tree.file, strays))
        return Pairs(layout.pairs(), layout.image_folder, shared, problems)

    def cut(self, source: Source) -> Document:
        shared: _Shared = source.shared
        assert source.header is not None
        height, width = source.header.shown_size
        document = Document(is_fully_annotated=shared.form.has_polygons)
        document.add_image(image := stem_of(source.image_name), source.image_name, height, width)
        rows, seen = document.annotations, set()
        classes: list[int | None] = []
        pieces, positions, others = [], [], {}
        for position, row in enumerate(read_rows(source.content())):
            if not row:
                continue
            try:
                number, box, piece, more = _read_line(row, shared, height, width)
                if (key := (number, box, piece, repr(more) if more else "")) in seen:
                    more["left_out"] = Kind.REPEATED_LINE
                seen.add(key)
            except Invalid as error:
                number, box, piece, more = None, NO_BOX, b"", {"invalid": str(error)}
            if more:
                others[len(classes)] = more
            document.boxes.extend(box)
            classes.append(number)
            pieces.append(piece)
            positions.append(position)
        rows.count = len(classes)
        rows.update(image_id=[image] * rows.count, category_id=classes, piece=pieces)
        rows["position"] = positions
        _add_sparse(rows, others)
        document.categories = shared.categories or _numbered(max(filter(None, classes), default=0))
        return document

    def read_polygons(self, pieces: Texts) -> Polygons:
        starts, stops = pieces.places.T
        is_own = stops > starts
        starts, stops = starts[is_own] + len(_MARK), stops[is_own]
        sizes = take_ranges(pieces.content, starts, starts + 16)[0].view(np.float64)
        content, offsets = take_ranges(pieces.content, starts + 16, stops)
        vertices, offsets = content.view(np.float64).reshape(-1, 2), offsets // 16
        vertices *= np.repeat(sizes.reshape(-1, 2), np.diff(offsets), axis=0)
        return Polygons(vertices, offsets, offsets_of(is_own))


def _mismatch(given: InputFile, layout: Layout, count: int, left: Unpaired) -> InputError:
    """count: of the images with a label file."""
    label, _, image = min(layout.pairs(), key=lambda pair: pair[1] != MISSING)
    example = f", such as {layout.tree.file(min(left.labels)).name}" if left.labels else ""
    remedy = ""
    if count and left.folders:
        folder = layout.image_tree.file(left.folders[0]).name
        remedy = f" No image in {folder} has one; if they have no objects, give them empty files."
    return InputError(
        f"{given.name}: {counted(count, 'image')} with a label file, and "
        f"{counted(len(left.labels), 'label file')} without an image{example}. The labels of "
        f"{image!r} belong in {layout.tree.file(label).name}. Check the folders and the names."
        f"{remedy}"
    )


def _read_sample(layout: Layout, pairs: list[tuple[str, int, str]]) -> list[tuple[bytes, int, int]]:
    """The text of these label files, each with its image's height and width."""

    def read(pair: tuple[Any, ...]) -> tuple[bytes, int, int]:
        try:
            header = read_header(layout.image_folder.beside(pair[2], up=0))
            return Source(layout.tree.file(*pair[:2])).content(), *header.shown_size
        except InputError:  # It is reported when the file is indexed.
            return b"", 0, 0

    with mapping(is_remote=not layout.image_folder.is_local) as each:
        return list(each(read, pairs))


def _has_objects(text: bytes) -> bool:
    return any(isinstance(row, list) and len(row) > BOX for row in read_rows(text))


@lru_cache(16)
def _numbered(highest: int) -> list[Category]:
    return [Category(number, str(number)) for number in range(highest + 1)]


def _add_sparse(rows: Rows, others: dict[int, dict[str, Any]]) -> None:
    for row, fields in others.items():
        for name, value in fields.items():
            if name not in rows:
                rows[name] = [None] * rows.count
            rows[name][row] = value


def _read_line(
    row: list[float] | str, shared: _Shared, height: int, width: int
) -> tuple[int, tuple[float, ...], bytes, dict[str, Any]]:
    """Returns its class, its box in pixels, its piece, and its other fields."""
    if isinstance(row, str):
        raise Invalid(f"it has {row!r} where a finite number belongs")
    form, more = shared.form, dict[str, Any]()
    number, numbers = int(row[0]), row[1:]
    if number != row[0] or number not in shared.numbers:
        known = f"one of the {len(shared.numbers):,} classes, which count from 0"
        raise Invalid(f"its class {row[0]:g} is not {known}")
    if (form.has_scores or form.has_tracks) and (extras := form.extras_of(numbers)):
        if extras == 2 or not form.has_scores:
            more["attributes"] = {"track_id": int(numbers.pop())}
        if form.has_scores:
            more["scores"] = numbers.pop()
    count, values = form.keypoints
    if count and len(numbers) != BOX:
        if len(numbers) != BOX + count * values:
            raise Invalid(f"it has {len(numbers)} numbers, not a box and {count} keypoints")
        more["keypoints"] = _keypoints(numbers[BOX:], values, height, width)
        del numbers[BOX:]
    if len(numbers) < BOX or len(numbers) % 2:
        raise Invalid(
            f"it has {counted(len(numbers), 'number')} after its class, which is neither a box nor "
            "a polygon (keypoints need kpt_shape in the YAML, and a score must be on every line)"
        )
    xs, ys = numbers[::2], numbers[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if left < _LEAST or top < _LEAST or right > _MOST or bottom > _MOST:
        odd = next(each for each in numbers if not _LEAST <= each <= _MOST)
        raise Invalid(
            f"its {odd:g} is not a fraction of the image, from 0 to 1 (pixels must be divided by "
            "the width and the height, and keypoints need kpt_shape in the YAML)"
        )
    if len(numbers) == BOX:
        x, y, across, down = numbers
        box = (x - across / 2) * width, (y - down / 2) * height, across * width, down * height
        return number, box, b"", more
    if form.are_rotated:
        if len(numbers) != 8:
            raise Invalid("it is a polygon among rotated boxes (if all are, write `task: segment`)")
        more["is_box"] = True
    box = left * width, top * height, (right - left) * width, (bottom - top) * height
    return number, box, _MARK + array("d", [width, height, *numbers]).tobytes(), more


def _keypoints(numbers: list[float], values: int, height: int, width: int) -> list[float]:
    """Convert to x, y and visibility in pixels. With two values each, a negative one is absent."""
    found: list[float] = []
    for at in range(0, len(numbers), values):
        x, y = numbers[at], numbers[at + 1]
        visibility = numbers[at + 2] if values == 3 else 2 * (x >= 0 and y >= 0)
        if visibility and max(x, y) > _MOST:
            raise Invalid(f"its keypoint {x:g}, {y:g} is not in fractions of the image")
        found += (x * width, y * height, visibility) if visibility or values == 3 else (0, 0, 0)
    return found
