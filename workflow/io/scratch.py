"""A job's intermediate files, in a folder that all of its workers share.

They are not synced to the disk, since they can be made again. So a power cut may damage them, and
whoever reuses one must check it.
"""

import uuid
from contextlib import suppress
from typing import Self

from workflow.errors import StoreError
from workflow.io.destinations.destination import read_if_there, replace_files
from workflow.io.destinations.outputs import destination_at, writing_explained
from workflow.io.filesystems import Files
from workflow.io.local import MISSING
from workflow.io.locations import is_url
from workflow.io.storage_options import Options
from workflow.io.urls import shown

SCRATCH_FOLDER = "_workflow-scratch"


class Scratch:
    """One run's access to the folder `name` of SCRATCH_FOLDER, which is in `location`.

    It is sent to the workers. A file's key must stand for its content.
    """

    def __init__(self, location: str, options: Options | None, name: str) -> None:
        self.root, self.is_remote = shown(location), is_url(location)
        self._folder = f"{SCRATCH_FOLDER}/{name}"
        self._staging = f"{self._folder}/staging/{uuid.uuid4().hex}"
        self._destination = destination_at(location, options, self._staging)
        self._files = Files(location, options)

    # Equal after pickling, so that a worker can keep what it has read between tasks.
    def __hash__(self) -> int:
        return hash(self._staging)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scratch) and other._staging == self._staging

    def opened(self) -> Self:
        """Let this run's tasks write, until `close` or `delete`."""
        with writing_explained(self.root):
            self._destination.admit()
        return self

    def write(self, key: str, content: bytes | memoryview) -> None:
        with writing_explained(self.root):
            replace_files(self._destination, [(f"{self._folder}/{key}", content)], is_durable=False)

    def find(self, key: str) -> bytes | None:
        """A whole file, if it is there."""
        with writing_explained(self.root):
            return read_if_there(self._destination, f"{self._folder}/{key}")

    def read(self, key: str) -> bytes:
        if (content := self.find(key)) is None:
            raise self.damaged(key)
        return content

    def read_range(self, key: str, start: int, size: int) -> bytes:
        content = b""
        with writing_explained(self.root), suppress(*MISSING):
            content, _ = self._files.read_range(f"{self._folder}/{key}", start, size, False)
        if len(content) != size:
            raise self.damaged(key)
        return content

    def damaged(self, key: str) -> StoreError:
        return StoreError(
            f"{self.root}: {self._folder}/{key} is not as it was written. Every worker must see "
            "the same storage at this path, and nothing else may write there; the same command "
            "then continues."
        )

    def close(self) -> None:
        """Keep the files, for a later run."""
        with suppress(OSError):
            self._destination.withdraw()

    def delete(self, also_others: bool = False) -> None:
        """Remove this folder, or all of SCRATCH_FOLDER."""
        with suppress(OSError):
            self._destination.revoke()
            self._destination.remove_folders([], SCRATCH_FOLDER if also_others else self._folder)
            self._destination.remove_folders([SCRATCH_FOLDER], self._folder)
