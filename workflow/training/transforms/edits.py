"""Take over the pixels and masks that a caller's own step has changed."""

import numpy as np

from workflow.dataset import Sample
from workflow.errors import InputError
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.training.transforms.resampling import Pixels


def checked_image(sample: Sample) -> Pixels:
    """Its `image`, C-contiguous. The kernels take the shape and dtype on trust."""
    pixels, shape = np.ascontiguousarray(sample.image), (sample.height, sample.width, 3)
    if pixels.shape != shape or pixels.dtype != np.uint8:
        raise InputError(
            f"Image {sample.image_id!r} was given {pixels.dtype} pixels of the shape "
            f"{pixels.shape}. Assign uint8 {shape}; to change its size, use a transform."
        )
    return pixels


def detached(sample: Sample) -> Sample:
    """A copy that later edits of the sample's merged masks do not reach."""
    twin = object.__new__(type(sample))
    state = vars(twin)
    state.update(vars(sample))
    for name in state.keys() & ("semantic", "instance"):
        state[name] = state[name].copy()
    return twin


def snapshot_if_edited(sample: Sample, names: set[str]) -> Sample | None:
    """A copy whose `spans`, `semantic` and `instance` keep the edits so far, if there are any.

    names: those of "masks", "semantic" and "instance" that the sample has handed out.
    """
    snapshot = detached(sample)
    state = vars(snapshot)
    held = {name: state.pop(name) for name in names}
    edited = [name for name in names if not np.array_equal(held[name], getattr(snapshot, name))]
    state.pop("masks", None)
    for name in edited:
        if name == "masks":
            state["spans"] = spans_of_bitmaps(held[name])
        else:
            state[name] = held[name]
    return snapshot if edited else None
