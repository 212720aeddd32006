"""Divide a view's images at random, in a way that does not depend on their order."""

import hashlib
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.views import View
from workflow.errors import ConfigError
from workflow.ids import canonical

# Roboflow names an image's augmented copies alike, but for this.
_ROBOFLOWS_HASH = re.compile(r"\.rf\.[0-9a-f]{32}(?=\.\w+$)")


def split_view(
    view: View, share: float | Sequence[float], seed: int, stratify: bool, groups: list[Any] | None
) -> list[View]:
    """The arguments are `Dataset.split`'s. groups: a key for each image."""
    if not isinstance(seed, Integral) or seed < 0:
        raise ConfigError(f"split: seed must be an integer from 0 on, not {seed!r}.")
    if not isinstance(stratify, bool | np.bool_):
        raise ConfigError("split: stratify must be True, to stratify by class, or False.")
    sizes = _sizes(share, len(view))
    ranks = (
        _image_ranks(view, int(seed)) if groups is None else _group_ranks(view, int(seed), groups)
    )
    parts, taken = [], 0
    for size in sizes:
        is_first = _first_part(view, ranks, size - taken, stratify)
        parts.append(view.take(np.flatnonzero(is_first)))
        view, ranks = view.take(np.flatnonzero(~is_first)), ranks[~is_first]
        taken += len(parts[-1])
    if not all(map(len, parts := [*parts, view])):
        warnings.warn(f"split: the parts have {list(map(len, parts))} images.", stacklevel=3)
    return parts


def _sizes(share: Any, count: int) -> list[int]:
    """How many images the first part has, the first two, and so on; without the last."""
    shares = list(share) if isinstance(share, Iterable) else [share]
    if all(isinstance(each, Real) and 0 < float(each) < 1 for each in shares):
        if isinstance(share, Real):
            return [round(shares[0] * count)]
        if math.isclose(sum(shares), 1, abs_tol=1e-6):
            return [round(total * count) for total in accumulate(shares[:-1])]
    raise ConfigError(
        f"split: give a share between 0 and 1, or several that add up to 1; not {share!r}."
    )


def _hashes(seed: int, keys: Iterable[Any]) -> NDArray[np.uint64]:
    """(K,), the same on every machine and in every release."""
    texts = (f"{seed} {key}".encode(errors="surrogatepass") for key in keys)
    return np.frombuffer(b"".join(hashlib.blake2b(t, digest_size=8).digest() for t in texts), ">u8")


def _image_ranks(view: View, seed: int) -> NDArray[np.int64]:
    """(N,), each image's place in the random order. An image's repeats and copies share one.

    The file name comes first, because tools number their images anew when some are added.
    """
    stated = view.read("images/file_name")
    is_copy = np.array([_ROBOFLOWS_HASH.search(name) is not None for name in stated], np.bool_)
    sources = [_ROBOFLOWS_HASH.sub("", name) for name in stated] if is_copy.any() else stated
    names = _hashes(seed, sources)
    ids, stored = _hashes(seed, map(canonical, view.read("images/id"))), view.stored_images()
    order, ranks = np.lexsort((stored, ids, names)), np.empty(len(view), np.int64)
    is_next = np.diff(stored[order], prepend=-1) != 0
    is_next[1:] &= ~(is_copy[order[1:]] & (names[order[1:]] == names[order[:-1]]))
    ranks[order] = is_next.cumsum()
    return ranks


def _group_ranks(view: View, seed: int, groups: list[Any]) -> NDArray[np.int64]:
    """(N,), the place of each image's group in the random order."""
    if len(groups) != len(view):
        raise ConfigError(f"split: there are {len(groups):,} groups for {len(view):,} images.")
    hashes = _hashes(seed, map(_group_key, groups))
    _, first, repeats = np.unique(view.stored_images(), return_index=True, return_inverse=True)
    if len(apart := np.flatnonzero(hashes != hashes[first][repeats])):
        raise ConfigError(
            f"split: the image at position {apart[0]} is a repeat, but is in another group. Give "
            "an image's repeats one group, or split before repeating."
        )
    return np.unique(hashes, return_inverse=True)[1]


def _group_key(group: Any) -> Any:
    """A value whose text is the same in every process."""
    if isinstance(group, tuple | list):
        return tuple(map(_group_key, group))
    group = group.item() if isinstance(group, np.generic) else group
    if group is None or group != group or " at 0x" in str(group):
        raise ConfigError(f"split: {group!r} names no group. Give each image text or a number.")
    return canonical(group) if isinstance(group, float) else group


def _first_part(
    view: View, ranks: NDArray[np.int64], wanted: int, stratify: bool
) -> NDArray[np.bool_]:
    """Choose about `wanted` images, and exactly so many if no two have one rank. Returns (N,)."""
    if not 0 < wanted < len(view):
        return np.full(len(view), wanted > 0)
    _, groups, sizes = np.unique(ranks, return_inverse=True, return_counts=True)
    order = np.arange(len(sizes))
    if stratify:
        order = _stratified(view, groups, len(sizes), wanted / len(view))
    totals = sizes[order].cumsum()
    count = 1 + abs(totals[: max(len(totals) - 1, 1)] - wanted).argmin()  # One is left over.
    return np.isin(groups, order[:count])


def _stratified(
    view: View, groups: NDArray[np.int64], count: int, share: float
) -> NDArray[np.int64]:
    """Order `count` groups so that the first `share` of the images has that share of each class.

    This is iterative stratification (Sechidis et al., 2011): from the rarest class on, a class's
    undecided groups make up what it still lacks. groups: (N,), numbered in their random order.
    """
    images, starts = view.class_images(crowds=True)
    classes = [groups[images[a:b]] for a, b in pairwise(np.unique(starts).tolist())]
    # Below 0 is the first part. Those nearest to 0 change sides if its size is not yet right.
    scores = np.full(count, np.nan)
    for members in [*sorted(classes, key=len), groups]:
        undecided, sizes = np.unique(members[np.isnan(scores[members])], return_counts=True)
        lacking = share * len(members) - np.count_nonzero(scores[members] < 0)
        scores[undecided] = (sizes.cumsum() - sizes / 2 - lacking) / len(members)
    return scores.argsort(kind="stable")
