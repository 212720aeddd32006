"""Attributes that are computed on first use."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazy(Generic[Value]):
    """functools.cached_property without its lock, which all instances share in Python 3.11."""

    def __init__(self, compute: Callable[[Any], Value], name: str | None = None) -> None:
        self._compute, self._name = compute, name or compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


def add_columns(owner: type, names: Iterable[str], read: Callable[..., Any]) -> None:
    """Give a class a lazy attribute, `read(self, name=name)`, for each name that it lacks."""
    for name in names:
        if not hasattr(owner, name):
            setattr(owner, name, lazy(partial(read, name=name), name))
