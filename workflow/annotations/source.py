"""An annotation file's bytes, and their decoding as JSON."""

import gzip
import hashlib
import json
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError

Document = TypeVar("Document")

# Python's json module writes these words, though JSON has none. Strings are stepped over whole.
_UP_TO_NON_FINITE = re.compile(
    rb'(?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?!I))*+(NaN|-?Infinity)', re.DOTALL
)


class Source:
    """name: as the user gave it, for messages. size: of the text as UTF-8, in bytes."""

    def __init__(self, path: str) -> None:
        self.name = path
        try:
            saved = _read(Path(path).expanduser())
            text = _as_array(gzip.decompress(saved.data)) if path.lower().endswith(".gz") else saved
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}. "
                "Give the path of a whole COCO file."
            ) from None
        hasher = ThreadPoolExecutor(1)  # It runs beside the decoder, which holds the GIL.
        self._hash = hasher.submit(hashlib.sha256, saved.data)
        hasher.shutdown(wait=False)
        encoding = json.detect_encoding(text[:4].tobytes())
        if encoding != "utf-8":
            try:
                text = _as_array(str(text.data, encoding).encode())
            except UnicodeError as error:
                raise _encoding_error(path, error) from None
        self._text = text
        self.size = len(text)

    @property
    def digest(self) -> str:
        """The file's SHA-256."""
        return self._hash.result().hexdigest()

    def surrender(self) -> NDArray[np.uint8]:
        """The buffer that was decoded, to be written over. Nothing can be decoded afterwards."""
        self._hash.result()
        text, self._text = self._text, np.empty(0, np.uint8)
        return text

    def decode(self, schema: type[Document], strict: bool = True) -> Document:
        """Decode the text, reading NaN and Infinity as null.

        Raises msgspec.ValidationError where the JSON is sound but does not fit the schema.
        """
        repaired = False
        while True:
            try:
                return msgspec.json.decode(self._text.data, type=schema, strict=strict)
            except UnicodeDecodeError as error:
                raise _encoding_error(self.name, error) from None
            except RecursionError:
                raise InputError(
                    f"{self.name}: the JSON is nested far deeper than annotations are. "
                    "Give a COCO annotation file."
                ) from None
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError as error:
                if "UTF-8" in str(error):
                    raise _encoding_error(self.name, error) from None
                if repaired or (text := _with_nulls(self._text.data)) is None:
                    raise self._syntax_error(self._text.tobytes(), str(error)) from None
                self._text, repaired = _as_array(text), True

    def _syntax_error(self, text: bytes, reason: str) -> InputError:
        if "truncated" in reason:
            return InputError(
                f"{self.name}: the JSON ends early, after {len(text):,} bytes. The file was cut "
                "short: export or download it again."
            )
        reason, _, byte = reason.removeprefix("JSON is malformed: ").partition(" (byte ")
        position = int(byte.rstrip(")") or 0)
        line = text.count(b"\n", 0, position) + 1
        near = text[max(position - 20, 0) : position + 20].decode(errors="replace")
        return InputError(
            f"{self.name}: not valid JSON at line {line}, near {near!r}: {reason}. "
            "Correct the file there, or export it again."
        )


def _read(path: Path) -> NDArray[np.uint8]:
    """NumPy asks for huge pages, which makes this several times faster than reading to bytes."""
    with path.open("rb") as file:
        content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
        content = content[: file.readinto(content.data)]
        rest = file.read()  # all of a pipe
    return np.append(content, _as_array(rest)) if rest else content


def _as_array(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8).copy()


def _with_nulls(text: memoryview) -> bytes | None:
    """None if the text has no NaN or Infinity."""
    parts: list[bytes | memoryview] = []
    done = 0
    while found := _UP_TO_NON_FINITE.match(text, done):
        parts += [text[done : found.start(1)], b"null"]
        done = found.end()
    return b"".join([*parts, text[done:]]) if parts else None


def _encoding_error(name: str, error: Exception) -> InputError:
    return InputError(f"{name}: the text is not valid Unicode ({error}). Save the file as UTF-8.")
