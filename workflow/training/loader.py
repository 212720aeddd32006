"""Epochs of batches, made in the background. See docs/training.md."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, get_args

from workflow.dataset import Dataset
from workflow.errors import ConfigError
from workflow.io.threads import REQUESTS_AT_ONCE
from workflow.ops.arrays import Call
from workflow.training.attributes import choose_attributes
from workflow.training.batches import BatchMaker, Task, Timings
from workflow.training.collation import Collation
from workflow.training.order import Order, Remainder, Selection, Sharing
from workflow.training.prefetch import ahead, in_background
from workflow.training.ranks import default_threads, find_rank
from workflow.training.recipes import Recipe, load_recipe
from workflow.training.recycling import keep_freed_memory
from workflow.training.steps import Transform, is_function
from workflow.training.transformed import transformable


class Loader:
    """Batches that depend on the seed, the epoch and the position alone.

    It is for validation if `shuffle` is False and there is no `selection`; else for training.

    transform: from a sample to none, one or several; or a recipe, its name or its file.
    collate: from a batch's list of samples to what the caller gets.
    threads: that make batches; 0 makes them in the caller. prefetch: the batches kept ahead.
    remainder: in training, "pad" a short last step to equal shares, "fill" it, or "drop" it.
    replicate: in validation, give every rank all the images.
    load: the samples' attributes to compute in the background.
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int = 8,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | Recipe | str | os.PathLike[str] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        threads: int | None = None,
        *,
        selection: Selection | None = None,
        remainder: Remainder = "pad",
        replicate: bool = False,
        group_by_aspect: bool = False,
        load: Sequence[str] | None = None,
        prefetch: int | None = None,
    ) -> None:
        call = Call("Loader")
        if not isinstance(ds, Dataset):
            raise call.error(f"give it workflow.open(store), not a {type(ds).__name__}.")
        self.dataset, self.is_training = ds, shuffle or selection is not None
        self.batch_size = call.integer("batch_size", batch_size, 1)
        self.rank, self.world_size = find_rank(rank, world_size)
        self.threads = default_threads() if threads is None else call.integer("threads", threads, 0)
        self.timings = Timings()
        self._depth = call.integer(
            "prefetch", self.threads + 1 if prefetch is None else prefetch, 0
        )
        selection = selection or ("shuffled" if shuffle else "sequential")
        call.choice("selection", selection, get_args(Selection))
        call.choice("remainder", remainder, get_args(Remainder))
        seed = call.integer("seed", seed, 0)
        self._order = Order(ds, selection, seed, self.batch_size if group_by_aspect else 0)
        self._sharing = Sharing(
            self.batch_size,
            *((0, 1) if replicate else (self.rank, self.world_size)),
            remainder if self.is_training else None,
            2 if selection == "pairs" else 1,
        )
        if isinstance(transform, str | os.PathLike):
            transform = load_recipe(transform)
        if isinstance(transform, Recipe):
            transform = transform.train if self.is_training else transform.test
        load = [load] if isinstance(load, str) else load
        if transform is None and (isinstance(collate, Collation) or "planes" in (load or ())):
            transform = transformable
        if isinstance(collate, Collation):
            collate = collate.for_loader(self.is_training)
        is_threaded = self.threads > 0
        attributes = choose_attributes(ds, load, collate, is_threaded)
        self._maker = BatchMaker(
            ds, seed, transform, collate, attributes, self.is_training, is_threaded
        )
        self._refuse_conflicts(shuffle, remainder, replicate)
        self._epoch = self._position = 0
        self._is_restored = False

    def __len__(self) -> int:
        """This rank's batches in an epoch, unless a transform empties some in validation."""
        return sum(len(positions) > 0 for positions, _ in self._sharing.steps(0, len(self._order)))

    def __iter__(self) -> Generator[Any, None, None]:
        """In training, epoch after epoch from where the loader stands. In validation, one pass."""
        if not self.is_training:
            return self._one_pass(self.epoch(self._epoch))
        self._is_restored = False
        return self._batches(itertools.count(self._epoch), self._position)

    def epoch(self, number: int) -> Generator[Any, None, None]:
        """One epoch; just its rest if `load_state_dict` has put the loader within it."""
        number = Call("Loader").integer("epoch", number, 0)
        if not (self._is_restored and number == self._epoch):
            self._epoch, self._position = number, 0
        self._is_restored = False
        return self._batches([number], self._position)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over, in plain numbers and text."""
        return {"epoch": self._epoch, "position": self._position, **self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Any rank's state serves every rank, of this world size or another."""
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ConfigError(f"Loader: the state lacks {missing}. Give what state_dict returned.")
        for key, ours in self._identity.items():
            if state[key] != ours:
                raise ConfigError(
                    f"Loader: the state has {key} = {state[key]!r} and this loader {ours!r}, so "
                    "their orders differ. Use the same store and settings, or begin a new epoch."
                )
        call = Call("load_state_dict")
        epoch = call.integer("epoch", state["epoch"], 0)
        position = call.integer("position", state["position"], 0, len(self._order))
        self._epoch, self._position, self._is_restored = epoch, position, True

    @property
    def _identity(self) -> dict[str, Any]:
        order = self._order
        return {
            "images": len(self.dataset),
            "seed": order.seed,
            "selection": order.selection,
            "grouped_batch_size": order.group_size,
        }

    def _one_pass(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        yield from batches
        self._position = 0  # A state that is taken from here on owes the next pass in full.

    def _batches(self, epochs: Iterable[int], start: int) -> Generator[Any, None, None]:
        keep_freed_memory()
        stopped = threading.Event()
        with ExitStack() as stack:

            def pool(threads: int) -> ThreadPoolExecutor:
                executor = ThreadPoolExecutor(threads, "mask-workflow loader")
                stack.callback(executor.shutdown, wait=False, cancel_futures=True)
                return executor

            stack.callback(stopped.set)
            tasks, make = self._tasks(epochs, start), partial(self._maker.make, stopped=stopped)
            if self.dataset.is_remote:
                tasks = self._reading_ahead(tasks, pool(REQUESTS_AT_ONCE))
            results: Iterator[tuple[Task, Any, Timings]] = (make(task) for task in tasks)
            if self.threads:
                results = in_background(make, tasks, pool(self.threads), self._depth)
            asked = time.perf_counter()
            for task, batch, timings in results:
                self._epoch, self._position = task.epoch, task.end
                timings.waited = time.perf_counter() - asked
                self.timings.add(timings)
                if timings.batches:
                    yield batch
                asked = time.perf_counter()

    def _tasks(self, epochs: Iterable[int], start: int) -> Iterator[Task]:
        for epoch in epochs:
            order = self._order.indices(epoch)
            for positions, end in self._sharing.steps(start, len(order)):
                yield Task(epoch, positions, order.take(positions, mode="wrap").tolist(), end)
            start = 0

    def _reading_ahead(self, tasks: Iterator[Task], pool: ThreadPoolExecutor) -> Iterator[Task]:
        def begin(task: Task) -> Task:
            task.reads = [pool.submit(self._maker.read, index) for index in task.indices]
            return task

        return ahead(map(begin, tasks), -(-REQUESTS_AT_ONCE // self.batch_size))

    def _refuse_conflicts(self, shuffle: bool, remainder: Remainder, replicate: bool) -> None:
        order, maker, size = self._order, self._maker, self.batch_size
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
        if remainder == "drop" and len(order) < size * self.world_size:
            _refuse(
                f"{len(order):,} images do not make one step of {size * self.world_size:,}. Use "
                'remainder="pad", or a smaller batch.'
            )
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
