"""The columnar form of a data set's annotations. Geometry stays unparsed text until a worker."""

import enum
import hashlib
from array import array
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.texts import Texts
from workflow.errors import InputError
from workflow.ids import Id
from workflow.io.files import InputFile, ReadError


class Role(enum.IntEnum):
    THING = 0
    STUFF = 1  # painted beneath things, without an instance or a RoI
    VOID = 2  # not an object: pixels to ignore
    COVER = 3  # COCO-Stuff's `other`, which lies over the things and is left out


class Category(msgspec.Struct, frozen=True):
    """id: None where the format has none. repeat: tells a file's categories of one name apart."""

    id: Id | None
    name: str
    role: Role = Role.THING
    repeat: int = 0


VOID = Category(None, "", Role.VOID)


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file with one image's masks, which is read when they are rendered.

    segments: all that a PNG should have.
    """

    file: InputFile
    sha256: str
    kind: Literal["json", "panoptic", "voc"]
    segments: "array[int] | tuple[()]" = ()

    @classmethod
    def of(cls, file: InputFile, kind: Literal["panoptic", "voc"], segments: "array[int]") -> Self:
        return cls(file, hashlib.sha256(file.read().data).hexdigest(), kind, segments)

    def read(self) -> NDArray[np.uint8]:
        """It was read before, so a failure is a ReadError, and the work so far is worth keeping."""
        try:
            content = self.file.read()
        except InputError as error:
            raise ReadError(f"{error} The same command then continues.") from None
        if hashlib.sha256(content.data).hexdigest() != self.sha256:
            raise ReadError(
                f"{self.file.name}: it has changed since the run began. Put it back, and the same "
                "command continues; or pass --overwrite to start again with it as it is now."
            )
        return content


class Origin(NamedTuple):
    """A file of annotations. is_per_image: it is one of many, each of a single image."""

    name: str
    is_per_image: bool


@dataclass(frozen=True)
class ImageTable:
    """N images. The arrays are int64 (N,).

    heights, widths: 0 until an undeclared size is found.
    file, positions: where each is listed first. folders: which of the job's holds its image.
    """

    ids: list[Id]
    file_names: list[str]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]
    file: NDArray[np.int64]
    positions: NDArray[np.int64]
    folders: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: NDArray[np.int64]) -> Self:
        listed = rows.tolist()
        return type(self)(
            [self.ids[row] for row in listed],
            [self.file_names[row] for row in listed],
            *(getattr(self, column.name)[rows] for column in fields(self)[2:]),
        )


@dataclass(frozen=True)
class Annotations:
    """A annotations, with their ids and geometry as JSON text. The arrays are (A,).

    file, positions: the index in `origins`, and in that file's list.
    image, category: rows of the table's images and categories; -1 where invalid.
    attachment, segment: where the mask is, if it is not in `segmentations`; else -1.
    areas, scores: NaN where the file has none.
    """

    origins: list[Origin]
    file: NDArray[np.int32]
    positions: NDArray[np.int32]
    image: NDArray[np.int32]
    category: NDArray[np.int32]
    attachment: NDArray[np.int32]
    segment: NDArray[np.int32]
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    areas: NDArray[np.float32]
    scores: NDArray[np.float32]
    ids: Texts
    boxes: Texts
    segmentations: Texts

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: NDArray[np.int64]) -> Self:
        """With only their own origins."""
        columns = {
            column.name: getattr(self, column.name).take(rows) for column in fields(self)[1:]
        }
        if len(self.origins) == 1:
            return replace(self, **columns)
        used, columns["file"] = np.unique(columns["file"], return_inverse=True)
        return replace(self, origins=[self.origins[file] for file in used.tolist()], **columns)


@dataclass(frozen=True)
class AnnotationTable:
    """The content of F files, in their order.

    files, digests, has_masks: (F,). A digest covers the file's attachments too.
    invalid: what is wrong with an annotation, by its row.
    """

    files: list[InputFile]
    digests: list[str]
    has_masks: list[bool]
    size: int
    images: ImageTable
    categories: list[Category]
    annotations: Annotations
    attachments: list[Attachment]
    invalid: dict[int, str]


@dataclass(frozen=True)
class Batch:
    """N images with their M annotations and no others: all that one task receives.

    object_offsets: int64 (N + 1,), each image's annotations, in file order. labels, roles: (M,).
    attachments: by the numbers in `annotations.attachment`. has_masks: of the whole job.
    proposals: if the job has any, their boxes (T, 4) and offsets by image (N + 1,).
    """

    images: ImageTable
    object_offsets: NDArray[np.int64]
    annotations: Annotations
    labels: NDArray[np.int64]
    roles: NDArray[np.int8]
    attachments: dict[int, Attachment]
    has_masks: bool
    proposals: tuple[NDArray[np.float32], NDArray[np.int64]] | None
