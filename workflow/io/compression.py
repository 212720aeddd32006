"""Unpack gzip files and zip members, and refuse those that expand past the limit."""

import errno
import gzip
import io
import zipfile

from workflow.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION

_STEP = 1 << 20


def is_too_expanded(compressed: int, expanded: int) -> bool:
    return expanded > FREE_EXPANSION_BYTES + MAX_EXPANSION * compressed


def require_usual_expansion(compressed: int, expanded: int) -> None:
    """Raise an OSError if so few bytes may not become so many."""
    if is_too_expanded(compressed, expanded):
        raise OSError(
            errno.EFBIG,
            f"it expands to over {MAX_EXPANSION} times its compressed size, which is the limit. "
            "If you trust it, unpack it first",
        )


def gunzip(content: bytes | memoryview, stored: int) -> bytearray:
    """stored: the bytes that the file takes, which are fewer if it is in a zip."""
    source, text = io.BytesIO(content), bytearray()
    with gzip.GzipFile(fileobj=source) as file:
        while part := file.read(_STEP):
            text += part
            require_usual_expansion(source.tell() * stored // len(content), len(text))
    return text


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more is unpacked than the size that the member declares."""
    require_usual_expansion(member.compress_size, member.file_size)
    with archive.open(member) as file:
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return file.read(member.file_size)
        # Of bzip2 and LZMA, zipfile unpacks all that it reads, so it must read little at a time.
        content, file.MIN_READ_SIZE = bytearray(), 64  # type: ignore[attr-defined]
        while part := file.read1(64):  # type: ignore[attr-defined]
            content += part
        return bytes(content)
