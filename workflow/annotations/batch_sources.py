"""Read a partition's annotations on its worker, and leave out those that are not wanted."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import Columns, take
from workflow.annotations.file_lists import FileTable
from workflow.annotations.filtering import Selection, choose_annotations
from workflow.annotations.spills import Spills
from workflow.annotations.table import Annotations, Batch, ImageFields, ImageTable
from workflow.fields import merge_fields
from workflow.kernels.ragged import offsets_of
from workflow.problems import on_images


@dataclass(frozen=True)
class BatchSource:
    """Where the annotations of N images are: what the driver sends in place of a `Batch`.

    extents: for `Spills.unpack`. Their image is N if they have none. Their file is in `files`.
    has_masks, proposals: the batch's.
    """

    images: ImageTable
    files: FileTable
    spills: Spills
    extents: Columns
    selection: Selection
    has_masks: bool
    proposals: tuple[NDArray[np.float32], NDArray[np.int64]] | None

    def load(self) -> Batch:
        given, origins = self.images, self.files.origins()
        images = replace(given, ids=list(given.ids), file_names=list(given.file_names))
        table = self.spills.unpack(self.extents, [origin.file for origin in origins])
        table.annotations.image[table.annotations.image == len(images)] = -1
        annotations, findings = choose_annotations(table, origins, images, self.selection)
        problem_images = annotations.image[findings.rows]
        ids = (images.ids[row] if row >= 0 else None for row in problem_images.tolist())
        if not findings.kept.all():
            kept = take(annotations.arrays(), np.flatnonzero(findings.kept))
            annotations = Annotations.from_arrays(kept)
        return Batch(
            images=images,
            object_offsets=offsets_of(np.bincount(annotations.image, minlength=len(images))),
            annotations=annotations,
            labels=self.selection.labels[annotations.category],
            roles=self.selection.roles[annotations.category],
            origins=origins,
            attachments=table.attachments,
            metadata=_by_image(table.metadata, len(images)),
            has_masks=self.has_masks,
            proposals=self.proposals,
            problems=on_images(findings.problems, ids),
            problem_images=problem_images,
            tally=findings.tally(with_kept=False),
        )


def _by_image(metadata: ImageFields, count: int) -> list[bytes]:
    """Each of so many images' fields. A later file fills in those that an earlier one lacks."""
    merged = [b""] * count
    for row, text in zip(metadata.images.tolist(), metadata.texts.split(), strict=True):
        merged[row] = merge_fields([merged[row], text]) if merged[row] else text
    return merged


def loaded(batch: Batch | BatchSource) -> Batch:
    return batch if isinstance(batch, Batch) else batch.load()


def with_attachments_read(batch: Batch) -> Batch:
    """The batch with its attachments' bytes, for workers that cannot read the files."""
    used = set(batch.annotations.attachment.tolist())
    read = [
        replace(each, file=each.file.holding(each.read())) if number in used else each
        for number, each in enumerate(batch.attachments)
    ]
    return replace(batch, attachments=read)
