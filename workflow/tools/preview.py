"""A contact sheet of some of a data set's images, as stored or after a transform."""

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

from workflow.dataset import Dataset, Sample
from workflow.dataset.opening import as_dataset
from workflow.dataset.samples.sources import SEEDED
from workflow.dataset.selecting import as_values, with_classes, with_ids
from workflow.errors import ConfigError, InputError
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
    store: Dataset | Location,
    output: Location,
    *,
    ids: Sequence[Id] = (),
    classes: Sequence[str | int] = (),
    problems: bool | Sequence[str] = False,
    count: int | None = None,
    seed: int = 0,
    size: int = 480,
    transform: Any = None,
    images: Locations | None = None,
    pixel_range: tuple[float, float] | None = None,
    plain: bool = False,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Sheet:
    """Draw images that meet every condition given, into the PNG `output`.

    store: a data set, or the location of a store or a saved view.
    classes: names or labels, of which an image needs one. problems: True, or some kinds.
    count: how many to draw at random; by default 12, or all of `ids`, in their order.
    size: an image's greatest width, in pixels.
    transform: as for `Loader`. It runs as in training, and draws from `seed`.
    images, pixel_range: as for `open`. plain: leave the images out.
    overwrite: replace `output` even if it is not an earlier sheet.
    """
    if size < _MIN_SIZE or seed < 0 or (count is not None and count < 1):
        raise ConfigError(f"Give a size from {_MIN_SIZE}, a count from 1 and a seed from 0.")
    dataset = as_dataset(
        store, images=images, pixel_range=pixel_range, storage_options=storage_options
    )
    for reader, _ in dataset._view.opened:
        path = output_path(output, reader.location)
    if path.suffix.lower() != ".png":
        raise ConfigError(f"{output}: a sheet is a PNG. Give a name that ends in .png.")
    if not len(dataset):
        raise ConfigError(f"{dataset.location} has no images to draw.")
    ids, classes = as_values(ids), as_values(classes)
    problems = problems is True or as_values(problems or ())
    positions, problem_counts = _pick(dataset, ids, classes, problems, seed)
    chosen = positions[: count or (None if ids else _DEFAULT_COUNT)].tolist()
    _require_room(len(chosen), size)
    samples = [(position, dataset[position]) for position in chosen]
    if transform is not None:
        samples = _transformed(samples, transform, seed)
        _require_room(len(samples), size)
    panels, shown = Panels(dataset, size, plain), [sample.image_id for _, sample in samples]
    waiting = dict(enumerate(samples))
    del samples

    def draw(place: int) -> Image.Image:
        position, sample = waiting.pop(place)  # so that its arrays are freed
        return panels.draw(sample, describe_counts(problem_counts.get(position, {})))

    with new_file(path, overwrite or _is_a_sheet(path)) as file, dataset._view.mapping() as each:
        file.write(as_png(_in_a_grid(list(each(draw, range(len(shown)))))))
    return Sheet(os.fspath(output), shown, len(positions), _notes(panels))


def _require_room(count: int, size: int) -> None:
    if count * size**2 > _MAX_PIXELS:
        raise ConfigError(
            f"A sheet of {counted(count, 'image')} at size {size:,} would be too large to open. "
            "Choose a smaller count or size."
        )


def _transformed(
    samples: list[tuple[int, Sample]], transform: Any, seed: int
) -> list[tuple[int, Sample]]:
    """Each of the transform's results, with the position of the image that it was given."""
    from workflow.training.loader.random_streams import for_augmentation
    from workflow.training.transforms.recipes import as_transform
    from workflow.training.transforms.steps import Compose, outputs_of

    transform = Compose([as_transform(transform, is_training=True)])
    results = []
    while samples:
        position, sample = samples.pop(0)
        outer = SEEDED.set(for_augmentation(seed, 0, position))
        try:
            results += [(position, each) for each in outputs_of(transform, sample)]
        finally:
            SEEDED.reset(outer)
    if not results or not all(isinstance(each, Sample) for _, each in results):
        raise InputError("The transform gave no samples to draw. Make it return samples.")
    return results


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
        positions = with_ids(dataset, picking.listed_ids(dataset, ids))
    if len(classes):
        positions = positions[np.isin(positions, with_classes(dataset, classes))]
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
