"""A model's results as annotations of the images that other files list."""

import numpy as np

from workflow.annotations.indexing import Listing, read_document, tabulate
from workflow.annotations.locations import InputFile
from workflow.annotations.source import Source
from workflow.annotations.table import AnnotationTable, Category
from workflow.errors import InputError
from workflow.ids import Id, Positions, canonical


def index_results(
    file: InputFile, others: list[AnnotationTable]
) -> tuple[AnnotationTable, set[int]]:
    """A table whose rows refer to `others` joined, and the files that list its images."""
    document = read_document(Source(file))
    ids = [image_id for table in others for image_id in table.images.ids]
    names = [name for table in others for name in table.images.file_names]
    files = np.concatenate([table.images.file for table in others]).tolist()
    known = [category for table in others for category in table.categories]
    named_images = {
        canonical(value) for each in document.annotations if (value := each.image_id) is not None
    }
    named_categories = {
        value for each in document.annotations if (value := each.category_id) is not None
    }
    added = (
        []
        if known
        else [Category(v, str(v)) for v in sorted(set(map(canonical, named_categories)), key=str)]
    )
    categories = [(each.name if each.id is None else each.id, each.name) for each in known + added]
    listing = Listing(
        document,
        _first_rows(file, "image", list(zip(ids, names, strict=True)), named_images),
        _first_rows(file, "category", categories, set(map(canonical, named_categories))),
    )
    listers = {files[row] for row, value in enumerate(ids) if canonical(value) in named_images}
    if not listers:
        raise InputError(
            f"{file.name}: none of these results is for an image of the other files. Give the file "
            "that lists their images."
        )
    return tabulate([listing], added, are_many=True), listers


def _first_rows(
    file: InputFile, what: str, listed: list[tuple[Id, str]], named: set[Id]
) -> Positions:
    """listed: ids with their names. An id that the results use must have only one name."""
    rows: dict[Id, int] = {}
    for row, (value, name) in enumerate(listed):
        first = listed[rows.setdefault(canonical(value), row)][1]
        if first != name and canonical(value) in named:
            raise InputError(
                f"{file.name}: its {what} id {value!r} could mean {first!r} or {name!r}. Give only "
                "the file that lists these results' images."
            )
    return Positions(list(rows), list(rows.values()))
