"""RF-DETR's data module beside ours, for RFDETRSegMedium with its default settings.

Its resizing is Albumentations' if that is installed, and else torchvision's. Both are timed.
"""

import logging
import warnings
from contextlib import redirect_stdout
from functools import partial

from rfdetr.config import RFDETRSegMediumConfig, SegmentationTrainConfig
from rfdetr.training import RFDETRDataModule

import workflow
from workflow.integrations.rfdetr import StoreDataModule

BATCH = 4


def contenders(data, workers):
    logging.getLogger("rf-detr").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "RF-DETR has changed")
    root, model = data.folder / "rfdetr", RFDETRSegMediumConfig()
    if not root.exists():
        (root / "train").mkdir(parents=True)
        for image in data.images.iterdir():
            (root / "train" / image.name).hardlink_to(image)
        (root / "train" / "_annotations.coco.json").hardlink_to(data.annotations)
        (root / "valid").symlink_to("train")
    config = partial(
        SegmentationTrainConfig, dataset_dir=root, batch_size=BATCH, num_workers=workers
    )

    def ours():
        dataset = workflow.open(data.store)
        return StoreDataModule(model, config(), train=dataset, val=dataset).train_dataloader()

    def theirs(backend):
        module = RFDETRDataModule(model, config(augmentation_backend=backend))
        with redirect_stdout(None):
            module.setup("fit")
        return module.train_dataloader()

    backends = "torchvision", "albumentations"
    return {"mask-workflow": ours} | {f"RF-DETR, {b}": partial(theirs, b) for b in backends}
