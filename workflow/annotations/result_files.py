"""Index a model's results, as annotations of the images that other files list."""

import numpy as np

from workflow.annotations.indexing import listing_of
from workflow.annotations.merging import distinct_categories
from workflow.annotations.table import AnnotationTable
from workflow.annotations.tabulating import tabulate
from workflow.errors import InputError
from workflow.formats.documents import Category
from workflow.formats.registry import format_of
from workflow.formats.source import Source
from workflow.formats.values import as_list
from workflow.ids import Id, Positions, canonical
from workflow.io.files import InputFile
from workflow.io.image_folder import name_one_file


def index_results(
    file: InputFile, others: list[AnnotationTable], are_annotated: bool
) -> tuple[AnnotationTable, set[int]]:
    """Returns the results' table, whose image rows count through all of `others`; and which of the
    user's arguments list those images.
    """
    format = format_of(source := Source(file))
    document = format.cut(source)
    images = [pair for t in others for pair in zip(t.images.ids, t.images.file_names, strict=True)]
    named_images, named_categories = (
        {canonical(value) for value in set(as_list(document.annotations.get(field, ()))) - {None}}
        for field in ("image_id", "category_id")
    )
    categories = distinct_categories([each for table in others for each in table.categories])
    categories = categories or [Category(v, str(v)) for v in sorted(named_categories, key=str)]
    real = [(each.id or 0, each.name, row) for row, each in enumerate(categories) if each.name]
    by_id_or_name = [
        *real,
        *(
            (name, name, row)
            for _, name, row in real
            if name in named_categories and not name.isdigit()
        ),
    ]
    listing = listing_of(
        source,
        format,
        document,
        _first_rows(file, "image", [(*pair, row) for row, pair in enumerate(images)], named_images),
        _first_rows(file, "category", by_id_or_name, named_categories),
    )
    files = [each for table in others for each in table.files]
    listed_in = np.concatenate([table.images.file for table in others]).tolist()
    listers = {
        files[listed_in[row]].argument
        for row, (value, _) in enumerate(images)
        if canonical(value) in named_images
    }
    if document.annotations.count and not listers:
        raise InputError(
            f"{file.name}: none of these results is for an image of the other files. Give the file "
            "that lists their images."
        )
    if file.argument in listers and are_annotated:
        raise InputError(
            f"{file.name}: these are results, found beside annotations that they would replace. "
            "Name the files that you mean, one by one."
        )
    return tabulate([listing], categories, are_many=True), listers


def _first_rows(
    file: InputFile, what: str, listed: list[tuple[Id, str, int]], named: set[Id]
) -> Positions:
    """listed: ids, each with a name and a row. An id that is `named` must have only one name."""
    firsts: dict[Id, tuple[str, int]] = {}
    for value, name, row in listed:
        first, _ = firsts.setdefault(canonical(value), (name, row))
        if canonical(value) in named and not name_one_file(first, name):
            raise InputError(
                f"{file.name}: its {what} id {value!r} could mean {first!r} or {name!r}. Give only "
                "the file that lists these results' images."
            )
    return Positions(list(firsts), [row for _, row in firsts.values()])
