"""A mosaic's or a paste's other images: those just before a sample in the epoch's order.

They were decoded for their own samples, and are kept until no later one can draw them.
"""

import numpy as np
from numpy.typing import NDArray

from workflow.dataset import Dataset, Sample
from workflow.dataset.lazy import lazy
from workflow.errors import ImageError
from workflow.training.transforms.mixing import draw_others
from workflow.training.transforms.steps import transformable
from workflow.windows import whole

_KEPT_PIXELS = 2**26
_FEWEST, _MOST = 8, 128  # images to draw from
_MEASURED = 16  # images, for the data set's usual size


class Neighbours:
    """order: the index of the image at each of an epoch's positions. It is thread-safe.

    skips: whether to pass over bad images, which are counted at their own positions.
    """

    def __init__(self, dataset: Dataset, order: NDArray[np.int64], skips: bool) -> None:
        self._dataset, self._order, self._skips = dataset, order, skips
        self._kept: dict[int, Sample] = {}  # by position; empty until a transform draws

    def draw(self, position: int, random: np.random.Generator, count: int) -> list[Sample]:
        """Up to `count` other images for the sample at a position, each a new sample."""
        position %= len(self._order)
        first = max(position - self._reach, 0)
        places = range(first, min(first + self._reach + 1, len(self._order)))
        kept = map(self._keep, draw_others(count, position, places, random))
        return [each.derive(each.unedited()) for each in kept if not self._is_skipped(each)]

    def share(self, position: int, sample: Sample) -> None:
        """Have a stored sample decode its image for those that will draw it too."""
        if self._kept and sample.index == self._order[position % len(self._order)]:
            kept = self._keep(position % len(self._order), sample)
            vars(sample)["photograph"] = kept.photograph

    def release(self, position: int) -> None:
        """Forget the images that no sample from this position on can draw."""
        for place in list(self._kept):
            if place < position - self._reach:
                self._kept.pop(place, None)

    def _is_skipped(self, sample: Sample) -> bool:
        try:
            if self._skips:
                sample.photograph.rgb(whole(1, 1), 1)
        except ImageError:
            return True
        return False

    def _keep(self, position: int, sample: Sample | None = None) -> Sample:
        if (kept := self._kept.get(position)) is None:
            sample = sample or self._dataset[self._order.item(position)]
            sample.photograph.share()
            kept = self._kept.setdefault(position, transformable(sample))
        return kept

    @lazy
    def _reach(self) -> int:
        """How far back a sample draws. Larger images give fewer, to bound the memory."""
        step = -(-len(self._dataset) // _MEASURED)
        samples = map(self._dataset.__getitem__, range(0, len(self._dataset), step))
        pixels = np.mean([sample.height * sample.width for sample in samples])
        return int(np.clip(_KEPT_PIXELS / pixels, _FEWEST, _MOST))
