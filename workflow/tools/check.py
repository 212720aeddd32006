"""Find every problem in a job's input, and write nothing."""

import dataclasses
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import msgspec
from msgspec.structs import replace

from workflow.annotations.findings import refuse_if_mostly_suspicious
from workflow.annotations.reading import MergedInput
from workflow.annotations.subset import Subset
from workflow.config import Config, ConfigSource, load_config
from workflow.errors import InputError
from workflow.io.files import Locator
from workflow.io.locations import Locations
from workflow.problems import Kind, Problem, describe_counts
from workflow.tasks.cluster.client import connect
from workflow.tasks.given_records import Given, as_files
from workflow.tasks.input_workers import InputWorkers, temporary_scratch
from workflow.tasks.inputs import Inputs
from workflow.tasks.plan import Plan
from workflow.tasks.progress import Progress
from workflow.tasks.survey import survey
from workflow.tools.check_images import check_images
from workflow.wording import counted

_PLACES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Report:
    """errors: each of which would stop `run`. problems: all that it would note or leave out, and
    those of the images.
    """

    images: int
    objects: int
    problems: list[Problem]
    errors: list[str]

    def as_data(self) -> dict[str, Any]:
        by_kind = self._by_kind()
        return {
            "images": self.images,
            "objects": self.objects,
            "errors": self.errors,
            "counts": {kind: len(found) for kind, found in by_kind.items()},
            "problems": [msgspec.to_builtins(p) | {"place": p.place} for p in self.problems],
        }

    def __str__(self) -> str:
        lines = [f"{counted(self.images, 'image')}, {counted(self.objects, 'object')}"]
        for kind, found in self._by_kind().items():
            [heading] = describe_counts({kind: len(found)})
            is_invalid = kind == Kind.INVALID  # Whether those are left out depends on a setting.
            lines.append(f"Invalid: {counted(len(found), 'object')}" if is_invalid else heading)
            for problem in found[:_PLACES_SHOWN]:
                lines.append(f"  {problem.place}{': ' * bool(problem.detail)}{problem.detail}")
            if len(found) > _PLACES_SHOWN:
                lines.append(f"  and {len(found) - _PLACES_SHOWN:,} more (--json lists them)")
        return "\n".join(lines + ["No problems"] * (not self.problems and not self.errors))

    def _by_kind(self) -> dict[Kind, list[Problem]]:
        found = defaultdict(list)
        for problem in self.problems:
            found[problem.kind].append(problem)
        return {kind: found[kind] for kind in Kind if kind in found}


def check(
    annotations: Given,
    images: Locations | None = None,
    config: ConfigSource = None,
    *,
    format: str = "auto",
    split: str | None = None,
    subset: Subset | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = True,
) -> Report:
    """Read all that `run` would with these arguments, and decode every image.

    storage_options: for fsspec, as for `run`.
    """
    settings = load_config(config)
    errors: list[str] = []
    try:
        with ExitStack() as held:
            given, images = held.enter_context(as_files(annotations, images))
            inputs = Inputs(
                given, images, subset, settings, storage_options, format=format, split=split
            )
            scratch = held.enter_context(temporary_scratch())
            cluster = held.enter_context(connect(None, None, "cpu", inputs.size, inputs.files))
            workers = InputWorkers(cluster, False, inputs, scratch.opened, Progress(progress))
            data = inputs.read(workers, collects_errors=True)
            errors += data.errors
            plan = _lenient_plan(data, settings, inputs.locator, workers, errors)
            found = survey(workers, plan)
    except InputError as error:
        return Report(0, 0, [], list(dict.fromkeys([*errors, str(error)])))
    invalid = [problem for problem in found.problems if problem.kind == Kind.INVALID]
    if invalid and settings.objects.invalid == "stop":
        errors.append(min(invalid, key=_place).refusal(data.title))
    kept = plan
    try:
        refuse_if_mostly_suspicious(data.title, settings.objects, found.tally)
        if settings.images.skip_empty:
            kept = plan.without_empty_images(found.objects, [])
    except InputError as error:
        errors.append(str(error))
    problems = plan.problems + found.problems
    if data.folders:
        problems += check_images(plan, kept.images.tolist(), Progress(progress))
    problems.sort(key=_place)
    return Report(len(plan.images), int(found.objects.sum()), problems, errors)


def _place(problem: Problem) -> tuple[str, int]:
    return problem.file, problem.position


def _lenient_plan(
    data: MergedInput, settings: Config, locator: Locator, workers: InputWorkers, errors: list[str]
) -> Plan:
    """One that skips what is invalid. What stops the real plan is added to `errors`."""
    objects = replace(settings.objects, invalid="skip")
    lenient = replace(settings, objects=objects, targets=replace(settings.targets, proposals=""))
    try:
        return dataclasses.replace(
            Plan.make(data, settings, locator, workers), config=lenient, proposals=None
        )
    except InputError as error:
        errors.append(str(error))
    return Plan.make(data, lenient, locator, workers)
