"""Read and rasterise every outline without writing anything, to find the input's problems."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.batch_sources import BatchSource, loaded
from workflow.annotations.findings import Tally, add_tallies
from workflow.annotations.objects import build_objects
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.kernels.backend import CPU
from workflow.problems import Problem
from workflow.tasks.input_workers import InputWorkers
from workflow.tasks.plan import Plan


@dataclass(frozen=True)
class Survey:
    """objects: int64 (N,), how many each image keeps. of_empty_images: some of the `problems`."""

    objects: NDArray[np.int64]
    problems: list[Problem]
    of_empty_images: list[Problem]
    tally: Tally


def survey(workers: InputWorkers, plan: Plan) -> Survey:
    layout = plan.layout()
    arriving = plan.run(
        workers, _survey_partition, layout, range(layout.partitions),
        lambda _, batch: (plan.data.title, plan.config, batch),
    )  # fmt: skip
    results = {}
    with workers.progress.stage("Checking", layout.images) as advance:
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


def _survey_partition(title: str, config: Config, source: Batch | BatchSource) -> Survey:
    batch = loaded(source)
    painted, findings = build_objects(title, batch, config, CPU)
    counts = np.diff(painted.without_voids().offsets)
    problems = batch.problems + findings.problems
    images = np.append(batch.problem_images, batch.annotations.image[findings.rows])
    alone = list(compress(problems, np.append(counts == 0, False)[images].tolist()))
    return Survey(counts, problems, alone, findings.tally())
