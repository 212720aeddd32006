"""Find the objects that several files put on one image: those repeated, and those corrected."""

import os
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import fill_in
from workflow.annotations.merging import OWN_FOLDERS
from workflow.annotations.object_pairs import Shapes, overlapping_pairs
from workflow.annotations.table import Annotations, AnnotationTable, ImageTable, Origin
from workflow.errors import InputError
from workflow.fields import as_attributes, decode_fields, merge_fields
from workflow.formats.documents import Role
from workflow.formats.texts import Texts
from workflow.schema import Level, input_columns

_ROUNDING = 0.011  # in pixels, by which two files may differ in writing one box
# The IoU from which two boxes are in one place, and the same for annotations of one id.
# In COCO, a fork and the spoon on it reach 0.94.
_SAME_PLACE, _SAME_PLACE_AND_ID = 0.95, 0.8


class Repeats:
    """Matches the annotations `among` (A,) with those that other files have on the same image.

    Two are a repeat if they have one class, box and mask, and no value in which they differ.
    One of them may lack the box or the mask. Other pairs that overlap may be in conflict.
    """

    def __init__(
        self,
        table: AnnotationTable,
        among: NDArray[np.bool_],
        origins: list[Origin],
        images: ImageTable,
    ) -> None:
        self._annotations = annotations = table.annotations
        self._origins, self._images = origins, images
        self._shapes = shapes = Shapes(table, origins, images)
        self._stays: dict[int, int] = {}  # for each repeat, the row that stays
        self._files: dict[int, set[int]] = {}  # for a row that stays, all the files that have it
        rows = np.flatnonzero(among)
        rows = rows[_in_several_files(annotations.image[rows], annotations.file[rows])]
        shapes.read(rows[np.isnan(shapes.boxes[rows, 0])])
        rows = rows[~np.isnan(shapes.boxes[rows, 0])]
        found = overlapping_pairs(
            shapes.boxes[rows], annotations.image[rows], annotations.file[rows]
        )
        self._pairs = sorted(
            (min(a, b), max(a, b), iou)
            for one, other, ious in found
            for a, b, iou in zip(
                rows[one].tolist(), rows[other].tolist(), ious.tolist(), strict=True
            )
        )
        # Most repeats have the same text, and then no outline needs reading.
        self._match([(a, b) for a, b, _ in self._pairs if self._have_one_piece(a, b)])
        shapes.read(np.array([pair[:2] for pair in self._open_pairs()], np.int64).ravel())
        alike = [(a, b) for a, b, _ in self._open_pairs() if self._have_one_mask(a, b)]
        # The one that stays is the first with a mask.
        ordered = [(b, a) if shapes.has_mask(b) > shapes.has_mask(a) else (a, b) for a, b in alike]
        self._match(sorted(ordered, key=lambda pair: sum(map(shapes.has_mask, pair)), reverse=True))

    @property
    def is_repeat(self) -> NDArray[np.bool_]:
        """(A,), all but one of each object's annotations."""
        return np.isin(np.arange(len(self._annotations)), list(self._stays))

    def merged(self) -> Annotations:
        """The annotations, in which each that stays has the values that only its repeats had."""
        annotations = self._annotations
        if not self._stays:
            return annotations
        pairs = [(self._staying(row), row) for row in sorted(self._stays)]
        boxes, columns = annotations.boxes.copy(), dict(annotations.columns)
        stays, repeats = np.array(pairs).T
        fill_in(boxes, np.isnan(boxes[:, 0]), stays, repeats)
        for name, column in input_columns(Level.OBJECT).items():
            if name != "areas":  # A repeat's may be that of its box.
                values = columns[name] = columns[name].copy()
                fill_in(values, column.is_missing(values), stays, repeats)
        keypoints: dict[int, bytes] = {}
        attributes: dict[int, bytes] = {}
        for row, repeat in pairs:
            own = keypoints.get(row, annotations.keypoints.text(row))
            keypoints[row] = own if any(own) else annotations.keypoints.text(repeat) or own
            own = attributes.get(row, annotations.attributes.text(row))
            attributes[row] = merge_fields([own, annotations.attributes.text(repeat)])
        return replace(
            annotations, boxes=boxes, columns=columns,
            keypoints=annotations.keypoints.replaced(keypoints),
            attributes=annotations.attributes.replaced(attributes),
        )  # fmt: skip

    def refuse_conflicts(self, roles: NDArray[np.int8]) -> None:
        """Raise if two files have what seems one object, but differently. roles: (A,)."""
        annotations, shapes = self._annotations, self._shapes
        for a, b, iou in self._open_pairs():
            if not any(self._origins[annotations.file[row]].format.lists_images for row in (a, b)):
                continue  # A model's results overlap by nature.
            has_one_id = annotations.ids.text(a) == annotations.ids.text(b) != b"null"
            is_one = iou >= (_SAME_PLACE_AND_ID if has_one_id else _SAME_PLACE)
            own, other, shared = 0, 0, 0
            if shapes.has_mask(a) and shapes.has_mask(b):
                own, other, shared = shapes.pixels(a, b)
            if annotations.category[a] == annotations.category[b]:
                how = "a different outline, box or value"
                is_one |= 2 * shared >= min(own, other)
            else:
                how = "a different class"
                is_one &= 4 * shared >= own + other and roles[a] == roles[b] == Role.THING
            if is_one:
                first, second = (self._origins[annotations.file[row]].file.name for row in (a, b))
                raise InputError(
                    f"{first} and {second} disagree about an object on "
                    f"{self._images.file_names[annotations.image[a]]!r}: annotations"
                    f"[{annotations.positions[a]}] of one and annotations"
                    f"[{annotations.positions[b]}] of the other are in one place, with {how}. "
                    'Set objects.conflict = "last" for the later file\'s objects to replace the '
                    'earlier one\'s on the images that they share, or "both" to keep them all.'
                )

    def _staying(self, row: int) -> int:
        while row in self._stays:
            row = self._stays[row]
        return row

    def _files_with(self, row: int) -> set[int]:
        return self._files.get(self._staying(row)) or {self._annotations.file.item(row)}

    def _open_pairs(self) -> list[tuple[int, int, float]]:
        """Those whose objects no one file has both of."""
        self._pairs = [
            (a, b, iou)
            for a, b, iou in self._pairs
            if self._files_with(a).isdisjoint(self._files_with(b))
        ]
        return self._pairs

    def _match(self, pairs: list[tuple[int, int]]) -> None:
        """pairs: with one mask, each the row that is to stay and its possible repeat."""
        for a, b in pairs:
            files, others = self._files_with(a), self._files_with(b)
            if files.isdisjoint(others) and self._agree(a, b):
                self._stays[self._staying(b)] = row = self._staying(a)
                self._files[row] = files | others

    def _have_one_piece(self, a: int, b: int) -> bool:
        annotations = self._annotations
        return (
            annotations.attachment[a] == annotations.attachment[b] == -1
            and annotations.is_box[a] == annotations.is_box[b]
            and annotations.pieces.text(a) == annotations.pieces.text(b)
        )

    def _have_one_mask(self, a: int, b: int) -> bool:
        """Also if only one has a mask, or neither, and their boxes are the same."""
        shapes, is_box = self._shapes, self._annotations.is_box
        if shapes.has_mask(a) and shapes.has_mask(b):
            return len(set(shapes.pixels(a, b))) == 1
        are_alike = abs(shapes.boxes[a] - shapes.boxes[b]).max() <= _ROUNDING
        return are_alike and not (is_box[a] or is_box[b])

    def _agree(self, a: int, b: int) -> bool:
        """Whether they have one class, and differ in no value that both have."""
        annotations = self._annotations
        if annotations.category[a] != annotations.category[b]:
            return False
        formats = [type(self._origins[annotations.file[row]].format) for row in (a, b)]
        is_crowd, scores = annotations.columns["is_crowd"], annotations.columns["scores"]
        keypoints = [text for row in (a, b) if any(text := annotations.keypoints.text(row))]
        return not (
            abs(annotations.boxes[a] - annotations.boxes[b]).max() > _ROUNDING
            or abs(scores[a] - scores[b]) > 0
            or (is_crowd[a] != is_crowd[b] and formats[0] is formats[1])
            or len(set(keypoints)) > 1
            or _differ(annotations.attributes, a, b)
        )


def _differ(attributes: Texts, a: int, b: int) -> bool:
    texts = attributes.text(a), attributes.text(b)
    if not all(texts) or texts[0] == texts[1]:
        return False
    one, other = (as_attributes(decode_fields(text)) for text in texts)
    return any(one[name] != other[name] for name in one.keys() & other)


def find_overruled(
    annotations: Annotations, among: NDArray[np.bool_], roles: NDArray[np.int8]
) -> NDArray[np.bool_]:
    """Which annotations `among` (A,) are on an image where a later file has one of their role."""
    keys = (annotations.image + 1) * len(Role) + roles
    latest = np.zeros(keys.max(initial=0) + 1, np.int32)
    np.maximum.at(latest, keys[among], annotations.file[among])
    return among & (annotations.file < latest[keys])


def refuse_ambiguous_images(
    annotations: Annotations, things: NDArray[np.bool_], origins: list[Origin], images: ImageTable
) -> None:
    """Raise if files from different folders put `things` (A,) on what seems one image.

    Tools number and name the frames of unrelated exports alike. Stuff is meant to be joined.
    """
    rows = np.flatnonzero(things)
    places = np.unique([os.path.dirname(o.file.name) for o in origins], return_inverse=True)[1]
    rows = rows[_in_several_files(annotations.image[rows], places[annotations.file[rows]])]
    if len(rows):
        image = annotations.image[rows[0]]
        files = np.unique(annotations.file[rows[annotations.image[rows] == image]]).tolist()
        raise InputError(
            f"{origins[files[0]].file.name} and {origins[files[-1]].file.name} both have objects "
            f"on {images.file_names[image]!r}. {OWN_FOLDERS}; if they are the same, give "
            "--images once, or set objects.conflict."
        )


def _in_several_files(keys: NDArray, files: NDArray) -> NDArray[np.bool_]:
    """For each of K annotations, whether another file has its key. keys: from 0."""
    some_file = np.zeros(keys.max(initial=0) + 1, np.int32)
    some_file[keys] = files
    is_shared = np.zeros(len(some_file), np.bool_)
    is_shared[keys[some_file[keys] != files]] = True
    return is_shared[keys]
