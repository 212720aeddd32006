"""Keep bytes that were fetched from elsewhere in a local folder."""

import hashlib
import os
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workflow.errors import StoreError


class DiskCache:
    """Processes may share the folder. An entry that fails its checksum is fetched again."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"{folder}: cannot be the cache: {error.strerror}. Choose another folder."
            ) from None

    def get(self, identity: str, fetch: Callable[[], bytes]) -> bytes:
        name = hashlib.sha256(identity.encode()).hexdigest()
        entry = self._folder / name[:2] / name[2:]
        with suppress(OSError):
            if (stored := entry.read_bytes()) == _sealed(stored[:-4]):
                return stored[:-4]
        content, staged = fetch(), entry.with_name(uuid.uuid4().hex)
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            staged.write_bytes(_sealed(content))
            os.replace(staged, entry)
        except OSError:  # A full cache only costs time.
            with suppress(OSError):
                staged.unlink()
        return content


def _sealed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4)
