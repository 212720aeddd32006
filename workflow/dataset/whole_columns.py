"""Read a column for every image or object of a store."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workflow.store.reader import StoreReader


def image_column(reader: StoreReader, name: str) -> NDArray:
    """Returns (images, ...). name: such as "height"."""
    layout = reader.manifest.layout

    def read(partition: int) -> NDArray:
        return reader.rows(f"images/{name}", partition, 0, layout.images_in(partition))

    with reader.mapping() as each:
        return np.concatenate(list(each(read, range(layout.partitions))))


def object_columns(reader: StoreReader, *names: str) -> list[NDArray]:
    """Returns the index of each object's image, and then the named columns; all (objects,)."""
    parts = object_columns_by_partition(reader, *names)
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def object_columns_by_partition(reader: StoreReader, *names: str) -> Iterator[list[NDArray]]:
    """Yield `object_columns` for each partition's objects."""
    layout = reader.manifest.layout

    def read(partition: int) -> list[NDArray]:
        offsets = reader.rows("objects/offsets", partition, 0, layout.images_in(partition) + 1)
        images = partition * layout.partition_size + np.arange(len(offsets) - 1)
        columns = (reader.rows(f"objects/{name}", partition, 0, offsets.item(-1)) for name in names)
        return [np.repeat(images, np.diff(offsets)), *columns]

    with reader.mapping() as each:
        yield from each(read, range(layout.partitions))
