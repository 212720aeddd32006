"""Cut some files into pieces, and list them in one table. merging.py then joins equal images."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workflow.annotations.image_sizes import check_declared_sizes
from workflow.annotations.table import AnnotationTable
from workflow.annotations.tabulating import Listing, tabulate
from workflow.errors import InputError
from workflow.formats.documents import Attachment, Category, Document
from workflow.formats.protocol import Format
from workflow.formats.registry import format_of
from workflow.formats.source import Source
from workflow.ids import Id, Positions
from workflow.io.compression import is_too_expanded, require_usual_expansion
from workflow.io.files import InputFile, explained

_DIGIT = re.compile(rb"\d")  # A piece without one, such as [] or null, holds no outline.


@dataclass(frozen=True)
class Indexed:
    """table: None if no file gave one. results: the files that need other files' images."""

    table: AnnotationTable | None
    results: list[InputFile]
    errors: list[str]


def index_files(files: Sequence[InputFile], are_many: bool) -> Indexed:
    """are_many: the data set has other files, so a single image's pieces are left in its file."""
    listings, results, errors = [], [], []
    categories: dict[Category, int] = {}
    stored = expanded = 0
    for file in files:
        try:
            source = Source(file)
            stored, expanded = stored + source.stored_size, expanded + source.size
            with explained(file.name):  # Many small files must not add up to more than one may be.
                require_usual_expansion(stored, expanded)
            format = format_of(source)
            if are_many and not format.lists_images:
                results.append(file)
            else:
                listings.append(_list(source, format, categories, are_many))
        except InputError as error:
            errors.append(str(error))
            if is_too_expanded(stored, expanded):
                break
    table = tabulate(listings, list(categories), are_many) if listings else None
    return Indexed(table, results, errors)


def listing_of(
    source: Source, format: Format, document: Document, images: Mapping, categories: Mapping
) -> Listing:
    """images, categories: the table's row for each id that the annotations may give."""
    if document.annotations.count:
        pieces = document.annotations.get("piece", ())
        has_masks = bool(document.attachments) or any(map(_DIGIT.search, pieces))
    else:
        has_masks = document.is_fully_annotated
    # The digest is of all that decides the content: the PNGs too, and a name that is an id.
    others = [each.sha256 for each in document.attachments]
    others += [source.file.base_name] * format.is_named_by_image
    joined = "".join([source.digest, *others]).encode()
    digest = hashlib.sha256(joined).hexdigest() if others else source.digest
    return Listing(
        source.file, source.size, digest, format, document, has_masks, images, categories
    )


def _list(source: Source, format: Format, known: dict[Category, int], are_many: bool) -> Listing:
    """New categories are added to `known`, each with its row."""
    document = format.cut(source)
    if not format.lists_images:
        raise InputError(
            f"{source.name}: this is a list of results, which says nothing of its images. Give the "
            "file that lists them as well, such as the instances or image-info file."
        )
    images, categories = document.images, document.categories
    if not images.count:
        raise InputError(f"{source.name}: it lists no images. Check the file, or leave it out.")
    images.setdefault("file_name", [None] * images.count)
    check_declared_sizes(source.name, images)
    image_rows = _unique_positions(source.name, "images", images["id"], images["file_name"])
    keys = [each.name if each.id is None else each.id for each in categories]
    _unique_positions(source.name, "categories", keys, [each.name for each in categories])
    rows = [known.setdefault(each, len(known)) for each in categories]
    listing = listing_of(source, format, document, image_rows, Positions(keys, rows))
    count = document.annotations.count
    if are_many and images.count == 1 and count and listing.has_masks and not document.attachments:
        # The worker cuts the file again, so that its pieces need not pass through the driver.
        document.attachments = [Attachment(source.file, source.digest)]
        document.annotations.update(attachment=[0] * count, segment=list(range(count)))
        del document.annotations["piece"]
    return listing


def _unique_positions(file: str, what: str, ids: Sequence[Id], names: Sequence[Any]) -> Positions:
    positions = Positions(ids)
    if len(positions) < len(ids):
        first = next(row for row, value in enumerate(ids) if positions[value] != row)
        other = positions[ids[first]]
        raise InputError(
            f"{file}: id {ids[first]!r} is given to two {what}, {names[first]!r} ({what}[{first}]) "
            f"and {names[other]!r} ({what}[{other}]), so annotations could mean either. "
            "Give each its own id."
        )
    return positions
