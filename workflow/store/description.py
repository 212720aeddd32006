"""A store's contents in words."""

from workflow.problems import counted, describe_counts
from workflow.store.manifest import Manifest


def describe_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def describe_contents(manifest: Manifest) -> list[str]:
    """The counts, then what was left out and why."""
    counts = manifest.counts
    totals = [
        counted(counts.images, "image"),
        counted(counts.objects, "object"),
        counted(counts.rois, "RoI"),
        counted(counts.mask_targets, "mask target"),
    ]
    lines = [", ".join(totals)]
    if manifest.empty_images_skipped:
        skipped = counted(manifest.empty_images_skipped, "image")
        lines.append(f"Left out: {skipped} without objects (images.skip_empty)")
    return lines + describe_counts(counts.problems)
