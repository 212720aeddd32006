"""The task that renders and writes one partition."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.objects import Objects, build_objects
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.fields import as_json_list
from workflow.formats.documents import Role
from workflow.formats.keypoints import as_keypoints
from workflow.io.image_folder import ImageFolder
from workflow.kernels.backend import Backend
from workflow.kernels.codecs.zstd_text import encode_rle_text
from workflow.kernels.masks.coverage import Coverage
from workflow.kernels.masks.merge import KEEP_OVERLAPS
from workflow.kernels.masks.rle import spans_to_text
from workflow.kernels.ragged import offsets_of
from workflow.memory import keep_freed_memory
from workflow.ops.painting import make_palette, painting_order
from workflow.problems import Problem
from workflow.schema import ATTRIBUTES, KEYPOINTS, METADATA, PIXEL_FORMATS
from workflow.store.layout import (
    INSTANCE,
    MASK_TARGETS,
    PIXELS,
    SEMANTIC,
    ArraySpec,
    Layout,
    list_tiles,
)
from workflow.store.manifest import Counts, Record
from workflow.store.shards import Chunks, column_frames, column_shards, tile_shards
from workflow.store.writer import StoreWriter
from workflow.tasks.class_counts import gather_statistics, semantic_labels
from workflow.tasks.cluster.devices import DeviceChoice, on_a_device
from workflow.tasks.pixel_tiles import write_pixels
from workflow.tasks.roi_targets import mask_target_frames, roi_columns


@dataclass(frozen=True)
class JobContext:
    """What all of a job's tasks share. folders: of the images, if their pixels are stored."""

    title: str
    job_id: str
    config: Config
    layout: Layout
    background_label: int
    writer: StoreWriter
    device: DeviceChoice
    folders: list[ImageFolder]


def write_partition(
    context: JobContext, partition: int, batch: Batch, earlier_problems: list[Problem]
) -> str:
    """Publish the partition's shards, then its record. It is safe to run this twice at once.

    Returns the name of the device that did the work.
    """
    keep_freed_memory()  # The worker may be new to this job.
    render = partial(_render, context, partition, batch, earlier_problems)
    shards, record, device = on_a_device(context.device, context.job_id, render)
    # Each shard's frames are freed once they are joined, and make room for the next shard.
    written = context.writer.write_shards(shards.pop(0) for _ in range(len(shards)))
    if PIXELS in (arrays := context.layout.arrays):
        tiles, formats = write_pixels(
            context.writer, arrays[PIXELS], partition, batch.images, context.folders
        )
        text, spec = _as_text(formats), arrays[PIXEL_FORMATS]
        record.rows[PIXEL_FORMATS] = len(text)
        column = column_shards(spec, partition, column_frames(spec, text))
        written |= tiles | context.writer.write_shards((PIXEL_FORMATS, each) for each in column)
    context.writer.write_record(partition, msgspec.structs.replace(record, shards=written))
    return device


def _render(
    context: JobContext, partition: int, batch: Batch, earlier_problems: list[Problem],
    backend: Backend,
) -> tuple[list[tuple[str, Chunks]], Record, str]:  # fmt: skip
    """Each array's shards, the record without them, and the device's name."""
    config, arrays = context.config, context.layout.arrays
    frames, rows = {}, {}
    painted, findings = build_objects(context.title, batch, config, backend)
    objects = painted.without_voids()
    problems = earlier_problems + findings.problems
    columns = _columns(batch, objects) | {"input/problems": _as_text(problems)}
    columns |= _optional_columns(batch, objects, context.layout)
    shards: list[tuple[str, Chunks]] = []
    coverage, positives = None, np.zeros(0, np.int64)
    if SEMANTIC in arrays:
        shards, coverage = _mask_shards(context, partition, batch, painted, backend)
    if config.targets.rois != "none":
        table, masked = roi_columns(
            batch, objects, config.targets, context.background_label, backend
        )
        columns |= table
        positives = table["rois/labels"][table["rois/matches"] >= 0].astype(np.int64)
    if MASK_TARGETS in arrays:
        rows[MASK_TARGETS] = len(masked.boxes)
        frames[MASK_TARGETS] = mask_target_frames(
            objects, masked, config.targets, arrays[MASK_TARGETS], backend
        )
    for path, values in columns.items():
        if path in arrays:
            rows[path], frames[path] = len(values), _frames(path, arrays[path], values)

    for path, chunks in frames.items():
        shards += [(path, each) for each in column_shards(arrays[path], partition, chunks)]
    counts = Counts(
        images=len(batch.images),
        objects=len(objects.labels),
        rois=rows.get("rois/boxes", 0),
        mask_targets=rows.get(MASK_TARGETS, 0),
        problems=dict(Counter(problem.kind for problem in problems)),
        statistics=gather_statistics(batch.images, painted, coverage, positives, config),
    )
    return shards, Record(context.job_id, {}, rows, counts, findings.tally()), backend.name


def _frames(path: str, spec: ArraySpec, values: NDArray) -> list[bytes]:
    if path == "objects/rle":
        return encode_rle_text(values, spec.rows_chunk[0], partial(column_frames, spec))
    return column_frames(spec, values)


def _as_text(values: Any) -> NDArray[np.uint8]:
    return np.frombuffer(msgspec.json.encode(values), np.uint8)


def _columns(batch: Batch, objects: Objects) -> dict[str, NDArray]:
    rle, rle_offsets = spans_to_text(objects.spans, objects.heights, objects.widths)
    return {
        "images/height": batch.images.heights,
        "images/width": batch.images.widths,
        "images/folder": batch.images.folders,
        "images/id": _as_text(batch.images.ids),
        "images/file_name": _as_text(batch.images.file_names),
        "objects/offsets": objects.offsets,
        "objects/id": np.frombuffer(objects.annotation_ids.as_list(), np.uint8),
        "objects/boxes": objects.boxes,
        "objects/labels": objects.labels,
        "objects/is_stuff": objects.roles == Role.STUFF,
        "objects/has_mask": objects.has_mask,
        "objects/rle_offsets": rle_offsets,
        "objects/rle": rle,
        "objects/polygon_offsets": objects.polygons.ring_offsets,
        "objects/vertex_offsets": objects.polygons.vertex_offsets,
        "objects/vertices": objects.polygons.vertices,
        **{f"images/{name}": column for name, column in batch.images.columns.items()},
        **{f"objects/{name}": column for name, column in objects.columns.items()},
    }


def _optional_columns(batch: Batch, objects: Objects, layout: Layout) -> dict[str, NDArray]:
    columns: dict[str, NDArray] = {}
    if METADATA in layout.arrays:
        columns[METADATA] = np.frombuffer(as_json_list(batch.metadata), np.uint8)
    if ATTRIBUTES in layout.arrays:
        columns[ATTRIBUTES] = np.frombuffer(as_json_list(objects.attributes.split()), np.uint8)
    if KEYPOINTS in layout.arrays:
        columns[KEYPOINTS] = as_keypoints(objects.keypoints, layout.keypoints)
    return columns


def _mask_shards(
    context: JobContext, partition: int, batch: Batch, objects: Objects, backend: Backend
) -> tuple[list[tuple[str, Chunks]], Coverage]:
    config, arrays = context.config, context.layout.arrays
    _, height, width, _ = arrays[SEMANTIC].chunk
    tiles = list_tiles(batch.images.heights, batch.images.widths, (height, width))
    overlap = config.masks.overlap
    is_thing, is_void = objects.roles == Role.THING, objects.roles == Role.VOID
    order = painting_order(
        overlap, 2 * objects.image + is_thing, objects.labels, objects.is_crowd, objects.pixels
    )
    if config.masks.z_order and objects.z_order.any():
        order = order[np.lexsort((objects.z_order[order], objects.image[order]))]
    labels = semantic_labels(objects, config)
    palettes = {SEMANTIC: make_palette(labels, arrays[SEMANTIC].dtype, arrays[SEMANTIC].fill)}
    if INSTANCE in arrays:
        before = offsets_of(~is_void)
        numbers = np.where(
            is_void, -1, (before[1:] - before[objects.offsets[objects.image]]) * is_thing
        )
        palettes[INSTANCE] = make_palette(numbers, arrays[INSTANCE].dtype)
    frames, coverage = backend.mask_frames(
        objects.painted, order, objects.offsets, tiles, (height, width),
        is_thing if overlap == "ignore" else KEEP_OVERLAPS, list(palettes.values()),
    )  # fmt: skip
    shards = [
        (path, each)
        for path, tile_frames in zip(palettes, frames, strict=True)
        for each in tile_shards(arrays[path], partition, tiles, tile_frames)
    ]
    return shards, coverage
