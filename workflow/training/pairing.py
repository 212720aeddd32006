"""A training loader and a validation loader that agree on their classes."""

from itertools import zip_longest
from typing import Any

import workflow
from workflow.dataset import Dataset
from workflow.errors import InputError
from workflow.io.locations import Location
from workflow.training.loader import Loader

_FOR_TRAINING = ("shuffle", "selection", "remainder", "group_by_aspect")


def loaders(
    train: Dataset | Location,
    validation: Dataset | Location,
    batch_size: int = 8,
    *,
    transform: Any = None,
    replicate: bool = False,
    **options: Any,
) -> tuple[Loader, Loader]:
    """Endless reshuffled training, and validation in order.

    transform: one for both; a pair; or a recipe, its name or its file.
    options: `Loader`'s. Those that choose an order apply to training alone.
    """
    one, other = (
        ds if isinstance(ds, Dataset) else workflow.open(ds) for ds in (train, validation)
    )
    _require_same_classes(one, other)
    for_training, for_validation = transform if isinstance(transform, tuple) else [transform] * 2
    if not options.get("shuffle", True):
        options.setdefault("selection", "sequential")
    shared = {name: value for name, value in options.items() if name not in _FOR_TRAINING}
    return (
        Loader(one, batch_size, transform=for_training, **options),
        Loader(other, batch_size, False, transform=for_validation, replicate=replicate, **shared),
    )


def _require_same_classes(train: Dataset, validation: Dataset) -> None:
    for label, names in enumerate(zip_longest(train.classes, validation.classes)):
        if names[0] != names[1]:
            ours, theirs = (repr(name) if name else "no class" for name in names)
            unlabelled = train.settings["masks.unlabelled"]
            remedy = f"--set masks.labels={train.location}"
            if unlabelled != validation.settings["masks.unlabelled"]:
                remedy += f" --set masks.unlabelled={unlabelled}"
            raise InputError(
                f"Label {label} is {ours} in {train.location}, but {theirs} in "
                f"{validation.location}. Rebuild the validation store with --overwrite {remedy}."
            )
