"""Choose the images that a contact sheet shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset
from workflow.dataset.dataset_info import image_of, problems_of
from workflow.errors import ConfigError, StoreError, suggest
from workflow.ids import Id
from workflow.problems import Kind

# These follow from a setting or a format. The other kinds are errors in the input, and come first.
_ROUTINE = {
    Kind.CROWD, Kind.CROWD_DROPPED, Kind.OTHER_CLASS, Kind.TOO_SMALL, Kind.LOW_SCORE,
    Kind.STUFF_OTHER, Kind.REPLACED, Kind.REPEATED, Kind.SIZE_FROM_HEADER,
}  # fmt: skip

ProblemCounts = dict[int, Counter[Kind]]


def listed_ids(dataset: Dataset, ids: Sequence[Id]) -> list[Id]:
    """Each id in all of the images' spellings. Text that is no id is split at commas."""
    listed, spellings = list[Id](), dataset._id_index.spellings
    for given in ids:
        is_list = isinstance(given, str) and not spellings(given)
        for id_ in str(given).split(",") if is_list else [given]:
            listed += spellings(id_) or [id_]
    return listed


def with_problems(dataset: Dataset, kinds: Sequence[str]) -> ProblemCounts:
    """Count each image's problems by kind, for `kinds` or else all. The keys are positions."""
    known = [kind.value for kind in Kind]
    for kind in set(kinds) - set(known):
        hint = suggest(kind, known) or f" The kinds are: {', '.join(known)}."
        raise ConfigError(f"There is no kind of problem {kind!r}.{hint}")
    problem_counts: ProblemCounts = {}
    for store, positions, view in dataset._view.by_store():
        counts = store.reader.manifest.counts
        if counts.problems and counts.statistics is None:
            raise StoreError(
                f"{store.reader.root}: the release that wrote this store did not record which "
                "images its problems are on. Rebuild it with --overwrite."
            )
        by_id: dict[Id | None, Counter[Kind]] = defaultdict(Counter)
        for problem in problems_of(store.reader, view.all_of([store])):
            if not kinds or problem.kind in kinds:
                by_id[image_of(problem)][problem.kind] += 1
        pairs = zip(positions.tolist(), view.read("images/id"), strict=True)
        problem_counts |= {position: by_id[id_] for position, id_ in pairs if id_ in by_id}
    return problem_counts


def input_errors_first(
    positions: NDArray[np.int64], problem_counts: ProblemCounts
) -> NDArray[np.int64]:
    """Move images with only routine problems to the end. positions: (K,), in `problem_counts`."""
    is_routine = [_ROUTINE.issuperset(problem_counts[position]) for position in positions.tolist()]
    return positions[np.argsort(is_routine, kind="stable")]
