"""Describe a store without reading any of its arrays."""

from typing import Any

import msgspec

from workflow.config import Config
from workflow.store.description import describe_contents, describe_size
from workflow.store.layout import INSTANCE, SEMANTIC
from workflow.store.manifest import Manifest

_CLASSES_SHOWN = 8


def info_as_data(manifest: Manifest) -> dict[str, Any]:
    arrays = manifest.layout.arrays
    return msgspec.to_builtins(
        {
            "format_version": manifest.format_version,
            "written_by": manifest.written_by,
            **msgspec.structs.asdict(manifest.counts),
            "omissions": manifest.omissions,
            "size": manifest.size,
            "partitions": manifest.layout.partitions,
            "inputs": manifest.job.inputs,
            "image_folders": manifest.job.images,
            "settings": manifest.job.settings,
            "classes": manifest.classes,
            "arrays": {
                path: {"dtype": spec.dtype, "shape": spec.shape} for path, spec in arrays.items()
            },
        }
    )


def info_as_text(store: str, manifest: Manifest) -> str:
    job, arrays = manifest.job, manifest.layout.arrays
    lines = [
        f"{store} ({describe_size(manifest.size)}, format {manifest.format_version})",
        *describe_contents(manifest),
        *(f"Input: {source.name!r}, SHA-256 {source.sha256[:16]}" for source in job.inputs),
    ]
    if job.images:
        lines.append(f"Images: {', '.join(job.images)}")
    shown = [f"{entry.label} {entry.name!r}" for entry in manifest.classes[:_CLASSES_SHOWN]]
    more = ", ..." if len(manifest.classes) > len(shown) else ""
    lines.append(f"Classes ({len(manifest.classes):,}): {', '.join(shown)}{more}")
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
    return "\n  ".join(lines)
