"""An array that waits in a temporary file, and not in memory."""

import mmap
import tempfile
import weakref

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError


class SpilledArray:
    """It starts empty. like: an array with its dtype, and the shape of its rows."""

    def __init__(self, like: NDArray) -> None:
        self._file = tempfile.TemporaryFile(prefix="mask-workflow-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._dtype, self._row_shape, self._length = like.dtype, like.shape[1:], 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray:
        return self.mapped()[rows]

    def append(self, rows: NDArray) -> None:
        try:
            self._file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot write: {error.strerror}. Several files need "
                "about their own size there. Point TMPDIR at a folder with room."
            ) from None
        self._length += len(rows)

    def mapped(self) -> NDArray:
        """All rows, mapped anew each time, so that the pages that were read leave memory again."""
        content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        return np.frombuffer(content, self._dtype).reshape(len(self), *self._row_shape)
