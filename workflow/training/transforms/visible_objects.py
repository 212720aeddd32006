"""Transforms that go by where each object can be seen."""

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Sample
from workflow.kernels.boxes.extents import areas_of, shared_areas
from workflow.training.transforms.settings import Fraction, Positive
from workflow.training.transforms.steps import Augmentation


class FitBoxes(Augmentation, frozen=True):
    """Fit each box that earlier steps cut to its mask, and drop barely visible objects.

    An object stays if both sides of its box pass `min_side` pixels, neither is `max_aspect` times
    the other, and it has over `min_visible` of the area that it would have uncut.
    """

    min_side: Positive = 2.0
    max_aspect: Positive = 100.0
    min_visible: Fraction = 0.01

    def apply(self, sample: Sample) -> Sample:
        composition, uncut = sample.composition(), _uncut_areas(sample)
        boxes = sample.clipped_boxes()
        [cut] = ((areas_of(boxes) < 0.999 * uncut) & composition.had_masks()).nonzero()
        if len(cut):
            extents = composition.selected(cut).spans().measure()[1]
            # An edge within a pixel of the mask's is kept: it is not rounded to whole pixels.
            boxes[cut] = np.where(abs(boxes[cut] - extents) < 1, boxes[cut], extents)
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        shorter, longer = np.minimum(widths, heights), np.maximum(widths, heights)
        keep = (shorter > self.min_side) & (longer < self.max_aspect * shorter)
        keep &= widths * heights > self.min_visible * uncut
        fitted = composition.with_columns({"boxes": boxes})
        return sample.derive(fitted.selected(keep.nonzero()[0]))


class MirrorPaste(Augmentation, frozen=True):
    """Paste mirror images of the sample's own objects onto it, where they hide little.

    fraction: of the objects that would cover under `max_overlap` of every box. Those that cover
        least are taken.
    """

    fraction: Fraction = 0.5
    max_overlap: Fraction = 0.3

    def apply(self, sample: Sample) -> Sample:
        mirrored = sample.mirror()
        boxes = sample.boxes
        covered = shared_areas(mirrored.boxes[:, None], boxes) / areas_of(boxes).clip(1e-6)
        overlaps = covered.max(axis=1, initial=0)
        is_instance = sample.has_mask & ~(sample.is_crowd | sample.is_stuff)
        [rows] = (is_instance & (overlaps < self.max_overlap)).nonzero()
        rows = rows[np.argsort(overlaps[rows], kind="stable")[: round(self.fraction * len(rows))]]
        return sample.paste(mirrored, rows) if len(rows) else sample


def _uncut_areas(sample: Sample) -> NDArray:
    """(M,), the stored boxes' areas at the scale that their images now have."""
    areas = []
    for source, geometry in sample.unedited().layers:
        a, b, _, c, d, _ = geometry.terms
        areas.append(areas_of(source.get("boxes")) * abs(a * d - b * c))
    return np.concatenate(areas)[sample.unedited().objects["stored_objects"]]
