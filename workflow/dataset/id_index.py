"""Find an image by its id, with eight bytes of memory for each image."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from workflow.ids import Id, canonical
from workflow.store.reader import StoreReader

_POSITION_BITS = 32


def _bucket(image_id: Id) -> int:
    """31 bits that all spellings of an id share. A tuple's hash mixes those of an integer."""
    return hash((canonical(image_id),)) & 0x7FFFFFFF


class IdIndex:
    """Each image's bucket and position, packed into one integer and sorted.

    It is not to be pickled, since each process hashes text differently.
    """

    def __init__(self, reader: StoreReader) -> None:
        layout = reader.manifest.layout
        self._reader, self._size = reader, layout.partition_size
        packed = np.arange(layout.images)

        def buckets(partition: int) -> NDArray[np.int64]:
            ids = reader.entries("images/id", partition).part(0, self._size)
            return np.fromiter(map(_bucket, ids), np.int64, len(ids))

        with reader.mapping() as each:
            for partition, part in enumerate(each(buckets, range(layout.partitions))):
                packed[partition * self._size :][: len(part)] |= part << _POSITION_BITS
        packed.sort()
        self._packed = packed.data

    def positions(self, image_id: Id) -> list[int]:
        """The images with this id as it is written, or else the only one with another spelling."""
        first, packed = _bucket(image_id) << _POSITION_BITS, self._packed
        place, exact, respelt = bisect_left(packed, first), [], []
        while place < len(packed) and not (position := packed[place] - first) >> _POSITION_BITS:
            partition, row = divmod(position, self._size)
            stored = self._reader.entries("images/id", partition)[row]
            if stored == image_id:
                exact.append(position)
            elif canonical(stored) == canonical(image_id):
                respelt.append(position)
            place += 1
        return exact or (respelt if len(respelt) == 1 else [])
