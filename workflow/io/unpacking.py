"""Stream a compressed file or a tar once, into a plain copy of which workers can read any part."""

import hashlib
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from zlib_ng import gzip_ng, zlib_ng

from workflow.errors import InputError
from workflow.io.compression import require_usual_expansion
from workflow.io.files import InputFile
from workflow.io.scratch import Scratch

_CHUNK_BYTES = 8 << 20
_PAGE_BYTES = 16_384  # the least that is read, and checked
_MOST_PADDING = 130 << 10  # Tools fill up a tar's last record, of 10 kB as a rule.
_BROKEN: tuple[Any, ...] = (
    OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error,
    zlib_ng.error,
)  # fmt: skip


class _Contents(msgspec.Struct):
    """chunks: the keys of the copy's parts. files: the start and size of each, by path.

    crcs: of each page of the copy. size: of the copy.
    """

    chunks: list[str] = []
    files: dict[str, tuple[int, int]] = {}
    crcs: list[int] = []
    size: int = 0


def unpack_file(scratch: Scratch, file: InputFile) -> InputFile:
    """Copy a file, decompressed if its name ends in `.gz`. Returns the copy."""
    with _copying(scratch, file) as (stream, copy):
        copy.add("", gzip_ng.open(stream) if file.is_gzip else stream)
        return copy.finish("")


def unpack_tar(scratch: Scratch, file: InputFile, is_wanted: Callable[[str], bool]) -> InputFile:
    """Copy the members with wanted paths. Returns the top folder of the copy."""
    with _copying(scratch, file) as (stream, copy):
        with tarfile.open(fileobj=stream, tarinfo=_StrictMember) as tar:
            links = {}
            for member in tar:
                copy.require_usual_size(member.offset + member.size * bool(file.size))
                if not is_wanted(path := _plain(member.name)):
                    continue
                if member.isfile():
                    copy.add(path, tar.extractfile(member))
                elif member.islnk() or member.issym():
                    folder = posixpath.dirname(path) if member.issym() else ""
                    links[path] = _plain(posixpath.join(folder, member.linkname))
            # One block of zeros ends it for tarfile. Reading on also checks a gzip's checksum.
            rest = tar.fileobj.read(_MOST_PADDING + 1) if tar.fileobj else b""
            if len(rest) > _MOST_PADDING or any(rest):
                raise tarfile.ReadError("it has a gap of zeros, or is several tars end to end")
        for path, target in links.items():
            if target not in copy.contents.files:
                raise InputError(
                    f"{file.name}: its {path} is a link to a file that it lacks. Make the tar "
                    "with --dereference."
                )
            copy.contents.files[path] = copy.contents.files[target]
        return copy.finish("")


def first_members(file: InputFile) -> Iterator[str]:
    """The paths of a tar's first few files. There are none if it cannot be read."""
    with suppress(InputError, *_BROKEN), file.open() as stream, tarfile.open(fileobj=stream) as tar:
        for member in islice(tar, 100):
            yield from [_plain(member.name)] * member.isfile()
            if member.offset_data + member.size > _CHUNK_BYTES:
                return


class Unpacked:
    """The `FileSystem` of a copy. key: of its `_Contents`."""

    root = url = ""

    def __init__(self, scratch: Scratch, key: str, server: str, original: str) -> None:
        """original: the location of what was copied."""
        self._scratch, self._key, self.server, self._original = scratch, key, server, original

    def location(self, path: str) -> str:
        return f"tar://{path}::{self._original}"

    def path(self, key: str) -> str:
        return key

    def read(self, path: str) -> bytes:
        return self.read_range(path, 0, self.size(path), False)[0]

    def read_array(self, path: str) -> NDArray[np.uint8]:
        return np.frombuffer(self.read(path), np.uint8).copy()

    def read_range(self, path: str, start: int, size: int, stamped: bool) -> tuple[bytes, Hashable]:
        offset, length = self._place(path)
        start, stop = offset + start, offset + min(start + size, length)
        contents, parts = _contents(self._scratch, self._key), []
        at, end = start - start % _PAGE_BYTES, min(stop + -stop % _PAGE_BYTES, contents.size)
        while at < stop:
            key, place = contents.chunks[at // _CHUNK_BYTES], at % _CHUNK_BYTES
            part = self._scratch.read_range(key, place, min(end - at, _CHUNK_BYTES - place))
            crcs, page = _page_crcs(part), at // _PAGE_BYTES
            if crcs != contents.crcs[page : page + len(crcs)]:
                raise self._scratch.damaged(key)
            parts.append(memoryview(part)[max(start - at, 0) : stop - at])
            at += len(part)
        return b"".join(parts), None

    def read_ranges(self, path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
        return [self.read_range(path, start, size, False)[0] for start, size in ranges]

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.read(path))

    stream = open

    def size(self, path: str) -> int:
        return 0 if self.is_folder(path) else self._place(path)[1]

    def compressed_size(self, path: str) -> None:
        return None

    def is_folder(self, path: str) -> bool:
        return path in _folders(self._scratch, self._key)

    def find(self, path: str) -> Iterator[tuple[str, int]]:
        for name, (_, size) in _contents(self._scratch, self._key).files.items():
            if not path or name.startswith(f"{path}/"):
                yield name, size

    def glob(self, pattern: str) -> Iterator[tuple[str, int]]:
        from fsspec.utils import glob_translate

        matches = re.compile(glob_translate(pattern)).match
        return (file for file in self.find("") if matches(file[0]))

    def _place(self, path: str) -> tuple[int, int]:
        if (place := _contents(self._scratch, self._key).files.get(path)) is None:
            raise FileNotFoundError(path)
        return place


@lru_cache(8)
def _contents(scratch: Scratch, key: str) -> _Contents:
    return msgspec.json.decode(scratch.read(key), type=_Contents)


@lru_cache(8)
def _folders(scratch: Scratch, key: str) -> set[str]:
    files = _contents(scratch, key).files.keys()
    parents = [path.split("/") for path in set(map(posixpath.dirname, files))]
    return {"/".join(parts[:n]) for parts in parents for n in range(len(parts) + 1)} - files or {
        ""
    } - files


class _Copy:
    """Writes files end to end, in chunks of one size."""

    def __init__(self, scratch: Scratch, file: InputFile, stream: IO[bytes]) -> None:
        self._scratch, self._file, self._stream = scratch, file, stream
        self._name = hashlib.sha256(ascii(file.name).encode()).hexdigest()[:16]
        self._packed = file.system.compressed_size(file.path)
        self._pending, self._size = bytearray(), 0
        self.contents = _Contents()

    def add(self, path: str, content: Any) -> None:
        start = self._size
        while part := content.read(_CHUNK_BYTES - len(self._pending)):
            self._pending += part
            self._size += len(part)
            self.require_usual_size(self._size)
            if len(self._pending) == _CHUNK_BYTES:
                self._flush()
        self.contents.files[path] = start, self._size - start

    def require_usual_size(self, unpacked: int) -> None:
        require_usual_expansion(self._packed or self._file.size or self._stream.tell(), unpacked)

    def finish(self, path: str) -> InputFile:
        self._flush()
        contents = msgspec.json.encode(self.contents)
        self._scratch.write(key := hashlib.sha256(contents).hexdigest(), contents)
        server = f"{self._file.system.server}/{self._file.path}"
        system = Unpacked(self._scratch, key, server, self._file.location)
        return replace(self._file, system=system, path=path, size=self._size, content=None)

    def _flush(self) -> None:
        chunks = self.contents.chunks
        chunks.append(f"{self._name}-{len(chunks)}-{zlib_ng.crc32(self._pending):x}")
        self.contents.crcs += _page_crcs(self._pending)
        self.contents.size = self._size
        self._scratch.write(chunks[-1], memoryview(self._pending))
        self._pending = bytearray()


class _StrictMember(tarfile.TarInfo):
    """tarfile would take a missing or damaged header for the archive's end."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from None


@contextmanager
def _copying(scratch: Scratch, file: InputFile) -> Iterator[tuple[IO[bytes], _Copy]]:
    with file.open(is_sequential=True) as stream:
        try:
            yield stream, _Copy(scratch, file, stream)
        except _BROKEN as error:
            if getattr(error, "errno", None):
                raise
            cause = str(error).partition(":\n")[0]
            raise InputError(f"{file.name}: cannot be read: {cause}. Give a whole file.") from None


def _page_crcs(content: bytes | bytearray) -> list[int]:
    pages = range(0, len(content), _PAGE_BYTES)
    return [zlib_ng.crc32(memoryview(content)[at : at + _PAGE_BYTES]) for at in pages]


def _plain(path: str) -> str:
    """A member's path, as unpacking would make it. A name that is not UTF-8 is spelled out."""
    return posixpath.normpath(f"/{path}").lstrip("/").encode(errors="backslashreplace").decode()
