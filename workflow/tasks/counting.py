"""Learn what the layout needs to know of the annotations that are kept, from as few as possible."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.batch_sources import BatchSource
from workflow.annotations.index.workers import Workers
from workflow.annotations.reading import MergedInput
from workflow.errors import InputError
from workflow.store.layout import mask_dtype

Sources = Callable[[NDArray[np.int64]], BatchSource]

_ANNOTATIONS_A_TASK = 50_000
_FIRST_TRIED = 16


def most_objects(data: MergedInput, source_of: Sources, workers: Workers) -> int:
    """A bound on the objects that any image keeps, which needs the same dtype as their number."""
    listed = data.extents.totals(data.extents.counts)
    crowded = data.order[listed[data.order] >= np.iinfo(np.uint8).max]
    crowded = crowded[np.argsort(-listed[crowded], kind="stable")]
    most, first = 0, np.count_nonzero(listed[crowded] > limits.MAX_OBJECTS_PER_IMAGE) + 1
    for images in crowded[:first], crowded[first:]:
        if mask_dtype(most) != np.uint8:
            break
        for part, (counts, _) in _count(images, listed, source_of, workers):
            if (most := max(most, int(counts.max()))) > limits.MAX_OBJECTS_PER_IMAGE:
                raise InputError(
                    f"{data.title}: image {data.images.ids[part[counts.argmax()]]!r} has {most:,} "
                    f"objects, and the limit is {limits.MAX_OBJECTS_PER_IMAGE:,}. Cut it into "
                    "tiles."
                )
    return most


def keeps_masks(data: MergedInput, source_of: Sources, workers: Workers) -> bool:
    """Whether a kept annotation is from a file with masks; or, if none is kept, any has them."""
    extents, columns = data.extents, data.files.columns
    if columns["has_masks"].all() or not columns["has_masks"].any():
        return bool(columns["has_masks"].any())
    listed = extents.totals(extents.counts)
    for has_masks in True, False:
        is_such = (columns["has_masks"] == has_masks) & ~columns["is_replaced"]
        images = data.order[extents.totals(is_such[extents.files])[data.order] > 0]
        for some in images[:_FIRST_TRIED], images[_FIRST_TRIED:]:
            if any(
                has_masks in kinds for _, (_, kinds) in _count(some, listed, source_of, workers)
            ):
                return has_masks
    return True


def _count(
    images: NDArray[np.int64], listed: NDArray[np.int64], source_of: Sources, workers: Workers
) -> Iterator[tuple[NDArray[np.int64], tuple[NDArray[np.int64], set[bool]]]]:
    """Yield some of the images at a time, with what `_count_kept` finds of them."""
    tasks = np.cumsum(listed[images]) // _ANNOTATIONS_A_TASK
    parts = np.split(images, np.flatnonzero(np.diff(tasks)) + 1) if len(images) else []
    found = workers.map(_count_kept, ((source_of(part),) for part in parts), [0] * len(parts))
    return zip(parts, found, strict=True)


def _count_kept(source: BatchSource) -> tuple[NDArray[np.int64], set[bool]]:
    """How many annotations each image keeps, and `has_masks` of the files that those are from."""
    batch = source.load()
    files = np.unique(batch.annotations.file).tolist()
    return np.diff(batch.object_offsets), {batch.origins[file].has_masks for file in files}
