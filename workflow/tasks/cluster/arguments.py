"""Pass a task's arguments, which are megabytes, to its worker."""

import pickle
import uuid
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workflow.errors import ClusterError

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


class InFile:
    """For another process on this machine. The scheduler would copy the bytes several times."""

    def __init__(self, folder: Path, arguments: Arguments) -> None:
        self._path = folder / uuid.uuid4().hex
        try:
            with self._path.open("wb") as file:
                pickle.dump(arguments, file, protocol=5)
        except OSError as error:
            raise ClusterError(
                f"{folder}: cannot write: {error.strerror}. Point TMPDIR at a folder with room; "
                "the same command then continues."
            ) from None

    def unpack(self) -> Arguments:
        with self._path.open("rb") as file:
            return pickle.load(file)

    def discard(self) -> None:
        self._path.unlink()


class InMessage:
    """For any worker. As one array, which the scheduler passes on without copying it."""

    def __init__(self, arguments: Arguments) -> None:
        self._content = np.frombuffer(pickle.dumps(arguments), np.uint8)

    def unpack(self) -> Arguments:
        return pickle.loads(self._content.data)

    @staticmethod  # so that holding on to it does not keep the content
    def discard() -> None:
        pass
