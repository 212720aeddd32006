"""A `Loader` and a `Dataset` with the attributes that Ultralytics reads from its own."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.integrations.yolo_settings import training_transform
from workflow.integrations.yolo_stores import class_indices
from workflow.training import Compose, Letterbox, Loader, LongestSide, YoloCollation
from workflow.training.collate.yolo_batches import centred_boxes
from workflow.wording import counted


class YoloImages:
    """One split. Validation images are sorted by aspect ratio if batches are rectangular.

    names: the classes, in the order of their indices. fraction: of the images, or their number.
    labels: each image's `cls` and `bboxes`, for the trainer's plots and statistics.
    """

    def __init__(
        self, store: Dataset, args: Any, names: Sequence[str], fraction: float, is_rect: bool
    ) -> None:
        count = fraction if isinstance(fraction, int) else max(round(len(store) * fraction), 1)
        store = store[:count] if count < len(store) else store
        if is_rect:
            aspects = [sample.height / sample.width for sample in store]
            store = store[np.argsort(aspects, kind="stable").tolist()]
        self.store, self.args, self.is_rect, self.mixes_images = store, args, is_rect, True
        self._named = class_indices(store, names)
        wanted = range(len(names)) if args.classes is None else np.ravel(args.classes).tolist()
        self.class_indices = {
            label: 0 if args.single_cls else index
            for label, index in self._named.items()
            if index in wanted
        }
        self._counts = Counter[tuple[int, bool]]()  # of instances, by label and `has_mask`
        self.im_files, self.labels = store.file_names, list(map(self._objects, store))

    def __len__(self) -> int:
        return len(self.store)

    def close_mosaic(self, hyp: Any) -> None:
        self.mixes_images = False

    def require_masks_of_each_class(self) -> None:
        """Refuse to train if a class would be learnt as background, having only boxes."""
        for label in self.class_indices:
            if (boxes := self._counts[label, False]) and not self._counts[label, True]:
                raise InputError(
                    f"{self.store.location}: the class {self.store.classes[label]!r} has "
                    f"{counted(boxes, 'object')} with only a box, and none with a mask, so the "
                    "model would never predict it. Rebuild the store with objects.missing_mask = "
                    '"box" to fill the boxes, or with "drop" to leave them out.'
                )

    def _objects(self, sample: Sample) -> dict[str, Any]:
        is_thing, has_mask = ~(sample.is_crowd | sample.is_stuff), sample.has_mask
        pairs = sample.labels[is_thing].tolist(), has_mask[is_thing].tolist()
        self._counts.update(zip(*pairs, strict=True))
        is_instance = is_thing & has_mask
        labels = sample.labels[is_instance].tolist()
        if self.args.classes is None and (unnamed := set(labels) - self._named.keys()):
            raise ConfigError(
                f"{self.store.location}: {sample.file_name} has the class "
                f"{self.store.classes[min(unnamed)]!r}, which is not among the model's names. "
                "Add it to the data file's `names` and train with it, rename it with "
                "masks.rename, or choose the classes to use with classes=."
            )
        classes = np.array([self.class_indices.get(label, -1) for label in labels], np.float32)
        boxes = centred_boxes(sample.boxes[is_instance], sample.height, sample.width)
        return {"cls": classes[classes >= 0, None], "bboxes": boxes[classes >= 0]}


class YoloLoader:
    """Epochs of batches.

    rank: -1 for all the images, as Ultralytics means it; otherwise torch's process group decides.
    stride: the model's. Rectangular batches have sides that it divides.
    """

    def __init__(
        self, dataset: YoloImages, batch_size: int, rank: int, is_training: bool, stride: int
    ) -> None:
        self.dataset, self.batch_size = dataset, min(batch_size, len(dataset))
        self.num_workers = min(dataset.args.workers, os.cpu_count() or 1)
        self._is_training, self._stride = is_training, stride
        self._ranks: dict[str, Any] = {"rank": 0, "world_size": 1} if rank == -1 else {}
        self.drop_last = False
        self.reset()
        world_size = self._loader.world_size
        self.sampler = _Share(math.ceil(len(dataset) / world_size))
        # A compiled model would be compiled again for a short batch.
        if is_training and dataset.args.compile and len(dataset) >= self.batch_size * world_size:
            self.drop_last = True
            self.reset()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A generator, since the trainer calls `iter` before it closes the mosaic."""
        epoch = self.sampler.epoch
        self.sampler.epoch += self._is_training  # The trainer sets it only under DDP.
        yield from self._loader.epoch(epoch)

    def reset(self) -> None:
        """Start to use the data set's present augmentation."""
        images, args = self.dataset, self.dataset.args
        options = {
            "mask_ratio": args.mask_ratio,
            "overlap_mask": args.overlap_mask,
            "class_indices": images.class_indices,
        }
        collate = YoloCollation(**options)
        if self._is_training:
            transform = training_transform(args, mixes_images=images.mixes_images)
        else:
            height, width = np.broadcast_to(args.imgsz, 2).tolist()
            transform = Compose([LongestSide(max(height, width)), Letterbox(height, width)])
            if images.is_rect:
                transform = Compose(transform.steps[:1])
                collate = _RectangularCollation(self._stride, **options)
        self._loader = Loader(
            images.store, self.batch_size, self._is_training, args.seed, **self._ranks,
            transform=transform, collate=collate, threads=self.num_workers, load=(),
            remainder="drop" if self.drop_last else "pad",
        )  # fmt: skip


class _Share:
    """Stands in for torch's sampler: a rank's number of images, and the next epoch."""

    def __init__(self, images: int) -> None:
        self._images, self.epoch = images, 0

    def __len__(self) -> int:
        return self._images

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _RectangularCollation(YoloCollation):
    """Pads images to the least multiples of `stride` that leave half a stride to spare."""

    def __init__(self, stride: int, **options: Any) -> None:
        super().__init__(**options)
        self._stride = stride

    def collate(self, samples: list[Sample]) -> dict[str, Any]:
        sides = np.max([(sample.height, sample.width) for sample in samples], axis=0)
        letterbox = Letterbox(*(np.ceil(sides / self._stride + 0.5).astype(int) * self._stride))
        return super().collate(list(map(letterbox, samples)))
