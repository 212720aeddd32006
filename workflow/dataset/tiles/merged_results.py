"""Merge the COCO results that are one object, seen in several tiles.

Two results are compared only where their tiles overlap, since both models saw only that. So an
object that a tile's edge cuts matches as well as a whole one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.samples.rles import as_rles, encode_spans
from workflow.kernels.boxes.box_pairs import overlapping_pairs
from workflow.kernels.boxes.extents import areas_of, shared_areas
from workflow.kernels.masks.rle import spans_from_text
from workflow.kernels.masks.span_overlaps import measure_within, shared_pixels
from workflow.kernels.masks.span_regions import region_of
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import offsets_of
from workflow.ops.arrays import Call

Result = dict[str, Any]

_REACH = 2  # pixels from a tile's edge, within which an object may go on beyond it
_SAME = 0.999  # an IoU that only the rounding of boxes keeps from 1
_PAIRS_AT_ONCE = 2**17


def merge_results(results: Iterable[Mapping[str, Any]], iou: float) -> list[Result]:
    """results: each with its `tile` and `window`. Returns new ones without those."""
    call = Call("merge_results")
    iou, by_image = call.number("iou", iou, 0, 1), defaultdict(list)
    for result in results:
        if "window" not in result:
            raise call.error("a result has no window. Give those of to_coco_results(merge=False).")
        by_image[result["image_id"]].append(result)
    return [each for own in by_image.values() for each in _ImageResults(call, own).merged(iou)]


class _ImageResults:
    """One image's K results, as columns. extents: (K, 4), around each one's box and mask."""

    def __init__(self, call: Call, results: list[Mapping[str, Any]]) -> None:
        def column(name: str) -> NDArray:
            return np.array([result[name] for result in results])

        if len({("bbox" in each, "segmentation" in each) for each in results}) > 1:
            raise call.error(
                "only some of an image's tiles have boxes or masks. Give all the same."
            )
        self.results, self.scores, self.windows = results, column("score"), column("window")
        # Neither tells tiles apart alone: a window may repeat, and so may two views' indices.
        numbers: dict[tuple[int, ...], int] = {}
        keys = ((each["tile"], *each["window"]) for each in results)
        self.tiles = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.classes = np.unique(column("category_id"), return_inverse=True)[1]
        self.spans: Spans | None = None
        if "segmentation" in results[0]:
            self.size = results[0]["segmentation"]["size"]
            self.spans = _decode(
                call, [each["segmentation"]["counts"] for each in results], self.size
            )
            pixels, self.extents = self.spans.measure()
            self.boxes = self.extents
        self.has_boxes = "bbox" in results[0]
        if self.has_boxes:
            boxes = column("bbox").astype(np.float64)
            boxes[:, 2:] += boxes[:, :2]
            self.boxes = boxes = _clipped(boxes, self.windows)
            tight = np.where(pixels[:, None] > 0, self.extents, boxes) if self.spans else boxes
            self.extents = np.hstack(
                [np.minimum(boxes, tight)[:, :2], np.maximum(boxes, tight)[:, 2:]]
            )

    def merged(self, threshold: float) -> list[Result]:
        groups = self._groups(self._matches(threshold))
        order = np.lexsort((-self.scores, groups))
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        counts = np.diff(firsts, append=len(order))
        extents = _enclosing(self.extents[order], firsts).repeat(counts, axis=0)
        saw_all = (_clipped(extents, self.windows[order]) == extents).all(axis=1)
        # The best result of a tile that saw the whole object stands for it, or else their union.
        places = np.minimum.reduceat(np.where(saw_all, np.arange(len(order)), len(order)), firsts)
        is_union = places == len(order)
        chosen = order[np.where(is_union, firsts, places)]
        merged = [dict(self.results[row]) for row in chosen.tolist()]
        for result, score in zip(merged, self.scores[order[firsts]].tolist(), strict=True):
            result["score"] = score
            del result["tile"], result["window"]
        if self.has_boxes:
            boxes = _enclosing(self.boxes[order], firsts)
            boxes[~is_union] = self.boxes[chosen[~is_union]]
            boxes[:, 2:] -= boxes[:, :2]
            for result, box in zip(merged, boxes.tolist(), strict=True):
                result["bbox"] = box
        if self.spans:
            for group in np.flatnonzero(is_union).tolist():
                parts = self.spans.select(order[firsts[group] : firsts[group] + counts[group]])
                merged[group]["segmentation"] = _union(parts, self.size)
        return merged

    def _matches(self, threshold: float) -> NDArray[np.int64]:
        """(2, P), the pairs that may be one object, the surest first."""
        grown = (self.extents + np.array([-1, -1, 1, 1]) * _REACH).clip(0)
        pairs = overlapping_pairs(grown, self.classes, grown, self.classes)
        pairs = pairs[:, self.tiles[pairs[0]] < self.tiles[pairs[1]]]
        ranks = np.zeros(pairs.shape[1])
        for start in range(0, len(ranks), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            ranks[part] = self._ranks(pairs[:, part], threshold)
        return pairs[:, (-ranks).argsort(kind="stable")[: np.count_nonzero(ranks)]]

    def _ranks(self, pairs: NDArray[np.int64], threshold: float) -> NDArray[np.float64]:
        """(P,), higher for a surer match, and 0 for none."""
        one, other = self.windows[pairs]
        common = np.hstack([np.maximum(one, other)[:, :2], np.minimum(one, other)[:, 2:]])
        sides = common[:, 2:] - common[:, :2]
        do_overlap = (sides > 0).all(axis=1)
        do_abut = (sides.min(axis=1) == 0) & (sides.max(axis=1) > 0)
        shared, sizes = np.zeros(len(common)), np.zeros(pairs.shape)
        for chosen, measure in ((do_overlap, self._in_overlaps), (do_abut, self._on_seams)):
            shared[chosen], sizes[:, chosen] = measure(pairs[:, chosen], common[chosen])
        with np.errstate(invalid="ignore"):
            iou, of_smaller = shared / (sizes.sum(axis=0) - shared), shared / sizes.min(axis=0)
        # A model draws the sliver at a tile's edge poorly, so it need only lie in the other.
        extents = self.extents[pairs]
        is_cut = (abs(extents - self.windows[pairs]) <= _REACH).any(axis=2)
        is_sliver = is_cut & (_clipped(extents, common) == extents).all(axis=2)
        is_sliver &= sizes == sizes.min(axis=0)
        is_match = np.where(is_sliver.any(axis=0) | do_abut, of_smaller, iou) >= threshold
        # Scores count, or a weak duplicate could take the place of an object's best result.
        ranks = iou * self.scores[pairs].min(axis=0).clip(0.001, 1) + do_overlap
        ranks = np.where(do_overlap & (iou >= _SAME), 3 + shared, ranks)
        return np.where(is_match & (shared > 0), ranks, 0)

    def _in_overlaps(self, pairs: NDArray, common: NDArray) -> tuple[NDArray, NDArray]:
        """The area that each pair shares (P,), and each one's (2, P), in both tiles' part."""
        boxes = _clipped(self.boxes[pairs], common)
        shared, sizes = shared_areas(*boxes), areas_of(boxes)
        if not self.spans:
            return shared, sizes
        pixels = np.stack([measure_within(self.spans.select(rows), common)[0] for rows in pairs])
        # Only boxes can join the separate parts of a mask that lie on both sides of the overlap.
        by_masks = pixels.any(axis=0) | (not self.has_boxes)
        shared = np.where(by_masks, shared_pixels(self.spans, *pairs), shared)
        return shared, np.where(by_masks, pixels, sizes)

    def _on_seams(self, pairs: NDArray, seams: NDArray) -> tuple[NDArray, NDArray]:
        """The same for tiles that only touch: lengths along the line (P, 4) where they do."""
        is_across = seams[:, 2:] == seams[:, :2]
        strips = seams + _REACH * np.hstack([-1 * is_across, is_across])
        boxes = _clipped(self.boxes[pairs], strips)
        if self.spans:
            boxes = np.stack([measure_within(self.spans.select(rows), strips)[1] for rows in pairs])
        one, other = boxes
        shared = np.minimum(one, other)[:, 2:] - np.maximum(one, other)[:, :2]
        sizes = (boxes[..., 2:] - boxes[..., :2])[:, ~is_across] * (areas_of(boxes) > 0)
        return shared[~is_across].clip(0) * sizes.all(axis=0), sizes

    def _groups(self, matches: NDArray[np.int64]) -> NDArray[np.int64]:
        """(K,), equal for one object's results. A tile's own results are never joined."""
        groups = list(range(len(self.tiles)))
        members = [{tile: row} for row, tile in enumerate(self.tiles.tolist())]
        for first, second in matches.T.tolist():
            kept, joined = groups[first], groups[second]
            if len(members[kept]) < len(members[joined]):
                kept, joined = joined, kept
            if members[kept].keys().isdisjoint(members[joined].keys()):
                members[kept] |= members[joined]
                for row in members[joined].values():
                    groups[row] = kept
        return np.array(groups)


def _clipped(boxes: NDArray, windows: NDArray) -> NDArray:
    """boxes: (..., K, 4). windows: (K, 4)."""
    return boxes.clip(windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]])


def _enclosing(boxes: NDArray, firsts: NDArray[np.int64]) -> NDArray:
    """The box (G, 4) around each run of boxes (K, 4). firsts: (G,), where the runs start."""
    near, far = boxes[:, :2], boxes[:, 2:]
    return np.hstack([np.minimum.reduceat(near, firsts), np.maximum.reduceat(far, firsts)])


def _decode(call: Call, texts: list[str], size: list[int]) -> Spans:
    text = np.frombuffer(bytearray("".join(texts), "latin-1"), np.uint8)
    if (spans := spans_from_text(text, offsets_of(list(map(len, texts))), *size)) is None:
        raise call.error("a mask does not fit its image. Give the results unchanged.")
    return spans


def _union(parts: Spans, size: list[int]) -> dict[str, Any]:
    """The RLE of the pixels that any of the masks has."""
    region = region_of(parts)
    table = np.column_stack([region[:, 0] >> 16, region & 0xFFFF]).astype(np.uint16)
    union = Spans(table, np.array([0]), np.array([len(table)]))
    return as_rles(*encode_spans(union, *size), *size)[0]
