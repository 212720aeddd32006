"""A store's masks as polygons that rasterise back to the same pixels, by pycocotools' rule."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.view_masks import object_masks
from workflow.dataset.views import View
from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import spans_to_text
from workflow.kernels.masks.spans import Spans
from workflow.kernels.masks.tracing import join_rings, trace
from workflow.kernels.ragged import owners_of


def mask_polygons(view: View, as_one: bool = False) -> Polygons:
    """The polygons of a view's objects: one for each part or, if `as_one`, for each object.

    An object's annotated polygons are kept if they give its mask, since they are far shorter than
    a traced outline. An empty mask has none. Vertices are inside the image, on fifths of a pixel.
    """
    masks, heights, widths, text, edges = object_masks(view)
    annotated = _stored_polygons(view)
    limits = np.stack([widths, heights], axis=1)[owners_of(annotated.ring_offsets)]
    # pycocotools rounds to this grid, so a vertex on it survives being written as text.
    snapped = np.trunc(5 * annotated.vertices + 0.5) / 5
    annotated.vertices = snapped.clip(0, limits[owners_of(annotated.vertex_offsets)]) + 0.0
    annotated = join_rings(annotated) if as_one else annotated
    redrawn = _split(*spans_to_text(_rasterised(annotated, heights, widths), heights, widths))
    is_kept = np.array(list(map(bytes.__eq__, redrawn, _split(text, edges))), np.bool_)
    is_kept &= masks.stop > masks.start

    traced = trace(Spans(masks.table, masks.start, np.where(is_kept, masks.start, masks.stop)))
    kept = annotated.select(is_kept)
    kept.ring_offsets = kept.ring_offsets[np.append(0, is_kept.cumsum())]
    return kept.joined(join_rings(traced) if as_one else traced)


def _stored_polygons(view: View) -> Polygons:
    """The objects' polygons, as they were annotated."""
    rings, offsets = view.read("objects/polygon_offsets"), view.read("objects/vertex_offsets")
    vertices = view.read("objects/vertices")
    is_bad = np.diff(offsets) < 3
    if not np.isfinite(vertices).all():
        is_bad[owners_of(offsets)[~np.isfinite(vertices).all(axis=1)]] = True
    if is_bad.any():
        image = view.object_images().item(owners_of(rings)[is_bad.argmax()])
        raise view.damaged("objects/vertices", image, "these are not polygons")
    return Polygons(vertices.astype(np.float64), offsets, rings)


def _rasterised(polygons: Polygons, heights: NDArray[np.int64], widths: NDArray[np.int64]) -> Spans:
    capacity, _ = polygons.measure(widths)
    polygons.rasterise(heights, widths, spans := Spans.reserve(capacity), capacity)
    return spans


def _split(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> list[bytes]:
    whole = text.tobytes()
    return [whole[start:stop] for start, stop in pairwise(offsets.tolist())]
