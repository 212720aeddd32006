"""A contact sheet of some of a store's images."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, features

import workflow
from workflow.dataset import Dataset
from workflow.errors import ConfigError
from workflow.ids import Id
from workflow.io.image_folder import open_picture
from workflow.io.locations import Location, Locations
from workflow.io.staging import new_file, output_path
from workflow.problems import describe_counts
from workflow.tools import picking
from workflow.viz.panels import PAPER, SOFTWARE, Panels, as_png
from workflow.wording import counted, printable

_DEFAULT_COUNT = 12
_MIN_SIZE = 160
_MAX_PIXELS = 80_000_000  # of the images together; viewers refuse much more
_GAP = 16


@dataclass(frozen=True)
class Sheet:
    """The result of `preview`. image_ids: row by row. matching: how many met the conditions."""

    output: str
    image_ids: list[Id]
    matching: int
    notes: list[str]

    def __str__(self) -> str:
        shown = f"{len(self.image_ids):,} of {counted(self.matching, 'image')}"
        return "\n  ".join([f"Wrote {self.output} ({shown})", *map(printable, self.notes)])


def preview(
    store: Location,
    output: Location,
    *,
    ids: Sequence[Id] = (),
    classes: Sequence[str | int] = (),
    problems: bool | Sequence[str] = False,
    count: int | None = None,
    seed: int = 0,
    size: int = 480,
    images: Locations | None = None,
    plain: bool = False,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Sheet:
    """Draw images that meet every condition given, into the PNG `output`.

    classes: names or labels, of which an image needs one. problems: True, or some kinds.
    count: how many to draw at random; by default 12, or all of `ids`, in their order.
    size: an image's greatest width, in pixels.
    images: the images' folder, as for `open`. plain: leave the images out.
    overwrite: replace `output` even if it is not an earlier sheet.
    """
    if size < _MIN_SIZE or seed < 0 or (count is not None and count < 1):
        raise ConfigError(f"Give a size from {_MIN_SIZE}, a count from 1 and a seed from 0.")
    dataset = workflow.open(store, images, storage_options)
    reader = dataset.reader
    dataset = Dataset(reader) if plain else dataset
    path = output_path(output, reader.location)
    if path.suffix.lower() != ".png":
        raise ConfigError(f"{output}: a sheet is a PNG. Give a name that ends in .png.")
    ids, classes, problems = map(_as_list, (ids, classes, problems))
    positions, problem_counts = _pick(dataset, ids, classes, problems, seed)
    chosen = positions[: count or (None if len(ids) else _DEFAULT_COUNT)].tolist()
    if len(chosen) * size**2 > _MAX_PIXELS:
        raise ConfigError(
            f"A sheet of {counted(len(chosen), 'image')} at size {size:,} would be too large to "
            "open. Choose a smaller count or size."
        )
    panels = Panels(dataset, size)
    with new_file(path, overwrite or _is_a_sheet(path)) as file, reader.mapping() as each:
        drawn = each(
            lambda at: panels.draw(dataset[at], describe_counts(problem_counts.get(at, {}))), chosen
        )
        file.write(as_png(_in_a_grid(list(drawn))))
    shown = [dataset[position].image_id for position in chosen]
    return Sheet(os.fspath(output), shown, len(positions), _notes(panels))


def _as_list(given: Any) -> Any:
    """Wrap a single id, class or kind in a list."""
    is_one = isinstance(given, str | int | np.integer) and type(given) is not bool
    return [given] if is_one else given


def _pick(
    dataset: Dataset,
    ids: Sequence[Id],
    classes: Sequence[str | int],
    problems: bool | Sequence[str],
    seed: int,
) -> tuple[NDArray[np.int64], picking.ProblemCounts]:
    """Returns the positions (K,) of matching images, in drawing order, and their problem counts."""
    positions, problem_counts = np.random.default_rng(seed).permutation(len(dataset)), {}
    if len(ids):
        positions = picking.with_ids(dataset, ids)
    if len(classes):
        positions = positions[np.isin(positions, picking.with_classes(dataset, classes))]
    if problems:
        problem_counts = picking.with_problems(dataset, [] if problems is True else problems)
        positions = picking.input_errors_first(
            positions[np.isin(positions, list(problem_counts))], problem_counts
        )
    if not len(positions):
        asked = (("an id", len(ids)), ("a class", len(classes)), ("a problem", problems))
        raise ConfigError(
            f"{dataset.location}: no image has {' and '.join(n for n, given in asked if given)} "
            "that you asked for, so there is nothing to draw. `info` counts classes and problems."
        )
    return positions, problem_counts


def _is_a_sheet(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with open_picture(path, ["PNG"]) as image:
                return image.info.get("Software") == SOFTWARE
    return False


def _in_a_grid(panels: list[Image.Image]) -> Image.Image:
    columns = max(math.isqrt(len(panels)), min(len(panels), 2))
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.height for panel in row) + _GAP for row in rows]
    step = panels[0].width + _GAP
    sheet = Image.new("RGB", (columns * step + _GAP, sum(heights) + _GAP), PAPER)
    for number, row in enumerate(rows):
        for column, panel in enumerate(row):
            sheet.paste(panel, (_GAP + column * step, _GAP + sum(heights[:number])))
    return sheet


def _notes(panels: Panels) -> list[str]:
    notes = []
    if panels.unread:
        without = counted(len(panels.unread), "image")
        notes.append(f"Drawn on a plain background: {without}. {panels.unread[0]}")
    if undrawn := sorted(panels.lettering.undrawn):
        remedy = "a font that has them" if features.check("raqm") else "FriBiDi and a font"
        notes.append(
            f"Spelled out as \\u escapes: {' '.join(undrawn[:12])}. Install {remedy}, such as Noto"
        )
    return notes
