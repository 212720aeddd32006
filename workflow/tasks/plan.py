"""Decide, from the input and the settings alone, which images go into which partition."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.coco import index_coco
from workflow.annotations.findings import Findings
from workflow.annotations.labels import UNLISTED, assign_labels
from workflow.annotations.proposals import Proposals
from workflow.annotations.source import Source
from workflow.annotations.table import AnnotationTable, Batch
from workflow.config import Config
from workflow.errors import InputError
from workflow.ids import rising
from workflow.kernels.ragged import offsets_of, take_lists
from workflow.problems import Kind, Problem
from workflow.store.layout import Layout, choose_tile, plan_layout
from workflow.store.manifest import Class, Omissions

# A task's working memory: enough to make its fixed costs, such as syncing its files, small.
_PARTITION_BYTES = 44_000_000
_BYTES_A_ROI = 100
_SMALLEST_WORTHWHILE_PARTITION = 128
_LARGEST_PARTITION = 8192


@dataclass(frozen=True)
class Plan:
    """images: int64 (N,), the rows of the table's images that are stored, in store order.

    positions, offsets: for each of the table's images, the annotations that go to a worker.
    most_objects: a bound on the objects that any one image keeps.
    problems: those found so far. The first partition's task stores them with its own.
    """

    file: str
    file_size: int
    config: Config
    table: AnnotationTable
    proposals: Proposals | None
    labels: NDArray[np.int64]
    images: NDArray[np.int64]
    positions: NDArray[np.int64]
    offsets: NDArray[np.int64]
    most_objects: int
    problems: list[Problem]

    @classmethod
    def make(cls, source: Source, config: Config) -> Self:
        table = index_coco(source)
        labels = assign_labels(source.name, table, config.masks)
        annotations = table.annotations
        findings = Findings(source.name, config.objects, annotations)
        findings.reject(table.invalid.items())
        findings.leave_out(Kind.OTHER_CLASS, np.append(labels, 0)[annotations.category] == UNLISTED)
        if config.objects.crowd == "drop":
            findings.leave_out(Kind.CROWD_DROPPED, annotations.is_crowd)

        kept = np.flatnonzero(findings.kept)
        counts = np.bincount(annotations.image[kept], minlength=len(table.images))
        if counts.max() > limits.MAX_OBJECTS_PER_IMAGE:
            raise InputError(
                f"{source.name}: image {table.images.ids[counts.argmax()]!r} has {counts.max():,} "
                f"objects, and the limit is {limits.MAX_OBJECTS_PER_IMAGE:,}. Cut it into tiles."
            )
        path = config.targets.proposals
        by_id = config.images.order == "id"
        return cls(
            file=source.name,
            file_size=source.size,
            config=config,
            table=table,
            proposals=Proposals.read(path, table.images, config.objects) if path else None,
            labels=labels,
            images=np.array(rising(table.images.ids)) if by_id else np.arange(len(counts)),
            # Sorting image and position as one number is several times faster than a stable sort.
            positions=np.sort(annotations.image[kept] << 32 | kept) & 0xFFFFFFFF,
            offsets=offsets_of(counts),
            most_objects=int(counts.max()),
            problems=findings.problems,
        )

    def without_empty_images(self, objects: NDArray[np.int64], problems: list[Problem]) -> Self:
        """objects: (N,), how many each image keeps. problems: all that the workers found."""
        if not objects.any():
            raise InputError(
                f"{self.file}: no image has an object left, and images.skip_empty leaves such "
                "images out. Turn it off, or loosen the settings that leave objects out."
            )
        skipped = np.zeros(len(self.table.images), np.bool_)
        skipped[self.images[objects == 0]] = True
        image = self.table.annotations.image
        unseen = [problem for problem in problems if skipped[image[problem.position]]]
        return replace(
            self,
            images=self.images[objects > 0],
            most_objects=int(objects.max()),
            problems=self.problems + unseen,
        )

    def classes(self) -> list[Class]:
        labelled = zip(self.labels.tolist(), self.table.categories, strict=True)
        return [
            Class(label, category.name, category.id)
            for label, category in sorted(labelled, key=lambda pair: pair[0])
            if label != UNLISTED
        ]

    @property
    def background_label(self) -> int:
        """Of RoIs. Where 0 is a class, it is the number of classes, as in Detectron2."""
        has_background = self.config.masks.unlabelled == "background"
        return 0 if has_background else int(self.labels.max(initial=-1)) + 1

    def omissions(self) -> Omissions:
        return Omissions(
            empty_images=len(self.table.images) - len(self.images),
            proposals=self.proposals.skipped if self.proposals else 0,
            images_without_proposals=(
                self.proposals.images_without(self.images) if self.proposals else 0
            ),
        )

    def layout(self) -> Layout:
        heights = self.table.images.heights[self.images]
        widths = self.table.images.widths[self.images]
        tile = choose_tile(heights, widths)
        size = self.config.store.partition_size or self._partition_size(heights, widths, tile)
        largest_label = int(self.labels.max(initial=0))
        return plan_layout(
            heights, widths, tile, size, largest_label, self.most_objects, self.config
        )

    def batch(self, layout: Layout, partition: int) -> Batch:
        size = layout.partition_size
        images = self.images[partition * size : (partition + 1) * size]
        positions, offsets = take_lists(self.positions, self.offsets, images)
        annotations = self.table.annotations.take(positions)
        labels = self.labels[annotations.category]
        proposals = self.proposals.of(images) if self.proposals else None
        return Batch(self.table.images.take(images), offsets, annotations, labels, proposals)

    def _partition_size(
        self, heights: NDArray[np.int64], widths: NDArray[np.int64], tile: tuple[int, int]
    ) -> int:
        """As many images as make a task's working memory about _PARTITION_BYTES on average."""
        tiles = int(-(-heights // tile[0]) @ -(-widths // tile[1]))
        total = 4 * self.file_size + 1000 * tiles + self._roi_bytes()
        fitting = _PARTITION_BYTES * len(heights) // total
        shared_out = max(len(heights) // 16, _SMALLEST_WORTHWHILE_PARTITION)
        return max(min(fitting, shared_out, _LARGEST_PARTITION, len(heights)), 1)

    def _roi_bytes(self) -> int:
        targets = self.config.targets
        target = math.prod(targets.mask_size) * np.dtype(targets.dtype).itemsize
        if targets.rois in ("boxes", "none"):
            return len(self.positions) * target * (targets.rois == "boxes")
        rois = len(self.images) * targets.num_rois
        proposals = self.proposals.boxes.nbytes if self.proposals else 0
        return int(rois * (_BYTES_A_ROI + targets.positive_fraction * target)) + proposals
