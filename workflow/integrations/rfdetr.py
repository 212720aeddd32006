"""Train and evaluate RF-DETR's models from stores. See docs/trainers.md."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, cast
from unittest.mock import patch

import numpy as np

from workflow import limits
from workflow.dataset import Dataset, Sample
from workflow.dataset.opening import as_dataset
from workflow.errors import ConfigError, InputError
from workflow.integrations.hooks import TrainerPackage
from workflow.integrations.training_checks import (
    Store,
    require_checkpoints_classes,
    require_instances,
    require_one_store,
)
from workflow.training import (
    Albumentations,
    Compose,
    DetrCollation,
    Loader,
    Mirror,
    OneOf,
    RandomSizeCrop,
    Resize,
    ShortestSide,
)
from workflow.training.collate.mask2former import IMAGENET
from workflow.training.loader.pairing import require_same_classes
from workflow.training.transforms.steps import Transform

_RFDETR = TrainerPackage("rfdetr", extra="rfdetr", tried="1.13.0")
_TRAINING = _RFDETR.hook("training", "RFDETRDataModule")
_TENSORS = _RFDETR.hook("utilities.tensors", "NestedTensor", "pad_targets_to_fixed_count")
_COCO = _RFDETR.hook("datasets.coco", "CocoDetection", "compute_multi_scale_scales")
_load_checkpoint = _RFDETR.hook("utilities.io._safe_torch_load")
_RFDETR.hook("training.callbacks.coco_eval", "_SPLIT_DATASET_ATTRS", "DistributedSampler")

# Imported last, so that a missing Lightning is blamed on RF-DETR's extra.
from workflow.integrations.lightning import DataModule  # noqa: E402

_FEWEST_STEPS = 5  # of the optimiser in an epoch: RF-DETR repeats a data set that has fewer
# For each setting that we cannot follow in full: the values that we can, and the remedy.
_LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {
    "dataset_dir": ((None,), "The stores take its place."),
    "dataset_file": ((), "The stores take its place."),
    "augmentation_backend": (("cpu", "auto", "torchvision", "albumentations"), "Leave it out."),
    "use_grouppose_keypoints": ((False,), "Use a detection or a segmentation model."),
    "num_channels": ((3,), "A sample's image is RGB."),
}


def train(
    model: Any,
    train: Store,
    val: Store,
    test: Store | None = None,
    *,
    augmentation: Transform | None = None,
    **settings: Any,
) -> None:
    """Run `model.train(**settings)` on stores or data sets, in place of its `dataset_dir`.

    model: such as `rfdetr.RFDETRSegMedium()`. It gets the stores' classes.
    test: evaluated at the end, with the best checkpoint.
    augmentation: a transform of the resized image, in place of its default mirror.
    """
    stores = {"train": train, "val": val} | ({} if test is None else {"test": test})
    datasets = {stage: _open(stage, store) for stage, store in stores.items()}
    for dataset in datasets.values():
        require_same_classes(datasets["train"], dataset)
    names, config = _class_names(datasets["train"]), model.model_config
    if settings.setdefault("run_test", test is not None) and test is None:
        _refuse("run_test", True, "Give a store as test=.")
    was_given = "num_classes" in config.model_fields_set
    if was_given and config.num_classes != len(names):
        _refuse("num_classes", config.num_classes, f"The store has {len(names)}. Leave it out.")
    with _reading(datasets, model, settings, augmentation):
        require_instances(datasets["train"], with_masks=config.segmentation_head)
        require_checkpoints_classes(_resumed_classes(settings.get("resume")) or names, names)
        config.num_classes = len(names)  # RF-DETR resizes the head only if this counts as given.
        try:
            model.train(**settings | {"dataset_dir": None, "class_names": names})
        finally:
            if not was_given:
                config.model_fields_set.discard("num_classes")


def evaluate(model: Any, store: Store, **settings: Any) -> dict[str, float]:
    """Run `model.evaluate(**settings)` on a store or a data set, and return its metrics."""
    dataset = _open("store", store)
    if (names := _class_names(dataset)) != model.class_names:
        raise InputError(
            f"The model's classes are {model.class_names}, but {dataset.location} has {names}. "
            "Rebuild it with --overwrite, and with masks.labels set to the training store."
        )
    with _reading(dict.fromkeys(("train", "val", "test"), dataset), model, settings):
        return model.evaluate(**settings | {"dataset_dir": None})


def _open(name: str, store: Store) -> Dataset:
    require_one_store(f"RF-DETR: {name}", store)
    return as_dataset(store)


def _resumed_classes(resume: Any) -> list[str] | None:
    """The names in a checkpoint's file, if any. The small ones lack the data module's state."""
    if not resume or not os.path.isfile(resume):
        return None
    saved = _load_checkpoint(resume).get("args", {})
    return (saved if isinstance(saved, dict) else vars(saved)).get("class_names")


@contextmanager
def _reading(
    datasets: dict[str, Dataset],
    model: Any,
    settings: dict[str, Any],
    augmentation: Transform | None = None,
) -> Iterator[None]:
    """Check the settings, and give RF-DETR our data module. It takes none as an argument."""
    names = _class_names(datasets["train"])
    given = model.model_config.model_dump() | settings
    limited = _LIMITED | {"class_names": ((None, names), "Rename the store's with masks.rename.")}
    for name, (allowed, remedy) in limited.items():
        if name in given and given[name] not in allowed:
            _refuse(name, given[name], remedy)
    if model.model_config.segmentation_head:
        for dataset in datasets.values():
            dataset.require_masks()
    module = partial(StoreDataModule, augmentation=augmentation, **datasets)
    with patch.object(_TRAINING, "RFDETRDataModule", module):
        yield


class StoreDataModule(DataModule):
    """Takes the place of `RFDETRDataModule`, with the same two configurations."""

    def __init__(
        self,
        model_config: Any,
        train_config: Any,
        *,
        train: Dataset,
        val: Dataset,
        test: Dataset | None = None,
        augmentation: Transform | None = None,
    ) -> None:
        given = train_config.model_fields_set
        threads = train_config.num_workers if "num_workers" in given else None
        ahead = train_config.prefetch_factor
        super().__init__(
            train, val, train_config.batch_size, test=test,
            transform=_transforms(model_config, train_config, augmentation),
            seed=train_config.seed, remainder="fill", threads=threads,
            prefetch=ahead and ahead * max(train_config.num_workers, 1),
        )  # fmt: skip
        self.model_config, self.train_config = model_config, train_config
        self.datasets: dict[str, Any] = self.stores
        self.class_names = _class_names(train)

    def _loader(self, stage: str, **options: Any) -> Loader:
        model, config = self.model_config, self.train_config
        is_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        options["collate"] = _Collation(
            masks=model.segmentation_head,
            multiple=model.patch_size * model.num_windows,
            count=config.pad_targets_to if stage == "train" else None,
            pins=is_cuda and config.pin_memory is not False,
        )
        return self._training(options) if stage == "train" else self._evaluation(stage, options)

    def _training(self, options: dict[str, Any]) -> Loader:
        """Repeat images as RF-DETR does, so that no step of the optimiser is short of batches."""
        dataset, config = self.datasets["train"], self.train_config
        batch = self.batch_size * self._share()[1]
        steps = max(-(-len(dataset) // (batch * config.grad_accum_steps)), _FEWEST_STEPS)
        count = steps * batch * config.grad_accum_steps
        if count - len(dataset) >= batch:  # Fewer are filled in by the loader.
            dataset = dataset[np.resize(np.arange(len(dataset)), count)]
        if config.skip_unreadable_images:
            options["max_bad_images"] = len(dataset)
        return super()._loader("train", train=dataset, **options)

    def _evaluation(self, stage: str, options: dict[str, Any]) -> Loader:
        """Give each device as many batches as the others, since its loss waits for theirs.

        Its evaluation leaves out the images that this repeats, which it learns from the sampler.
        """
        from torch.utils.data import DistributedSampler

        (rank, devices), dataset = self._share(), self.datasets[stage]
        sampler: Any = DistributedSampler(cast(Any, dataset), devices, rank, shuffle=False)
        share = dataset[list(sampler)]
        setattr(self, f"_dataset_{stage}", _Crowds(share))  # where its evaluation looks for them
        size = self.train_config.eval_batch_size or self.batch_size
        loader = super()._loader(
            stage, **options | {"validation": share}, batch_size=size, rank=0, world_size=1
        )
        loader.sampler = sampler
        return loader


class _Collation(DetrCollation):
    """Batches in RF-DETR's own types.

    count: the objects to pad each image's to, if any. pins: the images, for a GPU to copy.
    """

    def __init__(self, *, count: int | None, pins: bool, **options: Any) -> None:
        super().__init__(**options)
        self.count, self.pins = count, pins

    def collate(self, samples: list[Sample]) -> Any:
        images, padding, targets = super().collate(samples)
        is_full = all((each.height, each.width) == images.shape[2:] for each in samples)
        nested = _TENSORS.NestedTensor(images, padding, is_full)
        if self.count is not None:
            targets = list(_TENSORS.pad_targets_to_fixed_count(targets, self.count))
        return nested.pin_memory() if self.pins else nested, targets


class _Crowds(_COCO.CocoDetection):  # type: ignore[name-defined]
    """A data set's crowds, on which RF-DETR's evaluation ignores detections.

    It reads them only from the `coco` of this base class. Nothing else of the base is used.
    """

    def __init__(self, dataset: Dataset) -> None:
        labels, ids = DetrCollation.stored_labels(dataset), dataset._coco_ids.images.ids
        crowds = [
            {
                "image_id": ids[sample.index],
                "category_id": labels.index(sample.labels[row]),
                "iscrowd": 1,
                "bbox": sample.boxes_as("xywh")[row].tolist(),
                "segmentation": sample.rles[row] if sample.has_mask[row] else None,
            }
            for sample in dataset
            for row in (sample.is_crowd & ~sample.is_stuff).nonzero()[0]
        ]
        self.coco = SimpleNamespace(anns=dict(enumerate(crowds)))


def _transforms(model: Any, config: Any, augmentation: Transform | None) -> tuple[Compose, Compose]:
    """For training and for validation. model, config: RF-DETR's two configurations."""
    sizes = [model.resolution]
    if config.multi_scale != "off":
        sizes = _COCO.compute_multi_scale_scales(
            model.resolution, config.expanded_scales, model.patch_size, model.num_windows
        )
    if config.multi_scale == "per-batch":  # Its module shrinks each batch to that step's scale.
        sizes = sizes[-1:]
    smooth: dict[str, Any] = {"interpolation": "antialiased"}
    quick: dict[str, Any] = smooth | {"reduced_decoding": True}
    if config.augmentation_backend == "albumentations":
        quick["interpolation"] = "linear"
    squares = OneOf(tuple(Resize(size, size, **quick) for size in sizes))
    crop = [
        ShortestSide((400, 500, 600), limits.MAX_SIDE, **quick),
        RandomSizeCrop(384, 600, square=True),
        squares,
    ]
    whole: Transform = squares
    fixed: Transform = Resize(model.resolution, model.resolution, **smooth)
    if not config.square_resize_div_64:
        whole, fixed = ShortestSide(tuple(sizes), **quick), ShortestSide(model.resolution, **smooth)
    steps = [OneOf((whole, crop)) if config.scale_jitter else whole]
    if config.aug_config:
        steps.append(_pipeline(config.aug_config))
    if augmentation is not None or config.aug_config is None:
        steps.append(augmentation or Mirror())
    return Compose([*steps, IMAGENET]), Compose([fixed, IMAGENET])


def _pipeline(aug_config: Any) -> Albumentations:
    """The Albumentations transforms that RF-DETR builds from its setting, as one step."""
    build = _RFDETR.hook("datasets.transforms.AlbumentationsWrapper.from_config")
    parts = [part for each in build(aug_config, strict=True) for part in each.transform.transforms]
    import albumentations

    boxes, keypoints = albumentations.BboxParams("pascal_voc"), albumentations.KeypointParams("xy")
    return Albumentations(albumentations.Compose(parts, boxes, keypoints))


def _class_names(dataset: Dataset) -> list[str]:
    classes = dataset.classes
    return [classes[label] for label in DetrCollation.stored_labels(dataset)]


def _refuse(name: str, value: Any, remedy: str) -> NoReturn:
    raise ConfigError(f"RF-DETR cannot have {name}={value!r} when it reads stores. {remedy}")
