"""Tables as a column for each name: an array, or `Texts`. They take no Python object for a row."""

import io
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.formats.texts import Texts

Columns = dict[str, Any]


def take(columns: Columns, rows: NDArray) -> Columns:
    return {
        name: each.take(rows, axis=0) if isinstance(each, np.ndarray) else each[rows]
        for name, each in columns.items()
    }


def recurring(keys: Iterable[Hashable], count: int) -> NDArray[np.bool_]:
    """Which of so many keys have another's hash: all that recur, and rarely one that does not."""
    hashes = np.fromiter(map(hash, keys), np.int64, count)
    ranked = np.sort(hashes)
    return np.isin(hashes, ranked[1:][ranked[1:] == ranked[:-1]])


def to_bytes(tables: dict[str, Columns]) -> bytes:
    """Several tables as an .npz."""
    arrays: dict[str, Any] = {}
    for table, columns in tables.items():
        for name, each in columns.items():
            parts = vars(each) if isinstance(each, Texts) else {"": each}
            arrays |= {f"{table}.{name}.{part}": array for part, array in parts.items()}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def from_bytes(content: bytes) -> dict[str, Columns]:
    """The inverse of `to_bytes`, but for tables without columns."""
    tables: dict[str, Columns] = {}
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        for key in arrays:
            table, name, part = key.split(".")
            if part != "offsets":
                column = (
                    Texts(arrays[key], arrays[f"{table}.{name}.offsets"]) if part else arrays[key]
                )
                tables.setdefault(table, {})[name] = column
    return tables


class GrowingTable:
    """Puts tables end to end. Concatenating them at the end would take twice the memory."""

    def __init__(self) -> None:
        self._first: Columns = {}
        self._values: dict[str, bytearray] = {}
        self._offsets: dict[str, bytearray] = {}
        self.rows = 0

    def append(self, columns: Columns) -> None:
        self._first = self._first or take(columns, np.zeros(0, np.int64))
        for name, each in columns.items():
            values = self._values.setdefault(name, bytearray())
            if isinstance(each, Texts):
                offsets = self._offsets.setdefault(name, bytearray(8))
                offsets += (each.offsets[1:] + len(values)).data
                values += each.content.data
            else:
                values += np.ascontiguousarray(each, self._first[name].dtype).reshape(-1).data
        self.rows += len(next(iter(columns.values()), ()))

    def columns(self) -> Columns:
        """Views. Nothing can be appended while one of them lasts."""
        return {
            name: Texts(np.frombuffer(values, np.uint8), np.frombuffer(self._offsets[name], "i8"))
            if isinstance(like := self._first[name], Texts)
            else np.frombuffer(values, like.dtype).reshape(self.rows, *like.shape[1:])
            for name, values in self._values.items()
        }
