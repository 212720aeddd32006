"""What a format finds in one file: images, categories and annotations."""

import enum
import hashlib
from array import array
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.formats.values import NO_BOX, Invalid, read_box
from workflow.ids import Id
from workflow.io.files import InputFile, ReadError, has_changed


class Role(enum.IntEnum):
    THING = 0
    STUFF = 1  # painted beneath things, without an instance or a RoI
    VOID = 2  # not an object: pixels to ignore
    COVER = 3  # COCO-Stuff's `other`, which lies over the things and is left out


class Category(msgspec.Struct, frozen=True):
    """id: None where the format has none. repeat: tells a file's categories of one name apart.

    standard: the format's own list of classes. If most names are in it, it gives their order.
    fields: its other fields, such as `supercategory`, from `encode_fields`. `keypoints` lists its
        keypoints' names, and `flip_idx` the keypoint that each becomes in a mirror.
    """

    id: Id | None
    name: str
    role: Role = Role.THING
    repeat: int = 0
    standard: tuple[str, ...] = ()
    fields: bytes = b""

    @property
    def key(self) -> Id:
        """What its file's annotations call it."""
        return self.name if self.id is None else self.id


VOID = Category(None, "", Role.VOID)


def number_repeats(categories: list[Category], used: Container[int]) -> list[Category]:
    """Set `repeat` for one file's categories. Those whose rows are `used` go first."""
    seen: Counter[str] = Counter()
    numbered = list(categories)
    for row in sorted(range(len(categories)), key=lambda row: row not in used):
        if (category := categories[row]).id is not None:
            numbered[row] = msgspec.structs.replace(category, repeat=seen[category.name])
            seen[category.name] += 1
    return numbered


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file with one image's masks. It is hashed now, and read when they are rendered.

    segments: the pixel values that a PNG may have.
    """

    file: InputFile
    sha256: str
    segments: Sequence[int]

    @classmethod
    def of(cls, file: InputFile, content: bytes | memoryview, segments: Sequence[int] = ()) -> Self:
        return cls(file, hashlib.sha256(content).hexdigest(), segments)

    def read(self) -> NDArray[np.uint8]:
        """It was read before, so a failure is a ReadError, and the work so far is worth keeping."""
        try:
            content = self.file.read()
        except InputError as error:
            raise ReadError(f"{error} The same command then continues.") from None
        if hashlib.sha256(content.data).hexdigest() != self.sha256:
            raise has_changed(self.file.name)
        return content


class Rows(dict[str, Any]):
    """A table as a list or an array of values for each field. One that a row lacks is None."""

    count = 0

    def append(self, row: dict[str, Any]) -> None:
        for name in row.keys() - self.keys():
            self[name] = [None] * self.count
        for name, values in self.items():
            values.append(row.get(name))
        self.count += 1


@dataclass
class Document:
    """Build one with the `add_` methods, or a column at a time.

    images, annotations: their fields are the arguments of `add_image` and `add_annotation`.
    boxes: four numbers for each annotation. invalid_boxes: what is wrong with one, by row.
    missing: files that would have been attached, had they been there.
    consulted: files that were read, but that changed nothing, and so are not in the digest.
    is_fully_annotated: an image without annotations is all background, and not unlabelled.
    image_folder: where the file names lead from if `--images` is not given, which
        `source.context.images` tells. Files should share one where they can: `source.top`.
    split: the one that was read, if the file names any.
    """

    images: Rows = field(default_factory=Rows)
    categories: list[Category] = field(default_factory=list)
    annotations: Rows = field(default_factory=Rows)
    boxes: "array[float]" = field(default_factory=lambda: array("d"))
    invalid_boxes: dict[int, str] = field(default_factory=dict)
    attachments: list[Attachment] = field(default_factory=list)
    missing: list[InputFile] = field(default_factory=list)
    consulted: list[Attachment] = field(default_factory=list)
    is_fully_annotated: bool = False
    image_folder: InputFile | None = None
    split: str | None = None

    def add_image(
        self, id: Id, file_name: str, height: Any = None, width: Any = None, **columns: Any
    ) -> None:
        """Without a size, the image's file gives it.

        columns: the schema's, by name. `metadata` is a dict of the fields that have no column.
        """
        row = {"id": id, "file_name": file_name, "height": height, "width": width}
        self.images.append(row | columns)

    def add_annotation(
        self,
        image_id: Id | None,
        category_id: Id | None,
        box: Any = None,
        piece: bytes = b"",
        score: Any = None,
        **columns: Any,
    ) -> None:
        """category_id: a category's id or, if it has none, its name.

        box: x, y, width and height in pixels; without one, the outline gives it.
        columns: the schema's, by name, and any of these.
            id: its own. position: its place in the file, if that is not its place here.
            attachment, segment: for a mask in a PNG, that file's index and the pixel value.
            keypoints: x, y and visibility for each, in pixels.
            attributes: a dict of the fields that have no column.
            z_order: a number. Higher is on top, and the default is 0.
            is_box: the piece's polygon is a rotated box's corners, and not a mask.
            left_out, noted: the `Kind` under which to count it.
            invalid: what is wrong with it, as a clause.
        """
        try:
            self.boxes.extend(read_box(box))
        except Invalid as error:
            self.boxes.extend(NO_BOX)
            self.invalid_boxes[self.annotations.count] = str(error)
        row = {"image_id": image_id, "category_id": category_id, "piece": piece}
        if score is not None:
            row["scores"] = score
        self.annotations.append(row | columns)

    def name_categories(self, standard: tuple[str, ...] = ()) -> None:
        """List a category for each name that the annotations give, where the format has no ids."""
        names = dict.fromkeys(filter(None, self.annotations.get("category_id", ())))
        self.categories = [Category(None, name, standard=standard) for name in names]
