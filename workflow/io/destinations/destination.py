"""A folder or bucket in which files are only ever created whole, and only by an admitted run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from workflow.io.local import MISSING

File = tuple[str, bytes | memoryview]  # a key and its content


class Revoked(Exception):
    """This run may not write here, or not any longer."""


class Destination(Protocol):
    """One run's access. Keys are relative to the root. Failures are OSErrors.

    Each run has a staging folder of its own, and all of those have one parent.
    stops_late_writes: a run that has been revoked cannot slip one more file in.
    """

    stops_late_writes: bool

    def read(self, key: str) -> bytes: ...

    def entries(self, folder: str) -> set[str]:
        """The keys of the files and folders directly in `folder`. A file counts as not empty."""

    def sizes(self, folders: Iterable[str]) -> dict[str, int]:
        """The size of each file in these folders and their subfolders, by key."""

    def admit(self) -> None:
        """Let this run create and remove files. Without that, both raise Revoked."""

    def make_folders(self, folders: Iterable[str]) -> None: ...

    def create(self, files: Sequence[File], is_durable: bool = True) -> dict[str, bytes]:
        """Create each file whose key is free, atomically. Returns the others' bytes.

        is_durable: they must outlast a power cut.
        """

    def remove(self, keys: Iterable[str]) -> None:
        """Remove these files durably, if they are there."""

    def withdraw(self) -> None:
        """Undo `admit`."""

    def revoke(self) -> None:
        """Undo every run's `admit`."""

    def remove_folders(self, empty: Iterable[str], whole: str) -> None:
        """Remove the empty folders at or directly in `empty`, and then all of `whole`."""


def read_if_there(destination: Destination, key: str) -> bytes | None:
    with suppress(*MISSING):
        return destination.read(key)
    return None


def replace_files(destination: Destination, files: Sequence[File], is_durable: bool = True) -> None:
    """Create files, in place of any that hold other bytes. That is not atomic."""
    held = destination.create(files, is_durable)
    if stale := {key: new for key, new in files if key in held and held[key] != bytes(new)}:
        destination.remove(stale)
        destination.create(list(stale.items()), is_durable)
