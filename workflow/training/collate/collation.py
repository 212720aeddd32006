"""What the collations share: the objects to include, stacked images, and the device."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, InputError
from workflow.kernels.boxes.extents import has_area
from workflow.kernels.masks.bitmaps import paint_bitmaps
from workflow.kernels.masks.merge import KEEP_OVERLAPS, merged_pixels
from workflow.kernels.masks.spans import Spans
from workflow.ops.arrays import Array, Call
from workflow.ops.painting import make_palette
from workflow.training.collate.buffers import BufferPool
from workflow.training.collate.cuda_devices import is_cuda, painting_gpu, wait_for
from workflow.training.transforms.photometric import Normalise
from workflow.training.transforms.steps import transformable


class Collation:
    """Turns a list of samples into a batch.

    training: whether crowds, and objects that lack a needed mask, are left out. By default a
        `Loader` decides, and elsewhere they are.
    device: a torch device, for tensors on it; None gives NumPy arrays, and needs no torch.
        With CuPy, a CUDA device paints the masks itself, on the current stream.
    """

    usual_normalisation = Normalise(scale=1 / 255)  # what images get unless a step gave another

    def __init__(self, *, training: bool | None = None, device: Any = None) -> None:
        self.training, self.device, self._buffers = training, device, BufferPool()
        self._mask_buffers = BufferPool(slack=np.inf)  # The number of masks varies widely.
        if device is not None:
            # "cuda" is the current device, which is not the same in the loader's threads.
            self.device = import_torch().empty(0, device=device).device
        self._is_on_cpu = str(self.device) == "cpu"

    def __call__(self, samples: Sequence[Sample]) -> Any:
        if len(samples) == 0:
            raise InputError(f"{type(self).__name__}: the batch is empty. Give it a sample.")
        batch = self.collate(list(map(_with_edits, samples)))
        # Another thread takes this one's batches, perhaps on another stream.
        if is_cuda(self.device) and threading.current_thread() is not threading.main_thread():
            wait_for(self.device)
        return batch

    def collate(self, samples: list[Sample]) -> Any:
        raise NotImplementedError

    def reads(self, dataset: Dataset) -> list[str]:
        """The attributes that it needs, besides the image, boxes, labels, crowds and stuff."""
        return []

    def for_loader(self, is_training: bool) -> Self:
        collation = copy.copy(self)
        collation.training = is_training if self.training is None else self.training
        return collation

    def _included(self, sample: Sample, *, with_masks: bool) -> NDArray[np.bool_]:
        """(M,), the sample's objects that go into the batch."""
        boxes = sample.clipped_boxes()
        keep = self._is_included(boxes, sample.is_stuff, sample.is_crowd)
        return keep & sample.has_mask if with_masks and self.training is not False else keep

    def _is_included(self, boxes: NDArray, is_stuff: NDArray, is_crowd: NDArray) -> NDArray:
        """Leave out stuff and empty boxes, and in training also crowds.

        boxes: (M, 4), clipped to the image. The flags and the result are bool (M,).
        """
        keep = has_area(boxes) & ~is_stuff
        return keep if self.training is False else keep & ~is_crowd

    def _on_device(self, array: NDArray) -> Array:
        if self.device is None:
            return array
        if self._is_on_cpu:
            return import_torch().from_numpy(array)
        if gpu := painting_gpu(self.device):
            return gpu.upload(array).tensor()
        return import_torch().from_numpy(array).to(self.device)

    def _staging(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray, Callable]:
        """An array to fill, and a function to call once for it on the device. It saves a copy."""
        if gpu := painting_gpu(self.device):
            pinned, send = gpu.staging(shape, dtype)
            return pinned, lambda: send().tensor()
        array = self._buffers.empty(*shape) if dtype is np.float32 else np.empty(shape, dtype)
        return array, lambda: self._on_device(array)

    def _object_masks(self, spans: Spans, size: tuple[int, int], dtype: DTypeLike) -> Array:
        """Paint M masks as zeros and ones, (M, *size), on the device."""
        return self._batch_masks([spans], [size], dtype)[0]

    def _batch_masks(
        self, masks: Sequence[Spans], sizes: Sequence[tuple[int, int]], dtype: DTypeLike
    ) -> list[Array]:
        """`_object_masks` for each image. A GPU takes one upload and one launch for all."""
        pairs = list(zip(masks, sizes, strict=True))
        if not (gpu := painting_gpu(self.device)):
            paint = partial(paint_bitmaps, dtype=dtype, zeros=self._mask_buffers.zeros)
            painted = (paint(s.table, s.start, s.stop, size) for s, size in pairs)
            return list(map(self._on_device, painted))
        with gpu.on_device():
            pixels: Array = gpu.object_masks(masks, sizes, np.dtype(dtype))
        shapes = [(len(spans), *size) for spans, size in pairs]
        parts = pixels.tensor().split(list(map(math.prod, shapes)))
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _index_maps(
        self, masks: Sequence[Spans], size: tuple[int, int], values: Sequence[NDArray],
        unlabelled: int = 0,
    ) -> Array:  # fmt: skip
        """Paint each image's M masks with its `values` (M,), later ones on top: (B, *size).

        A GPU takes one upload and one launch.
        """
        dtype = np.result_type(*{each.dtype for each in values})
        palettes = [make_palette(each, dtype, unlabelled) for each in values]
        if gpu := painting_gpu(self.device):
            with gpu.on_device():
                painted: Array = gpu.index_maps(masks, size, palettes)
            return painted.tensor()
        maps = [
            merged_pixels(spans, np.arange(len(spans)), size, KEEP_OVERLAPS, palette)[None, ..., 0]
            for spans, palette in zip(masks, palettes, strict=True)
        ]
        return self._on_device(maps[0] if len(maps) == 1 else np.concatenate(maps))

    def _origins(self, samples: list[Sample]) -> Array:
        return self._on_device(np.stack([sample.origin for sample in samples]))

    def _images_of_one_size(self, samples: list[Sample]) -> Array:
        sizes = sorted({(sample.height, sample.width) for sample in samples})
        if len(sizes) > 1:
            raise InputError(
                f"{type(self).__name__}: the batch has images of the sizes {sizes[0]} and "
                f"{sizes[1]}. Resize them to one size, or use a batch of 1."
            )
        return self._images(samples, sizes[0])

    def _images(self, samples: list[Sample], size: tuple[int, int]) -> Array:
        """Stack the images as (B, bands, *size), padded with zeros at the right and below."""
        bands = samples[0].plane_count
        images, send = self._staging((len(samples), bands, *size), np.float32)
        for sample, planes in zip(samples, images, strict=True):
            sample.write_planes(planes)
            if (sample.height, sample.width) != size:
                planes[:, sample.height :] = planes[:, : sample.height, sample.width :] = 0
        return send()

    def _require_background(self, dataset: Dataset) -> None:
        if not dataset.has_background:
            raise ConfigError(
                f"{type(self).__name__}: label 0 would be taken for background, but in "
                f"{dataset.location} it is a class. Rebuild it with the default masks.unlabelled."
            )


class PaddingCollation(Collation):
    """Pads images to one size. multiple: the batch's height and width are rounded up to it."""

    def __init__(self, *, multiple: int = 1, **options: Any) -> None:
        super().__init__(**options)
        self.multiple = Call(type(self).__name__).integer("multiple", multiple, 1)

    def _padded_size(self, samples: list[Sample]) -> tuple[NDArray, tuple[int, int]]:
        """Each sample's height and width (B, 2), and the batch's."""
        sizes = np.array([(sample.height, sample.width) for sample in samples])
        height, width = (-(-sizes.max(axis=0) // self.multiple) * self.multiple).tolist()
        return sizes, (height, width)


def _with_edits(given: Sample) -> Sample:
    """The sample, with `spans` that follow any edits within its `masks`."""
    sample = transformable(given, shares_image=True)
    return (
        sample.derive(sample.composition(shares_image=True)) if "masks" in vars(sample) else sample
    )


@cache
def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ConfigError("Tensors need PyTorch: `pip install torch torchvision`.") from None
    return torch
