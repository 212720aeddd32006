"""Pass a task's arguments to its worker."""

import pickle
import uuid
from typing import Any, Protocol

import numpy as np

Arguments = tuple[Any, ...]

_IN_MEMORY: dict[str, Arguments] = {}


class PackedArguments(Protocol):
    def unpack(self) -> Arguments: ...

    def discard(self) -> None: ...


class InMemory:
    """For a worker in this process."""

    def __init__(self, arguments: Arguments) -> None:
        self._key = uuid.uuid4().hex
        _IN_MEMORY[self._key] = arguments

    def unpack(self) -> Arguments:
        return _IN_MEMORY[self._key]

    def discard(self) -> None:
        del _IN_MEMORY[self._key]


class InMessage:
    """For any worker. As one array, which the scheduler passes on without copying it."""

    def __init__(self, arguments: Arguments) -> None:
        self._content = np.frombuffer(pickle.dumps(arguments), np.uint8)

    def unpack(self) -> Arguments:
        return pickle.loads(self._content.data)

    @staticmethod  # so that holding on to it does not keep the content
    def discard() -> None:
        pass
