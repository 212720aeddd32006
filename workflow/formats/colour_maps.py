"""Read the lists that name a mask's classes: `labelmap.txt`, CSV tables and plain names."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workflow import limits
from workflow.errors import InputError
from workflow.formats.source import Source
from workflow.io.files import InputFile

COLOUR_MAPS = ("labelmap.txt", "class_dict.csv", "class_names.txt", "classes.txt", "_classes.csv")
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
    below a heading; or `value,name` below Roboflow's. Any other file has a name on each line.
    """
    lines, base = Source(file).text().splitlines(), file.base_name.lower()
    rows = {n: line.strip() for n, line in enumerate(lines, 1) if line.strip(" \t,;")}
    rows = {number: line for number, line in rows.items() if not line.startswith("#")}
    if base.endswith(".csv") and next(iter(rows.values()), "").lower().startswith("pixel value"):
        return _by_value(file.name, list(rows.items())[1:])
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


def _by_value(file: str, rows: list[tuple[int, str]]) -> tuple[MaskClass, ...]:
    """Read lines of `value,name`, each with its number. A value between them is its own name."""
    names: dict[int, str] = {}
    for number, line in rows:
        text, _, name = (part.strip(' \t"') for part in line.partition(","))
        value = int(text) if text.isdecimal() and len(text) < 9 else limits.MAX_CLASSES
        if value >= limits.MAX_CLASSES or value in names or not name:
            raise InputError(
                f"{file}: line {number} is not a pixel value of its own, below "
                f"{limits.MAX_CLASSES:,}, and a class's name. Correct it."
            )
        names[value] = name
    names.setdefault(0, _BACKGROUND[0])
    if max(names) == 255 and (len(names) == 2 or names[255].lower() in _VOID):
        name = names.pop(255)  # White is then the one class, or void, and needs no 254 before it.
        names[max(names) + 1] = name
    return tuple(MaskClass(names.get(value, str(value)), None) for value in range(max(names) + 1))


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
