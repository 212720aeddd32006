"""Give each caller its own list or dict, without copying a long one on every look-up."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Container = TypeVar("Container", list[Any], dict[Any, Any])

_SHORT = 2048  # entries, which take a few microseconds to copy
_PLAIN_COPIES = 16  # of a longer one, before copies are reused
_KEPT = 4
_EDITS = (
    "__init__", "__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "append", "clear",
    "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault", "sort", "update",
)  # fmt: skip


class Copies:
    """Copies of one list or dict whose entries are immutable.

    A copy for each `ds.image_ids[i]` would make a loop quadratic. So in a loop, a long one's copy
    is given out again, provided that nobody still holds it and nobody has edited it. Only a
    subclass can notice edits. YAML writers refuse subclasses and `heapq` bypasses their methods,
    so all other copies are plain lists and dicts.
    """

    def __init__(self) -> None:
        self._made = 0
        self._kept: tuple[Any, ...] = ()

    def of(self, original: Container) -> Container:
        """A copy that no other caller has. original: the same on every call."""
        if len(original) <= _SHORT or self._made < _PLAIN_COPIES:
            self._made += 1
            return original.copy()
        unreferenced = object()
        for copy in self._kept:
            # One more reference is `_kept`'s. If there is no other, nobody can edit the copy later.
            is_free = sys.getrefcount(copy) == sys.getrefcount(unreferenced) + 1
            if is_free and not copy.is_edited and len(copy) == len(original):
                return copy
        copy = _WATCHED[type(original)](original)
        copy.is_edited = False
        self._kept = (copy, *self._kept[: _KEPT - 1])
        return copy


def _watched(base: type) -> type:
    """A subclass of `base` whose edits set `is_edited`. It is pickled and copied as a `base`."""

    def flagging(edit: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            self.is_edited = True
            return edit(self, *arguments, **keywords)

        return method

    members: dict[str, Any] = {
        "__slots__": ("is_edited",),
        "__reduce__": lambda self: (base, (self.copy(),)),
        **{name: flagging(vars(base)[name]) for name in _EDITS if name in vars(base)},
    }
    return type(f"Watched{base.__name__.title()}", (base,), members)


_WATCHED: dict[type, type] = {base: _watched(base) for base in (list, dict)}
