"""Check what is assigned to a sample, so that its boxes, labels and masks stay consistent."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.sources import IMAGE_COLUMNS, OBJECT_COLUMNS
from workflow.errors import InputError
from workflow.ids import Id

_COLUMNS = OBJECT_COLUMNS | IMAGE_COLUMNS
CHECKED = {*_COLUMNS, "attributes", "semantic", "instance", "height", "width"}
_COMPUTED = {"has_mask", "masks", "rles", "planes", "stored_objects"}
_COMPUTED_AFTER_A_STEP = {"semantic", "instance", "areas", "polygons", "rois"}
_MOST_SCALE = 1e6


def require_assignable(name: str, is_transformed: bool) -> None:
    if name in _COMPUTED or (is_transformed and name in _COMPUTED_AFTER_A_STEP):
        raise AttributeError(
            f"{name} cannot be assigned, because transforms and collations compute it from the "
            "store. Change it in your collate function."
        )


def checked(image_id: Id, name: str, old: Any, value: Any) -> Any:
    """The value for an attribute in CHECKED, with the shape and dtype of the `old` one."""
    remedy = "To change its size, use a transform, such as training.Resize"
    if name in ("height", "width"):
        if value != old:
            raise InputError(
                f"Image {image_id!r} was given another {name}, which its boxes and masks would "
                f"not follow. {remedy}."
            )
        return old
    if name == "attributes":
        if len(value) != len(old) or not all(isinstance(each, dict) for each in value):
            raise InputError(
                f"Image {image_id!r} was given attributes that are not a dict for each of its "
                f"{len(old)} objects. Assign such a list."
            )
        return list(value)
    given = np.asarray(value)
    if name == "keypoints" and given.ndim == 3:  # They may be other keypoints than the stored ones.
        old = np.empty((len(old), given.shape[1], 3), old.dtype)
    if given.size == old.size == 0:
        return old
    if given.shape != old.shape:
        if name in OBJECT_COLUMNS:
            remedy = "To drop objects, use training.transformable(sample).select(...)"
        elif name in IMAGE_COLUMNS:
            remedy = "Assign that shape"
        raise InputError(
            f"Image {image_id!r} was given {name} of the shape {given.shape}, but needs "
            f"{old.shape}. {remedy}."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        new = given.astype(old.dtype, copy=False)
    if new.dtype.kind == "f":  # Rounding is harmless, and NaN may mean that there is no value.
        is_valid = ~np.isinf(new) if _COLUMNS[name].missing is not None else np.isfinite(new)
    else:
        is_valid = new == given
    if not is_valid.all():
        raise InputError(
            f"Image {image_id!r} was given {name} that are not finite {old.dtype} values. "
            "Assign such values, or change them in your collate function."
        )
    return new if new.ndim else new[()]


def checked_image(image_id: Id, image: Any, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Returns C-contiguous (*size, 3). The kernels do not check the shape and dtype."""
    pixels, shape = np.ascontiguousarray(image), (*size, 3)
    if pixels.shape != shape or pixels.dtype != np.uint8:
        raise InputError(
            f"Image {image_id!r} was given {pixels.dtype} pixels of the shape "
            f"{pixels.shape}. Assign uint8 {shape}; to change its size, use a transform."
        )
    return pixels


def checked_matrix(image_id: Id, matrix: Any) -> tuple[float, ...]:
    """Returns the six terms of an invertible affine map. A last row of 0, 0, 1 may be given."""
    try:
        given = np.array(matrix, np.float64)
    except (TypeError, ValueError):
        given = np.empty(0)
    if given.shape == (3, 3) and given[2].tolist() == [0, 0, 1]:
        given = given[:2]
    refusal = f"Image {image_id!r} cannot be warped by"
    terms = given.ravel().tolist()
    if given.shape != (2, 3) or not math.isfinite(sum(terms)):
        raise InputError(
            f"{refusal} {matrix!r}. Give an affine matrix of finite numbers, of the shape (2, 3)."
        )
    a, b, x, c, d, y = terms
    norm = math.hypot(a, b, c, d)
    if not (norm < _MOST_SCALE and abs(a * d - b * c) * _MOST_SCALE > norm):
        raise InputError(
            f"{refusal} {given.tolist()}, which is singular, or scales by a million or more. Give "
            "a matrix that does not flatten the image to a line."
        )
    if max(abs(x), abs(y)) > _MOST_SCALE**2:
        raise InputError(f"{refusal} {given.tolist()}, which shifts it too far. Shift it less.")
    # The cosine of a quarter turn is not quite 0, which would make that turn inexact.
    return tuple(
        [float(round(each)) if abs(each - round(each)) < 1e-11 else each for each in terms]
    )
