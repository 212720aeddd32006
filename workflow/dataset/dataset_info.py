"""What describes a data set as a whole. Samples and evaluation use it, and `Dataset` uses them."""

import pickle
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.class_statistics import ClassStatistics
from workflow.dataset.copies import Copies
from workflow.dataset.evaluation.coco_ids import CocoIds
from workflow.dataset.images.image_files import ImageFiles
from workflow.dataset.lazy import lazy
from workflow.dataset.samples.moved_keypoints import mirror_orders
from workflow.errors import StoreError
from workflow.fields import decode_fields
from workflow.ids import Id
from workflow.problems import Problem
from workflow.store.layout import SEMANTIC, mask_dtype
from workflow.store.reader import StoreReader


class DatasetInfo:
    """A store's classes, ids, settings and location."""

    def __init__(self, reader: StoreReader, image_files: ImageFiles | None = None) -> None:
        self.reader = reader
        self._image_files = image_files or ImageFiles(reader, [])
        self._manifest = reader.manifest
        self._layout = reader.manifest.layout
        self._copies: dict[str, Copies] = defaultdict(Copies)
        self._orders: dict[int, NDArray[np.int64]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reader, self._image_files)

    @property
    def statistics(self) -> ClassStatistics:
        return self._statistics.copy()

    @property
    def image_ids(self) -> list[Id]:
        return self._copies["image_ids"].of(self._image_ids)

    @property
    def file_names(self) -> list[str]:
        return self._copies["file_names"].of(self._file_names)

    @property
    def image_folders(self) -> list[str]:
        """Where `Sample.image` looks for the images; empty if unknown, or if they are stored."""
        return [folder.location for folder in self._image_files.folders]

    @property
    def has_images(self) -> bool:
        """Whether samples have pixels: in the store, or in a known folder."""
        return self._image_files.is_stored or bool(self._image_files.folders)

    @property
    def has_masks(self) -> bool:
        """False for a store of boxes alone."""
        return SEMANTIC in self.reader.arrays

    def require_masks(self) -> None:
        if not self.has_masks:
            raise StoreError(
                f"{self.location}: the store has no masks, because its input had none. To fill the "
                'boxes instead, rebuild it with objects.missing_mask = "box".'
            )

    @property
    def location(self) -> str:
        """The store's path or URL, without credentials."""
        return self.reader.root

    @property
    def is_remote(self) -> bool:
        """Whether the store or any of its images is at a URL."""
        return self.reader.is_remote or any(
            folder.is_remote for folder in self._image_files.folders
        )

    @property
    def classes(self) -> list[str]:
        """Each label's name: `classes[label]`. A label that no category has is named ""."""
        return self._copies["classes"].of(self._classes)

    @property
    def categories(self) -> list[dict[str, Any]]:
        """For each label, its category's other fields, such as `supercategory` and `keypoints`."""
        texts = {entry.label: entry.fields for entry in reversed(self._manifest.classes)}
        return [decode_fields(texts.get(label)) for label in range(self.num_classes)]

    @property
    def num_classes(self) -> int:
        """One more than the highest label, so background counts where there is one."""
        return self._manifest.num_classes

    @property
    def category_ids(self) -> dict[int, Id]:
        """Each label's category id in the annotation file; the first, if several share it."""
        return self._copies["category_ids"].of(self._category_ids)

    @property
    def ignore_index(self) -> int:
        """The value of ignored pixels in `semantic`. No class ever has it."""
        return int(np.iinfo(mask_dtype(self.num_classes - 1)).max)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the store was made with, by dotted key."""
        return pickle.loads(self._pickled_settings)

    @property
    def problems(self) -> list[Problem]:
        """Every annotation that was left out or noted, in file order."""
        return self._copies["problems"].of(self._problems)

    @property
    def has_background(self) -> bool:
        """Whether label 0 is background, and not a class."""
        return self._manifest.job.settings["masks.unlabelled"] == "background"

    @lazy
    def _statistics(self) -> ClassStatistics:
        stored = self._manifest.counts.statistics
        return ClassStatistics.of(self.reader.root, stored, self.num_classes)

    @lazy
    def _image_ids(self) -> list[Id]:
        return self._gather("images/id")

    @lazy
    def _file_names(self) -> list[str]:
        return self._gather("images/file_name")

    @lazy
    def _classes(self) -> list[str]:
        names = [""] * self.num_classes
        if self.has_background:
            names[0] = "background"
        for entry in self._manifest.classes:
            names[entry.label] = entry.name
        return names

    @lazy
    def _category_ids(self) -> dict[int, Id]:
        ids: dict[int, Id] = {}
        for entry in self._manifest.classes:
            ids.setdefault(entry.label, entry.category_id)
        return ids

    @lazy
    def _problems(self) -> list[Problem]:
        found = self._gather("input/problems")
        return sorted(found, key=lambda problem: (problem.file, problem.position))

    @lazy
    def _pickled_settings(self) -> bytes:
        """For copies: unpickling is several times quicker than `copy.deepcopy`."""
        return pickle.dumps(self._manifest.job.settings)

    @lazy
    def _fingerprint(self) -> int:
        """A number that identifies the store, and fits an int64."""
        return int(self._manifest.job.id[:15], 16)

    @lazy
    def _coco_ids(self) -> CocoIds:
        return CocoIds(self.reader, self._image_ids, self._category_ids)

    def _mirror_orders(self, keypoints: int) -> NDArray[np.int64]:
        if keypoints not in self._orders:
            self._orders[keypoints] = mirror_orders(self.categories, keypoints)
        return self._orders[keypoints]

    def _gather(self, path: str) -> list[Any]:
        partitions = range(self._layout.partitions)
        with self.reader.mapping() as each:
            texts = each(lambda index: self.reader.text(path, index), partitions)
            return [item for text in texts for item in text]
