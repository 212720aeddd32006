"""Find the positions of a data set's images: by an index, by id or by class."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.dataset_info import DatasetInfo
from workflow.errors import ConfigError, suggest
from workflow.ids import Id, canonical


def out_of_range(position: int, count: int) -> IndexError:
    return IndexError(
        f"There is no image at position {position}: the data set has {count:,}. "
        "To look up an image id, use by_id."
    )


def indexed(index: Any, count: int) -> NDArray[np.int64]:
    """The positions (K,) that integers (K,) or booleans (count,) choose, as NumPy reads them."""
    given = np.asarray(index)
    if given.ndim != 1 or (given.dtype.kind not in "biu" and given.size):
        raise TypeError(
            "Index a data set with an integer, a slice, or a list of integers or booleans, not "
            f"with this {type(index).__name__}. To look up image ids, use by_id or select."
        )
    if given.dtype == np.bool_:
        if len(given) != count:
            raise IndexError(
                f"There are {len(given):,} booleans for {count:,} images. Give one each."
            )
        return np.flatnonzero(given)
    if len(outside := given[(given < -count) | (given >= count)]):
        raise out_of_range(outside.item(0), count)
    return given.astype(np.int64) % max(count, 1)


def as_values(given: Any) -> list[Any]:
    """One id, class or kind, or several, as a list of Python's values."""
    given = given.tolist() if hasattr(given, "tolist") else given
    values = [given] if isinstance(given, str | int | float) else given
    return [each.item() if hasattr(each, "item") else each for each in values]


def with_ids(dataset: DatasetInfo, ids: Iterable[Id]) -> NDArray[np.int64]:
    """Find the positions (K,) of `ids`, in their order."""
    found = []
    for id_ in ids:
        if not (positions := dataset._id_index.positions(id_)):
            some = ", ".join(map(repr, dataset._view.take(slice(3)).read("images/id")))
            raise ConfigError(f"No image has the id {id_!r}. The store's ids begin {some}.")
        found += positions
    return np.array(list(dict.fromkeys(found)), np.int64)


def with_classes(dataset: DatasetInfo, classes: Iterable[str | int]) -> NDArray[np.int64]:
    """Find the positions (K,) of images with any of `classes`, each a name or else a label."""
    known, wanted = dataset._manifest.classes, []
    for given in classes:
        labels = [entry.label for entry in known if entry.name == given]
        labels = labels or [entry.label for entry in known if entry.label == canonical(given)]
        if not labels:
            hint = suggest(str(given), dataset.classes) or " `info` lists the classes."
            raise ConfigError(f"No class has the name or label {given!r}.{hint}")
        wanted += labels
    view = dataset._view
    return np.unique(view.object_images()[np.isin(view.read("objects/labels"), wanted)])
