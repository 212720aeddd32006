"""Describe a store, without reading any of its arrays; or a view."""

from typing import Any

import msgspec

from workflow.config import Config
from workflow.dataset import Dataset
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


def info_as_data(dataset: Dataset) -> dict[str, Any]:
    manifest, stores = dataset._summary, _stores(dataset)
    counts = msgspec.structs.asdict(manifest.counts)
    if statistics := counts.pop("statistics"):
        statistics = msgspec.structs.asdict(statistics) | {"by_label": class_rows(manifest)}
    data = {
        **counts,
        "inputs": [source for store in stores.values() for source in store.job.inputs],
        "image_folders": [folder for store in stores.values() for folder in store.job.images],
        "settings": manifest.job.settings,
        "classes": manifest.classes,
        "statistics": statistics,
    }
    if not dataset._view.is_whole_store:
        del statistics["voids"], statistics["stacked"]  # Only stores count them.
        return msgspec.to_builtins({"view_of": list(stores), **data})
    return msgspec.to_builtins(
        {
            "format_version": manifest.format_version,
            "written_by": manifest.written_by,
            "omissions": manifest.omissions,
            "size": manifest.size,
            "partitions": manifest.layout.partitions,
            **data,
            "arrays": {
                path: {"dtype": spec.dtype, "shape": spec.shape}
                for path, spec in manifest.layout.arrays.items()
            },
        }
    )


def info_as_text(name: str, dataset: Dataset) -> str:
    """Format what `info` prints. name: the store's or the view's, without credentials."""
    manifest, stores, is_store = dataset._summary, _stores(dataset), dataset._view.is_whole_store
    job, arrays = manifest.job, manifest.layout.arrays
    kind = f"{'tiles' if dataset._view.is_tiled else 'a view'} of {' and '.join(stores)}"
    if is_store:
        kind = f"{describe_size(manifest.size)}, format {manifest.format_version}"
    lines = [f"{name} ({kind})", *describe_contents(manifest)]
    for own in (store.job for store in stores.values()):
        lines += [f"Input: {source.name}, digest {source.sha256[:16]}" for source in own.inputs]
        if own.images:
            lines.append(f"Images: {', '.join(map(shown, own.images))}")
    lines += _statistics_lines(manifest)
    lines += [
        f"{path}: {arrays[path].dtype}" + f" {arrays[path].shape}" * is_store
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


def _stores(dataset: Dataset) -> dict[str, Manifest]:
    return {reader.root: reader.manifest for reader, _ in dataset._view.opened}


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
