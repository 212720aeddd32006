"""One of a view's stores, which gives its values in the view's numbering."""

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.images.image_files import ImageFiles
from workflow.dataset.lazy import lazy
from workflow.schema import KEYPOINTS
from workflow.store.layout import SEMANTIC
from workflow.store.manifest import Manifest
from workflow.store.reader import StoreReader

LABELS, _ROI_LABELS = "objects/labels", "rois/labels"


class OpenStore:
    """A store's reader and its images.

    start: the number of images in the view's earlier stores.
    joined: the view's manifest. changes: the view's label for each of the store's that differs.
    converted: the arrays that `convert` changes. In a view of one store there are none.
    """

    def __init__(
        self,
        reader: StoreReader,
        image_files: ImageFiles,
        start: int,
        joined: Manifest,
        changes: dict[int, int],
    ) -> None:
        self.reader, self.image_files, self.start = reader, image_files, start
        self._joined, self._changes, layout = joined, changes, reader.manifest.layout
        self.images, self.partition_size = layout.images, layout.partition_size
        self.converted = {
            path
            for path, spec in layout.arrays.items()
            if spec.dtype != joined.layout.arrays[path].dtype
        }
        if changes:
            self.converted |= {LABELS, SEMANTIC}
        if changes or joined.num_classes != reader.manifest.num_classes:
            self.converted.add(_ROI_LABELS)
        if layout.keypoints != joined.layout.keypoints:
            self.converted.add(KEYPOINTS)

    @lazy
    def fingerprint(self) -> int:
        """A number that identifies the store's content, and fits an int64."""
        return int(self.reader.manifest.job.id[:15], 16)

    @lazy
    def labels(self) -> NDArray[np.int64]:
        """The view's label for each of the store's, and then the view's number of classes."""
        labels = np.append(np.arange(self.reader.manifest.num_classes), self._joined.num_classes)
        labels[list(self._changes)] = list(self._changes.values())
        return labels

    def convert(self, path: str, values: NDArray) -> NDArray:
        """Give rows of a column, or a mask, the view's labels, dtype and number of keypoints."""
        if path not in self.converted:
            return values
        if path == KEYPOINTS:
            missing = self._joined.layout.keypoints - values.shape[1]
            return np.pad(values, [(0, 0), (0, missing), (0, 0)])
        if path in (LABELS, _ROI_LABELS):
            return self.labels[values].astype(values.dtype)
        dtype = np.dtype(self._joined.layout.arrays[path].dtype)
        ignored = dtype.type(np.iinfo(dtype).max)
        if path == SEMANTIC:  # Clipping takes the ignore index to the last entry.
            return np.append(self.labels[:-1].astype(dtype), ignored).take(values, mode="clip")
        return np.where(values == np.iinfo(values.dtype).max, ignored, values)
