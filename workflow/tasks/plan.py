"""Decide, from the input and the settings alone, which images go into which partition."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.batch_sources import BatchSource, with_attachments_read
from workflow.annotations.class_names import renamed, same_names
from workflow.annotations.filtering import Selection
from workflow.annotations.index.workers import Workers
from workflow.annotations.label_maps import LabelMap
from workflow.annotations.labels import UNLISTED, assign_labels
from workflow.annotations.proposals import Proposals
from workflow.annotations.reading import MergedInput
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.errors import InputError
from workflow.fields import as_text
from workflow.formats.documents import Role
from workflow.io.files import Locator, ReadError
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import relative_to
from workflow.io.urls import without_credentials
from workflow.problems import Problem
from workflow.schema import KEYPOINTS, PIXEL_FORMATS
from workflow.store.layout import PIXELS, ArraySpec, Layout, choose_tile, pixel_spec, plan_layout
from workflow.store.manifest import FORMAT_VERSION, Class, Input, Job, Omissions
from workflow.tasks.cluster.arguments import Arguments
from workflow.tasks.cluster.client import Result
from workflow.tasks.counting import keeps_masks, most_objects
from workflow.tasks.input_workers import InputWorkers
from workflow.tasks.label_sources import read_label_map

# A task's working memory: enough to make its fixed costs, such as syncing its files, small.
_PARTITION_BYTES = 88_000_000
_BYTES_A_ROI = 100
_BYTES_A_KEYPOINT = 12
_BYTES_AN_ATTACHMENT = 100_000
_SMALLEST_WORTHWHILE_PARTITION = 128
_LARGEST_PARTITION = 8192


@dataclass(frozen=True)
class Plan:
    """images: int64 (N,), the rows of the table's images that are stored, in store order.

    labels: (C,), each category's. most_objects: a bound on the objects that any one image keeps.
    problems: those found so far. The first partition's task stores them with its own.
    pixel_type: the dtype and bands of the stored pixels, once they are known.
    """

    data: MergedInput
    config: Config
    proposals: Proposals | None
    label_map: LabelMap | None
    labels: NDArray[np.int64]
    has_masks: bool
    images: NDArray[np.int64]
    most_objects: int
    problems: list[Problem]
    pixel_type: tuple[np.dtype, int] | None = None

    @classmethod
    def make(cls, data: MergedInput, config: Config, locator: Locator, workers: Workers) -> Self:
        if config.images.store and not data.folders:
            raise InputError(
                f"{data.title}: images.store needs the images. Give their folder with --images "
                "(images=)."
            )
        label_map = read_label_map(config.masks, locator)
        data = renamed(data, config.masks, may_lack=label_map is not None)
        labels = assign_labels(data.title, data.categories, data.used, config.masks, label_map)
        lenient = msgspec.structs.replace(config.objects, invalid="skip")
        counted = msgspec.structs.replace(config, objects=lenient)
        problems = data.problems + same_names(data.categories, labels)
        draft = cls(data, counted, None, label_map, labels, False, data.order, 0, problems)
        path = config.targets.proposals
        return replace(
            draft,
            config=config,
            most_objects=most_objects(data, draft.source, workers),
            has_masks=config.objects.missing_mask == "box"
            or keeps_masks(data, draft.source, workers),
            proposals=Proposals.read(locator.file(path), data.images, config.objects)
            if path
            else None,
        )

    @cached_property
    def selection(self) -> Selection:
        categories, fixed = self.data.categories, self.label_map
        invalid = {}
        if fixed and not fixed.is_a_selection:
            invalid = {
                row: f"its class {categories[row].name!r} is not in {fixed.name}"
                for row in np.flatnonzero(self.labels == UNLISTED).tolist()
            }
        roles = np.array([category.role for category in categories], np.int8)
        settings, has_folders = self.config.objects, bool(self.data.folders)
        return Selection(self.data.title, settings, self.labels, roles, invalid, has_folders)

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
        """The job's identity, for the store at `store`."""
        data = self.data
        return job_of(store, data.inputs, self.config, data.folders, self.label_map, self.proposals)

    def classes(self) -> list[Class]:
        """The store's classes. A label map's are all there, whether or not the input has them."""
        own = [
            Class(label, each.name, each.id or 0, each.role == Role.STUFF, as_text(each.fields))
            for label, each in zip(self.labels.tolist(), self.data.categories, strict=True)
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
            empty_images=len(self.data.order) - len(self.images),
            unchosen_images=len(self.data.images) - len(self.data.order),
            proposals=self.proposals.skipped if self.proposals else 0,
            images_without_proposals=(
                self.proposals.images_without(self.images) if self.proposals else 0
            ),
        )

    def layout(self) -> Layout:
        images = self.data.images
        heights, widths = images.heights[self.images], images.widths[self.images]
        tile = choose_tile(heights, widths)
        size = self.config.store.partition_size or self._partition_size(heights, widths, tile)
        filled, pixels = dict(self.data.filled), {}
        if self.pixel_type:
            spec = pixel_spec(heights, widths, *self.pixel_type, size)
            size = self.config.store.partition_size or _fitting_pixels(heights, widths, spec, size)
            filled[PIXEL_FORMATS] = 0
            pixels[PIXELS] = pixel_spec(heights, widths, *self.pixel_type, size)
        layout = plan_layout(
            heights, widths, tile, size, self.largest_label, self.most_objects, self.config,
            self.has_masks, len(self.data.folders), filled,
        )  # fmt: skip
        return msgspec.structs.replace(layout, arrays=layout.arrays | pixels)

    def source(self, images: NDArray[np.int64], with_strays: bool = False) -> BatchSource:
        """images: rows. with_strays: also the annotations that name no image of the input."""
        data = self.data
        extents = data.extents.of_images(
            np.append(images, len(data.images)) if with_strays else images
        )
        files = extents["file"]
        if len(data.files.files) > 1:
            files, extents["file"] = np.unique(files, return_inverse=True)
        return BatchSource(
            data.images.take(images),
            data.files.take(files) if len(data.files.files) > 1 else data.files,
            data.spills.holding(extents["start"]),
            extents,
            self.selection,
            self.has_masks,
            self.proposals.of(images) if self.proposals else None,
        )

    def run(
        self,
        workers: InputWorkers,
        task: Callable[..., Result],
        layout: Layout,
        partitions: Iterable[int],
        arguments: Callable[[int, Batch | BatchSource], Arguments],
    ) -> Iterator[tuple[int, Result]]:
        """Run a task for each partition. Its arguments are made as a worker becomes free."""
        must_send = self.data.attachments > 0 and not workers.can_read
        waiting, size = dict.fromkeys(partitions), layout.partition_size

        def prepare(partition: int) -> tuple[int, Arguments]:
            images = self.images[partition * size : (partition + 1) * size]
            source = self.source(images, with_strays=partition == 0)
            batch = with_attachments_read(source.load()) if must_send else source
            return partition, arguments(partition, batch)

        while waiting:
            try:
                for partition, result in workers.cluster().run(task, map(prepare, list(waiting))):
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
        text = self.data.size * len(self.images) // len(self.data.images)
        keypoints = self.data.filled.get(KEYPOINTS, 0) * int(self.data.extents.counts.sum())
        total = (
            4 * text
            + _BYTES_AN_ATTACHMENT * self.data.attachments
            + 1000 * tiles
            + self._roi_bytes()
            + _BYTES_A_KEYPOINT * keypoints
        )
        fitting = _PARTITION_BYTES * len(heights) // total
        shared_out = max(len(heights) // 16, _SMALLEST_WORTHWHILE_PARTITION)
        return max(min(fitting, shared_out, _LARGEST_PARTITION, len(heights)), 1)

    def _roi_bytes(self) -> int:
        targets = self.config.targets
        target = math.prod(targets.mask_size) * np.dtype(targets.dtype).itemsize
        if targets.rois in ("boxes", "none"):
            objects = self.data.extents.totals(self.data.extents.counts)[self.images].sum()
            return int(objects) * target * (targets.rois == "boxes")
        rois = len(self.images) * targets.num_rois
        proposals = self.proposals.boxes.nbytes if self.proposals else 0
        return int(rois * (_BYTES_A_ROI + targets.positive_fraction * target)) + proposals


def _fitting_pixels(
    heights: NDArray[np.int64], widths: NDArray[np.int64], spec: ArraySpec, size: int
) -> int:
    """Lower a partition's `size` until the tiles that wait for its largest image fit in memory."""
    tiles = -(-heights // spec.chunk[1]) * -(-widths // spec.chunk[2])
    most = _PARTITION_BYTES // (math.prod(spec.chunk) * np.dtype(spec.dtype).itemsize)
    while True:
        starts = np.arange(0, len(tiles), size)
        if (np.add.reduceat(tiles, starts) - np.maximum.reduceat(tiles, starts)).max() <= most:
            return size
        size = size * 7 // 8


def job_of(
    store: str,
    digests: list[tuple[str, str]],
    config: Config,
    folders: Iterable[ImageFolder],
    label_map: LabelMap | None,
    proposals: Proposals | None = None,
) -> Job:
    """A job's identity, for the store at `store`. Input files count by their content."""
    inputs, settings = [Input(*each) for each in digests], config.flat()
    if proposals:
        settings["targets.proposals"] = proposals.name
        inputs.append(Input(settings["targets.proposals"], proposals.digest))
    if label_map:
        settings["masks.labels"] = Path(label_map.name).name
        digest = hashlib.sha256(msgspec.json.encode(label_map.classes)).hexdigest()
        inputs.append(Input(settings["masks.labels"], digest))
    places = [without_credentials(folder.location) for folder in folders]
    relative = tuple(relative_to(store, place) for place in places)
    return Job(FORMAT_VERSION, inputs, settings, places, relative)
