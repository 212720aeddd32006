"""A data set's annotations as columns. Outlines stay in their format's pieces until a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import Columns, take
from workflow.formats.documents import Attachment
from workflow.formats.protocol import Format
from workflow.formats.texts import JsonValues, Texts
from workflow.ids import Id
from workflow.io.files import InputFile
from workflow.problems import Kind, Problem


class Origin(NamedTuple):
    """A file of annotations. is_per_image: it is one of many, each of a single image.

    is_replaced: a results file's annotations take the place of its own.
    """

    file: InputFile
    is_per_image: bool
    format: Format
    has_masks: bool
    is_replaced: bool


@dataclass(frozen=True)
class ImageTable:
    """N images. The arrays are (N,).

    heights, widths: 0 until an undeclared size is found.
    file, positions: where each is listed first. folders: which of the job's holds its file.
    columns: the schema's input columns, by name.
    """

    ids: Sequence[Id]
    file_names: Sequence[str]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]
    file: NDArray[np.int32]
    positions: NDArray[np.int32]
    folders: NDArray[np.int64]
    columns: dict[str, NDArray]

    @classmethod
    def from_arrays(cls, arrays: Columns) -> Self:
        """The inverse of `arrays`."""
        rest = dict(arrays)
        ids, names = (JsonValues(rest.pop(name)) for name in ("ids", "file_names"))
        heights, widths, file, positions = (rest.pop(each.name) for each in fields(cls)[2:6])
        folders = np.zeros(len(ids), np.int64)
        return cls(ids, names, heights, widths, file, positions, folders, rest)

    def __len__(self) -> int:
        return len(self.ids)

    def arrays(self) -> Columns:
        """All but `folders`, by name."""
        texts = {name: JsonValues.of(getattr(self, name)).texts for name in ("ids", "file_names")}
        return texts | {f.name: getattr(self, f.name) for f in fields(self)[2:6]} | self.columns

    def take(self, rows: NDArray[np.int64]) -> Self:
        return replace(self.from_arrays(take(self.arrays(), rows)), folders=self.folders[rows])


@dataclass(frozen=True)
class Annotations:
    """A annotations. Each array has a row for each.

    file, positions: the row of its file, and its index in that file's list.
    image, category: rows of the images and of the categories; -1 where invalid.
    attachment, segment: where the mask is, if it is not in `pieces`. Else the attachment is -1.
    boxes: x, y, width, height; NaN where the file has none. z_order, is_box: as in `Document`.
    ids: as JSON. keypoints: from `read_keypoints`. attributes: from `encode_fields`.
    columns: the schema's input columns, by name.
    """

    file: NDArray[np.int32]
    positions: NDArray[np.int32]
    image: NDArray[np.int32]
    category: NDArray[np.int32]
    attachment: NDArray[np.int32]
    segment: NDArray[np.int32]
    z_order: NDArray[np.float32]
    is_box: NDArray[np.bool_]
    boxes: NDArray[np.float64]
    ids: Texts
    pieces: Texts
    keypoints: Texts
    attributes: Texts
    columns: dict[str, NDArray]

    @classmethod
    def from_arrays(cls, arrays: Columns) -> Self:
        """The inverse of `arrays`."""
        own = {each.name: arrays[each.name] for each in fields(cls)[:-1]}
        return cls(**own, columns={name: arrays[name] for name in arrays if name not in own})

    def __len__(self) -> int:
        return len(self.positions)

    def arrays(self) -> Columns:
        return {each.name: getattr(self, each.name) for each in fields(self)[:-1]} | self.columns


class ImageFields(NamedTuple):
    """What K entries of files say of their images. images, files: (K,), rows; an image may recur.

    texts: from `encode_fields`. They travel with the annotations, so the driver never has them.
    """

    images: NDArray[np.int32]
    files: NDArray[np.int32]
    texts: Texts


@dataclass(frozen=True)
class AnnotationTable:
    """Annotations, with what only a few of them have.

    attachments: by the numbers in `annotations.attachment`.
    invalid: what is wrong with an annotation, by its row. invalid_boxes: the same for its box,
        which matters only if no setting leaves it out.
    left_out, noted: what the format says of an annotation, by its row.
    """

    annotations: Annotations
    attachments: list[Attachment]
    invalid: dict[int, str]
    invalid_boxes: dict[int, str]
    left_out: dict[int, Kind]
    noted: dict[int, Kind]
    metadata: ImageFields


@dataclass(frozen=True)
class Batch:
    """N images with their M annotations and no others: all that one task works on.

    object_offsets: int64 (N + 1,), each image's annotations, in file order. labels, roles: (M,).
    origins, attachments: by the numbers in `annotations.file` and `annotations.attachment`.
    metadata: each image's, from `encode_fields`. has_masks: of the whole job.
    proposals: if the job has any, their boxes (T, 4) and offsets by image (N + 1,).
    problems: of the annotations that were left out. problem_images: each one's image, or -1.
    tally: of those problems, from `Findings.tally`.
    """

    images: ImageTable
    object_offsets: NDArray[np.int64]
    annotations: Annotations
    labels: NDArray[np.int64]
    roles: NDArray[np.int8]
    origins: list[Origin]
    attachments: list[Attachment]
    has_masks: bool
    metadata: Sequence[bytes] = ()
    proposals: tuple[NDArray[np.float32], NDArray[np.int64]] | None = None
    problems: list[Problem] = field(default_factory=list)
    problem_images: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    tally: dict[str, dict[str, int]] = field(default_factory=dict)
