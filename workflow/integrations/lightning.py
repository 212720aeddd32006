"""A data module for Lightning's Trainer. See docs/trainers.md."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

from workflow.dataset import open as open_store
from workflow.errors import ConfigError
from workflow.integrations.hooks import TrainerPackage
from workflow.integrations.training_checks import (
    Store,
    require_checkpoints_classes,
    require_one_store,
    require_same_normalisation,
)
from workflow.training import Loader, loaders
from workflow.training.loader.ranks import find_rank

Stores = Store | Sequence[Store] | Mapping[str, Store]

_OPTIONS = {name for each in (Loader, open_store) for name in inspect.signature(each).parameters}
_IN_PLACE_OF_TORCHS = {  # our option for each of a DataLoader's
    "num_workers": "threads=",
    "prefetch_factor": "prefetch=",
    "collate_fn": "collate=",
    "drop_last": 'remainder="drop"',
    "sampler": "selection=",
}

# Lightning is published under two names, and each Trainer takes only its own package's class.
_PATHS = {"lightning": "pytorch.LightningDataModule", "pytorch_lightning": "LightningDataModule"}
_BASES: Any = [
    TrainerPackage(name, extra="lightning", tried="2.6.6").hook(_PATHS[name], "train_dataloader")
    for name in list(filter(find_spec, _PATHS)) or ["lightning"]
]


class DataModule(*_BASES):  # type: ignore[misc]
    """Gives a Trainer a `Loader` for each stage, with the share of each device.

    train, val, test, predict: stores or data sets with the same classes. All but `train` are
        read in order, with each image once, and may be a list or a dict of several.
    batch_size: for each device.
    options: those of `training.loaders`, such as `transform`, `collate` and `seed`.
        By default the seed is that of `seed_everything` on rank 0, or else 0.
    """

    # Lightning takes None for "not overridden". Otherwise one package would mistake the other's
    # defaults for ours, and call them in place of the model's.
    on_before_batch_transfer = transfer_batch_to_device = on_after_batch_transfer = None

    def __init__(
        self,
        train: Store,
        val: Stores | None = None,
        batch_size: int = 8,
        *,
        test: Stores | None = None,
        predict: Stores | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_options(options)
        require_one_store("DataModule: train", train)
        self._seed: int | None = None  # the default, once the ranks have agreed on it
        self.stores: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self.batch_size, self.options = batch_size, options
        for stage, store in self.stores.items():  # Hide the hooks of stages without a store.
            name = f"{stage}_dataloader"
            if store is None and getattr(type(self), name) is getattr(DataModule, name):
                setattr(self, name, None)

    @cached_property
    def classes(self) -> list[str]:
        """Each label's name, as `Dataset.classes` gives them."""
        return self._pair(self._any_validation())[0].dataset.classes

    def setup(self, stage: str) -> None:
        """Agree on the seed, and before training check what would be read only after it."""
        if self.trainer is not None:  # Ranks with different orders would share images.
            self._seed = self.trainer.strategy.broadcast(_global_seed())
        if stage == "fit":
            for store in _listed(self.stores["val"]) + _listed(self.stores["test"]):
                require_same_normalisation(*self._pair(store))

    def state_dict(self) -> dict[str, Any]:
        return {"classes": self.classes, "seed": int(self._chosen_seed())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn != "predict":  # which uses no labels
            require_checkpoints_classes(state["classes"], self.classes)
        self._seed = state["seed"]

    def train_dataloader(self) -> Any:
        loader: Any = self._loader("train")
        if self.trainer is not None:
            loader.state_dict = partial(_state_in_trainer, loader, self.trainer)
            loader.sampler.set_epoch = partial(_start_epoch, loader.sampler.set_epoch, self.trainer)
        return self._for_overfitting(loader)

    def val_dataloader(self) -> Any:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def _evaluation_loaders(self, stage: str) -> Any:
        """A loader, or a list or dict of them, as the stage's stores are."""
        stores = self.stores[stage]
        each = [self._loader(stage, validation=store) for store in _listed(stores)]
        each = list(map(self._for_overfitting, each)) if stage == "val" else each
        if isinstance(stores, Mapping):
            return dict(zip(stores, each, strict=True))
        return each if isinstance(stores, list | tuple) else each[0]

    def _for_overfitting(self, loader: Loader) -> Any:
        is_overfitting = self.trainer is not None and self.trainer.overfit_batches
        return _FirstEpoch(loader) if is_overfitting else loader

    def _loader(self, stage: str, **arguments: Any) -> Loader:
        """A new loader. The Trainer sets its epoch, and keeps its state in checkpoints.

        arguments: of `loaders`, in place of the module's.
        """
        arguments.setdefault("validation", self._any_validation())
        return self._pair(**arguments)[stage != "train"]

    def _pair(self, validation: Store, **arguments: Any) -> tuple[Loader, Loader]:
        rank, world_size = self._share()
        own: dict[str, Any] = {
            "train": self.stores["train"], "validation": validation, "seed": self._chosen_seed(),
            "batch_size": self.batch_size, "rank": rank, "world_size": world_size,
        }  # fmt: skip
        return loaders(**self.options | own | arguments)

    def _any_validation(self) -> Store:
        return (_listed(self.stores["val"]) or [self.stores["train"]])[0]

    def _chosen_seed(self) -> int:
        seeds = self.options.get("seed"), self._seed, _global_seed()
        return next(seed for seed in seeds if seed is not None)

    def _share(self) -> tuple[int, int]:
        """This device's rank and the world size. Devices that hold parts of one model are one."""
        if self.trainer is None:
            return find_rank(None, None)
        share = self.trainer.distributed_sampler_kwargs
        return (share["rank"], share["num_replicas"]) if share else (0, 1)


@dataclass(frozen=True)
class _FirstEpoch:
    """The same batches in each epoch. It has no sampler, which Lightning would try to replace."""

    loader: Loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader.epoch(0)


def _check_options(options: dict[str, Any]) -> None:
    if given := sorted(options.keys() & {"rank", "world_size"}):
        raise ConfigError(f"DataModule: the Trainer decides {given[0]}. Leave it out.")
    if unknown := sorted(options.keys() - _OPTIONS):
        ours = _IN_PLACE_OF_TORCHS.get(unknown[0])
        remedy = f"Give {ours} instead" if ours else "It takes those of training.loaders"
        raise ConfigError(f"DataModule has no option {unknown[0]}. {remedy}.")


def _state_in_trainer(loader: Loader, trainer: Any) -> dict[str, Any]:
    """The loader's state. `limit_train_batches` ends an epoch while the loader has more of it."""
    state = Loader.state_dict(loader)
    is_over = trainer.is_last_batch and state["position"]
    return state | {"epoch": state["epoch"] + 1, "position": 0} if is_over else state


def _start_epoch(set_epoch: Callable[[int], None], trainer: Any, epoch: int) -> None:
    """Resumed from an epoch's last batch, Lightning does not count the next epoch as started.

    It would then take that epoch's checkpoints for finished ones, and resume them from its start.
    """
    loop, progress = trainer.fit_loop, trainer.fit_loop.epoch_progress
    if loop.restarted_mid_epoch and progress.total.started == progress.total.processed:
        progress.increment_ready()
        progress.increment_started()
    set_epoch(epoch)


def _global_seed() -> int:
    """What `seed_everything` was last given, or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


def _listed(stores: Any) -> list[Store]:
    if isinstance(stores, Mapping):
        return list(stores.values())
    return list(stores) if isinstance(stores, list | tuple) else [stores] * (stores is not None)
