"""Training and test transforms, with their priors, from a preset or a TOML file."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import ops
from workflow.config import presets_of, read_toml
from workflow.errors import ConfigError, InputError, suggest
from workflow.training.transforms.choices import OneOf, RandomSizeCrop
from workflow.training.transforms.crops import Expand, FixedCrop, SampledCrop, Sampler
from workflow.training.transforms.effects import Blur, Clahe, Greyscale, SwapChannels
from workflow.training.transforms.letterbox import Letterbox, LongestSide
from workflow.training.transforms.mixing import CopyPaste, Mosaic
from workflow.training.transforms.object_crops import ObjectCrop
from workflow.training.transforms.photometric import Distort, Hsv, Normalise
from workflow.training.transforms.resizes import LargeScaleJitter, Resize, ShortestSide
from workflow.training.transforms.settings import Settings
from workflow.training.transforms.steps import Compose, Transform
from workflow.training.transforms.visible_objects import FitBoxes, MirrorPaste
from workflow.training.transforms.warps import Affine, Mirror, Rotate90

_STEPS: dict[str, type[Settings]] = {
    "distort": Distort,
    "expand": Expand,
    "sampled-crop": SampledCrop,
    "resize": Resize,
    "shortest-side": ShortestSide,
    "large-scale-jitter": LargeScaleJitter,
    "fixed-crop": FixedCrop,
    "object-crop": ObjectCrop,
    "random-size-crop": RandomSizeCrop,
    "one-of": OneOf,
    "mirror": Mirror,
    "rotate90": Rotate90,
    "affine": Affine,
    "mosaic": Mosaic,
    "copy-paste": CopyPaste,
    "hsv": Hsv,
    "longest-side": LongestSide,
    "letterbox": Letterbox,
    "fit-boxes": FitBoxes,
    "mirror-paste": MirrorPaste,
    "blur": Blur,
    "greyscale": Greyscale,
    "clahe": Clahe,
    "swap-channels": SwapChannels,
    "normalise": Normalise,
}
_PRIORS: dict[str, Literal["voc", "coco"]] = {"ssd300-voc": "voc", "ssd300-coco": "coco"}
_PRESETS = presets_of("workflow.training")


@dataclass(frozen=True)
class Recipe:
    """A training and a test transform. priors: (A, 4), corners as fractions of the image."""

    train: Compose
    test: Compose
    priors: NDArray[np.float32] | None


TransformOrRecipe = Transform | Recipe | str | os.PathLike[str]


def as_transform(given: TransformOrRecipe, is_training: bool) -> Transform:
    """A transform as it is; or a recipe's `train` or `test`, also by its name or its file."""
    given = load_recipe(given) if isinstance(given, str | os.PathLike) else given
    if isinstance(given, Recipe):
        return given.train if is_training else given.test
    return given


def load_recipe(source: str | os.PathLike[str]) -> Recipe:
    """Load a recipe by a preset's name, or from a TOML file's path."""
    name = os.fspath(source)
    tables = read_toml(name, _PRESETS)
    try:
        _require_known(tables, ("base", "train", "test", "priors"), "key")
        if "base" in tables:
            _require_known([tables["base"]], _PRESETS, "preset")
        while "base" in tables:
            tables = read_toml(tables.pop("base"), _PRESETS) | tables
        train, test = (_compose(key, tables.get(key)) for key in ("train", "test"))
        return Recipe(train, test, _priors(tables["priors"]) if "priors" in tables else None)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _require_known(names: Collection[Any], known: Collection[str], kind: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ConfigError(
                f"there is no {kind} {name!r}.{suggest(str(name), known)} "
                f"Choose from: {', '.join(known)}."
            )


def _compose(key: str, tables: Any) -> Compose:
    if not _is_list_of_tables(tables):
        raise ConfigError(f"give each step of {key} as a [[{key}]] table, or write {key} = [].")
    steps = []
    for number, table in enumerate(tables, 1):
        try:
            if "step" not in table:
                raise ConfigError('name the step, as in step = "mirror".')
            _require_known([table["step"]], _STEPS, "step")
            steps.append(_build(_STEPS[table.pop("step")], table))
        except ConfigError as error:
            raise ConfigError(f"[[{key}]] number {number}: {error}") from None
    return Compose(steps)


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _build(kind: type[Settings], table: dict[str, Any]) -> Any:
    fields = msgspec.structs.fields(kind)
    _require_known(table, [field.name for field in fields], "setting")
    if missing := [field.name for field in fields if field.required and field.name not in table]:
        raise ConfigError(f"{kind.__name__} needs {' and '.join(missing)}.")
    if _is_list_of_tables(table.get("samplers")):
        table["samplers"] = [_build(Sampler, sampler) for sampler in table["samplers"]]
    if "others" in table:
        table["others"] = _compose("others", table["others"])
    if kind is OneOf and isinstance(table["options"], list):
        chains = (each if isinstance(each, list) else [each] for each in table["options"])
        table["options"] = [_compose("options", chain) for chain in chains]
    return kind(**table)


def _priors(value: Any) -> NDArray[np.float32]:
    if not isinstance(value, Mapping):
        _require_known([value], _PRIORS, "set of priors")
        return ops.ssd300_priors(_PRIORS[value])
    try:
        return ops.ssd_priors(**value)
    except (TypeError, InputError) as error:
        raise ConfigError(f"[priors] must hold the arguments of ops.ssd_priors: {error}") from None
