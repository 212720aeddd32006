"""Feed Hugging Face's `Trainer` from stores, for Mask2Former and SegFormer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.dataset.opening import as_dataset
from workflow.errors import ConfigError
from workflow.integrations.hooks import TrainerError, TrainerPackage
from workflow.integrations.training_checks import (
    Store,
    require_instances,
    require_one_store,
    require_same_normalisation,
)
from workflow.memory import keep_freed_memory
from workflow.training.collate.collation import Collation, import_torch
from workflow.training.collate.mask2former import (
    IMAGENET,
    Mask2FormerCollation,
    Segments,
    Task,
    with_normalisation,
)
from workflow.training.collate.semantic import SemanticCollation
from workflow.training.loader.pairing import loaders, require_same_classes
from workflow.training.transforms.recipes import TransformOrRecipe
from workflow.training.transforms.resizes import Resize
from workflow.training.transforms.steps import Compose, Transform, outputs_of
from workflow.training.transforms.warps import Mirror

_TRANSFORMERS = TrainerPackage("transformers", "huggingface", "5.27.1")
# Its processor's size and filter.
_SEGFORMER_STEPS = Compose([Resize(512, 512, interpolation="antialiased"), Mirror()])


def id2label(dataset: Store, task: Task = "instance") -> dict[int, str]:
    """The name of each class that a model predicts, for its configuration."""
    return Mask2FormerCollation(task, device=None).id2label(as_dataset(dataset))


def trainer_data(
    model: Any,
    train: Store,
    validation: Store | Mapping[str, Store] | Sequence[Store] | None = None,
    task: Task | None = None,
    *,
    transform: TransformOrRecipe | None = None,
    val_transform: TransformOrRecipe | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`train_dataset`, `eval_dataset` and `data_collator`, for `Trainer(model, args, **these)`.

    Only `train_dataset` is augmented. Any `Dataset` with its classes may go to `evaluate` or
    `predict` as it is.

    validation: a store, or a dict or list of them. Each one's metrics get its key or index.
    task: by default "instance" for Mask2Former. SegFormer's is "semantic".
    transform, val_transform: as a `Loader`'s. By default the recipe mask2former, or for SegFormer
        512 x 512 and a mirror.
    options: of `Mask2FormerCollation`, or for SegFormer of `SemanticCollation`.
    """
    config, collation = model.config, _choose_collation(model.config, task, options)
    is_segformer = isinstance(collation, _SegformerCollation)
    if transform is None:
        transform = _SEGFORMER_STEPS if is_segformer else "mask2former"
    require_one_store("trainer_data: train", train)
    dataset = as_dataset(train)
    # These loaders never run. They check the transforms, and choose each side's.
    training, evaluation = loaders(
        dataset, dataset, 1, transform=transform, val_transform=val_transform, collate=collation
    )
    held_out = None if validation is None else _held_out(dataset, validation)
    _require_same_labels(config, dataset, "semantic" if is_segformer else task or "instance")
    if isinstance(collation, Mask2FormerCollation) and collation.task == "instance":
        require_instances(dataset)
    require_same_normalisation(training, evaluation)
    transforms: list[Any] = [training.maker.transform, evaluation.maker.transform]
    if not evaluation.maker.allows_random:
        transforms[1] = _WithoutDrawing(transforms[1])
    return {
        "train_dataset": _TrainingSet(dataset),
        "eval_dataset": held_out,
        "data_collator": _Collator(dataset, collation, *transforms),
    }


def _held_out(train: Dataset, stores: Any) -> Dataset | dict[str, Any]:
    """Open the validation stores, and check their classes."""
    if isinstance(stores, list | tuple):
        stores = dict(enumerate(stores))
    if isinstance(stores, Mapping):
        return {str(name): _held_out(train, store) for name, store in stores.items()}
    require_same_classes(train, dataset := as_dataset(stores))
    return dataset


def _choose_collation(config: Any, task: Task | None, options: dict[str, Any]) -> Collation:
    if isinstance(config, _TRANSFORMERS.hook("Mask2FormerConfig")):
        return _DeferredCollation(task or "instance", **options)
    if not isinstance(config, _TRANSFORMERS.hook("SegformerConfig")):
        raise ConfigError(
            f"trainer_data: the model has a {type(config).__name__}. Give it a Mask2Former or a "
            "SegFormer, or give Trainer a collation of your own in a TransformAndCollate."
        )
    if task not in (None, "semantic"):
        raise ConfigError(f'trainer_data: the task of SegFormer is "semantic", not {task!r}.')
    ignored = config.semantic_loss_ignore_index
    if (given := options.pop("ignore_index", None)) not in (None, ignored):
        raise ConfigError(
            f"trainer_data: ignore_index is {given}, but the model's loss ignores {ignored}. Give "
            f"its configuration semantic_loss_ignore_index={given}, or leave ignore_index out."
        )
    return _SegformerCollation(ignored, **options)


def _require_same_labels(config: Any, dataset: Dataset, task: Task) -> None:
    """Refuse a model with more or fewer classes, or with one of the store's at another label."""
    ours, theirs = id2label(dataset, task), config.id2label
    names, is_binary = set(ours.values()), config.model_type == "segformer" and len(ours) == 2
    if is_binary and len(theirs) == 1:  # SegFormer then has one logit.
        return
    if len(ours) != len(theirs):
        difference = f"{len(theirs):,} labels, but {dataset.location} has {len(ours):,}"
    elif moved := [k for k, name in theirs.items() if name in names and name != ours.get(k)]:
        difference = f"{theirs[moved[0]]!r} as label {moved[0]}, but {dataset.location} does not"
    else:
        return
    raise ConfigError(
        f'trainer_data: the model has {difference}. Give it id2label=id2label(train, "{task}").'
    )


@dataclass(frozen=True)
class _WithoutDrawing:
    """Runs a training transform in evaluation, and refuses it if it draws at random."""

    transform: Transform

    def __call__(self, sample: Sample) -> list[Any]:
        before = sample.random.bit_generator.state
        outputs = outputs_of(self.transform, sample)
        if sample.random.bit_generator.state != before:
            raise ConfigError(
                "trainer_data: the transform uses sample.random, so evaluation would be augmented "
                "at random. Give evaluation its own transform as val_transform=."
            )
        return outputs


class _ForTraining(NamedTuple):
    """Marks a sample for the one collator that `Trainer` has for training and evaluation."""

    sample: Sample


@dataclass(frozen=True)
class _TrainingSet:
    dataset: Dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _ForTraining:
        return _ForTraining(self.dataset[index])


@dataclass(frozen=True)
class _Collator:
    train: Dataset
    collation: Collation
    transform: Transform
    val_transform: Transform

    def __call__(self, items: Sequence[_ForTraining | Sample]) -> Any:
        keep_freed_memory()
        samples = (item.sample if isinstance(item, _ForTraining) else item for item in items)
        for dataset in {sample.dataset for sample in samples} - {self.train}:
            require_same_classes(self.train, dataset)  # `evaluate` and `predict` take any.
        return self.collation([each for item in items for each in self._transformed(item)])

    def _transformed(self, item: _ForTraining | Sample) -> list[Sample]:
        if isinstance(item, _ForTraining):
            # Trainer seeds and saves NumPy's generator. Without workers all ranks have one seed.
            sample, transform, seed = item.sample, self.transform, np.random.randint(2**31)
        else:
            sample, transform, seed = item, self.val_transform, 0
        sample.random = np.random.default_rng([seed, sample.index])
        return outputs_of(transform, sample)


class _SegformerCollation(SemanticCollation):
    """The dict that `SegformerImageProcessor` gives."""

    usual_normalisation = IMAGENET

    def __init__(self, ignore_index: int, **options: Any) -> None:
        super().__init__(ignore_index=ignore_index, device="cpu", **options)

    def collate(self, samples: list[Sample]) -> Any:
        images, labels = super().collate(list(map(with_normalisation, samples)))
        return {"pixel_values": images, "labels": labels}


class _Rendered:
    """A sample's image before normalisation: a quarter of the bytes for a worker to send."""

    def __init__(self, sample: Sample) -> None:
        self.height, self.width = sample.height, sample.width
        planes = with_normalisation(sample).unwritten_planes()
        pixels = np.require(planes.pixels, requirements=["C", "W"])
        # Tensors go by shared memory. Those of uint16 cannot be pickled.
        self._bytes, self._dtype = import_torch().from_numpy(pixels.view(np.uint8)), pixels.dtype
        self._planes = planes._replace(pixels=None)
        self.plane_count = len(planes.bands)

    def write_planes(self, planes: NDArray[np.float32]) -> None:
        self._planes._replace(pixels=self._bytes.numpy().view(self._dtype)).write(planes)


@dataclass(frozen=True)
class _UnpaintedBatch:
    """Becomes Mask2Former's batch when `Trainer` moves it to its device.

    So masks leave a worker as runs. As float32 they would be most of the time, and of the memory.
    """

    images: list[_Rendered]
    segments: list[Segments]
    mask_ratio: int
    multiple: int

    def to(self, device: Any, non_blocking: bool = False) -> dict[str, Any]:
        painter = _painter(device, self.mask_ratio, self.multiple)
        return painter._painted(self.images, self.segments)

    def __getitem__(self, key: Any) -> NoReturn:
        raise TrainerError(
            "trainer_data: the batch was not moved to a device, which paints its masks. Take it "
            "from trainer.get_train_dataloader(), or outside Trainer use Mask2FormerCollation."
        )


class _DeferredCollation(Mask2FormerCollation):
    def collate(self, samples: list[Sample]) -> Any:
        images, segments = list(map(_Rendered, samples)), self._segments(samples)
        return _UnpaintedBatch(images, segments, self.mask_ratio, self.multiple)

    def _pixel_mask(self, sizes: NDArray, size: tuple[int, int]) -> Any:
        """Without padding it is one broadcast value. A DataLoader could not have pinned that."""
        if (sizes != size).any():
            return super()._pixel_mask(sizes, size)
        return self._on_device(np.ones(1, np.int64)).expand(len(sizes), *size)


@cache
def _painter(device: Any, mask_ratio: int, multiple: int) -> Mask2FormerCollation:
    """Kept for its buffers."""
    return _DeferredCollation(mask_ratio=mask_ratio, multiple=multiple, device=device)
