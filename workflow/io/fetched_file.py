"""A file on a server, of which only the parts that are read are fetched."""

import io
from collections.abc import Callable
from typing import Any


class FetchedFile(io.RawIOBase):
    """Reads in blocks. fsspec's files always ask for the size, and need a server with byte ranges.

    fetch: takes a start and an end, or neither for all. The first block is fetched at once.
    measure: gives the size, if the server tells it.
    """

    def __init__(
        self,
        fetch: Callable[..., bytes],
        measure: Callable[[], int | None],
        block_bytes: int = 65_536,
    ) -> None:
        self._fetch, self._measure, self._position = fetch, measure, 0
        self._block_bytes = block_bytes
        self._hold_block()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._position = self._measure() or len(self._hold_all())
        self._position = offset if whence == io.SEEK_SET else self._position + offset
        return self._position

    def readall(self) -> bytes:
        rest = self._hold_all()[self._position :]
        self._position += len(rest)
        return rest

    def readinto(self, buffer: Any) -> int:
        place = self._position - self._start
        if place < 0 or (place >= len(self._held) and not self._reaches_end):
            self._hold_block()
            place = self._position - self._start
        part = self._held[place : place + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _hold_block(self) -> None:
        self._held = self._fetch(self._position, self._position + self._block_bytes)
        # A server that ignores byte ranges sends it all, the first time.
        self._start, self._reaches_end = self._position, len(self._held) != self._block_bytes

    def _hold_all(self) -> bytes:
        if self._start or not self._reaches_end:
            self._held, self._start, self._reaches_end = self._fetch(), 0, True
        return self._held
