"""Tell indexing tasks which image and category each id stands for, where their text does not.

That is so for a range of a large file, and for a model's results.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import from_bytes, to_bytes
from workflow.errors import InputError
from workflow.formats.documents import Category, Rows
from workflow.formats.texts import JsonValues
from workflow.formats.values import as_list
from workflow.ids import Id, Positions, canonical
from workflow.io.image_folder import name_one_file
from workflow.io.scratch import Scratch

# For "image" or "category", ids that stand for two things, with the names of both.
Ambiguous = dict[str, list[tuple[Id, str, str]]]


@dataclass(frozen=True)
class Lookup:
    """images, categories: the row for each id. ranks: as for `pack`."""

    images: Positions
    categories: Positions
    ranks: NDArray[np.int32] | None
    ambiguous: Ambiguous

    def require_unambiguous(self, file: str, annotations: Rows) -> None:
        for what, doubts in self.ambiguous.items():
            given = set(as_list(annotations.get(f"{what}_id", ()) if doubts else ())) - {None}
            named = set(map(canonical, given))
            for value, one, other in doubts:
                if canonical(value) in named:
                    raise InputError(
                        f"{file}: its {what} id {value!r} could mean {one!r} or {other!r}. Give "
                        "only the file that lists these results' images."
                    )


def write_lookup(
    scratch: Scratch,
    images: tuple[Sequence[Id], NDArray[np.int32]],
    categories: tuple[Sequence[Id], NDArray[np.int32]],
    ranks: NDArray[np.int32] | None,
    ambiguous: Ambiguous | None = None,
) -> str:
    """images, categories: ids, and the row (N,) for each. Returns the key."""
    tables = {
        what: {"ids": np.frombuffer(JsonValues.of(ids).texts.as_list(), np.uint8), "rows": rows}
        for what, (ids, rows) in {"images": images, "categories": categories}.items()
    }
    tables["other"] = {"ambiguous": np.frombuffer(msgspec.json.encode(ambiguous or {}), np.uint8)}
    tables["other"] |= {} if ranks is None else {"ranks": ranks}
    content = to_bytes(tables)
    scratch.write(key := hashlib.sha256(content).hexdigest()[:32], content)
    return key


def write_results_lookup(
    scratch: Scratch,
    images: Iterable[tuple[Id, str, int]],
    categories: list[Category],
    ranks: NDArray[np.int32] | None,
) -> str:
    """Results may name any file's image, and a category by its id or its name.

    images: the id, file name and row of each that some file lists.
    """
    real = [(each.id or 0, each.name, row) for row, each in enumerate(categories) if each.name]
    by_name = [(name, name, row) for _, name, row in real if not name.isdigit()]
    ambiguous: Ambiguous = {"image": [], "category": []}
    return write_lookup(
        scratch,
        _first_rows(images, ambiguous["image"]),
        _first_rows([*real, *by_name], ambiguous["category"]),
        ranks,
        ambiguous,
    )


@lru_cache(2)
def read_lookup(scratch: Scratch, key: str) -> Lookup:
    tables = from_bytes(scratch.read(key))
    images, categories = (
        Positions(msgspec.json.decode(tables[what]["ids"].data), tables[what]["rows"].tolist())
        for what in ("images", "categories")
    )
    ambiguous = msgspec.json.decode(tables["other"]["ambiguous"].data)
    return Lookup(images, categories, tables["other"].get("ranks"), ambiguous)


def _first_rows(
    listed: Iterable[tuple[Id, str, int]], ambiguous: list[tuple[Id, str, str]]
) -> tuple[list[Id], NDArray[np.int32]]:
    """listed: ids, each with a name and a row. Those with two names are added to `ambiguous`."""
    firsts: dict[Id, tuple[str, int]] = {}
    for value, name, row in listed:
        first, _ = firsts.setdefault(canonical(value), (name, row))
        if first is not name and not name_one_file(first, name):
            ambiguous.append((value, first, name))
    return list(firsts), np.array([row for _, row in firsts.values()], np.int32)
