"""Attributes that are computed on first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazy(Generic[Value]):
    """functools.cached_property, which in Python 3.11 makes all instances share one lock."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class derived(lazy[Value]):
    """A lazy attribute that refuses assignment, which what is made from it would not follow."""

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is not None and self._compute.__name__ in instance.__dict__:
            return instance.__dict__[self._compute.__name__]
        return super().__get__(instance, owner)

    def __set__(self, instance: Any, value: Value) -> None:
        raise AttributeError(
            f"{self._compute.__name__} cannot be assigned, because transforms and collations "
            "compute it from the store. Change it in your collate function."
        )
