"""What describes a data set as a whole. Samples and evaluation use it, and `Dataset` uses them."""

import pickle
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from workflow.dataset.class_statistics import ClassStatistics
from workflow.dataset.copies import Copies
from workflow.dataset.evaluation.coco_ids import CocoIds
from workflow.dataset.id_index import IdIndex
from workflow.dataset.lazy import lazy
from workflow.dataset.samples.moved_keypoints import mirror_orders
from workflow.dataset.view_counts import count_view
from workflow.dataset.views import View
from workflow.errors import StoreError
from workflow.fields import decode_fields
from workflow.ids import Id
from workflow.problems import Problem
from workflow.store.layout import SEMANTIC, mask_dtype
from workflow.store.manifest import Manifest, Omissions
from workflow.store.reader import StoreReader


class DatasetInfo:
    """A view's classes, ids, settings and location. saved_as: the file that it was opened from."""

    def __init__(self, view: View, saved_as: str = "") -> None:
        self._view, self._saved_as, self._count = view, saved_as, len(view)
        self._manifest = view.manifest
        self._layout = replace(view.manifest.layout, images=len(view))
        self._copies: dict[str, Copies] = defaultdict(Copies)
        self._orders: dict[int, NDArray[np.int64]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._view, self._saved_as)

    @property
    def reader(self) -> StoreReader:
        """The first store's, which has the settings. Its rows are not a view's positions."""
        return self._view.stores[0].reader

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
        return [each.location for store in self._view.stores for each in store.image_files.folders]

    @property
    def has_images(self) -> bool:
        """Whether samples have pixels: in the store, or in a known folder."""
        return all(files.is_stored or files.folders for _, files in self._view.opened)

    @property
    def has_masks(self) -> bool:
        """False for a store of boxes alone."""
        return SEMANTIC in self._layout.arrays

    def require_masks(self) -> None:
        if not self.has_masks:
            raise StoreError(
                f"{self.location}: the store has no masks, because its input had none. To fill the "
                'boxes instead, rebuild it with objects.missing_mask = "box".'
            )

    @property
    def location(self) -> str:
        """The path or URL of the store or the saved view, without credentials.

        Another view has none that would open it, and gives its kind and its stores'.
        """
        roots = " and ".join(dict.fromkeys(store.reader.root for store in self._view.stores))
        kind = "tiles" if self._view.is_tiled else "a view"
        return self._saved_as or (roots if self._view.is_whole_store else f"{kind} of {roots}")

    @property
    def is_remote(self) -> bool:
        """Whether a store or any of its images is at a URL."""
        return any(
            reader.is_remote or any(folder.is_remote for folder in files.folders)
            for reader, files in self._view.opened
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
        """Every annotation that was left out or noted, in file order; of a view, on its images."""
        return self._copies["problems"].of(self._problems)

    @property
    def has_background(self) -> bool:
        """Whether label 0 is background, and not a class."""
        return self._manifest.job.settings["masks.unlabelled"] == "background"

    @lazy
    def _summary(self) -> Manifest:
        """The manifest with this view's counts, which may take reading its masks."""
        if self._view.is_whole_store:
            return self._manifest
        problems = dict(sorted(Counter(problem.kind for problem in self._problems).items()))
        counts = count_view(self._view, problems)
        return replace(self._manifest, counts=counts, omissions=Omissions(0, 0, 0, 0))

    @lazy
    def _statistics(self) -> ClassStatistics:
        return ClassStatistics.of(self.location, self._summary.counts.statistics, self.num_classes)

    @lazy
    def _image_ids(self) -> list[Id]:
        return self._view.read("images/id")

    @lazy
    def _id_index(self) -> IdIndex:
        return IdIndex(self._view)

    @lazy
    def _file_names(self) -> list[str]:
        return self._view.read("images/file_name")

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
        found = {
            store.fingerprint: problems_of(store.reader, self._view.stored_in(store))
            for store in self._view.stores
        }
        return [problem for problems in found.values() for problem in problems]

    @lazy
    def _pickled_settings(self) -> bytes:
        """For copies: unpickling is several times quicker than `copy.deepcopy`."""
        return pickle.dumps(self._manifest.job.settings)

    @lazy
    def _fingerprint(self) -> int:
        return self._view.fingerprint

    @lazy
    def _coco_ids(self) -> CocoIds:
        return CocoIds(self._view, self._image_ids, self._category_ids)

    def _mirror_orders(self, keypoints: int) -> NDArray[np.int64]:
        if keypoints not in self._orders:
            self._orders[keypoints] = mirror_orders(self.categories, keypoints)
        return self._orders[keypoints]


def problems_of(reader: StoreReader, view: View) -> list[Problem]:
    """A store's problems in file order: all, or those on the images of a view that lacks some.

    view: of that store's images, each once.
    """
    manifest = reader.manifest
    partitions = range(manifest.layout.partitions if manifest.counts.problems else 0)
    with reader.mapping() as each:
        texts = each(lambda partition: reader.text("input/problems", partition), partitions)
        found = [problem for text in texts for problem in text]
    if found and len(view) < manifest.layout.images:
        ids = set(view.read("images/id"))
        found = [problem for problem in found if image_of(problem) in ids]
    return sorted(found, key=lambda problem: (problem.file, problem.position))


def image_of(problem: Problem) -> Id | None:
    """The id of the image that a problem is with or on."""
    return problem.image_id if problem.on_image is None else problem.on_image
