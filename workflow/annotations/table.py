"""A data set's annotations as columns. Outlines stay in their format's pieces until a worker."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workflow.formats.documents import Attachment, Category
from workflow.formats.protocol import Format
from workflow.formats.texts import Texts
from workflow.ids import Id
from workflow.io.files import InputFile


class Origin(NamedTuple):
    """A file of annotations. is_per_image: it is one of many, each of a single image."""

    name: str
    format: Format
    is_per_image: bool


@dataclass(frozen=True)
class ImageTable:
    """N images. The arrays are int64 (N,).

    heights, widths: 0 until an undeclared size is found.
    file, positions: where each is listed first. folders: which of the job's holds its file.
    columns: the schema's input columns, by name.
    """

    ids: list[Id]
    file_names: list[str]
    heights: NDArray[np.int64]
    widths: NDArray[np.int64]
    file: NDArray[np.int64]
    positions: NDArray[np.int64]
    folders: NDArray[np.int64]
    columns: dict[str, NDArray]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: NDArray[np.int64]) -> Self:
        listed = rows.tolist()
        taken: list[Any] = [getattr(self, each.name)[rows] for each in fields(self)[2:-1]]
        taken.append({name: column[rows] for name, column in self.columns.items()})
        return type(self)(
            [self.ids[row] for row in listed], [self.file_names[row] for row in listed], *taken
        )


@dataclass(frozen=True)
class Annotations:
    """A annotations. Each array has a row for each.

    file, positions: the index in `origins`, and in that file's list.
    image, category: rows of the table's images and categories; -1 where invalid.
    attachment, segment: where the mask is, if it is not in `pieces`. Else the attachment is -1.
    scores, boxes: NaN where the file has none. A box is x, y, width, height.
    ids: as JSON. columns: the schema's input columns, by name.
    """

    origins: list[Origin]
    file: NDArray[np.int32]
    positions: NDArray[np.int32]
    image: NDArray[np.int32]
    category: NDArray[np.int32]
    attachment: NDArray[np.int32]
    segment: NDArray[np.int32]
    scores: NDArray[np.float32]
    boxes: NDArray[np.float64]
    ids: Texts
    pieces: Texts
    columns: dict[str, NDArray]

    @classmethod
    def from_arrays(cls, origins: list[Origin], arrays: dict[str, Any]) -> Self:
        """The inverse of `arrays`."""
        own = {each.name: arrays[each.name] for each in fields(cls)[1:-1]}
        return cls(origins, **own, columns={n: arrays[n] for n in arrays if n not in own})

    def __len__(self) -> int:
        return len(self.positions)

    def arrays(self) -> dict[str, Any]:
        """All that has a row for each annotation, by name."""
        return {each.name: getattr(self, each.name) for each in fields(self)[1:-1]} | self.columns

    def take(self, rows: NDArray[np.int64]) -> Self:
        """These rows, with only their own origins."""
        origins = self.origins
        taken = {
            name: each.take(rows, axis=0) if isinstance(each, np.ndarray) else each[rows]
            for name, each in self.arrays().items()
        }
        if len(origins) > 1:
            used, taken["file"] = np.unique(taken["file"], return_inverse=True)
            origins = [origins[file] for file in used.tolist()]
        return self.from_arrays(origins, taken)


@dataclass(frozen=True)
class AnnotationTable:
    """The content of F files, in their order.

    files, digests, has_masks: (F,). A digest covers the file's attachments too.
    invalid: what is wrong with an annotation, by its row. invalid_boxes: the same for its box,
        which matters only if no setting leaves it out.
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
    invalid_boxes: dict[int, str]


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
