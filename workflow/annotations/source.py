"""An annotation file's bytes, and their decoding as JSON."""

import gzip
import hashlib
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from workflow.errors import InputError

Document = TypeVar("Document")

# Python's json module writes these words, though JSON has none. Strings are stepped over whole.
_UP_TO_NON_FINITE = re.compile(
    rb'(?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?!I))*+(NaN|-?Infinity)', re.DOTALL
)


@dataclass(frozen=True)
class Source:
    """name: as the user gave it, for messages. text: UTF-8. digest: SHA-256 of the file."""

    name: str
    text: bytes
    digest: str

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            saved = Path(path).expanduser().read_bytes()
            text = gzip.decompress(saved) if path.lower().endswith(".gz") else saved
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}. "
                "Give the path of a whole COCO annotation file."
            ) from None
        encoding = json.detect_encoding(text)
        if encoding != "utf-8":
            try:
                text = text.decode(encoding).encode()
            except UnicodeError as error:
                raise _encoding_error(path, error) from None
        return cls(path, text, hashlib.sha256(saved).hexdigest())

    def decode(self, schema: type[Document]) -> Document:
        """Decode the text, reading NaN and Infinity as null.

        Raises msgspec.ValidationError where the JSON is sound but does not fit the schema.
        """
        text = self.text
        while True:
            try:
                return msgspec.json.decode(text, type=schema)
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
                if text is not self.text or (text := _with_nulls(text)) is self.text:
                    raise self._syntax_error(text, str(error)) from None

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


def _with_nulls(text: bytes) -> bytes:
    """`text` itself if it has no NaN or Infinity."""
    parts: list[bytes | memoryview] = []
    view = memoryview(text)
    done = 0
    while found := _UP_TO_NON_FINITE.match(text, done):
        parts += [view[done : found.start(1)], b"null"]
        done = found.end()
    return b"".join([*parts, view[done:]]) if parts else text


def _encoding_error(name: str, error: UnicodeError) -> InputError:
    return InputError(f"{name}: the text is not valid Unicode ({error}). Save the file as UTF-8.")
