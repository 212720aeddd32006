"""A store's masks as polygons that rasterise back to the same pixels, by pycocotools' rule."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.masks.polygons import Polygons
from workflow.kernels.masks.rle import Runs, spans_to_text
from workflow.kernels.masks.spans import Spans
from workflow.kernels.masks.tracing import join_rings, trace
from workflow.kernels.ragged import owners_of
from workflow.store.reader import StoreReader


def mask_polygons(reader: StoreReader, partition: int, as_one: bool = False) -> Polygons:
    """The polygons of a partition's objects: one for each part or, if `as_one`, for each object.

    An object's annotated polygons are kept if they give its mask, since they are far shorter than
    a traced outline. An empty mask has none. Vertices are inside the image, on fifths of a pixel.
    """
    images = reader.manifest.layout.images_in(partition)
    image = owners_of(reader.rows("objects/offsets", partition, 0, images + 1))
    heights, widths = np.array(reader.sizes(partition), np.int64)[image].T.copy()
    edges = reader.rows("objects/rle_offsets", partition, 0, len(image) + 1)
    text = reader.rows("objects/rle", partition, 0, edges[-1])
    runs = Runs.from_text(text, edges)
    capacity, covered = runs.measure(heights)
    if ((covered != heights * widths) & (capacity > 0) | (covered < 0)).any():
        raise reader.damaged("objects/rle", partition, "a mask does not fit its image")
    runs.rasterise(heights, masks := Spans.reserve(capacity), capacity)

    annotated = stored_polygons(reader, partition, len(image))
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


def stored_polygons(reader: StoreReader, partition: int, count: int) -> Polygons:
    """The polygons of a partition's `count` objects, as they were annotated."""
    rings = reader.rows("objects/polygon_offsets", partition, 0, count + 1)
    offsets = reader.rows("objects/vertex_offsets", partition, 0, rings[-1] + 1)
    vertices = reader.rows("objects/vertices", partition, 0, offsets[-1])
    if (np.diff(offsets) < 3).any() or not np.isfinite(vertices).all():
        raise reader.damaged("objects/vertices", partition, "these are not polygons")
    return Polygons(vertices.astype(np.float64), offsets, rings)


def _rasterised(polygons: Polygons, heights: NDArray[np.int64], widths: NDArray[np.int64]) -> Spans:
    capacity, _ = polygons.measure(widths)
    polygons.rasterise(heights, widths, spans := Spans.reserve(capacity), capacity)
    return spans


def _split(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> list[bytes]:
    whole = text.tobytes()
    return [whole[start:stop] for start, stop in pairwise(offsets.tolist())]
