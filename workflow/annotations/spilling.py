"""Columns that wait in temporary files, and not in the driver's memory."""

import mmap
import tempfile
import weakref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from workflow.annotations.texts import Excerpts, Texts
from workflow.errors import InputError


class SpilledArray:
    """Stands in for an array (A,), as far as some of its rows are taken."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._file = tempfile.TemporaryFile(prefix="mask-workflow-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._dtype, self._length = np.dtype(dtype), 0

    def __len__(self) -> int:
        return self._length

    def append(self, values: NDArray) -> None:
        try:
            self._file.write(np.ascontiguousarray(values, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot write: {error.strerror}. Several files need "
                "about their own size there. Point TMPDIR at a folder with room."
            ) from None
        self._length += len(values)

    def mapped(self) -> NDArray:
        """Anew each time, so that the pages that were read do not stay in memory."""
        if not self._length:
            return np.empty(0, self._dtype)
        return np.frombuffer(
            mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self._dtype
        )

    def take(self, rows: NDArray[np.int64]) -> NDArray:
        return self.mapped()[rows]


class SpilledTexts:
    """Stands in for `Texts` likewise."""

    def __init__(self) -> None:
        self._content, self._offsets = SpilledArray(np.uint8), SpilledArray(np.int64)
        self._offsets.append(np.zeros(1))

    def append(self, texts: Texts | Excerpts) -> None:
        texts = texts.whole() if isinstance(texts, Excerpts) else texts
        self._offsets.append(texts.offsets[1:] + len(self._content))
        self._content.append(texts.content)

    def take(self, rows: NDArray[np.int64]) -> Texts:
        return Texts(self._content.mapped(), self._offsets.mapped()).take(rows)
