"""The table of classes that `info` prints and a notebook shows."""

import html
from collections.abc import Callable
from typing import Any

from workflow.dataset.class_statistics import NOT_GATHERED, ClassStatistics
from workflow.store.description import describe_contents
from workflow.store.layout import SEMANTIC
from workflow.store.manifest import Manifest
from workflow.wording import printable

_COUNTS = ("objects", "crowds", "small", "medium", "large", "images", "rois", "pixels")
_HEADINGS = {"rois": "RoIs", "pixel_share": "pixels"}
_NOTEBOOK_COLUMNS = ("label", "name", "objects", "images", "pixel_share")
_NOTEBOOK_ROWS = 10

Row = dict[str, Any]


def class_rows(manifest: Manifest) -> list[Row]:
    """A row for each label that has a name, with the statistics that the store has."""
    names = {entry.label: entry.name for entry in manifest.classes}
    has_masks = SEMANTIC in manifest.layout.arrays
    if has_masks and manifest.job.settings["masks.unlabelled"] == "background":
        names = {0: "background"} | names
    rows: list[Row] = [{"label": label, "name": name} for label, name in names.items()]
    if manifest.counts.statistics is None:
        return rows
    statistics = ClassStatistics.of("", manifest.counts.statistics, max(names, default=0) + 1)
    absent = ["pixels"] * (not has_masks) + ["rois"] * ("rois/boxes" not in manifest.layout.arrays)
    for row in rows:
        row |= {key: getattr(statistics, key).item(row["label"]) for key in _COUNTS}
        if has_masks:
            row["pixel_share"] = row["pixels"] / max(statistics.total_pixels, 1)
        for key in absent:
            del row[key]
    return rows


def share_as_text(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"


def cells(rows: list[Row], keys: list[str]) -> list[list[str]]:
    """The headings, and then each row's values, as text."""
    formats: dict[str, Callable[[Any], str]]
    formats = {"name": printable, "label": str, "pixel_share": share_as_text}
    body = [[formats.get(key, "{:,}".format)(row[key]) for key in keys] for row in rows]
    return [[_HEADINGS.get(key, key) for key in keys], *body]


def table_as_html(manifest: Manifest) -> str:
    """Describe the store, and list the classes with the most objects."""
    rows = class_rows(manifest)
    shown = sorted(rows, key=lambda row: -row.get("objects", 0))[:_NOTEBOOK_ROWS]
    headings, *body = cells(shown, [key for key in _NOTEBOOK_COLUMNS if rows and key in rows[0]])
    notes = [f"and {len(rows) - len(shown):,} more labels"] * (len(rows) > len(shown))
    notes += [f"No statistics: {NOT_GATHERED}."] * (manifest.counts.statistics is None)

    def tagged(tag: str, texts: list[str]) -> str:
        return "".join(f'<{tag} dir="auto">{html.escape(text)}</{tag}>' for text in texts)

    lines = [tagged("th", headings), *(tagged("td", row) for row in body)]
    # These CSS classes keep Jupyter from taking the text between two dollar signs for a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{tagged("div", describe_contents(manifest))}'
        f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>{tagged('div', notes)}</div>"
    )
