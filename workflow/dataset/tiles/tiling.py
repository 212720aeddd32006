"""Lay a grid of tiles over each image of a view."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from workflow import limits
from workflow.dataset.tiles.tile_views import TileView
from workflow.dataset.views import View
from workflow.errors import ConfigError

_MOST_TILES = 2**27


def tile_view(
    view: View, size: Any, overlap: Any, pad: bool, keep_empty: Any, min_visibility: Any, seed: int
) -> TileView:
    """The arguments are `Dataset.tiles`'s."""
    if view.is_tiled:
        raise ConfigError("tiles: these are tiles already. Cut their whole_images instead.")
    for name, share in (("keep_empty", keep_empty), ("min_visibility", min_visibility)):
        if not isinstance(share, Real | np.bool_) or not 0 <= float(share) <= 1:
            raise ConfigError(f"tiles: {name} must be a share from 0 to 1, not {share!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise ConfigError(f"tiles: seed must be an integer from 0 on, not {seed!r}.")
    sides = _pair(size)
    if not all(isinstance(side, Integral) and 1 <= int(side) <= limits.MAX_SIDE for side in sides):
        raise ConfigError(
            f"tiles: size must be a side or (height, width), each of 1 to {limits.MAX_SIDE:,} "
            f"whole pixels; not {size!r}."
        )
    sides = list(map(int, sides))
    strides, sizes = list(map(_stride, sides, _pair(overlap))), view.sizes()
    lasts = (sizes - sides).clip(0)  # (images, 2), where the last tile starts
    counts = -(-lasts // strides) + 1
    totals = counts.prod(axis=1)
    if totals.sum() > _MOST_TILES:
        raise ConfigError(
            f"tiles: there would be {totals.sum():,}. Choose a larger size or less overlap."
        )
    images = np.repeat(np.arange(len(view)), totals)
    numbers = np.arange(len(images)) - (totals.cumsum() - totals)[images]
    frames = np.empty((len(images), 4), np.uint16)
    for axis, places in enumerate(np.divmod(numbers, counts[images, 1])):
        frames[:, 1 - axis] = starts = np.minimum(places * strides[axis], lasts[images, axis])
        stops = starts + sides[axis]
        frames[:, 3 - axis] = stops if pad else np.minimum(stops, sizes[images, axis])
    tiles = TileView(view.take(images), frames, float(min_visibility))
    if keep_empty == 1:
        return tiles
    [empty] = (np.diff(tiles.read("objects/offsets")) == 0).nonzero()
    dropped = np.random.default_rng(seed).permutation(empty)[round(keep_empty * len(empty)) :]
    return tiles.take(np.delete(np.arange(len(tiles)), dropped))


def _pair(given: Any) -> list[Any]:
    """One value for the height and one for the width."""
    is_pair = isinstance(given, tuple | list | np.ndarray) and np.shape(given) == (2,)
    return list(given) if is_pair else [given, given]


def _stride(side: int, overlap: Any) -> int:
    if isinstance(overlap, Integral) and 0 <= int(overlap) < side:
        return side - int(overlap)
    if isinstance(overlap, Real) and 0 <= float(overlap) < 1:
        return side - int(float(overlap) * side)
    raise ConfigError(
        f"tiles: overlap must be a share of the side under 1, or an integer number of pixels under "
        f"{side:,}; not {overlap!r}."
    )
