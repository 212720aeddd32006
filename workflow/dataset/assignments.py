"""What may be assigned to a sample, so that its boxes, labels and masks stay in step."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError

if TYPE_CHECKING:
    from workflow.dataset.sample import Sample

# Each has one row for each object.
COLUMN_TYPES = {
    "boxes": np.float32,
    "labels": np.int64,
    **dict.fromkeys(("is_crowd", "is_stuff", "is_difficult"), np.bool_),
}
_PLANES = ("semantic", "instance")
CHECKED = {*COLUMN_TYPES, *_PLANES, "height", "width"}


def checked(sample: "Sample", name: str, value: Any) -> Any:
    """The value for an attribute in CHECKED, in that attribute's dtype."""
    old = getattr(sample, name)
    if name in COLUMN_TYPES:
        remedy = "To drop objects, use training.transformable(sample).select(...)"
        return _like(old, sample, name, value, remedy)
    remedy = "To change its size, use a transform, such as training.Resize"
    if name in _PLANES:
        return _like(old, sample, name, value, remedy)
    if value != old:
        raise InputError(
            f"Image {sample.image_id!r} was given another {name}, which its boxes and masks would "
            f"not follow. {remedy}."
        )
    return old


def _like(old: NDArray, sample: "Sample", name: str, value: Any, remedy: str) -> NDArray:
    """`value` with the shape and dtype of `old`, if that loses nothing but a box's precision."""
    given = np.asarray(value)
    if given.size == old.size == 0:
        return old
    if given.shape != old.shape:
        raise InputError(
            f"Image {sample.image_id!r} was given {name} of the shape {given.shape}, but the rest "
            f"of it goes with {old.shape}. {remedy}."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        new = given.astype(old.dtype, copy=False)
    if not (np.isfinite(new) if name == "boxes" else new == given).all():
        raise InputError(
            f"Image {sample.image_id!r} was given {name} that are not finite {old.dtype} values. "
            "Assign such values, or change them in your collate function."
        )
    return new
