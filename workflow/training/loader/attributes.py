"""Which of a sample's attributes a loader reads from storage, and which it computes."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from workflow.dataset import Dataset, Sample
from workflow.errors import ConfigError, suggest
from workflow.schema import COLUMNS, Level, input_columns
from workflow.training.collate.collation import Collation

Getter = Callable[[Sample], Any]

_COLUMNS = ("boxes", "labels", "is_crowd", "is_stuff")
_MASKS = ("semantic", "instance")
_INPUT_COLUMNS = [
    name
    for level in (Level.OBJECT, Level.IMAGE)
    for name, column in input_columns(level).items()
    if not column.is_optional
]
_OPTIONAL = {
    path: each.name for path, each in COLUMNS.items() if each.is_optional and not each.json
}
# What is read from storage for an attribute, where that is not the attribute itself.
_SOURCES = {
    "image": "photograph.fetched",
    "planes": "photograph.fetched",
    "pixels": "photograph.fetched",
    "masks": "spans",
    "rles": "spans",
}


class Attributes(NamedTuple):
    """fetched: before the transform, as they are likely to be used. computed: after it.

    of_large, of_crowded: those fetched of such an image, of which a transform may need a part.
    """

    fetched: tuple[Getter, ...]
    of_large: tuple[Getter, ...]
    of_crowded: tuple[Getter, ...]
    computed: tuple[Getter, ...]


def choose_attributes(
    dataset: Dataset, load: Sequence[str] | None, collate: Any, is_threaded: bool, skips: bool
) -> Attributes:
    """load, collate: the `Loader`'s. skips: whether it skips bad images, before collating."""
    _require_known(load or ())
    if isinstance(collate, Collation):
        fetched = ["image", *collate.reads(dataset)]
        usual = ["decoded"] * is_threaded
    else:
        usual = ["image_id", *["image"] * dataset.has_images]
        usual += ["semantic", "spans"] * dataset.has_masks
        optional = [name for path, name in _OPTIONAL.items() if path in dataset._layout.arrays]
        fetched = [*_INPUT_COLUMNS, *optional, *(usual if load is None else ["image_id"])]
        if collate:  # It runs in the background, and computes what it uses.
            usual = []
    sources = [_SOURCES.get(name, name) for name in (*_COLUMNS, *fetched, *(load or ()))]
    computed = usual if load is None else load
    if skips and {"image", "pixels", "planes"} & {*fetched, *computed}:
        computed = ["decoded", *computed]  # The sample keeps it, so it is decoded only once.
    return Attributes(
        _getters(sources),
        _getters([name for name in sources if name not in _MASKS]),
        _getters(["image_id", *(name for name in sources if name.startswith("photograph"))]),
        _getters(computed),
    )


def _getters(names: Sequence[str]) -> tuple[Getter, ...]:
    return tuple(map(attrgetter, dict.fromkeys(names)))


def _require_known(names: Sequence[str]) -> None:
    known = [name for name in dir(Sample) if not name.startswith("_")]
    for name in names:
        if name.partition(".")[0] not in known:
            raise ConfigError(f"Loader: samples have no {name!r} to load.{suggest(name, known)}")
