"""Find the files of a document's images, which its tool may have named in its own way."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from workflow.formats.documents import Document
from workflow.formats.source import Source
from workflow.io.files import InputFile, ReadError
from workflow.io.image_folder import plain_path

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(?=.)")  # Label Studio gives an uploaded file one.


def find_images(source: Source, document: Document, folders: list[str]) -> None:
    """Give the document its folder of images, and each image the name that its file has there.

    folders: where the tool's exports put them, from the file's own folder or from `--images`.
    An image that is not found keeps its name.
    """
    names: list[str] = document.images.get("file_name", [])
    given = source.context.images
    if not all(isinstance(name, str) for name in names):  # They are reported later.
        return
    for path in [*[""] * bool(given), *folders, ""] if names else ():
        folder = given.beside(path, up=0) if given else source.file.beside(path)
        folder = folder.sibling(folder.path.rstrip("/"))
        with suppress(ReadError):  # Not every server lists its folders.
            # The file's own folder may hold anything, so it is not searched.
            if found := _names_in(folder, names, may_search=bool(given or path)):
                prefix = f"{path}/" if given and path else ""
                names[:] = [prefix + found.get(name, name) for name in names]
                document.image_folder = folder
                return


def _names_in(folder: InputFile, names: list[str], may_search: bool) -> dict[str, str]:
    """The path in the folder for each name that is found. No two names get the same."""
    ends = {name: plain_path(name) for name in (names[0], names[-1])}
    if all(_is_within(path) and folder.beside(path, up=0).exists() for path in ends.values()):
        return ends
    if not may_search or not folder.is_folder():
        return {}
    paths = {path[len(folder.path) :].lstrip("/") for path, _ in folder.find()}
    stems = Counter(posixpath.splitext(path)[0] for path in paths)
    known = {stem: path for path in paths if stems[stem := posixpath.splitext(path)[0]] == 1}
    known |= {path: path for path in paths}
    found = {name: next(filter(None, map(known.get, _forms_of(name))), "") for name in names}
    uses = Counter(found.values())
    return {name: path for name, path in found.items() if path and uses[path] == 1}


def _is_within(path: str) -> bool:
    return bool(path) and not path.startswith("/") and ".." not in path.split("/")


def _forms_of(name: str) -> Iterator[str]:
    """The name with fewer and fewer of its folders, and then as it was before an upload."""
    parts = plain_path(name).split("/")
    yield from ("/".join(parts[first:]) for first in range(len(parts)))
    if prefix := _UPLOAD_PREFIX.match(parts[-1]):
        yield parts[-1][prefix.end() :]
