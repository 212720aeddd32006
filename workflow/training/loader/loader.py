"""Epochs of batches, made in the background. See docs/training.md."""

import itertools
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, get_args

from workflow.dataset import Dataset
from workflow.errors import ConfigError, ImageError, InputError
from workflow.io.threads import REQUESTS_AT_ONCE
from workflow.memory import keep_freed_memory
from workflow.ops.arrays import Call
from workflow.training.collate.collation import Collation
from workflow.training.loader.attributes import choose_attributes
from workflow.training.loader.batches import BatchMaker, Task, Timings
from workflow.training.loader.neighbours import Neighbours
from workflow.training.loader.order import Order, Remainder, Selection, Sharding
from workflow.training.loader.position import Batches, EpochCounter, EpochSetter, Position
from workflow.training.loader.prefetch import ahead, in_background
from workflow.training.loader.ranks import check_rank, default_threads, find_rank
from workflow.training.transforms.recipes import (
    TransformOrRecipe,
    as_transform,
)
from workflow.training.transforms.steps import Transform, for_validation, is_function, transformable


class Loader:
    """Batches that depend on the seed, the epoch and the position alone.

    It is for validation if `shuffle` is False and there is no `selection`; else for training.

    transform: from a sample to none, one or several; or a recipe, its name or its file.
        In validation, random steps are left out or fixed.
    val_transform: in validation, replaces `transform`, and runs as it is.
    collate: from a batch's list of samples to what the caller gets.
    threads: that make batches; 0 makes them in the caller. prefetch: the batches kept ahead.
    repeat_threshold: for "repeat-factor", the share of the images under which a class is rare.
    remainder: in training, "pad" a short last step to equal shares, "fill" it, or "drop" it.
    replicate: in validation, give every rank all the images.
    load: the samples' attributes to compute in the background.
    max_bad_images: how many missing or broken image files to skip. `skipped` counts their errors.
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int = 8,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        transform: TransformOrRecipe | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        threads: int | None = None,
        *,
        selection: Selection | None = None,
        repeat_threshold: float | None = None,
        remainder: Remainder = "pad",
        replicate: bool = False,
        group_by_aspect: bool = False,
        load: Sequence[str] | None = None,
        prefetch: int | None = None,
        val_transform: TransformOrRecipe | None = None,
        max_bad_images: int = 0,
    ) -> None:
        call = Call("Loader")
        if not isinstance(ds, Dataset):
            raise call.error(f"give it workflow.open(store), not a {type(ds).__name__}.")
        self.dataset, self.is_training = ds, shuffle or selection is not None
        self.batch_size = call.integer("batch_size", batch_size, 1)
        self._given_rank = check_rank(rank, world_size)
        self.threads = default_threads() if threads is None else call.integer("threads", threads, 0)
        self.timings = Timings()
        self.skipped: Counter[str] = Counter()
        max_bad_images = call.integer("max_bad_images", max_bad_images, 0)
        self._depth = call.integer(
            "prefetch", self.threads + 1 if prefetch is None else prefetch, 0
        )
        selection = selection or ("shuffled" if shuffle else "sequential")
        call.choice("selection", selection, get_args(Selection))
        call.choice("remainder", remainder, get_args(Remainder))
        seed = call.integer("seed", seed, 0)
        group_size = self.batch_size if group_by_aspect else 0
        self._order = Order(ds, selection, seed, group_size, repeat_threshold)
        self._remainder, self._replicate = remainder, replicate
        transform, allows_random = self._choose_transform(transform, val_transform)
        load = [load] if isinstance(load, str) else load
        if transform is None and (isinstance(collate, Collation) or "planes" in (load or ())):
            transform = transformable
        if isinstance(collate, Collation):
            collate = collate.for_loader(self.is_training)
        is_threaded = self.threads > 0
        self.maker = BatchMaker(
            ds,
            seed,
            transform,
            collate,
            choose_attributes(ds, load, collate, is_threaded, max_bad_images > 0),
            self.is_training,
            is_threaded,
            allows_random,
            min(max_bad_images, max(len(ds) - 1, 0)),  # If all are bad, the folder is wrong.
        )
        self._refuse_conflicts(shuffle, remainder, replicate)
        self._require_a_step(self._given_rank[1] or 1)
        self._counter = EpochCounter(self.is_training, self._has_steps)
        self.sampler = self.batch_sampler = EpochSetter(self._counter, self.batch_size)

    @property
    def rank(self) -> int:
        """As given, or else from torch's process group or the environment as they are now."""
        return find_rank(*self._given_rank)[0]

    @property
    def world_size(self) -> int:
        """As given, or else found in the same way as `rank`."""
        return find_rank(*self._given_rank)[1]

    def __len__(self) -> int:
        """This rank's batches in an epoch, unless some come out empty in validation."""
        steps = self._sharding().steps(0, len(self._order))
        return sum(len(positions) > 0 for positions, _ in steps)

    def __iter__(self) -> Generator[Any, None, None]:
        """One epoch. In training the next loop is the next epoch, even if this one is left early.

        Taking only the first batch, as `next(iter(loader))` does, changes nothing.
        """
        return self._counter.loop(self._rest_of_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. If `load_state_dict` is within it, its rest is kept."""
        self._counter.set_epoch(Call("Loader").integer("epoch", epoch, 0))

    def epoch(self, number: int) -> Generator[Any, None, None]:
        """One epoch; just its rest if `load_state_dict` has put the loader within it."""
        self.set_epoch(number)
        start = self._counter.start
        return self._counter.epoch(start, self._rest_of_epoch(start))

    def forever(self) -> Generator[Any, None, None]:
        """Epoch after epoch without end, from the position that `state_dict` gives."""
        if not len(self):
            raise InputError("Loader: this rank has no images to repeat. Use fewer ranks.")
        epoch, position = self._counter.reached
        return self._counter.stream(self._batches(itertools.count(epoch), position))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded, in plain numbers and text."""
        return self._counter.reached._asdict() | self._order_settings

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state of any rank, of this world size or another."""
        state = {"view": "", "repeat_threshold": 0, **state}  # Earlier releases had neither.
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ConfigError(f"Loader: the state lacks {missing}. Give what state_dict returned.")
        for key, ours in self._order_settings.items():
            if state[key] != ours:
                raise ConfigError(
                    f"Loader: the state has {key} = {state[key]!r} and this loader {ours!r}, so "
                    "their orders differ. Use the same images and settings, or begin a new epoch."
                )
        call = Call("load_state_dict")
        epoch = call.integer("epoch", state["epoch"], 0)
        position = call.integer("position", state["position"], 0, len(self._order))
        self._counter.restore(Position(epoch, position))

    @property
    def _order_settings(self) -> dict[str, Any]:
        order = self._order
        return {
            "images": len(self.dataset),
            "view": "" if self.dataset._view.is_whole_store else f"{self.dataset._fingerprint:x}",
            "seed": order.seed,
            "selection": order.selection,
            "repeat_threshold": order.repeat_threshold or 0,
            "grouped_batch_size": order.group_size,
        }

    def _choose_transform(
        self, transform: TransformOrRecipe | None, val_transform: TransformOrRecipe | None
    ) -> tuple[Transform | None, bool]:
        """The transform to run, and whether it may draw from `sample.random`."""
        if val_transform is not None and self.is_training:
            _refuse("val_transform is for validation. It needs shuffle=False.")
        chosen = transform if val_transform is None else val_transform
        if chosen is None:
            return None, True
        runs = as_transform(chosen, self.is_training)
        is_recipe = runs is not chosen
        if self.is_training or val_transform is not None or is_recipe:
            return runs, True
        return for_validation(runs), False

    def _sharding(self) -> Sharding:
        """This rank's share. It is not kept: a process group may start after the loader."""
        rank, world_size = (0, 1) if self._replicate else find_rank(*self._given_rank)
        self._require_a_step(world_size)
        remainder = self._remainder if self.is_training else None
        unit = 2 if self._order.selection == "pairs" else 1
        return Sharding(self.batch_size, rank, world_size, remainder, unit)

    def _has_steps(self, position: int) -> bool:
        return any(self._sharding().steps(position, len(self._order)))

    def _rest_of_epoch(self, start: Position) -> Batches:
        return self._batches([start.epoch], start.position)

    def _batches(self, epochs: Iterable[int], start: int) -> Batches:
        keep_freed_memory()
        stopped = threading.Event()
        with ExitStack() as stack:

            def pool(threads: int) -> ThreadPoolExecutor:
                executor = ThreadPoolExecutor(threads, "mask-workflow loader")
                stack.callback(executor.shutdown, wait=False, cancel_futures=True)
                return executor

            stack.callback(stopped.set)
            tasks, make = self._tasks(epochs, start), partial(self.maker.make, stopped=stopped)
            if self.dataset.is_remote:
                tasks = self._reading_ahead(tasks, pool(REQUESTS_AT_ONCE))
            results: Iterator[tuple[Task, Any, Timings]] = (make(task) for task in tasks)
            if self.threads:
                results = in_background(make, tasks, pool(self.threads), self._depth)
            try:
                yield from self._delivered(results)
            except ImageError as error:
                most = self.maker.max_bad_images
                error.add_note(
                    f"The loader skips up to {most:,} bad images: see its max_bad_images. "
                    "`mask-workflow check --images` finds them all."
                )
                raise

    def _delivered(self, results: Iterator[tuple[Task, Any, Timings]]) -> Batches:
        """Yield the batches that are not empty, and count their timings and skipped images."""
        asked, empty_steps = time.perf_counter(), 0
        for task, batch, timings in results:
            timings.waited = time.perf_counter() - asked
            self.timings.add(timings)
            task.neighbours.release(task.end)
            for error in task.skipped:
                self._count_skipped(error)
            empty_steps = 0 if timings.batches else empty_steps + 1
            if timings.batches:
                yield Position(task.epoch, task.end), batch
            elif empty_steps > len(self._order):  # Only `forever` has so many steps.
                raise InputError("Loader: no image gives a sample to repeat. Check the transform.")
            asked = time.perf_counter()

    def _count_skipped(self, error: str) -> None:
        if error not in self.skipped:
            if len(self.skipped) >= self.maker.max_bad_images:
                raise ImageError(error)
            warnings.warn(f"The loader skips an image. {error}", stacklevel=1)
        self.skipped[error] += 1

    def _tasks(self, epochs: Iterable[int], start: int) -> Iterator[Task]:
        sharding = self._sharding()
        for epoch in epochs:
            order = self._order.indices(epoch)
            neighbours = Neighbours(self.dataset, order, self.maker.max_bad_images > 0)
            for positions, end in sharding.steps(start, len(order)):
                indices = order.take(positions, mode="wrap").tolist()
                yield Task(epoch, positions, indices, end, neighbours)
            start = 0

    def _reading_ahead(self, tasks: Iterator[Task], pool: ThreadPoolExecutor) -> Iterator[Task]:
        def begin(task: Task) -> Task:
            task.reads = [pool.submit(self.maker.read, index) for index in task.indices]
            return task

        return ahead(map(begin, tasks), -(-REQUESTS_AT_ONCE // self.batch_size))

    def _require_a_step(self, world_size: int) -> None:
        images, step = len(self._order), self.batch_size * world_size
        if self._remainder == "drop" and images < step:
            _refuse(
                f'{images:,} images do not make one step of {step:,}. Use remainder="pad", or a '
                "smaller batch."
            )

    def _refuse_conflicts(self, shuffle: bool, remainder: Remainder, replicate: bool) -> None:
        order, maker, size = self._order, self.maker, self.batch_size
        if not shuffle and order.selection != "sequential":
            _refuse(f"selection = {order.selection!r} is random. Leave shuffle on.")
        if order.selection == "pairs" and (size % 2 or order.group_size):
            _refuse("pairs stay together only with an even batch_size and no group_by_aspect.")
        if replicate and self.is_training:
            _refuse("replicate would train every rank on the same batches. It needs shuffle=False.")
        if remainder != "pad" and not self.is_training:
            _refuse(
                "validation sees each image once, and takes no remainder. To train in order, give "
                'selection="sequential".'
            )
        if order.selection == "pairs" and maker.max_bad_images:
            _refuse("skipping an image would split its pair. Leave max_bad_images at 0.")
        if size > 1 and getattr(maker.transform, "needs_batch_of_one", False):
            _refuse(
                "fit-small-size gives each image its own size. Use batch_size=1, or another mode."
            )
        if not all(each is None or is_function(each) for each in (maker.transform, maker.collate)):
            _refuse(
                "transform and collate must be functions of samples, such as recipe.train and "
                "SsdCollation()."
            )


def _refuse(message: str) -> NoReturn:
    raise ConfigError(f"Loader: {message}")
