"""An input file's bytes, and their decoding as text or JSON."""

import json
import posixpath
import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.formats.contexts import NO_CONTEXT
from workflow.io.files import InputFile
from workflow.io.image_folder import Header

_HEAD_BYTES = 8192
_CHARACTER = re.compile(rb"\S")

# Python's json module writes these words, though JSON has none. Strings are stepped over whole.
_UP_TO_NON_FINITE = re.compile(
    rb'(?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?!I))*+(NaN|-?Infinity)', re.DOTALL
)


class InvalidJson(InputError):
    """A text breaks JSON's syntax. is_cut_short: all of it is valid, but it ends early."""

    is_cut_short = False


class Source:
    """size: of the text as UTF-8, in bytes. head: its first kilobytes, after any white space.

    image_name, header: of the image that a `FolderFormat` has paired the file with.
    """

    context = NO_CONTEXT
    image_name = ""
    header: Header | None = None

    def __init__(
        self,
        file: InputFile,
        text: NDArray[np.uint8] | None = None,
        lines_before: int = 0,
        is_text: bool = True,
    ) -> None:
        """text: the file's, unpacked, if it has been read already; or a part of that.

        lines_before: in the file, before such a part.
        is_text: False keeps the bytes as they are, for `content`.
        """
        self.file, self.name, self._lines_before = file, file.name, lines_before
        self._text = file.unpacked(file.read()) if text is None else text
        self._encoding = json.detect_encoding(self._text[:4].tobytes()) if is_text else "utf-8"
        if self._encoding != "utf-8":
            self._text = _as_array(self._decoded(self._encoding).encode())
        self.size = len(self._text)
        first = _CHARACTER.search(self._text.data)
        self._start = first.start() if first else self.size
        self.head = self._text[self._start :][:_HEAD_BYTES].tobytes()

    @property
    def split(self) -> str | None:
        """The one to read, if the file names several."""
        return self.context.split

    @property
    def top(self) -> InputFile:
        """The folder in which the file was found, at any depth; or else its own."""
        return self.context.top or self.file.sibling(posixpath.dirname(self.file.path))

    @property
    def shared(self) -> Any:
        return self.context.shared

    def content(self) -> bytes:
        """Text is in UTF-8, without a byte-order mark."""
        return self._text.tobytes()

    def text(self) -> str:
        return self._decoded("utf-8")

    def markup(self) -> tuple[memoryview, str | None]:
        """For an XML parser: the bytes from `head` on, and their encoding if a BOM settled it."""
        return self._text.data[self._start :], None if self._encoding == "utf-8" else "utf-8"

    def _decoded(self, encoding: str) -> str:
        try:
            return str(self._text.data, encoding)
        except UnicodeError as error:
            raise encoding_error(self.name, error) from None

    def decode(self, schema: Any, strict: bool = True) -> Any:
        """Decode the text, reading NaN and Infinity as null.

        Raises msgspec.ValidationError where the JSON is sound but does not fit the schema.
        """
        repaired = False
        while True:
            try:
                return msgspec.json.decode(self._text.data, type=schema, strict=strict)
            except UnicodeDecodeError as error:
                raise encoding_error(self.name, error) from None
            except RecursionError:
                raise InputError(
                    f"{self.name}: the JSON is nested far deeper than annotations are. "
                    "Give a COCO annotation file."
                ) from None
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError as error:
                if "UTF-8" in str(error):
                    raise encoding_error(self.name, error) from None
                if repaired or (text := _with_nulls(self._text.data)) is None:
                    raise self._syntax_error(self._text.tobytes(), str(error)) from None
                self._text, repaired = _as_array(text), True

    def _syntax_error(self, text: bytes, reason: str) -> InputError:
        if "truncated" in reason:
            return cut_short(self.name, self.size)
        reason, _, byte = reason.removeprefix("JSON is malformed: ").partition(" (byte ")
        position = int(byte.rstrip(")") or 0)
        line = self._lines_before + text.count(b"\n", 0, position) + 1
        near = text[max(position - 20, 0) : position + 20].decode(errors="replace")
        return InvalidJson(
            f"{self.name}: not valid JSON at line {line}, near {near!r}: {reason}. "
            "Correct the file there, or export it again."
        )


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


def cut_short(name: str, size: int) -> InvalidJson:
    error = InvalidJson(
        f"{name}: the JSON ends early, after {size:,} bytes. The file was cut short: export or "
        "download it again."
    )
    error.is_cut_short = True
    return error


def encoding_error(name: str, error: Exception) -> InputError:
    return InputError(f"{name}: the text is not valid Unicode ({error}). Save the file as UTF-8.")
