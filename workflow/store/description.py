"""Describe a store's contents in words."""

from workflow.problems import describe_counts
from workflow.store.layout import SEMANTIC
from workflow.store.manifest import Manifest
from workflow.wording import counted

_MOST_NAMES = 20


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
    omitted = manifest.omissions
    notes = [
        (omitted.empty_images, "image", "Left out: {} without objects (images.skip_empty)"),
        (omitted.unchosen_images, "image", "Left out: {} not in the subset"),
        (omitted.proposals, "proposal", 'Left out: {} invalid (objects.invalid = "skip")'),
        (omitted.images_without_proposals, "image", "Noted: {} without proposals"),
    ]
    lines = [line.format(counted(count, noun)) for count, noun, line in notes if count]
    if any(key.startswith("masks.rename") and to for key, to in manifest.job.settings.items()):
        names = [repr(each.name) for each in manifest.classes]
        more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        lines.insert(0, f"Classes after renaming: {', '.join(names[:_MOST_NAMES])}{more}")
    if SEMANTIC not in manifest.layout.arrays:
        lines.insert(0, "The input has no masks, so this is a store of boxes, without mask arrays")
    return [", ".join(totals), *lines, *describe_counts(counts.problems)]
