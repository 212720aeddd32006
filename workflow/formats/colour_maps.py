"""Read the lists that name a mask's classes: `labelmap.txt`, `class_dict.csv` and plain names."""

import csv
from typing import NamedTuple

from workflow.errors import InputError
from workflow.formats.source import Source
from workflow.io.files import InputFile

COLOUR_MAPS = ("labelmap.txt", "class_dict.csv", "class_names.txt", "classes.txt")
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
    rows = [(n, line.strip()) for n, line in enumerate(lines, 1) if line.strip(" \t,;")]
    classes: list[MaskClass] = []
    names: dict[int | None, str] = {}
    for number, line in rows:
        if line.startswith("#"):
            continue
        name, parts = line, []
        if base.endswith(".csv"):
            name, *parts = next(csv.reader([line[: csv.field_size_limit()]], skipinitialspace=True))
            if number == rows[0][0] and parts and not parts[0].strip().isdigit():
                continue
        elif base.startswith("labelmap") and ":" in line:
            fields = line.rsplit(":", 3)
            name, parts = fields[0], fields[1].split(",") if fields[1].strip() else []
        if (parts or base.endswith(".csv")) and not _is_colour(parts):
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


def _is_colour(parts: list[str]) -> bool:
    texts = [part.strip() for part in parts]
    return len(texts) == 3 and all(t.isdecimal() and len(t) < 4 and int(t) < 256 for t in texts)
