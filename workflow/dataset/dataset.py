"""A store, or a view of stores, as a sequence of samples."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.class_statistics import Measure, Weighting
from workflow.dataset.class_table import table_as_html
from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.evaluation.ground_truth import coco_document
from workflow.dataset.lazy import lazy
from workflow.dataset.mask_arrays import masks_as_dask
from workflow.dataset.samples.sample import Sample
from workflow.dataset.samples.sources import Source
from workflow.dataset.selecting import as_values, indexed, out_of_range, with_classes, with_ids
from workflow.dataset.splitting import split_view
from workflow.dataset.tiles.tile_views import Tile, TileView
from workflow.dataset.tiles.tiling import tile_view
from workflow.dataset.views import View, as_array
from workflow.errors import ConfigError, InputError
from workflow.ids import Id
from workflow.io.locations import Location
from workflow.store.layout import SEMANTIC
from workflow.store.saved_views import Tiling, save_view


class Dataset(DatasetInfo):
    """The images of a finished store, or a view of some. It can be pickled, forked and shared
    between threads.

    Every list, dict and array that it returns is the caller's own.
    """

    def __repr__(self) -> str:
        if not self._view.is_whole_store:  # Counting its objects would read the store.
            return f"<Dataset of {len(self):,} images: {self.location}>"
        return f"<Dataset of {len(self):,} images and {self._manifest.counts.objects:,} objects>"

    def _repr_html_(self) -> str:
        return table_as_html(self._summary)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray) -> Self: ...
    def __getitem__(self, index: Any) -> Sample | Self:
        """A sample; or a view, for a slice, a list of positions or a boolean for each image."""
        count = self._count
        if type(index) is not int:
            if isinstance(index, slice):
                return type(self)(self._view.take(index))
            if getattr(index, "ndim", 0) or not hasattr(index, "__index__"):
                return type(self)(self._view.take(indexed(index, count)))
            index = operator.index(index)
        if not 0 <= index < count:
            if not -count <= index < 0:
                raise out_of_range(index, count)
            index += count
        return self._sample(index)

    def _sample(self, index: int) -> Sample:
        return Sample(Source(self, index, {}), {"dataset": self, "index": index})

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def read(self, indices: Iterable[int], *attributes: str) -> list[Sample]:
        """Read these samples and load the named attributes. From a URL they are fetched together.

        attributes: such as "semantic" or "rois.mask_targets".
        """
        getters = [operator.attrgetter(name) for name in attributes]
        with self._view.mapping() as each:
            samples = list(each(self.__getitem__, indices))
            list(each(lambda pair: pair[0](pair[1]), product(getters, samples)))
        return samples

    def by_id(self, image_id: Id) -> Sample:
        """The image with this id in the annotation file."""
        positions = self._id_index.positions(image_id)
        if not positions:
            raise KeyError(f"No image has the id {image_id!r}; image_ids lists them.")
        if len(positions) > 1 and np.ptp(self._view.take(np.array(positions)).stored_images()):
            raise KeyError(
                f"Several images have the id {image_id!r}; image_ids gives their positions."
            )
        return self[positions[0]]

    def select(
        self,
        classes: Iterable[str | int] | str | int | None = None,
        ids: Iterable[Id] | Id | None = None,
    ) -> Self:
        """A view of the images that meet every condition given. They keep all their objects.

        classes: names or labels, of which an image needs one. ids: the view is in their order.
        """
        positions = np.arange(len(self)) if ids is None else with_ids(self, as_values(ids))
        if classes is not None:
            positions = positions[np.isin(positions, with_classes(self, as_values(classes)))]
        return self[positions]

    def split(
        self,
        share: float | Sequence[float],
        seed: int = 0,
        *,
        stratify: bool = False,
        groups: Iterable[Any] | Callable[[Sample], Any] | None = None,
    ) -> tuple[Self, ...]:
        """Divide the images at random into two views, or into one for each of several shares.

        The first has `round(share * len(self))` images, as nearly as groups allow. Each keeps this
        data set's order, and an image's repeats or tiles stay together.

        stratify: give each view its share of every class's images.
        groups: a key for each image, or a function of a sample that gives one. Images with the
            same key stay together.
        """
        if isinstance(groups, str | Mapping):
            raise ConfigError(
                "split: give groups as a list with a key for each image, or as a function, such "
                'as lambda s: s.metadata["video_id"].'
            )
        keys = map(groups, self) if callable(groups) else groups
        listed = None if keys is None else as_values(keys)
        return tuple(map(type(self), split_view(self._view, share, seed, stratify, listed)))

    def tiles(
        self,
        size: int | tuple[int, int],
        overlap: float | tuple[float, float] = 0.2,
        *,
        pad: bool = False,
        keep_empty: bool | float = True,
        min_visibility: float = 0.0,
        seed: int = 0,
    ) -> "Tiles":
        """A view with a sample for each tile, row by row. The last of a row moves inwards.

        size: a side, or the height and width. overlap: a share of that, or an integer of pixels.
        pad: fill up the tiles of a smaller image, with black and the ignore index.
        keep_empty: whether tiles without objects stay, or the share that does, drawn with `seed`.
        min_visibility: the share of an object's mask, or else of its box, that a tile must show.
        """
        return Tiles(tile_view(self._view, size, overlap, pad, keep_empty, min_visibility, seed))

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write a small JSON file that opens as this view, wherever a store is accepted.

        overwrite: replace the file even if it is not an earlier view.
        """
        stores = [(reader.location, reader.manifest) for reader, _ in self._view.opened]
        save_view(path, stores, as_array(self._view.rows), self._tiling(), overwrite)

    def _tiling(self) -> Tiling | None:
        return None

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
        return masks_as_dask(self._view, path, crop)

    def class_weights(
        self, method: Weighting = "median-frequency", by: Measure = "pixels"
    ) -> NDArray[np.float32]:
        """Weights (num_classes,) that balance a loss; 0 for a label that does not occur."""
        return self._statistics.weights(method, by)


class Tiles(Dataset):
    """Tiles of images. A sample is a crop of its image, and its `window` is x1 y1 x2 y2 there.

    Training, statistics and export take each tile as an image. Evaluation is on whole images.
    """

    _view: TileView

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} tiles: {self.location}>"

    def _sample(self, index: int) -> Sample:
        return Tile(self, index)

    def _tiling(self) -> Tiling:
        return self._view.frames, self._view.min_visibility

    @lazy
    def whole_images(self) -> Dataset:
        """The images that these tiles are from, each once, in the order of their first tiles."""
        return Dataset(self._view.whole_images)

    @property
    def windows(self) -> NDArray[np.int64]:
        """(N, 4), every tile's `window`."""
        return self._view.windows()

    def by_id(self, image_id: Id) -> Sample:
        raise KeyError(
            f"An id names an image, not a tile. Use select(ids=[{image_id!r}]) for its tiles, or "
            "whole_images.by_id."
        )

    def to_coco(self) -> dict[str, Any]:
        """The ground truth of `whole_images`, with all of their objects, uncut."""
        return self.whole_images.to_coco()

    def to_coco_results(
        self,
        predictions: Iterable[Mapping[str, Any]],
        origins: Iterable[Any],
        *,
        normalised: bool = False,
        merge: bool = True,
    ) -> list[dict[str, Any]]:
        """As for images, in the coordinates and ids of `whole_images`. Both may be iterators.

        merge: apply `merge_results`, which needs all the tiles of an image at once. Without it,
            each result has its `tile` and `window`, and batches may be converted one by one.
        """
        from workflow.dataset.tiles.tile_results import tile_results

        return tile_results(self._view, self.whole_images, predictions, origins, normalised, merge)

    def merge_results(
        self, results: Iterable[Mapping[str, Any]], iou: float = 0.5
    ) -> list[dict[str, Any]]:
        """Make one result of those that are one object in several tiles.

        results: from `to_coco_results(merge=False)`. iou: the least that two of one class must
            have where their tiles overlap.
        """
        from workflow.dataset.tiles.merged_results import merge_results

        return merge_results(results, iou)

    def stitch(self, predictions: Iterable[Any]) -> Iterator[NDArray[np.unsignedinteger]]:
        """Yield the label map (H, W) of each of `whole_images`, with overlaps blended.

        predictions: for each tile in order, integer labels (h, w) or floating scores
            (num_classes, h, w). Labels (h, w, 1), as `semantic` is, give (H, W, 1).
        A pixel that no tile covers is `ignore_index`.
        """
        from workflow.dataset.tiles.stitching import stitch

        return stitch(self._view, predictions)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view of one data set after another. An image may repeat.

    Classes are matched by name. The first's labels stay, and further classes follow them.
    """
    parts = list(datasets) if not isinstance(datasets, Dataset) else []
    if not parts or not all(isinstance(each, Dataset) for each in parts):
        raise InputError("concat: give it a list of data sets, each from workflow.open(store).")
    views = [each._view for each in parts]
    if any(view.is_tiled for view in views):
        return Tiles(TileView.concatenated(views))
    return Dataset(View.concatenated(views))
