"""A store as a sequence of samples."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.class_statistics import Measure, Weighting
from workflow.dataset.class_table import table_as_html
from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.evaluation.ground_truth import coco_document
from workflow.dataset.id_index import IdIndex
from workflow.dataset.lazy import lazy
from workflow.dataset.mask_arrays import masks_as_dask
from workflow.dataset.samples.sample import Sample
from workflow.dataset.samples.sources import Source
from workflow.ids import Id
from workflow.store.layout import SEMANTIC


class Dataset(DatasetInfo):
    """The images of a finished store. It can be pickled, forked and shared between threads.

    Every list, dict and array that it returns is the caller's own.
    """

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
        index %= count
        return Sample(Source(self, index, {}), {"dataset": self, "index": index})

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def read(self, indices: Iterable[int], *attributes: str) -> list[Sample]:
        """Read these samples and load the named attributes. From a URL they are fetched together.

        attributes: such as "semantic" or "rois.mask_targets".
        """
        getters = [operator.attrgetter(name) for name in attributes]
        with self.reader.mapping() as each:
            samples = list(each(self.__getitem__, indices))
            list(each(lambda pair: pair[0](pair[1]), product(getters, samples)))
        return samples

    def by_id(self, image_id: Id) -> Sample:
        """The image with this id in the annotation file."""
        positions = self._id_index.positions(image_id)
        if not positions:
            raise KeyError(f"No image has the id {image_id!r}; image_ids lists them.")
        if len(positions) > 1:
            raise KeyError(
                f"Several images have the id {image_id!r}; image_ids gives their positions."
            )
        return self[positions[0]]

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

        Ids that pycocotools would misread are renumbered, and kept as `original_id`.
        """
        return coco_document(self)

    def to_coco_results(
        self,
        predictions: Sequence[Mapping[str, Any]],
        origins: Sequence[Any],
        *,
        normalised: bool = False,
    ) -> list[dict[str, Any]]:
        """Convert predictions for `COCO.loadRes`, to the coordinates and ids of `to_coco`.

        predictions: for each image, `labels` (K,), `scores` (K,), and `boxes` (K, 4) or `masks`
            (K, H, W) or (K, 1, H, W) in 0..1 or both, in the frame that the model saw.
        origins: those images' samples, their targets, or a batch's `origins`.
        normalised: the boxes are fractions of that frame, as SSD's are.

        A class without objects here is left out if its id is also another class's.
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
        """Weights (num_classes,) that balance a loss; 0 for a label that does not occur."""
        return self._statistics.weights(method, by)

    @lazy
    def _id_index(self) -> IdIndex:
        return IdIndex(self.reader)
