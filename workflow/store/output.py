"""What the writer needs of the place that a store goes to."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from workflow.store.manifest import OWN_FOLDER

STAGING = f"{OWN_FOLDER}/staging"
LAYOUT_KEY = f"{OWN_FOLDER}/layout.json"
GROUPS = ("images", "input", "masks", "objects", "rois")


class Revoked(Exception):
    """This run may not write here, or not any longer."""


class Output(Protocol):
    """One run's access. Keys are relative to the store's root. Failures are OSErrors."""

    def read(self, key: str) -> bytes: ...

    def is_vacant(self) -> bool:
        """Whether nothing is here, but for what a run leaves that has no claim."""

    def sizes(self, folders: Iterable[str]) -> dict[str, int]:
        """Of the files in and below these folders, by key."""

    def admit(self) -> None:
        """Let this run create and remove files. Without that, both raise Revoked."""

    def make_folders(self, folders: Iterable[str]) -> None: ...

    def create(self, files: Sequence[tuple[str, bytes]]) -> dict[str, bytes]:
        """Atomically and durably, where the key is free. Returns what the other keys hold."""

    def remove(self, keys: Iterable[str]) -> None:
        """Durably, whether or not they are there."""

    def withdraw(self) -> None:
        """Undo `admit`."""

    def revoke(self) -> None:
        """Undo every run's `admit`."""

    def release(self) -> None:
        """Give up a place whose shards are gone: to another job, or for good."""
