"""Read and rasterise every outline without writing anything, to find the input's problems."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.findings import Tally, add_tallies
from workflow.annotations.objects import build_objects
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.kernels.backend import CPU
from workflow.kernels.ragged import owners_of
from workflow.problems import Problem
from workflow.tasks.cluster.client import Cluster
from workflow.tasks.plan import Plan
from workflow.tasks.progress import Progress


@dataclass(frozen=True)
class Survey:
    """objects: int64 (N,), how many each image keeps. of_empty_images: some of the `problems`."""

    objects: NDArray[np.int64]
    problems: list[Problem]
    of_empty_images: list[Problem]
    tally: Tally


def survey(cluster: Cluster, plan: Plan, progress: Progress) -> Survey:
    layout = plan.layout()
    arriving = plan.run(
        cluster, _survey_partition, layout, range(layout.partitions),
        lambda _, batch: (plan.data.title, plan.config, batch),
    )  # fmt: skip
    results = {}
    with progress.stage("Checking", layout.images) as advance:
        for partition, result in arriving:
            results[partition] = result
            advance(layout.images_in(partition))
    parts = [results[partition] for partition in range(layout.partitions)]
    return Survey(
        np.concatenate([part.objects for part in parts]),
        [problem for part in parts for problem in part.problems],
        [problem for part in parts for problem in part.of_empty_images],
        add_tallies(part.tally for part in parts),
    )


def _survey_partition(title: str, config: Config, batch: Batch) -> Survey:
    painted, findings = build_objects(title, batch, config, CPU)
    counts = np.diff(painted.without_voids().offsets)
    is_alone = (counts == 0)[owners_of(batch.object_offsets)][findings.rows].tolist()
    alone = [problem for problem, flag in zip(findings.problems, is_alone, strict=True) if flag]
    return Survey(counts, findings.problems, alone, findings.tally())
