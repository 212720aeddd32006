"""Open the stores that an Ultralytics data file names, and number their classes."""

import os
from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import Any

import msgspec
import yaml

from workflow.dataset import Dataset, concat
from workflow.dataset import open as open_store
from workflow.errors import ConfigError
from workflow.exporters.yolo_labels import class_keys, keys_of
from workflow.io import local
from workflow.io.locations import absolute, is_url

SPLITS = ("train", "val", "test")

_Store = str | dict[str, Any]  # a path or URL, or the arguments of `workflow.open`
_Split = _Store | list[_Store] | None


class _DataFile(msgspec.Struct, forbid_unknown_fields=True):
    path: str | None = None
    train: _Split = None
    val: _Split = None
    test: _Split = None
    names: list[str | int] | dict[int, str | int] | None = None
    nc: int | None = None


def open_stores(file: str | os.PathLike[str], needed: Iterable[str]) -> dict[str, Any]:
    """Read a data file into Ultralytics' dict, with a `Dataset` for each split that it has.

    needed: the splits that it must have.
    """
    file = absolute(file)
    try:
        given = msgspec.convert(yaml.safe_load(local.read_text(file)), _DataFile, strict=False)
    except (OSError, ValueError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise ConfigError(
            f"data={file}: {error}. Give a YAML file that names stores, with lines such as "
            "`train: train.zarr` and `val: val.zarr`."
        ) from None
    for split in needed:
        if split not in SPLITS or not getattr(given, split):
            raise ConfigError(f"{file}: it names no store for {split!r}. Add `{split}: STORE`.")
    folder = _within(os.path.dirname(file), given.path or "")
    splits = {each: _open(folder, getattr(given, each)) for each in SPLITS if getattr(given, each)}
    _require_same_renaming(file, splits)
    names = _class_names(file, given, splits.values())
    return splits | {"names": dict(enumerate(names)), "nc": len(names), "channels": 3}


def class_indices(dataset: Dataset, names: Sequence[str]) -> dict[int, int]:
    """For each label whose class is among `names`, its index there."""
    indices = {key: index for index, key in enumerate(keys_of(names))}
    return {label: indices[key] for label, key in class_keys(dataset).items() if key in indices}


def _open(folder: str, split: Any) -> Dataset:
    if isinstance(split, list):
        return concat([_open(folder, each) for each in split])
    options = {"store": split} if isinstance(split, str) else dict(split)
    for name in options.keys() & {"store", "images", "cache"}:
        options[name] = _within(folder, options[name])
    dataset = open_store(**options)
    dataset.require_masks()
    return dataset


def _within(folder: str, location: Any) -> Any:
    if isinstance(location, list):
        return [_within(folder, each) for each in location]
    return location if is_url(location) else os.path.join(folder, os.path.expanduser(location))


def _require_same_renaming(file: str, splits: dict[str, Dataset]) -> None:
    """Refuse a class that one split has, and that another was built to rename."""
    for (one, renamed), (other, dataset) in permutations(splits.items(), 2):
        for old, new in renamed.settings.get("masks.rename", {}).items():
            if old in dataset.classes and old not in renamed.classes:
                raise ConfigError(
                    f"{file}: the {one} store renames {old!r} to {new!r}, but the {other} store "
                    f"still has {old!r}. Rebuild it with the same masks.rename and --overwrite."
                )


def _class_names(file: str, given: _DataFile, datasets: Iterable[Dataset]) -> list[str]:
    """The file's names, or else the stores' classes in order of first appearance."""
    names = given.names
    if names is None:
        keys = dict.fromkeys(key for dataset in datasets for key in class_keys(dataset).values())
        names = [name for name, _ in keys]
    elif isinstance(names, dict):
        if names.keys() != set(range(len(names))):
            raise ConfigError(f"{file}: number `names` from 0 without a gap, or leave it out.")
        names = [names[index] for index in range(len(names))]
    if given.nc not in (None, len(names)):
        raise ConfigError(
            f"{file}: nc is {given.nc}, but there are {len(names)} classes. Leave nc out."
        )
    return list(map(str, names))
