"""A training loader and a validation loader that agree on their classes."""

import inspect
from itertools import zip_longest
from numbers import Number
from typing import Any

import workflow
from workflow.dataset import Dataset
from workflow.dataset.opening import as_dataset
from workflow.errors import ConfigError, InputError
from workflow.io.locations import Location
from workflow.training.loader.loader import Loader

_FOR_TRAINING = ("shuffle", "selection", "repeat_threshold", "remainder", "group_by_aspect")


def loaders(
    train: Dataset | Location,
    validation: Dataset | Location,
    batch_size: int = 8,
    *,
    transform: Any = None,
    val_transform: Any = None,
    replicate: bool = False,
    **options: Any,
) -> tuple[Loader, Loader]:
    """Make a shuffled training loader, and a validation loader that goes in order.

    transform: a function; or a recipe, its name or its file. Validation runs a recipe's `test`, or
        the function with its random steps left out or fixed. A pair is one for each loader.
    val_transform: for validation instead. It runs as it is.
    options: `Loader`'s, of which those that choose an order apply to training alone; and
        `workflow.open`'s, each one value for both stores or a tuple of one for each.
    """
    names = options.keys() & inspect.signature(workflow.open).parameters
    pairs = {name: _one_for_each(options.pop(name)) for name in names}
    one, other = (
        as_dataset(store, **{name: pair[side] for name, pair in pairs.items()})
        for side, store in enumerate((train, validation))
    )
    require_same_classes(one, other)
    shared = {name: value for name, value in options.items() if name not in _FOR_TRAINING}
    if not isinstance(transform, tuple):
        shared |= {"transform": transform, "val_transform": val_transform}
    elif val_transform is None and len(transform) == 2:
        transform, shared["val_transform"] = transform
    else:
        raise ConfigError(
            "loaders: a tuple as transform is one for training and one for validation, without "
            "val_transform. To run steps in order, use Compose."
        )
    if not options.get("shuffle", True):
        options.setdefault("selection", "sequential")
    return (
        Loader(one, batch_size, transform=transform, **options),
        Loader(other, batch_size, False, replicate=replicate, **shared),
    )


def _one_for_each(value: Any) -> tuple[Any, Any]:
    """An option's value for each store. A pair of numbers is one value: a range."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and not isinstance(value[0], Number)
    return value if is_pair else (value, value)


def require_same_classes(train: Dataset, validation: Dataset) -> None:
    """Raise unless each label has one name in both."""
    for label, names in enumerate(zip_longest(train.classes, validation.classes)):
        if names[0] != names[1]:
            ours, theirs = (repr(name) if name else "no class" for name in names)
            unlabelled = train.settings["masks.unlabelled"]
            has_one_store = len(train._view.stores) == 1
            source = train._saved_as or (train.reader.root if has_one_store else "VIEW.json")
            remedy = f"--set masks.labels={source}"
            if unlabelled != validation.settings["masks.unlabelled"]:
                remedy += f" --set masks.unlabelled={unlabelled}"
            if source == "VIEW.json":
                remedy += ', after train.save("VIEW.json")'
            raise InputError(
                f"Label {label} is {ours} in {train.location}, but {theirs} in "
                f"{validation.location}. Rebuild the latter with --overwrite {remedy}."
            )
