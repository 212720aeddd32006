"""Refuse, for every trainer, the inputs on which a run would finish and mean nothing."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, ImageError, InputError
from workflow.io.locations import Location
from workflow.training import Collation, Loader
from workflow.training.transforms.photometric import Normalise
from workflow.training.transforms.steps import Transform, outputs_of

Store = Dataset | Location

# Why no object is left, and the remedy, for each of the conditions in `require_instances`.
_NO_INSTANCES = (
    "it has no objects. Check the annotations, and the images that a view or a fraction chooses",
    "all its objects are stuff, as those of semantic masks are. Train a semantic model, or rebuild "
    "it from instances: polygons, `--format instance-masks`, or categories whose isthing is 1",
    "all its objects are crowds or stuff. Rebuild it from objects whose iscrowd is 0",
    "only its crowds and stuff have masks. To fill the boxes, rebuild it with "
    'objects.missing_mask = "box"',
    "none is of a class that classes= chooses. Give indices of the model's names, from 0",
)


def require_instances(
    dataset: Dataset, *, with_masks: bool = True, labels: Collection[int] | None = None
) -> None:
    """Refuse a data set in which no object would be a target. It reads up to the first that is.

    labels: of the classes that are trained on; by default all.
    """
    most_met = 0
    for sample in dataset:
        is_chosen = True if labels is None else np.isin(sample.labels, list(labels))
        conditions = ~sample.is_stuff, ~sample.is_crowd, sample.has_mask | (not with_masks)
        met = np.logical_and.accumulate(np.broadcast_arrays(True, *conditions, is_chosen))
        most_met = max(most_met, met.any(axis=1).sum())
        if most_met == len(_NO_INSTANCES):
            return
    raise InputError(f"{dataset.location} has no instances to train on: {_NO_INSTANCES[most_met]}.")


def require_checkpoints_classes(theirs: Iterable[str], ours: Iterable[str]) -> None:
    """Refuse to go on from a checkpoint whose outputs stand for other classes."""
    if (theirs := list(theirs)) != (ours := list(ours)):
        raise InputError(
            f"The checkpoint's classes are {theirs}, but the training store's are {ours}. Use the "
            "stores that it was trained on, or load only its weights and start a new run."
        )


def require_one_store(name: str, store: Any) -> None:
    """Refuse several stores as the argument `name`."""
    if isinstance(store, Mapping | list | tuple):
        raise ConfigError(
            f"{name} is one store or data set, not a {type(store).__name__}. Join them with "
            "workflow.concat."
        )


def require_same_normalisation(train: Loader, validation: Loader) -> None:
    """Refuse loaders of whose transforms only one replaces the collation's usual normalisation.

    They are tried on one image, since a function may hold the step.
    """
    if not validation.maker.allows_random:  # It runs the training transform.
        return
    usual = getattr(train.maker.collate, "usual_normalisation", Collation.usual_normalisation)
    transforms = train.maker.transform, validation.maker.transform
    own = [_has_own_normalisation(train.dataset, each, usual) for each in transforms]
    if set(own) == {True, False}:
        one, other = ("training", "validation") if own[0] else ("validation", "training")
        raise ConfigError(
            f"The {one} transform has a Normalise that the {other} transform lacks, so the model "
            "would be evaluated on other values than it learns from. Put the same Normalise in "
            "transform and in val_transform."
        )


def _has_own_normalisation(
    dataset: Dataset, transform: Transform | None, usual: Normalise
) -> bool | None:
    """None if the transform gives no samples."""
    if transform is None:
        return False
    for sample in dataset:
        sample.random = np.random.default_rng(0)
        with suppress(ImageError):  # A loader skips or reports it.
            for output in outputs_of(transform, sample):
                if not isinstance(output, Sample):
                    return None
                own: Any = output.unedited().normalisation
                other: Any = usual(sample).unedited().normalisation
                return own is not None and not (
                    (own.channels, own.mean.shape) == (other.channels, other.mean.shape)
                    and np.allclose(own[:2], other[:2], rtol=1e-3)
                )
    return None
