"""Identify a job's input by its files' digests."""

import hashlib
from collections.abc import Iterable

from workflow.annotations.file_lists import FileList
from workflow.wording import counted

_FILES_NAMED = 16


class Digests:
    """Sums up the files' digests as they come: each by name if they are few, or else as one."""

    def __init__(self, files: FileList) -> None:
        self._files, self._all = files, hashlib.sha256()
        self._named: list[tuple[str, str]] = []

    def add(self, digests: Iterable[tuple[int, str]]) -> None:
        """digests: each after its file's row."""
        for row, digest in digests:
            self._all.update(digest.encode())
            if len(self._files) <= _FILES_NAMED:
                self._named.append((self._files[row].base_name, digest))

    def inputs(self) -> list[tuple[str, str]]:
        """The files' digests, and that of any options and class lists that they are read with."""
        inputs = list(self._named) or [(counted(len(self._files), "file"), self._all.hexdigest())]
        told = [(each.format, each.split, each.shared) for each in self._files.contexts]
        if any(each != ("auto", None, None) for each in told):
            inputs.append(("format and split", hashlib.sha256(ascii(told).encode()).hexdigest()))
        return inputs
