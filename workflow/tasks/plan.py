"""Decide, from the input and the settings alone, which images go into which partition."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.filtering import choose_annotations
from workflow.annotations.label_maps import LabelMap
from workflow.annotations.labels import UNLISTED, assign_labels
from workflow.annotations.proposals import Proposals
from workflow.annotations.reading import MergedInput
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.errors import InputError
from workflow.formats.documents import Role
from workflow.ids import rising
from workflow.io.files import Locator, ReadError
from workflow.io.locations import relative_to
from workflow.io.urls import without_credentials
from workflow.kernels.ragged import take_lists
from workflow.problems import Problem
from workflow.store.layout import Layout, choose_tile, plan_layout
from workflow.store.manifest import FORMAT_VERSION, Class, Input, Job, Omissions
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.cluster.client import Cluster, Result
from workflow.tasks.inputs import can_read, with_attachments_read
from workflow.tasks.label_sources import read_label_map

# A task's working memory: enough to make its fixed costs, such as syncing its files, small.
_PARTITION_BYTES = 44_000_000
_BYTES_A_ROI = 100
_BYTES_AN_ATTACHMENT = 100_000
_SMALLEST_WORTHWHILE_PARTITION = 128
_LARGEST_PARTITION = 8192


@dataclass(frozen=True)
class Plan:
    """images: int64 (N,), the rows of the table's images that are stored, in store order.

    positions, offsets: for each of the table's images, the annotations that go to a worker.
    most_objects: a bound on the objects that any one image keeps.
    problems: those found so far. The first partition's task stores them with its own.
    """

    data: MergedInput
    config: Config
    proposals: Proposals | None
    label_map: LabelMap | None
    labels: NDArray[np.int64]
    roles: NDArray[np.int8]
    has_masks: bool
    images: NDArray[np.int64]
    positions: NDArray[np.int32]
    offsets: NDArray[np.int64]
    most_objects: int
    problems: list[Problem]

    @classmethod
    def make(cls, data: MergedInput, config: Config, locator: Locator) -> Self:
        table, annotations = data.table, data.table.annotations
        label_map = read_label_map(config.masks, locator)
        used = _occurring(annotations.category, len(table.categories))
        labels = assign_labels(data.title, table.categories, set(used), config.masks, label_map)
        roles = np.array([category.role for category in table.categories], np.int8)
        findings = choose_annotations(data, config, labels, roles, label_map)
        positions, offsets = _by_image(annotations.image, findings.kept, len(table.images))
        counts = np.diff(offsets)
        if counts.max() > limits.MAX_OBJECTS_PER_IMAGE:
            raise InputError(
                f"{data.title}: image {table.images.ids[counts.argmax()]!r} has {counts.max():,} "
                f"objects, and the limit is {limits.MAX_OBJECTS_PER_IMAGE:,}. Cut it into tiles."
            )
        sources = _occurring(annotations.file[findings.kept], len(table.files))
        with_masks = [table.has_masks[file] for file in sources] or table.has_masks
        path = config.targets.proposals
        by_id = config.images.order == "id"
        images = np.array(rising(table.images.ids)) if by_id else np.arange(len(counts))
        return cls(
            data=data,
            config=config,
            proposals=Proposals.read(locator.file(path), table.images, config.objects)
            if path
            else None,
            label_map=label_map,
            labels=labels,
            roles=roles,
            has_masks=any(with_masks) or config.objects.missing_mask == "box",
            images=images[data.chosen[images]],
            positions=positions,
            offsets=offsets,
            most_objects=int(counts.max()),
            problems=data.problems + findings.problems,
        )

    def without_empty_images(self, objects: NDArray[np.int64], problems: list[Problem]) -> Self:
        """Leave out the images that keep no `objects` (N,), and note their `problems`."""
        if not objects.any():
            raise InputError(
                f"{self.data.title}: no image has an object left, and images.skip_empty leaves "
                "such images out. Turn it off, or loosen the settings that leave objects out."
            )
        return replace(
            self,
            images=self.images[objects > 0],
            most_objects=int(objects.max()),
            problems=self.problems + problems,
        )

    def job(self, store: str) -> Job:
        """The job's identity, for the store at `store`. Input files count by their content."""
        inputs, settings = [Input(*each) for each in self.data.inputs], self.config.flat()
        if self.proposals:
            settings["targets.proposals"] = self.proposals.name
            inputs.append(Input(settings["targets.proposals"], self.proposals.digest))
        if self.label_map:
            settings["masks.labels"] = Path(self.label_map.name).name
            digest = hashlib.sha256(msgspec.json.encode(self.label_map.classes)).hexdigest()
            inputs.append(Input(settings["masks.labels"], digest))
        folders = [without_credentials(folder.location) for folder in self.data.folders]
        relative = tuple(relative_to(store, folder) for folder in folders)
        return Job(FORMAT_VERSION, inputs, settings, folders, relative)

    def classes(self) -> list[Class]:
        """The store's classes. A label map's are all there, whether or not the input has them."""
        own = [
            Class(label, category.name, category.id or 0, category.role == Role.STUFF)
            for label, category in zip(
                self.labels.tolist(), self.data.table.categories, strict=True
            )
            if label != UNLISTED
        ]
        present = {each.label for each in own}
        fixed = self.label_map.classes if self.label_map else []
        names = {each.label: each.name for each in reversed(fixed)}
        own = [msgspec.structs.replace(each, name=names.get(each.label, each.name)) for each in own]
        absent = [Class(*each) for each in fixed if each.label not in present]
        return sorted(own + absent, key=lambda each: each.label)

    @property
    def largest_label(self) -> int:
        return max((each.label for each in self.classes()), default=-1)

    @property
    def background_label(self) -> int:
        """The label of background RoIs: 0 or, if that is a class, the number of classes."""
        has_background = self.config.masks.unlabelled == "background"
        return 0 if has_background else self.largest_label + 1

    def omissions(self) -> Omissions:
        return Omissions(
            empty_images=int(self.data.chosen.sum()) - len(self.images),
            unchosen_images=int((~self.data.chosen).sum()),
            proposals=self.proposals.skipped if self.proposals else 0,
            images_without_proposals=(
                self.proposals.images_without(self.images) if self.proposals else 0
            ),
        )

    def layout(self) -> Layout:
        images = self.data.table.images
        heights, widths = images.heights[self.images], images.widths[self.images]
        tile = choose_tile(heights, widths)
        size = self.config.store.partition_size or self._partition_size(heights, widths, tile)
        return plan_layout(
            heights, widths, tile, size, self.largest_label, self.most_objects, self.config,
            self.has_masks, len(self.data.folders),
        )  # fmt: skip

    def batch(self, layout: Layout, partition: int) -> Batch:
        table, size = self.data.table, layout.partition_size
        images = self.images[partition * size : (partition + 1) * size]
        positions, offsets = take_lists(self.positions, self.offsets, images)
        annotations = table.annotations.take(positions)
        attached = np.unique(annotations.attachment[annotations.attachment >= 0]).tolist()
        return Batch(
            table.images.take(images),
            offsets,
            annotations,
            self.labels[annotations.category],
            self.roles[annotations.category],
            {number: table.attachments[number] for number in attached},
            self.has_masks,
            self.proposals.of(images) if self.proposals else None,
        )

    def run(
        self,
        cluster: Cluster,
        task: Callable[..., Result],
        layout: Layout,
        partitions: Iterable[int],
        arguments: Callable[[int, Batch], Arguments],
    ) -> Iterator[tuple[int, Result]]:
        """Run a task for each partition. A batch is made only when a worker is about to be free."""
        files = [attachment.file for attachment in self.data.table.attachments]
        must_send, waiting = bool(files) and not can_read(cluster, files), dict.fromkeys(partitions)

        def prepare(partition: int) -> tuple[int, Arguments]:
            batch = self.batch(layout, partition)
            batch = with_attachments_read(batch) if must_send else batch
            return partition, arguments(partition, batch)

        while waiting:
            try:
                for partition, result in cluster.run(task, map(prepare, list(waiting))):
                    del waiting[partition]
                    yield partition, result
            except ReadError:  # perhaps only for a worker that has joined since
                if must_send:
                    raise
                must_send = True

    def _partition_size(
        self, heights: NDArray[np.int64], widths: NDArray[np.int64], tile: tuple[int, int]
    ) -> int:
        """As many images as make a task's working memory about _PARTITION_BYTES on average."""
        tiles = int(-(-heights // tile[0]) @ -(-widths // tile[1]))
        table = self.data.table
        text = table.size * len(self.images) // len(table.images)
        total = (
            4 * text
            + _BYTES_AN_ATTACHMENT * len(table.attachments)
            + 1000 * tiles
            + self._roi_bytes()
        )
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


def _occurring(values: NDArray[np.int32], count: int) -> list[int]:
    """Which of 0 to count - 1 are among the values (A,). A value may also be -1."""
    seen = np.zeros(count + 1, np.bool_)
    seen[values] = True
    return np.flatnonzero(seen[:-1]).tolist()


def _by_image(
    image: NDArray[np.int32], kept: NDArray[np.bool_], images: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The kept rows of (A,) annotations by image, and each image's offset (images + 1,)."""
    # Sorting image and row as one number is several times faster than a stable sort, and in place.
    keys = image.astype(np.int64)
    keys[~kept] = images
    keys <<= 32
    keys |= np.arange(len(keys), dtype=np.int32)
    keys.sort()
    offsets = np.searchsorted(keys, np.arange(images + 1) << 32)
    return keys[: offsets[-1]].astype(np.int32), offsets
