"""Typed settings, from a TOML file, a preset or a mapping, with single keys set on top."""

import math
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import asdict

from workflow import limits
from workflow.errors import ConfigError, suggest
from workflow.io import local

_MaskSide = Annotated[int, Meta(ge=1, le=limits.MAX_MASK_SIZE)]
_Band = Annotated[int, Meta(ge=0, le=65_535)]
_Positive = Annotated[float, Meta(ge=1e-9, le=1e9)]
_Mean = Annotated[float, Meta(ge=-1e9, le=1e9)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Length = Annotated[float, Meta(gt=0, le=limits.MAX_SIDE)]
LABEL_RULES = ("contiguous", "listed", "id")
LABEL_SETS = ("voc21", "stuff171")  # each listed in presets/NAME.csv
_RENAME = "masks.rename"  # Its value is a table, and a longer key sets one entry.
_SWITCHES = {"on": True, "off": False, "true": True, "false": False, "yes": True, "no": False}

# The defaults that depend on the stage: Faster R-CNN's second, its RPN, or SSD's matching.
_ROI_DEFAULTS = {
    "append_boxes": True,
    "matcher": "threshold",
    "iou_low": 0.5,
    "iou_high": 0.5,
    "num_rois": 512,
    "positive_fraction": 0.25,
    "box_stds": (0.1, 0.1, 0.2, 0.2),
}
_RPN_DEFAULTS = {
    "append_boxes": False,
    "matcher": "low-quality",
    "iou_low": 0.3,
    "iou_high": 0.7,
    "num_rois": 256,
    "positive_fraction": 0.5,
    "box_stds": (1.0, 1.0, 1.0, 1.0),
}
_SSD_DEFAULTS = _ROI_DEFAULTS | {"append_boxes": False, "matcher": "bipartite"}
_IMPLIED: Any = msgspec.UNSET  # stands for a default that follows from other settings


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Images(_Section, frozen=True):
    order: Literal["file", "id"] = "file"
    skip_empty: bool = False
    named_by: Literal["auto", "declared", "annotation-file"] = "auto"
    pixel_range: tuple[float, float] | None = None
    bands: tuple[_Band, _Band, _Band] | None = None
    store: bool = False


class Masks(_Section, frozen=True):
    labels: str | tuple[str, ...] = "contiguous"  # a rule, a set, a path, or class names
    unlabelled: Literal["background", "ignore"] = "background"
    overlap: Literal["smallest", "last", "highest-label", "ignore"] = _IMPLIED
    instance: bool = True
    z_order: bool = _IMPLIED
    rasteriser: Literal["pycocotools", "opencv", "pillow"] = "pycocotools"
    rename: dict[str, Annotated[str, Meta(min_length=1)]] = {}

    def __post_init__(self) -> None:
        if self.z_order is _IMPLIED:
            msgspec.structs.force_setattr(self, "z_order", self.overlap is _IMPLIED)
        if self.overlap is _IMPLIED:
            msgspec.structs.force_setattr(self, "overlap", "smallest")

    def __hash__(self) -> int:
        return hash((self.labels, self.unlabelled, self.overlap))  # `rename` cannot be hashed.

    @property
    def first_label(self) -> int:
        """The lowest that a class can have."""
        return 1 if self.unlabelled == "background" else 0


class Objects(_Section, frozen=True):
    crowd: Literal["keep", "object", "ignore", "drop"] = "keep"
    boxes: Literal["file", "mask"] = "file"
    min_box_size: Annotated[float, Meta(ge=0)] = 0.0
    min_score: float = 0.0
    missing_mask: Literal["none", "box", "drop"] = "none"
    invalid: Literal["stop", "skip"] = "stop"
    unusual: Literal["stop", "allow"] = "stop"
    conflict: Literal["stop", "last", "both"] = "stop"


class Targets(_Section, frozen=True):
    rois: Literal["boxes", "jitter", "proposals", "anchors", "none"] = _IMPLIED
    mask_size: tuple[_MaskSide, _MaskSide] = (28, 28)
    sample_ratio: Annotated[int, Meta(le=limits.MAX_SAMPLE_RATIO)] = 2
    aligned: bool = False
    dtype: Literal["uint8", "float32", "bool"] = "uint8"
    box_means: tuple[_Mean, _Mean, _Mean, _Mean] = (0.0, 0.0, 0.0, 0.0)
    box_stds: tuple[_Positive, _Positive, _Positive, _Positive] = _IMPLIED
    jitter_copies: Annotated[int, Meta(ge=1, le=1024)] = 16
    jitter_scale: _Fraction = 0.25
    proposals: str = ""
    anchors: Literal["fpn", "fpn-torchvision", "ssd300-coco", "ssd300-voc"] = "fpn"
    anchor_sizes: tuple[_Length, ...] = (32.0, 64.0, 128.0, 256.0, 512.0)
    anchor_strides: tuple[Annotated[int, Meta(ge=1)], ...] = (4, 8, 16, 32, 64)
    anchor_ratios: tuple[_Length, ...] = (0.5, 1.0, 2.0)
    append_boxes: bool = _IMPLIED
    matcher: Literal["threshold", "low-quality", "bipartite"] = _IMPLIED
    iou_low: _Fraction = _IMPLIED
    iou_high: Annotated[float, Meta(gt=0, le=1)] = _IMPLIED
    num_rois: Annotated[int, Meta(ge=1, le=limits.MAX_ROIS)] = _IMPLIED
    positive_fraction: _Fraction = _IMPLIED
    seed: int = 0

    def __post_init__(self) -> None:
        defaults = _ROI_DEFAULTS
        if self.rois == "anchors":
            defaults = _SSD_DEFAULTS if str(self.anchors).startswith("ssd") else _RPN_DEFAULTS
        defaults = defaults | {"rois": "proposals" if self.proposals else "boxes"}
        for name, value in defaults.items():
            if getattr(self, name) is _IMPLIED:
                msgspec.structs.force_setattr(self, name, value)


class Store(_Section, frozen=True):
    partition_size: Annotated[int, Meta(ge=0, le=65_536)] = 0


class Config(_Section, frozen=True):
    """Every setting of a job. docs/settings.md explains them."""

    images: Images = Images()
    masks: Masks = Masks()
    objects: Objects = Objects()
    targets: Targets = Targets()
    store: Store = Store()

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        return dict(_dotted(self))


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
_Setting = tuple[str, str, Any]  # where it was given, its dotted key, and its value

_TYPES = {
    f"{section.name}.{setting.name}": setting.type
    for section in msgspec.structs.fields(Config)
    for setting in msgspec.structs.fields(section.type)
}


def load_config(source: ConfigSource = None, assignments: Iterable[str] = ()) -> Config:
    """Build the settings from `source`, then apply each "KEY=VALUE" of `assignments`.

    source: a preset's name, a TOML file's path, or a mapping with nested or dotted keys.
    """
    settings = [*_settings_in(source), *map(_parse_assignment, assignments)]
    sections: dict[str, dict[str, Any]] = {}
    for origin, key, value in settings:
        if key.startswith(f"{_RENAME}."):
            key, value = _RENAME, {key.removeprefix(f"{_RENAME}."): value}
        checked = _check(origin, key, value)
        section, name = key.split(".")
        if key == _RENAME:
            checked = dict(sorted((sections.get(section, {}).get(name, {}) | checked).items()))
        sections.setdefault(section, {})[name] = checked
    config = msgspec.convert(sections, Config)
    _check_together(config.targets)
    return config


def _check_together(targets: Targets) -> None:
    if (targets.rois == "proposals") != bool(targets.proposals):
        raise ConfigError(
            'targets.rois = "proposals" and the path in targets.proposals go together. Give both '
            "or neither."
        )
    if targets.iou_low > targets.iou_high:
        raise ConfigError(
            f"targets.iou_low ({targets.iou_low}) is above targets.iou_high ({targets.iou_high}). "
            "Set both."
        )
    if not (
        len(targets.anchor_sizes) == len(targets.anchor_strides) > 0 < len(targets.anchor_ratios)
    ):
        raise ConfigError(
            "Give targets.anchor_sizes and targets.anchor_strides one value for each level, and "
            "targets.anchor_ratios at least one."
        )


def presets_of(package: str) -> dict[str, Traversable]:
    """The TOML files in a package's `presets` folder, by name."""
    folder = resources.files(package) / "presets"
    files = [entry for entry in folder.iterdir() if entry.name.endswith(".toml")]
    return {entry.name.removesuffix(".toml"): entry for entry in files}


def read_toml(name: str, presets: Mapping[str, Traversable]) -> dict[str, Any]:
    """The tables of the preset with this name, or else of the file at this path."""
    try:
        return tomllib.loads(local.read_text(presets.get(name, name)))
    except OSError as error:
        raise ConfigError(
            f"{name}: no preset has this name, and it cannot be read as a file ({error.strerror})."
            f"{suggest(name, presets)} The presets are: {', '.join(sorted(presets))}."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{name}: TOML must be UTF-8. Save the file in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{name}: not valid TOML: {error}. Correct that line.") from None


def _dotted(tables: Mapping[str, Any] | _Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (tables if isinstance(tables, Mapping) else asdict(tables)).items():
        if isinstance(value, Mapping | _Section) and f"{prefix}{key}" != _RENAME:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _settings_in(source: ConfigSource) -> list[_Setting]:
    if source is None or isinstance(source, Config | Mapping):
        return [("config", key, value) for key, value in _dotted(source or {})]
    name = os.fspath(source)
    tables = read_toml(name, presets_of("workflow"))
    return [(name, key, value) for key, value in _dotted(tables)]


def _parse_assignment(assignment: str) -> _Setting:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ConfigError(f"--set {assignment}: write KEY=VALUE, such as masks.overlap=last.")
    if key.startswith(f"{_RENAME}."):
        old, new = (_unquoted(name) for name in (key.removeprefix(f"{_RENAME}."), text))
        return "--set", _RENAME, {old: new}
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # Shells remove the quotes of a string, and of the strings in a list.
        is_list = text.startswith("[") or ("," in text and not os.path.exists(text))
        value = [item.strip() for item in text.strip("[]()").split(",")] if is_list else text
    return "--set", key, text if _TYPES.get(key) is str and not isinstance(value, str) else value


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def _check(origin: str, key: str, value: Any) -> Any:
    if key not in _TYPES:
        elsewhere = [known for known in _TYPES if known.endswith("." + key.rpartition(".")[2])]
        hint = suggest(elsewhere[0] if elsewhere else key, _TYPES)
        raise ConfigError(
            f"{origin}: there is no setting {key!r}."
            + (hint or f" The settings are: {', '.join(_TYPES)}.")
        )
    if _TYPES[key] is bool and isinstance(value, str):
        value = _SWITCHES.get(value.lower(), value)
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif key == "targets.mask_size" and isinstance(value, int):
        value = [value, value]
    elif key == "targets.sample_ratio" and value == "adaptive":
        value = -1
    try:
        checked = msgspec.convert(value, _TYPES[key], strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{origin}: {key} cannot be {value!r}. {_remedy(key, value, error)}"
        ) from None
    if key == "masks.labels" and isinstance(checked, str) and not _names_labels(checked):
        words = LABEL_RULES + LABEL_SETS
        raise ConfigError(
            f"{origin}: {key} cannot be {value!r}. Choose from: {', '.join(words)}, a list of "
            f"class names, or a label map's or store's path.{suggest(checked, words)}"
        )
    items = checked if isinstance(checked, tuple) else [checked]
    if any(isinstance(item, float) and not math.isfinite(item) for item in items):
        raise ConfigError(f"{origin}: {key} cannot be {value!r}. Give finite numbers.")
    if key == "images.pixel_range" and checked and checked[0] >= checked[1]:
        raise ConfigError(
            f"{origin}: {key} cannot be {value!r}. Give the value of black, and then the greater "
            "value of white, such as [0, 4095]."
        )
    return checked


def _names_labels(text: str) -> bool:
    is_there = "://" in text or os.path.exists(os.path.expanduser(text))
    return text in LABEL_RULES + LABEL_SETS or is_there


def _remedy(key: str, value: Any, error: msgspec.ValidationError) -> str:
    if key == _RENAME:
        return f'Give each class its new name as text: {_RENAME}.OLD = "NEW".'
    kind = msgspec.inspect.type_info(_TYPES[key])
    if isinstance(kind, msgspec.inspect.LiteralType):
        words = [str(word) for word in kind.values]
        return f"Choose from: {', '.join(words)}.{suggest(str(value), words)}"
    return f"{error}. Its default is {msgspec.json.encode(Config().flat()[key]).decode()}."
