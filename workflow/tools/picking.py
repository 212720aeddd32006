"""Choose the images that a contact sheet shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset
from workflow.dataset.whole_columns import object_columns
from workflow.errors import ConfigError, StoreError, suggest
from workflow.ids import Id, canonical
from workflow.problems import Kind

# These follow from a setting or a format. The other kinds are errors in the input, and come first.
_ROUTINE = {
    Kind.CROWD, Kind.CROWD_DROPPED, Kind.OTHER_CLASS, Kind.TOO_SMALL, Kind.LOW_SCORE,
    Kind.STUFF_OTHER, Kind.REPLACED, Kind.REPEATED, Kind.SIZE_FROM_HEADER,
}  # fmt: skip

ProblemCounts = dict[int, Counter[Kind]]


def with_ids(dataset: Dataset, ids: Sequence[Id]) -> NDArray[np.int64]:
    """Find the positions (K,) of `ids`, in their order. Text that is no id is split at commas."""
    positions = _positions_by_id(dataset)
    found = []
    for given in ids:
        is_list = isinstance(given, str) and canonical(given) not in positions
        for id_ in str(given).split(",") if is_list else [given]:
            if canonical(id_) not in positions:
                some = ", ".join(map(repr, dataset._image_ids[:3]))
                raise ConfigError(f"No image has the id {id_!r}. The store's ids begin {some}.")
            found += positions[canonical(id_)]
    return np.array(list(dict.fromkeys(found)), np.int64)


def with_classes(dataset: Dataset, classes: Sequence[str | int]) -> NDArray[np.int64]:
    """Find the positions (K,) of images with any of `classes`, each a name or else a label."""
    known, wanted = dataset.reader.manifest.classes, []
    for given in classes:
        labels = [entry.label for entry in known if entry.name == given]
        labels = labels or [entry.label for entry in known if entry.label == canonical(given)]
        if not labels:
            hint = suggest(str(given), dataset.classes) or " `info` lists the classes."
            raise ConfigError(f"No class has the name or label {given!r}.{hint}")
        wanted += labels
    images, stored = object_columns(dataset.reader, "labels")
    return np.unique(images[np.isin(stored, wanted)])


def with_problems(dataset: Dataset, kinds: Sequence[str]) -> ProblemCounts:
    """Count each image's problems by kind, for `kinds` or else all. The keys are positions."""
    known = [kind.value for kind in Kind]
    for kind in set(kinds) - set(known):
        hint = suggest(kind, known) or f" The kinds are: {', '.join(known)}."
        raise ConfigError(f"There is no kind of problem {kind!r}.{hint}")
    counts = dataset.reader.manifest.counts
    if counts.problems and counts.statistics is None:
        raise StoreError(
            f"{dataset.location}: the release that wrote this store did not record which images "
            "its problems are on. Rebuild it with --overwrite."
        )
    found = Counter(
        (problem.image_id if problem.on_image is None else problem.on_image, problem.kind)
        for problem in dataset.problems
        if not kinds or problem.kind in kinds
    )
    positions = _positions_by_id(dataset)
    problem_counts: ProblemCounts = defaultdict(Counter)
    for (id_, kind), count in found.items():
        for position in positions.get(None if id_ is None else canonical(id_), []):
            if dataset._image_ids[position] == id_:
                problem_counts[position][kind] = count
    return dict(problem_counts)


def input_errors_first(
    positions: NDArray[np.int64], problem_counts: ProblemCounts
) -> NDArray[np.int64]:
    """Move images with only routine problems to the end. positions: (K,), in `problem_counts`."""
    is_routine = [_ROUTINE.issuperset(problem_counts[position]) for position in positions.tolist()]
    return positions[np.argsort(is_routine, kind="stable")]


def _positions_by_id(dataset: Dataset) -> dict[Id | None, list[int]]:
    positions: dict[Id | None, list[int]] = {}
    for position, id_ in enumerate(dataset._image_ids):
        positions.setdefault(id_ if type(id_) is int else canonical(id_), []).append(position)
    return positions
