"""Make one batch: read its samples, transform them, and collate."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workflow.dataset import Dataset, Sample
from workflow.dataset.samples.sources import SEEDED
from workflow.errors import ConfigError, ImageError, InputError, WorkflowError
from workflow.training.loader import random_streams
from workflow.training.loader.attributes import Attributes
from workflow.training.loader.neighbours import Neighbours
from workflow.training.transforms.mixing import OTHER_IMAGES
from workflow.training.transforms.steps import Transform, outputs_of

_QUICK_DRAWS = 64  # of replacements, before all images are shuffled

Read = tuple[Sample, float]  # a sample with its stored data loaded, and the seconds that took


@dataclass
class Timings:
    """Seconds, summed over threads, for the `batches` yielded so far.

    read: the store's arrays and the images' bytes. transform: with decoding and painting.
    waited: by the caller, for a batch that was not ready.
    """

    batches: int = 0
    samples: int = 0
    read: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    waited: float = 0.0

    def add(self, other: "Timings") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Task:
    """One step of an epoch. end: the epoch's position after it. reads: those started already.

    skipped: the errors of the bad images that were left out of its batch.
    """

    epoch: int
    positions: range
    indices: list[int]
    end: int
    neighbours: Neighbours
    reads: list[Future[Read]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class _NoRandom:
    """The value of `SEEDED` in validation. It raises when `Sample.random` tests its truth."""

    def __bool__(self) -> bool:
        raise ConfigError(
            "Loader: the transform uses sample.random, so validation would be augmented at random. "
            "Give validation its own transform as val_transform=, which may draw. To train in "
            'order, give selection="sequential".'
        )


@dataclass(frozen=True)
class BatchMaker:
    """Makes batches, on any thread. It raises CancelledError soon after `stopped` is set."""

    dataset: Dataset
    seed: int
    transform: Transform | None
    collate: Callable[[list[Any]], Any] | None
    attributes: Attributes
    is_training: bool
    is_in_background: bool
    allows_random: bool
    max_bad_images: int

    def read(self, index: int) -> Read:
        started, sample = time.perf_counter(), self.dataset[index]
        # Threads begin at different columns, and so fetch a partition's tables side by side.
        getters, source = self.attributes.fetched, sample._source
        if source.is_large and (self.transform or sample.is_transformed):
            getters = self.attributes.of_crowded if source.is_crowded else self.attributes.of_large
        first = index % len(getters)
        for get in getters[first:] + getters[:first]:
            try:
                get(sample)
            except WorkflowError:
                continue  # A transform may yet leave the sample out. If not, it is raised on use.
        return sample, time.perf_counter() - started

    def make(self, task: Task, stopped: threading.Event) -> tuple[Task, Any, Timings]:
        """Make the task's batch, which is None if no sample is left."""
        timings = Timings()
        reads = map(Future.result, task.reads) if task.reads else map(self.read, task.indices)
        places = [(task.epoch, position) for position in task.positions]
        # Stage by stage is quicker, as decoding pushes other code out of the cache. But a whole
        # batch's Python at once would keep the GIL from other threads.
        groups = [[place] for place in places] if self.is_in_background else [places]
        samples = []
        for group in groups:
            samples += self._prepare(task, reads, group, timings, stopped)
        task.reads.clear()
        if not samples and self.is_training:
            samples = self._replace(task, timings, stopped)
        if not samples:
            return task, None, timings
        started, rendered = time.perf_counter(), _render_seconds(samples)
        batch = samples if self.collate is None else self.collate(samples.copy())
        rendered = _render_seconds(samples) - rendered  # Pixels are transformed on first use.
        timings.batches, timings.samples = 1, len(samples)
        timings.transform += rendered
        timings.collate = time.perf_counter() - started - rendered
        return task, batch, timings

    def _prepare(
        self,
        task: Task,
        reads: Iterator[Read],
        places: Sequence[tuple[int, ...]],
        timings: Timings,
        stopped: threading.Event,
    ) -> list[Any]:
        """Take one of `reads` for each place, transform them, and compute their attributes."""
        stored = []
        for _ in places:
            _stop_if(stopped)
            sample, seconds = next(reads)
            stored.append(sample)
            timings.read += seconds
        started = time.perf_counter()

        def attempt(stage: Callable[..., list[Any]], index: int, *arguments: Any) -> list[Any]:
            _stop_if(stopped)
            try:
                return stage(*arguments)
            except Exception as error:
                if isinstance(error, ImageError):
                    task.skipped.append(str(error))
                    if len(set(task.skipped)) <= self.max_bad_images:
                        return []
                error.add_note(f"The loader was at dataset[{index}].")
                raise

        transformed = [
            (sample.index, attempt(self._transform, sample.index, task, sample, place))
            for sample, place in zip(stored, places, strict=True)
        ]
        samples = []
        for index, outputs in transformed:
            samples += attempt(self._compute, index, outputs, stopped)
        timings.transform += time.perf_counter() - started
        return samples

    def _transform(self, task: Task, sample: Sample, place: tuple[int, ...]) -> list[Any]:
        random = random_streams.for_augmentation(self.seed, *place)
        if self.allows_random:
            vars(sample)["random"] = random
        if self.transform is None:
            return [sample]
        outer = SEEDED.set(random if self.allows_random else _NoRandom())  # type: ignore[arg-type]
        task.neighbours.share(place[1], sample)
        others = OTHER_IMAGES.set(partial(task.neighbours.draw, place[1]))
        try:
            outputs = outputs_of(self.transform, sample)
        finally:
            OTHER_IMAGES.reset(others)
            SEEDED.reset(outer)
        if not self.allows_random:  # What the caller draws afterwards still follows the seed.
            for each in (each for each in (sample, *outputs) if isinstance(each, Sample)):
                vars(each).setdefault("random", random)
        return outputs

    def _compute(self, outputs: list[Any], stopped: threading.Event) -> list[Any]:
        for sample in (each for each in outputs if isinstance(each, Sample)):
            _stop_if(stopped)
            for get in self.attributes.computed:
                get(sample)
        return outputs

    def _replace(self, task: Task, timings: Timings, stopped: threading.Event) -> list[Any]:
        """Draw an image for an empty batch. A rank that skipped a step would block the others."""
        place = task.epoch, task.positions[0]

        def candidates() -> Iterator[int]:
            random = random_streams.for_replacement(self.seed, *place)
            yield from random.integers(len(self.dataset), size=_QUICK_DRAWS).tolist()
            yield from random.permutation(len(self.dataset)).tolist()

        reads = map(self.read, candidates())
        for attempt in range(_QUICK_DRAWS + len(self.dataset)):
            if samples := self._prepare(task, reads, [(*place, attempt)], timings, stopped):
                return samples
        raise InputError(
            f"The transform gave no sample for any of the {len(self.dataset):,} images. Make it "
            "return the samples to keep."
        )


def _render_seconds(samples: list[Any]) -> float:
    return sum([getattr(sample, "render_seconds", 0.0) for sample in samples])


def _stop_if(stopped: threading.Event) -> None:
    if stopped.is_set():
        raise CancelledError
