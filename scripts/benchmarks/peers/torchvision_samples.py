"""Training samples from torchvision's CocoDetection and v2."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import torch
from torchvision import datasets, tv_tensors
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import InterpolationMode, v2


class _Coco(datasets.CocoDetection):
    def _load_image(self, id: int) -> tv_tensors.Image:
        """Quicker than its own way, through Pillow."""
        path = Path(self.root, self.coco.imgs[id]["file_name"])
        return tv_tensors.Image(decode_image(str(path), ImageReadMode.RGB))


def ssd_steps(is_whole_recipe: bool) -> list:
    """As its reference script's, but distorting after the resize, which is quicker."""
    linear = v2.Resize((300, 300), antialias=False)
    filters = [
        linear,
        v2.Resize((300, 300), antialias=True),
        v2.Resize((300, 300), InterpolationMode.NEAREST),
        v2.Resize((300, 300), InterpolationMode.BICUBIC, antialias=False),
        v2.Resize((300, 300), InterpolationMode.LANCZOS),
    ]
    return [
        *[v2.RandomZoomOut([123, 117, 104])] * is_whole_recipe,
        v2.RandomIoUCrop(),
        v2.RandomChoice(filters) if is_whole_recipe else linear,
        v2.RandomPhotometricDistort(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32),
        v2.Normalize([123, 117, 104], [1, 1, 1], inplace=True),
    ]


def mask_rcnn_steps(kind: str) -> list:
    resizing = {
        "stored size": [],
        "shortest side": [v2.RandomShortestSize(list(range(640, 801, 32)), 1333, antialias=False)],
        "large-scale jitter": [
            v2.ScaleJitter((1024, 1024), antialias=False),
            v2.RandomCrop(1024, pad_if_needed=True),
            v2.SanitizeBoundingBoxes(),
        ],
    }
    return [*resizing[kind], v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]


def samples(annotations: Path, folder: Path, steps: list, *keys: str) -> Iterator:
    """Endless and shuffled. Its transforms refuse an image without objects."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = _Coco(folder, annotations, transforms=v2.Compose(steps))
    dataset = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=keys)
    while True:
        yield from map(dataset.__getitem__, torch.randperm(len(dataset)).tolist())
