"""Read the lists that name a mask's classes: `labelmap.txt`, `class_dict.csv` and plain names."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workflow.errors import InputError
from workflow.formats.source import Source
from workflow.io.files import InputFile

COLOUR_MAPS = ("labelmap.txt", "class_dict.csv", "class_names.txt", "classes.txt")
_TITLES = (("name", "class", "label"), ("r", "red"), ("g", "green"), ("b", "blue"))
_BACKGROUND = ("background", "_background_", "__background__")
_VOID = ("void", "ignore", "ignored", "__ignore__")


class MaskClass(NamedTuple):
    """colour: R + 256 G + 65536 B; None if the list gives none."""

    name: str
    colour: int | None

    @property
    def is_background(self) -> bool:
        return self.name.lower() in _BACKGROUND

    @property
    def is_void(self) -> bool:
        return self.name.lower() in _VOID


def read_colour_map(file: InputFile) -> tuple[MaskClass, ...]:
    """The classes in the order of their lines. Background may be anywhere, or not there.

    A `labelmap.txt` has lines of `name:R,G,B:parts:actions`, and a `.csv` has `name,R,G,B`, perhaps
    below a heading. Any other file has a name on each line.
    """
    lines, base = Source(file).text().splitlines(), file.base_name.lower()
    rows = {n: line.strip() for n, line in enumerate(lines, 1) if line.strip(" \t,;")}
    rows = {number: line for number, line in rows.items() if not line.startswith("#")}
    entries: Iterable[tuple[int, str, list[str] | None]]
    if base.endswith(".csv"):
        entries = _table_entries(rows)
    elif base.startswith("labelmap") and any(":" in line for line in rows.values()):
        entries = ((number, *_labelmap_entry(line)) for number, line in rows.items())
    else:
        entries = ((number, line, None) for number, line in rows.items())
    classes: list[MaskClass] = []
    names: dict[int | None, str] = {}
    for number, name, parts in entries:
        if parts is not None and not _is_colour(parts):
            raise InputError(
                f"{file.name}: line {number} is not a class's name and its red, green and blue, "
                "each from 0 to 255. Correct it."
            )
        colour = int.from_bytes(bytes(map(int, parts)), "little") if parts else None
        classes.append(MaskClass(name := name.strip(), colour))
        if parts and names.setdefault(colour, name) != name:
            raise InputError(
                f"{file.name}: {names[colour]!r} and {name!r} have the same colour, so a mask "
                "cannot tell them apart. Give each its own, and export the masks again."
            )
    return tuple(classes)


def _labelmap_entry(line: str) -> tuple[str, list[str] | None]:
    name, *fields = line.rsplit(":", 3)
    if not fields:
        return name, []
    return name, fields[0].split(",") if fields[0].strip() else None


def _table_entries(rows: dict[int, str]) -> Iterator[tuple[int, str, list[str]]]:
    """rows: by line number. A heading says which columns are red, green and blue."""
    delimiter = max(",;\t", key=next(iter(rows.values()), "").count)
    columns = [0, 1, 2, 3]
    for row, (number, line) in enumerate(rows.items()):
        text = line[: csv.field_size_limit()]
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        if row or any(cell.strip().isdigit() for cell in cells):
            name, *parts = (cells[at] if at < len(cells) else "" for at in columns)
            yield number, name, parts
            continue
        titles = [cell.strip().lower() for cell in cells]
        for place, words in enumerate(_TITLES):
            columns[place] = next((titles.index(w) for w in words if w in titles), columns[place])


def _is_colour(parts: list[str]) -> bool:
    texts = [part.strip() for part in parts]
    return len(texts) == 3 and all(t.isdecimal() and len(t) < 4 and int(t) < 256 for t in texts)
