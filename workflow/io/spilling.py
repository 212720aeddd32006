"""Bytes that wait in a temporary file, and not in memory."""

import mmap
import tempfile
import weakref
from typing import Any

from workflow.errors import StoreError


class SpilledBytes:
    """It starts empty."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="mask-workflow-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._file.tell()

    def extend(self, content: Any) -> None:
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"{tempfile.gettempdir()}: cannot write: {error.strerror}. Point TMPDIR at a "
                "folder with room; the same command then continues."
            ) from None

    def mapped(self) -> mmap.mmap:
        """All of them, mapped anew each time, so that pages that were read leave memory again."""
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
