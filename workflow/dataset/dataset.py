"""A store as a sequence of samples."""

import operator
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.class_statistics import ClassStatistics, Measure, Weighting
from workflow.dataset.class_table import table_as_html
from workflow.dataset.copies import Copies
from workflow.dataset.evaluation.coco_ids import CocoIds
from workflow.dataset.evaluation.ground_truth import coco_document
from workflow.dataset.images.image_files import ImageFiles
from workflow.dataset.lazy import lazy
from workflow.dataset.mask_arrays import masks_as_dask
from workflow.dataset.sample import Sample
from workflow.errors import StoreError
from workflow.ids import Id, Positions
from workflow.problems import Problem
from workflow.store.layout import SEMANTIC, mask_dtype
from workflow.store.reader import StoreReader


class Dataset:
    """The images of a finished store. It can be pickled, forked and shared between threads.

    Every list, dict and array that it returns is the caller's own.
    """

    def __init__(self, reader: StoreReader, image_files: ImageFiles | None = None) -> None:
        self.reader = reader
        self._image_files = image_files or ImageFiles(reader, [])
        self._manifest = reader.manifest
        self._layout = reader.manifest.layout
        self._copies: dict[str, Copies] = defaultdict(Copies)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reader, self._image_files)

    def __repr__(self) -> str:
        counts = self._manifest.counts
        return f"<Dataset of {counts.images:,} images and {counts.objects:,} objects>"

    def _repr_html_(self) -> str:
        return table_as_html(self._manifest)

    def __len__(self) -> int:
        return self._layout.images

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        count = self._layout.images
        if isinstance(index, slice):
            return [self[position] for position in range(count)[index]]
        if not -count <= (index := operator.index(index)) < count:
            raise IndexError(
                f"There is no image at position {index}: the store has {count:,}. "
                "To look up an image id, use by_id."
            )
        return Sample(self, index % count)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def read(self, indices: Iterable[int], *attributes: str) -> list[Sample]:
        """These samples, with the named attributes loaded. From a URL they are fetched together.

        attributes: such as "semantic" or "rois.mask_targets".
        """
        getters = [operator.attrgetter(name) for name in attributes]
        with self.reader.mapping() as each:
            samples = list(each(self.__getitem__, indices))
            list(each(lambda pair: pair[0](pair[1]), product(getters, samples)))
        return samples

    def by_id(self, image_id: Id) -> Sample:
        """The image with this id in the annotation file."""
        position = self._positions[image_id]
        if position < 0:
            raise KeyError(f"No image has the id {image_id!r}; image_ids lists them.")
        if self._shared_ids[self._image_ids[position]] > 1:
            raise KeyError(
                f"Several images have the id {image_id!r}; image_ids gives their positions."
            )
        return self[position]

    def dense_mask_targets(
        self, samples: Sequence[Sample], num_rois: int | None = None, *, copy: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The samples' stored targets as `ops.mrcnn_mask_target` gives them.

        num_rois: N; by default the most that a sample has. It may cut off RoIs without a target.
        Returns the targets and the weights, both (B, N, num_classes, h, w), as broadcast views
        unless `copy` is set. The weights are zeros for padding and for RoIs without a target.
        """
        from workflow.ops.arrays import Call
        from workflow.ops.targets import with_class_axis

        call = Call("dense_mask_targets")
        tables = [sample.rois for sample in samples]
        needed = max((len(rois.mask_targets) for rois in tables), default=0)
        count = max(map(len, tables), default=0)
        if num_rois is not None:
            count = call.integer("num_rois, to hold every mask target,", num_rois, needed)
        size = self._manifest.job.settings["targets.mask_size"]
        targets = np.zeros((len(tables), count, *size), np.float32)
        classes = np.full((len(tables), count), -1)
        for image, rois in enumerate(tables):
            stored = len(rois.mask_targets)
            targets[image, :stored] = rois.mask_targets
            classes[image, :stored] = rois.labels[:stored]
        return with_class_axis(call, targets, classes, self.num_classes, copy)

    def to_coco(self) -> dict[str, Any]:
        """The ground truth for COCOeval: a new COCO dict, the same as `export` writes.

        Ids that pycocotools would misread are numbered anew, and kept as `original_id`.
        """
        return coco_document(self)

    def to_coco_results(
        self,
        predictions: Sequence[Mapping[str, Any]],
        origins: Sequence[Any],
        *,
        normalised: bool = False,
    ) -> list[dict[str, Any]]:
        """What `COCO.loadRes` takes: predictions in the coordinates and ids of `to_coco`.

        predictions: for each image, `labels` (K,), `scores` (K,), and `boxes` (K, 4) or `masks`
            (K, H, W) or (K, 1, H, W) in 0..1 or both, in the frame that the model saw.
        origins: those images' samples, their targets, or a batch's `origins`.
        normalised: the boxes are fractions of that frame, as SSD's are.

        A class without objects here is left out if its id is also another's, which it would harm.
        """
        from workflow.dataset.evaluation.predictions import coco_results

        return coco_results(self, predictions, origins, normalised)

    def to_dask(self, path: str = SEMANTIC, crop: int | tuple[int, int] | None = None) -> Any:
        """A lazy (images, height, width, 1) array of "masks/semantic" or "masks/instance".

        crop: keep this height and width, from the top left; by default the largest images'.
        Past an image's extent are unlabelled pixels.
        """
        return masks_as_dask(self.reader, path, crop)

    def class_weights(
        self, method: Weighting = "median-frequency", by: Measure = "pixels"
    ) -> NDArray[np.float32]:
        """(num_classes,), to balance a loss; 0 for a label that does not occur."""
        return self._statistics.weights(method, by)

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
        """Where `Sample.image` looks for the images; empty if that is not known."""
        return [folder.location for folder in self._image_files.folders]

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
        """Loading these is several times quicker than `copy.deepcopy`."""
        return pickle.dumps(self._manifest.job.settings)

    @lazy
    def _stamp(self) -> int:
        """Tells stores apart, in few enough bits for an int64."""
        return int(self._manifest.job.id[:15], 16)

    @lazy
    def _coco_ids(self) -> CocoIds:
        return CocoIds(self)

    @lazy
    def _positions(self) -> Positions:
        return Positions(self._image_ids)

    @lazy
    def _shared_ids(self) -> Counter[Id]:
        return Counter(self._image_ids)

    def _gather(self, path: str) -> list[Any]:
        partitions = range(self._layout.partitions)
        with self.reader.mapping() as each:
            texts = each(lambda index: self.reader.text(path, index), partitions)
            return [item for text in texts for item in text]
