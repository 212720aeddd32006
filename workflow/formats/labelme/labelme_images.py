"""The one image of a LabelMe file: its name, its size, and the folder that it is in."""

import base64
import io
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from workflow.errors import InputError
from workflow.formats.documents import Document
from workflow.formats.source import Source
from workflow.formats.xml_trees import Element
from workflow.io.files import InputFile, shared_folders
from workflow.io.image_folder import header_of, plain_path

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_NOT_METADATA = {"version", "imagePath", "imageHeight", "imageWidth", "lineColor", "fillColor"}


def add_image(source: Source, document: Document, content: dict[str, Any]) -> str:
    """Add a JSON file's image, and return its id. content: the file's, without its shapes."""
    stem, embedded = source.file.stem, content.pop("imageData", None)
    sides = content.get("imageHeight"), content.get("imageWidth")
    size: Sequence[Any] = [str(side) if isinstance(side, list | dict) else side for side in sides]
    metadata = {k: v for k, v in content.items() if k not in _NOT_METADATA and v}
    named = plain_path(str(content.get("imagePath") or stem))
    if embedded:
        folder, name = source.top, _beside(source, posixpath.basename(named))
        size = size if all(size) else _embedded_size(source, embedded)
    else:
        folder, name = _place_of(source, named)
    document.image_folder = folder
    document.add_image(stem, name, *size, metadata=metadata, is_embedded=bool(embedded))
    return stem


def add_xml_image(source: Source, document: Document, root: Element) -> str:
    """Add an XML file's image, and return its id."""
    stem = source.file.stem
    paths = ("imagesize/nrows", "size/height"), ("imagesize/ncols", "size/width")
    size = [(root.findtext(own) or root.findtext(voc) or "").strip() or None for own, voc in paths]
    document.add_image(stem, (root.findtext("filename") or "").strip() or stem, *size)
    return stem


def _embedded_size(source: Source, embedded: Any) -> tuple[int, int]:
    try:
        return header_of(io.BytesIO(base64.b64decode(embedded))).shown_size
    except (TypeError, ValueError):
        raise InputError(
            f"{source.name}: its imageData is not an image in base64. Set it to null, so that the "
            "image's file is used."
        ) from None


def _place_of(source: Source, named: str) -> tuple[InputFile, str]:
    """The folder that holds the image, and its name there. named: its path from the file.

    If that path is stale, the image is taken to be beside the file.
    """
    top, base = source.top, posixpath.basename(named)
    if named != base:
        if source.context.images:
            return top, base if _ABSOLUTE.match(named) else named.rpartition("../")[2]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source.file.path), named))
        if not path.startswith("../") and source.file.sibling(path).exists():
            shared = path[: shared_folders(path, f"{top.path}/")]
            folder = top.sibling(shared if shared == "/" else shared.rstrip("/"))
            return folder, _below(folder, path)
    return top, _beside(source, base)


def _beside(source: Source, name: str) -> str:
    """The path of a file in the JSON file's folder: from `--images` if it is in there too."""
    given, path = source.context.images, source.file.path
    top = given if given and path.startswith(f"{given.path}/") else source.top
    return posixpath.join(posixpath.dirname(_below(top, path)), name)


def _below(folder: InputFile, path: str) -> str:
    return path[len(folder.path) :].lstrip("/")
