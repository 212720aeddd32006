"""Image and category ids, which may be numbers of any size or text."""

import re
from collections.abc import Sequence

Id = int | float | str

_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,100})(\.0*)?\s*")


def without_point(value: Id) -> Id:
    """7 for 7.0, as spreadsheets write it."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def canonical(value: Id) -> Id:
    """The same value for 7, 7.0 and "7"."""
    number = _WHOLE_NUMBER.fullmatch(value) if isinstance(value, str) else None
    return int(number[1]) if number else without_point(value)


def rising(ids: Sequence[Id]) -> list[int]:
    """The positions of `ids` in rising order: numbers by value, then text."""
    keys = [(isinstance(value, str), value) for value in map(canonical, ids)]
    return sorted(range(len(ids)), key=keys.__getitem__)


class Positions(dict[Id | None, int]):
    """Where each id is in a list; -1 if it is not there.

    An id is found as it was written, or else in another spelling that fits just one entry.
    """

    def __init__(self, ids: Sequence[Id], rows: Sequence[int] | None = None) -> None:
        """rows: what to give in place of 0, 1, 2 and so on."""
        self._ids, self._rows = ids, rows or range(len(ids))
        super().__init__(zip(ids, self._rows, strict=True))
        self._by_value: dict[Id, int] = {}

    def __missing__(self, key: Id | None) -> int:
        if not self._by_value:
            by_value: dict[Id, int] = {}
            for position, value in zip(self._rows, map(canonical, self._ids), strict=True):
                by_value[value] = -1 if value in by_value else position
            self._by_value = by_value
        return -1 if key is None else self._by_value.get(canonical(key), -1)
