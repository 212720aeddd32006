"""Refuse contents that no job writes, whatever their checksums say. Kernels check no bounds."""

import math
import re
import zlib

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.config import Config
from workflow.schema import COLUMNS, KEYPOINTS, PIXEL_FORMATS, Level
from workflow.store.codec import Damaged
from workflow.store.layout import INSTANCE, MASK_TARGETS, PIXELS, SEMANTIC, ArraySpec, column_spec
from workflow.store.manifest import Manifest

Bounds = dict[str, tuple[float, float]]

_MASK_DTYPES = ("uint8", "uint16", "uint32")
_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}
_MOST_CHUNK_VALUES = _MOST_SLOTS = 2**26
_least, _most = np.minimum.reduce, np.maximum.reduce  # `min` and `max`, without their wrappers


def check_manifest(manifest: Manifest) -> None:
    """Raise Damaged, or msgspec's ValidationError."""
    layout, sections = manifest.layout, dict[str, dict]()
    for key, value in manifest.job.settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    config = msgspec.convert(sections, Config)
    if manifest.format_version != manifest.job.format_version or manifest.format_version < 1:
        raise Damaged("its format version is not its job's")
    if min(layout.images, layout.partition_size) < 1:
        raise Damaged("it has no images")
    if not all(0 <= each.label <= limits.MAX_LABEL for each in manifest.classes):
        raise Damaged("a label is out of range")
    for path, column in COLUMNS.items():
        is_optional = column.level == Level.ROI and config.targets.rois == "none"
        is_optional |= path == "images/folder" and len(manifest.job.images) < 2
        is_optional |= column.is_optional and not (
            path == PIXEL_FORMATS and PIXELS in layout.arrays
        )
        if path not in layout.arrays and column.missing is None and not is_optional:
            raise Damaged(f"it lacks {path}")
    for path, spec in layout.arrays.items():
        if not _is_usable(spec) or not _is_as_declared(path, spec, manifest, config):
            raise Damaged(f"it misdescribes {path}")
    if statistics := manifest.counts.statistics:
        try:
            labels = statistics.columns()["label"]
        except (zlib.error, ValueError):
            raise Damaged("its statistics cannot be decoded") from None
        if not ((labels >= 0) & (labels < max(manifest.num_classes, 1))).all():
            raise Damaged("its statistics are of other labels")


def _is_usable(spec: ArraySpec) -> bool:
    lengths = set(map(len, (spec.dimensions, spec.shape, spec.chunk, spec.chunks_per_shard)))
    return (
        len(lengths) == 1
        and min((*spec.chunk, *spec.chunks_per_shard), default=0) > 0
        and math.prod(spec.chunk) <= _MOST_CHUNK_VALUES
        and spec.slots <= _MOST_SLOTS
    )


def _is_as_declared(path: str, spec: ArraySpec, manifest: Manifest, config: Config) -> bool:
    size = manifest.layout.partition_size
    if path in (SEMANTIC, INSTANCE):
        return (
            spec.dtype in _MASK_DTYPES
            and spec.dimensions == ("image", "y", "x", "channel")
            and (spec.chunk[0], spec.chunk[3], spec.chunks_per_shard[0]) == (1, 1, size)
            and 0 <= spec.fill <= np.iinfo(spec.dtype).max
        )
    if path == PIXELS:
        return (
            spec.dtype in _DTYPES
            and spec.dimensions == ("image", "y", "x", "band")
            and (spec.chunk[0], spec.chunk[3], spec.chunks_per_shard[0]) == (1, spec.shape[3], size)
        )
    if path not in COLUMNS and path != MASK_TARGETS:  # a later release's, which is not read here
        return spec.dtype in _DTYPES and spec.fill == 0 and bool(re.fullmatch(r"\w+/\w+", path))
    open_axis = spec.shape[2] if path == KEYPOINTS and len(spec.shape) > 2 else 1
    if not 0 < open_axis <= limits.MAX_KEYPOINTS:
        return False
    due = column_spec(
        path,
        manifest.layout.images,
        size,
        config,
        open_axis=open_axis,
        is_format_1=manifest.format_version == 1,
    )
    return msgspec.structs.replace(spec, shape=due.shape) == due


def value_bounds(manifest: Manifest) -> Bounds:
    """The least and the greatest value of the columns that have such limits, by path."""
    bounds = {path: column.bounds for path, column in COLUMNS.items() if column.bounds}
    bounds |= {
        path: (0, 1) for path, spec in manifest.layout.arrays.items() if spec.dtype == "bool"
    }
    return bounds | {
        "images/folder": (0, len(manifest.job.images) - 1),
        "objects/labels": (0, manifest.num_classes - 1),
        "rois/labels": (0, manifest.num_classes),
    }


def check_rows(path: str, rows: NDArray, bounds: Bounds) -> None:
    """rows: at least one, of the column at `path`. NaN is within no bounds."""
    if path in bounds:
        values = rows.view(np.uint8) if rows.dtype == np.bool_ else rows
        if not bounds[path][0] <= _least(values, None) <= _most(values, None) <= bounds[path][1]:
            raise Damaged("it holds values that are out of range")
    elif path in _OFFSETS and (rows.item(0) < 0 or (rows[1:] < rows[:-1]).any()):
        raise Damaged("its offsets do not rise")


_OFFSETS = {path for path, column in COLUMNS.items() if column.is_offsets}
