"""A data module for Lightning's Trainer. See docs/trainers.md."""

from importlib.util import find_spec
from typing import Any

from workflow.dataset import Dataset
from workflow.errors import ConfigError
from workflow.integrations.hooks import TrainerPackage
from workflow.io.locations import Location
from workflow.training import Loader, loaders
from workflow.training.loader.ranks import find_rank

Store = Dataset | Location

# Lightning is published under two names, and each Trainer takes only its own package's class.
_PATHS = {"lightning": "pytorch.LightningDataModule", "pytorch_lightning": "LightningDataModule"}
_BASES: Any = [
    TrainerPackage(name, extra="lightning", tried="2.6.6").hook(_PATHS[name], "train_dataloader")
    for name in list(filter(find_spec, _PATHS)) or ["lightning"]
]


class DataModule(*_BASES):  # type: ignore[misc]
    """Gives a Trainer a `Loader` for each stage, with the share of each device.

    train, val, test, predict: stores or data sets with the same classes. All but `train` are
        read in order, with each image once.
    batch_size: for each device.
    options: those of `training.loaders`, such as `transform`, `collate` and `seed`.
    """

    # Lightning takes None for "not overridden". Otherwise one package would mistake the other's
    # defaults for ours, and call them in place of the model's.
    on_before_batch_transfer = transfer_batch_to_device = on_after_batch_transfer = None

    def __init__(
        self,
        train: Store,
        val: Store | None = None,
        batch_size: int = 8,
        *,
        test: Store | None = None,
        predict: Store | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if given := sorted(options.keys() & {"rank", "world_size"}):
            raise ConfigError(f"DataModule: the Trainer decides {given[0]}. Leave it out.")
        self.stores = {"train": train, "val": val, "test": test, "predict": predict}
        self.batch_size, self.options = batch_size, options
        for stage, store in self.stores.items():
            name = f"{stage}_dataloader"
            if store is None and getattr(type(self), name) is getattr(DataModule, name):
                setattr(self, name, None)

    @property
    def classes(self) -> list[str]:
        """Each label's name, as `Dataset.classes` gives them."""
        return self._loader("train").dataset.classes

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def _loader(self, stage: str, **arguments: Any) -> Loader:
        """A new loader. The Trainer sets its epoch, and keeps its state in checkpoints.

        arguments: of `loaders`, in place of the module's.
        """
        train, other = self.stores["train"], self.stores["val" if stage == "train" else stage]
        rank, world_size = self._share()
        own: dict[str, Any] = {
            "train": train, "validation": train if other is None else other,
            "batch_size": self.batch_size, "rank": rank, "world_size": world_size,
        }  # fmt: skip
        return loaders(**own | self.options | arguments)[stage != "train"]

    def _share(self) -> tuple[int, int]:
        """This device's rank and the world size. Devices that hold parts of one model are one."""
        if self.trainer is None:
            return find_rank(None, None)
        share = self.trainer.distributed_sampler_kwargs
        return (share["rank"], share["num_replicas"]) if share else (0, 1)
