"""FPN anchors and SSD priors, in the order level, row, column, shape."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.ops.arrays import Call

Pair = tuple[int, int]

_MAX_ANCHORS = 2**26
_SSD300_GRIDS = (38, 19, 10, 5, 3, 1)
_SSD300_STEPS = (8, 16, 32, 64, 100, 300)
_SSD300_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
_SSD300_SIZES = {
    "voc": (30, 60, 111, 162, 213, 264, 315),
    "coco": (21, 45, 99, 153, 207, 261, 315),
}


def fpn_anchors(
    image_size: Pair,
    sizes: Sequence[float | Sequence[float]] = (32, 64, 128, 256, 512),
    ratios: Sequence[float] = (0.5, 1.0, 2.0),
    strides: Sequence[int] = (4, 8, 16, 32, 64),
    *,
    grids: Sequence[Pair] | None = None,
    style: Literal["detectron2", "torchvision"] = "detectron2",
) -> NDArray[np.float32]:
    """The anchors of a feature pyramid: (A, 4), corners in pixels.

    image_size: height and width, after any padding. sizes: one, or several, for each level.
    ratios: height over width. grids: each level's rows and columns; by default the image's size
        over the stride, rounded up.
    style: torchvision rounds half-extents, lists ratios before sizes, and takes each stride to be
        the image's size over the grid's, rounded down.
    """
    call = Call("fpn_anchors")
    height, width = _image_size(call, image_size)
    is_torchvision = call.choice("style", style, ("detectron2", "torchvision")) == "torchvision"
    if grids is None:
        strides = [call.integer("strides", stride, 1) for stride in strides]
        grids = [(-(-height // stride), -(-width // stride)) for stride in strides]
    grids = [_grid(call, grid) for grid in grids]
    if is_torchvision:
        steps = [(height // rows, width // columns) for rows, columns in grids]
    else:
        steps = [(stride, stride) for stride in _positive(call, "strides", strides).tolist()]
    _same_levels(call, sizes=len(sizes), grids=len(grids), strides=len(steps))
    roots = np.sqrt(_positive(call, "ratios", ratios).astype(np.float32))
    levels = []
    for level_sizes, grid, step in zip(sizes, grids, steps, strict=True):
        sides = _positive(call, "sizes", level_sizes).astype(np.float32)[:, None, None]
        halves = sides * np.stack([1 / roots, roots], axis=1) / 2
        levels.append((grid, step, halves.swapaxes(0, 1).round() if is_torchvision else halves))
    return _tile(call, levels, 0.0)


def ssd_priors(
    image_size: Pair,
    grids: Sequence[int | Pair],
    scales: Sequence[float],
    ratios: Sequence[Sequence[float]],
    steps: Sequence[float] | None = None,
    *,
    clip: Literal["none", "sizes", "corners"] = "none",
) -> NDArray[np.float32]:
    """SSD's priors: (A, 4), corners as fractions of the image.

    grids: each level's rows and columns. scales: each level's size as a fraction of the image,
        and one more. ratios: for each level; each gives a wide prior and a tall one.
    steps: between cells, in pixels of `image_size`; by default the grid spans the image.
    clip: Caffe's option limits the corners to the image, and torchvision's the sizes.
    """
    call = Call("ssd_priors")
    height, width = _image_size(call, image_size)
    call.choice("clip", clip, ("none", "sizes", "corners"))
    sides = _positive(call, "scales", scales)
    counts = {"grids": len(grids), "scales less one": len(sides) - 1, "ratios": len(ratios)}
    _same_levels(call, **counts, **({} if steps is None else {"steps": len(steps)}))
    spacings = None if steps is None else _positive(call, "steps", steps)
    levels = []
    for level, grid in enumerate(grids):
        rows, columns = _grid(call, grid)
        step = (1 / rows, 1 / columns)
        if spacings is not None:
            step = (spacings[level] / height, spacings[level] / width)
        side, between = sides[level], math.sqrt(sides[level] * sides[level + 1])
        shapes = [(side, side), (between, between)]
        for root in np.sqrt(_positive(call, "ratios", ratios[level])):
            shapes += [(side * root, side / root), (side / root, side * root)]
        halves = np.minimum(shapes, 1 if clip == "sizes" else np.inf) / 2
        levels.append(((rows, columns), step, halves))
    priors = _tile(call, levels, 0.5)
    return priors.clip(0, 1) if clip == "corners" else priors


def ssd300_priors(dataset: Literal["voc", "coco"] = "coco") -> NDArray[np.float32]:
    """The 8,732 unclipped priors of Caffe's SSD300: (8732, 4), as `ssd_priors` gives them."""
    sizes = _SSD300_SIZES[Call("ssd300_priors").choice("dataset", dataset, list(_SSD300_SIZES))]
    scales = [size / 300 for size in sizes]
    return ssd_priors((300, 300), _SSD300_GRIDS, scales, _SSD300_RATIOS, _SSD300_STEPS)


def _tile(call: Call, levels: Sequence[tuple], offset: float) -> NDArray[np.float32]:
    """Repeat shapes over grids. levels: each a grid, its y and x steps, and half-sizes (..., 2)."""
    counts = [math.prod(grid) * halves.size // 2 for grid, _, halves in levels]
    if sum(counts) > _MAX_ANCHORS:
        raise call.error(
            f"that would be {sum(counts):,} anchors, and the limit is {_MAX_ANCHORS:,}. "
            "Use larger strides."
        )
    anchors = np.empty((sum(counts), 4), np.float32)
    parts = np.split(anchors, np.cumsum(counts)[:-1])
    for part, ((rows, columns), (step_y, step_x), halves) in zip(parts, levels, strict=True):
        # A whole row of cells is built once, so that the large addition runs along long rows.
        shapes = np.concatenate([-halves, halves], axis=-1).reshape(-1, 4)
        across = (np.arange(columns) + offset)[:, None, None] * [step_x, 0, step_x, 0] + shapes
        down = (np.arange(rows)[:, None] + offset) * step_y
        grid = part.reshape(rows, -1)
        np.multiply(np.float32(down), np.arange(grid.shape[1], dtype=np.float32) % 2, out=grid)
        grid += across.ravel().astype(np.float32)
    return anchors


def _image_size(call: Call, size: Pair) -> list[int]:
    if np.shape(size) != (2,):
        raise call.error(f"image_size must be a height and a width, not {size!r}.")
    return [call.integer("image_size", side, 1, 2 * limits.MAX_SIDE) for side in size]


def _grid(call: Call, grid: int | Pair) -> Pair:
    if np.shape(grid) not in ((), (2,)):
        raise call.error(f"each of grids must be its rows and columns, or one side, not {grid!r}.")
    rows, columns = (call.integer("grids", side, 1) for side in np.broadcast_to(grid, 2))
    return rows, columns


def _positive(call: Call, argument: str, values: float | Sequence[float]) -> NDArray[np.float64]:
    numbers = call.array(argument, values).astype(np.float64).ravel()
    if not ((numbers > 0) & (numbers <= limits.MAX_COORDINATE)).all():
        raise call.error(f"{argument} must be positive numbers, not {values!r}.")
    return numbers


def _same_levels(call: Call, **counts: int) -> None:
    if len(set(counts.values())) != 1 or 0 in counts.values():
        listed = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise call.error(f"give one of each for every level, not {listed}.")
