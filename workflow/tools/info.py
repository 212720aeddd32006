"""Describe a store without reading any of its arrays."""

from typing import Any

import msgspec

from workflow.config import Config
from workflow.dataset.class_statistics import NOT_GATHERED
from workflow.dataset.class_table import cells, class_rows, share_as_text
from workflow.io.urls import shown
from workflow.store.description import describe_contents, describe_size
from workflow.store.layout import INSTANCE, SEMANTIC
from workflow.store.manifest import Manifest
from workflow.wording import printable

_COLUMNS = (
    "label", "objects", "crowds", "small", "medium", "large", "images", "rois", "pixel_share",
    "name",
)  # fmt: skip


def info_as_data(manifest: Manifest) -> dict[str, Any]:
    arrays, counts = manifest.layout.arrays, msgspec.structs.asdict(manifest.counts)
    if statistics := counts.pop("statistics"):
        statistics = msgspec.structs.asdict(statistics) | {"by_label": class_rows(manifest)}
    return msgspec.to_builtins(
        {
            "format_version": manifest.format_version,
            "written_by": manifest.written_by,
            **counts,
            "omissions": manifest.omissions,
            "size": manifest.size,
            "partitions": manifest.layout.partitions,
            "inputs": manifest.job.inputs,
            "image_folders": manifest.job.images,
            "settings": manifest.job.settings,
            "classes": manifest.classes,
            "statistics": statistics,
            "arrays": {
                path: {"dtype": spec.dtype, "shape": spec.shape} for path, spec in arrays.items()
            },
        }
    )


def info_as_text(store: str, manifest: Manifest) -> str:
    """Format what `info` prints. store: its name, without credentials."""
    job, arrays = manifest.job, manifest.layout.arrays
    lines = [
        f"{store} ({describe_size(manifest.size)}, format {manifest.format_version})",
        *describe_contents(manifest),
        *(f"Input: {source.name}, digest {source.sha256[:16]}" for source in job.inputs),
    ]
    if job.images:
        lines.append(f"Images: {', '.join(map(shown, job.images))}")
    lines += _statistics_lines(manifest)
    lines += [
        f"{path}: {arrays[path].dtype} {arrays[path].shape}"
        for path in (SEMANTIC, INSTANCE)
        if path in arrays
    ]
    defaults = Config().flat()
    changed = [
        f"{key} = {text.decode()}"
        for key, value in job.settings.items()
        if (text := msgspec.json.encode(value)) != msgspec.json.encode(defaults.get(key))
    ]
    lines.append(
        f"Settings: {', '.join([*changed, 'otherwise ' * bool(changed) + 'the defaults'])}"
    )
    return "\n".join(["\n  ".join(map(printable, lines)), *_class_table(manifest)])


def _statistics_lines(manifest: Manifest) -> list[str]:
    counts, statistics = manifest.counts, manifest.counts.statistics
    if statistics is None:
        return [f"No figures by class: {NOT_GATHERED}"]
    heights, widths = (
        " to ".join(f"{side:,}" for side in dict.fromkeys(sides))
        for sides in (statistics.heights, statistics.widths)
    )
    lines = [f"Sizes: {heights} high, {widths} wide, {statistics.pixels:,} pixels in all"]
    if ignored := statistics.ignored_pixels:
        lines.append(f"Ignored: {share_as_text(ignored / statistics.pixels)} of the pixels")
    if counts.rois:
        positive = int(statistics.columns()["rois"].sum())
        lines.append(
            f"RoIs: {positive:,} positive, {counts.rois - positive:,} background, "
            f"{counts.rois / counts.images:,.1f} an image"
        )
    return lines


def _class_table(manifest: Manifest) -> list[str]:
    """Format the table. Names come last, where wide or right-to-left text shifts no column."""
    rows = class_rows(manifest)
    if not rows:
        return []
    table = cells(rows, [key for key in _COLUMNS if key in rows[0]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["", *("  ".join(["", *map(str.rjust, row[:-1], widths), row[-1]]) for row in table)]
