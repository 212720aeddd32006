"""Convert a model's predictions on tiles to COCO results on their whole images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workflow.dataset.dataset_info import DatasetInfo
from workflow.dataset.evaluation.predictions import image_results
from workflow.dataset.tiles.merged_results import Result, merge_results
from workflow.dataset.tiles.tile_views import TileView
from workflow.ops.arrays import Call

_IOU = 0.5


def tile_results(
    view: TileView,
    images: DatasetInfo,
    predictions: Iterable[Mapping[str, Any]],
    origins: Iterable[Any],
    normalised: bool,
    merge: bool,
) -> list[Result]:
    """images: of `view.whole_images`. The other arguments are `Tiles.to_coco_results`'s."""
    call, results, given = Call("to_coco_results"), [], defaultdict(set)
    for image, tile, geometry, own in image_results(call, images, predictions, origins, normalised):
        rows, columns = geometry.shown
        given[image].add((tile, window := (columns.start, rows.start, columns.stop, rows.stop)))
        for result in own:
            result["tile"], result["window"] = tile, window
        results += own
    if not merge:
        return results
    counts = np.bincount(view.owners)
    for image, tiles in given.items():
        if len(tiles) < counts[image]:
            raise call.error(
                f"only {len(tiles):,} of the {counts[image]:,} tiles of the image "
                f"{images._image_ids[image]!r} are here, so the objects that they share with the "
                "others cannot be merged. Give all of them in one call; or convert each batch "
                "with merge=False, and give all its results to merge_results."
            )
    return merge_results(results, _IOU)
