"""Join tiles' label maps or class scores into whole images' label maps."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.evaluation.predictions import on_host
from workflow.dataset.tiles.tile_views import TileView
from workflow.ops.arrays import Call
from workflow.store.layout import mask_dtype

Part = tuple[NDArray, NDArray[np.float32]]  # a tile's values in a cell, and their weights (h, w)


def stitch(view: TileView, predictions: Iterable[Any]) -> Iterator[NDArray[np.unsignedinteger]]:
    """Yield each of `view.whole_images` as soon as it and those before it have all their tiles."""
    call, classes, given = Call("stitch"), view.manifest.num_classes, iter(predictions)
    sizes, windows, frames = view.whole_images.sizes().tolist(), view.windows(), view.sizes()
    owners, order = view.owners, view.owners.argsort(kind="stable")
    firsts = owners.searchsorted(np.arange(len(sizes) + 1), sorter=order)
    started: dict[int, _LabelMap] = {}
    finished, form = 0, None
    for position, image in enumerate(map(int, owners)):
        if (prediction := next(given, None)) is None:
            raise call.error(
                f"there are {position:,} predictions for {len(view):,} tiles. Give one each, in "
                "the tiles' order."
            )
        if position == len(view) - 1 and next(given, None) is not None:
            raise call.error(f"there are more predictions than the {len(view):,} tiles.")
        values = _checked(call, position, prediction, tuple(frames[position].tolist()), classes)
        form = form or (values.dtype.kind, values.ndim)
        if form != (values.dtype.kind, values.ndim):
            raise call.error(f"prediction {position} has another form than those before it.")
        if image not in started:
            own = windows[order[firsts[image] : firsts[image + 1]]]
            started[image] = _LabelMap(sizes[image], own, mask_dtype(classes - 1))
        has_axis = form == ("u", 3)
        started[image].add(windows[position], values[..., 0] if has_axis else values)
        while finished in started and not started[finished].awaited:
            yield started.pop(finished).labels[(..., None) if has_axis else ...]
            finished += 1


def _checked(call: Call, position: int, given: Any, size: tuple[int, ...], classes: int) -> NDArray:
    """Returns float32 scores (classes, h, w), or labels (h, w) or (h, w, 1) of the masks' dtype."""
    values = call.array(name := f"prediction {position}", on_host(given))
    are_scores = values.dtype.kind == "f"
    if values.shape not in ([(classes, *size)] if are_scores else [size, (*size, 1)]):
        raise call.error(
            f"{name} is {values.dtype} {values.shape}. Give that tile's integer labels {size}, or "
            f"its floating scores {(classes, *size)}. Resize them to the tile if they differ, and "
            "give a batch's one by one."
        )
    if are_scores:
        return call.finite(name, np.ascontiguousarray(values, np.float32), 1e30)
    ignored = np.iinfo(dtype := mask_dtype(classes - 1)).max
    if values.min() < 0 or values.max() >= classes:
        wrong = values[((values < 0) | (values >= classes)) & (values != ignored)]
        if len(wrong):
            raise call.error(
                f"{name} has the label {wrong[0]}. Give labels from 0 to {classes - 1}, or "
                f"{ignored} for none."
            )
    return values.astype(dtype)  # A copy, since the caller may reuse its array.


class _LabelMap:
    """One image's labels (H, W). windows: (N, 4), of all the tiles that it will get.

    The tiles' edges cut it into cells. A cell's values are kept only until its last tile comes.
    """

    def __init__(self, size: list[int], windows: NDArray[np.int64], dtype: np.dtype) -> None:
        self.labels, self.awaited = np.full(size, np.iinfo(dtype).max, dtype), len(windows)
        self._xs, self._ys = np.unique(windows[:, ::2]), np.unique(windows[:, 1::2])
        self._missing = np.zeros((len(self._ys), len(self._xs)), np.int64)
        for window in windows:
            self._missing[np.ix_(*self._cells(window))] += 1
        self._parts: dict[tuple[int, int], list[Part]] = {}

    def add(self, window: NDArray[np.int64], values: NDArray) -> None:
        """values: labels (h, w) or scores (classes, h, w), from the window's top left."""
        (left, top, right, bottom), xs, ys = window.tolist(), self._xs, self._ys
        down, across = _weights(bottom - top), _weights(right - left)
        self.awaited -= 1
        for cell in product(*self._cells(window)):
            (y1, y2), (x1, x2) = ys[cell[0] : cell[0] + 2], xs[cell[1] : cell[1] + 2]
            rows, columns = slice(y1 - top, y2 - top), slice(x1 - left, x2 - left)
            own, parts = values[..., rows, columns], self._parts.pop(cell, [])
            self._missing[cell] -= 1
            if parts or self._missing[cell]:
                weights = down[rows, None] * across[columns]
                if own.ndim == 3:
                    own = own * weights
                    own += parts.pop()[0] if parts else 0
                parts.append((np.ascontiguousarray(own), weights))
            if self._missing[cell]:
                self._parts[cell] = parts
            elif own.ndim == 3:
                self.labels[y1:y2, x1:x2] = _best_classes(own)
            else:
                self.labels[y1:y2, x1:x2] = _vote(parts) if parts else own

    def _cells(self, window: NDArray[np.int64]) -> tuple[range, range]:
        """The rows and the columns of a tile's cells."""
        rows, columns = self._ys.searchsorted(window[1::2]), self._xs.searchsorted(window[::2])
        return range(*rows), range(*columns)


def _weights(side: int) -> NDArray[np.float32]:
    """(side,), rising evenly from a tile's edges, where a model sees least, to 1 at its middle."""
    centres = np.arange(side, dtype=np.float32) + 0.5
    return np.minimum(centres, side - centres) / (side / 2)


def _best_classes(scores: NDArray[np.float32]) -> NDArray:
    """`scores.argmax(0)`, which is several times slower. scores: (classes, h, w)."""
    best, labels = scores[0].copy(), np.zeros(scores.shape[1:], mask_dtype(len(scores) - 1))
    for label in range(1, len(scores)):
        np.maximum(labels, (scores[label] > best) * labels.dtype.type(label), out=labels)
        np.maximum(best, scores[label], out=best)
    return labels


def _vote(parts: list[Part]) -> NDArray:
    """At each pixel (h, w), the label with the greatest sum of weights."""
    result = parts[0][0].copy()
    differs = np.any([labels != result for labels, _ in parts], axis=0)
    labels, weights = (np.stack([part[k][differs] for part in parts]) for k in range(2))
    sums = [((labels == own) * weights).sum(axis=0) for own in labels]
    result[differs] = labels[np.argmax(sums, axis=0), np.arange(labels.shape[1])]
    return result
