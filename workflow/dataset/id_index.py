"""Find an image by its id, with eight bytes of memory for each image."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.views import View
from workflow.ids import Id, canonical

_POSITION_BITS = 32


def _bucket(image_id: Id) -> int:
    """31 bits that all spellings of an id share. A tuple's hash mixes those of an integer."""
    return hash((canonical(image_id),)) & 0x7FFFFFFF


class IdIndex:
    """Each image's bucket and position, packed into one integer and sorted.

    It is not to be pickled, since each process hashes text differently.
    """

    def __init__(self, view: View) -> None:
        self._view, packed = view, np.arange(len(view))

        def buckets(part: tuple[NDArray[np.int64], View]) -> tuple[NDArray[np.int64], ...]:
            ids = part[1].read("images/id")
            return part[0], np.fromiter(map(_bucket, ids), np.int64, len(ids))

        with view.mapping() as each:
            for positions, found in each(buckets, view.by_partition()):
                packed[positions] |= found << _POSITION_BITS
        packed.sort()
        self._packed = packed.data

    def positions(self, image_id: Id) -> list[int]:
        """The images with this id as it is written, or else those with its only other spelling."""
        found = self.spellings(image_id)
        return found.get(image_id) or (found.popitem()[1] if len(found) == 1 else [])

    def spellings(self, image_id: Id) -> dict[Id, list[int]]:
        """The positions of the images with this id, by how each of them writes it."""
        first, packed = _bucket(image_id) << _POSITION_BITS, self._packed
        place, found = bisect_left(packed, first), dict[Id, list[int]]()
        while place < len(packed) and not (position := packed[place] - first) >> _POSITION_BITS:
            stored = self._view.entry("images/id", position)
            if stored == image_id or canonical(stored) == canonical(image_id):
                found.setdefault(stored, []).append(position)
            place += 1
        return found
