"""Mask2Former's processor beside ours, both with large-scale jitter, in torch's DataLoader.

The processor takes an image and a map of instances, and augments nothing. So its data set reads
maps that were painted beforehand, and jitters with OpenCV. Our masks are painted on arrival, as
they are in Trainer, and that is timed too.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from accelerate.utils import send_to_device
from benchmarks.trainers import Data
from transformers import Mask2FormerConfig, Mask2FormerImageProcessor

import workflow
from workflow.integrations.huggingface import id2label, trainer_data

BATCH = 1  # The processor's masks of 300 cells take 1.3 GB an image, several times over.
SIDE = 1024


class ProcessorDataset:
    """Images with their instance maps, and the class of each instance."""

    def __init__(self, data: Data) -> None:
        self.data, self.items = data, []
        (maps := data.folder / "instance-maps").mkdir(exist_ok=True)
        for sample in workflow.open(data.store):
            if not (file := maps / f"{sample.index}.png").exists():
                cv2.imwrite(str(file), sample.instance)
            classes = dict(enumerate((sample.labels - 1).tolist(), 1))
            self.items.append((str(data.images / sample.file_name), str(file), classes))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[np.ndarray, torch.Tensor, dict[int, int]]:
        image_file, map_file, classes = self.items[index]
        image = cv2.imread(image_file, cv2.IMREAD_COLOR_RGB)
        instances = cv2.imread(map_file, cv2.IMREAD_UNCHANGED)
        scale = random.uniform(0.1, 2) * SIDE / max(instances.shape)
        top, left = (random.uniform(0, max(side * scale - SIDE, 0)) for side in instances.shape)
        matrix = np.array([[scale, 0, -left], [0, scale, -top]])
        if random.random() < 0.5:
            matrix[0] = -scale, 0, SIDE + left
        image = cv2.warpAffine(image, matrix, (SIDE, SIDE), borderValue=(128, 128, 128))
        instances = cv2.warpAffine(instances, matrix, (SIDE, SIDE), flags=cv2.INTER_NEAREST)
        if instances.dtype == np.uint16:  # which torch cannot compare
            instances = instances.view(np.int16)
        return image, torch.from_numpy(instances), classes


def process(processor: Mask2FormerImageProcessor, items: list[tuple]) -> dict:
    return dict(processor(*map(list, zip(*items, strict=True)), return_tensors="pt"))


def batches(dataset: object, collate: Callable, workers: int) -> Iterator[dict]:
    random.seed(0)
    torch.manual_seed(0)
    options = {"persistent_workers": True, "prefetch_factor": 1} if workers else {}
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, shuffle=True, num_workers=workers, collate_fn=collate, **options
    )
    while True:
        yield from map(partial(send_to_device, device="cpu"), loader)


def contenders(data: Data, workers: int) -> dict[str, Callable[[], Iterable]]:
    def ours() -> Iterable:
        dataset = workflow.open(data.store)
        model = SimpleNamespace(config=Mask2FormerConfig(id2label=id2label(dataset)))
        given = trainer_data(model, dataset)
        return batches(given["train_dataset"], given["data_collator"], workers)

    def theirs() -> Iterable:
        processor = Mask2FormerImageProcessor(do_resize=False, ignore_index=0)
        return batches(ProcessorDataset(data), partial(process, processor), workers)

    return {"ours": ours, "Mask2FormerImageProcessor": theirs}
