"""Train and validate Ultralytics' segmentation models on stores. See docs/trainers.md."""

import os
import tempfile
from copy import copy
from typing import Any

from workflow.dataset import Dataset
from workflow.errors import ConfigError
from workflow.integrations.hooks import TrainerPackage
from workflow.integrations.training_checks import require_checkpoints_classes, require_instances
from workflow.integrations.yolo_loaders import YoloImages, YoloLoader
from workflow.integrations.yolo_settings import refuse_unsupported
from workflow.integrations.yolo_stores import SPLITS, open_stores
from workflow.io.locations import absolute

__all__ = ["SegmentationTrainer", "SegmentationValidator"]

_hook = TrainerPackage("ultralytics", extra="ultralytics", tried="8.4.190").hook
_Trainer: Any = _hook(
    "models.yolo.segment.SegmentationTrainer",
    *("get_dataset", "build_dataset", "get_dataloader", "get_validator", "resume_training"),
    "get_model",
    "_close_dataloader_mosaic",  # It calls our `close_mosaic`.
)
_Validator: Any = _hook("models.yolo.segment.SegmentationValidator", "get_dataloader")
_fraction_of = _hook("data.utils.get_split_fraction")
_task_of = _hook("nn.tasks.guess_model_task")
_YAML = _hook("utils.YAML", "save")


class SegmentationTrainer(_Trainer):
    """For `model.train(trainer=SegmentationTrainer, data=FILE)`, where the file names stores."""

    def get_dataset(self) -> dict[str, Any]:
        refuse_unsupported(self.args)
        data = open_stores(self.args.data, ["train", self.args.split])
        self.args.data = absolute(self.args.data)  # A checkpoint may be resumed from elsewhere.
        self._names = list(data["names"].values())
        return data | {"names": {0: "item"}, "nc": 1} if self.args.single_cls else data

    def get_model(self, *arguments: Any, **options: Any) -> Any:
        _require_segmentation(model := super().get_model(*arguments, **options))
        return model

    def build_dataset(self, img_path: Dataset, mode: str = "train", batch: Any = None) -> Any:
        fraction = _fraction_of(self.args.fraction, "train" if mode == "train" else self.args.split)
        images = YoloImages(img_path, self.args, self._names, fraction, is_rect=mode != "train")
        if mode == "train":
            require_instances(images.store, labels=images.class_indices)
            images.require_masks_of_each_class()
        return images

    def get_dataloader(
        self, dataset_path: Dataset, batch_size: int = 16, rank: int = 0, mode: str = "train"
    ) -> YoloLoader:
        images = self.build_dataset(dataset_path, mode)
        loader = YoloLoader(images, batch_size, rank, mode == "train", self.stride)
        loader.sampler.set_epoch(self.start_epoch)  # It is built again if memory runs out.
        return loader

    def get_validator(self) -> "SegmentationValidator":
        return SegmentationValidator(
            self.test_loader, self.save_dir, copy(self.args), self.callbacks
        )

    def resume_training(self, ckpt: Any) -> None:
        if ckpt and self.resume:
            saved = ckpt.get("ema") or ckpt["model"]
            require_checkpoints_classes(saved.names.values(), self.data["names"].values())
        super().resume_training(ckpt)
        self.train_loader.sampler.set_epoch(self.start_epoch)


class SegmentationValidator(_Validator):
    """For `model.val(validator=SegmentationValidator)`. Classes are matched by name."""

    def __call__(self, trainer: Any = None, model: Any = None, **options: Any) -> Any:
        if trainer is not None:
            return super().__call__(trainer, model, **options)
        if hasattr(model, "yaml"):  # An exported model is a path.
            _require_segmentation(model)
        if self.dataloader is None:
            refuse_unsupported(self.args)
            self._stores = open_stores(self.args.data, [self.args.split])
        # The base class has no hook for reading the data file, and demands local folders of it.
        with tempfile.TemporaryDirectory() as folder:
            stand_in = os.path.join(folder, "data.yaml")
            _YAML.save(stand_in, {split: ["."] for split in SPLITS} | {"nc": 1})
            given, self.args.data = self.args.data, stand_in
            try:
                return super().__call__(None, model, **options)
            finally:
                self.args.data = given

    def get_dataloader(self, dataset_path: Any, batch_size: int) -> YoloLoader:
        args = self.args
        names = self._stores["names"] if args.single_cls else self.names
        images = YoloImages(
            self._stores[args.split], args, [names[index] for index in range(len(names))],
            _fraction_of(args.fraction, args.split), args.rect,
        )  # fmt: skip
        return YoloLoader(images, batch_size, -1, False, self.stride)


def _require_segmentation(model: Any) -> None:
    if (task := _task_of(model.yaml)) != "segment":
        raise ConfigError(
            f"The model's task is {task!r}, but SegmentationTrainer and SegmentationValidator "
            'need one that predicts masks. Use a "-seg" model, such as yolo11n-seg.yaml.'
        )
