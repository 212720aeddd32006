"""Tables as a column for each name: an array, or `Texts`. They take no Python object for a row."""

import io
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.formats.texts import Texts
from workflow.io.spilling import SpilledBytes

Columns = dict[str, Any]


def take(columns: Columns, rows: NDArray) -> Columns:
    return {
        name: each.take(rows, axis=0) if isinstance(each, np.ndarray) else each[rows]
        for name, each in columns.items()
    }


def fill_in(values: NDArray, is_missing: NDArray, rows: NDArray, repeats: NDArray) -> None:
    """Give each of `rows` (P,) that lacks a value that of its first of `repeats` (P,) with one."""
    pairs = np.flatnonzero(is_missing[rows] & ~is_missing[repeats])[::-1]
    values[rows[pairs]] = values[repeats[pairs]]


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
    """Puts tables end to end. Concatenating them at the end would take twice the memory.

    spills_texts: they go to temporary files.
    """

    def __init__(self, spills_texts: bool = False) -> None:
        self._spills_texts = spills_texts
        self._first: Columns = {}
        self._arrays: dict[str, bytearray] = {}
        self._texts: dict[str, _GrowingTexts] = {}
        self.rows = 0

    def append(self, columns: Columns) -> None:
        if not self._first:
            self._first = take(columns, np.zeros(0, np.int64))
            for name, each in columns.items():
                if isinstance(each, Texts):
                    self._texts[name] = _GrowingTexts(self._spills_texts)
                else:
                    self._arrays[name] = bytearray()
        for name, texts in self._texts.items():
            texts.append(columns[name])
        for name, values in self._arrays.items():
            values += np.ascontiguousarray(columns[name], self._first[name].dtype).reshape(-1).data
        self.rows += len(next(iter(columns.values()), ()))

    def columns(self) -> Columns:
        """Views. Nothing can be appended while one of them lasts."""
        texts = {n: each if self._spills_texts else each.whole() for n, each in self._texts.items()}
        return texts | {
            name: np.frombuffer(values, (like := self._first[name]).dtype).reshape(
                self.rows, *like.shape[1:]
            )
            for name, values in self._arrays.items()
        }


class _GrowingTexts:
    """It can be read as `Texts` can."""

    def __init__(self, is_spilled: bool) -> None:
        self._content, self._offsets = (
            SpilledBytes() if is_spilled else bytearray() for _ in range(2)
        )
        self._offsets.extend(bytes(8))

    def __len__(self) -> int:
        return len(self._offsets) // 8 - 1

    def __getitem__(self, rows: NDArray[np.int64]) -> Texts:
        return self.whole()[rows]

    def append(self, texts: Texts) -> None:
        self._offsets.extend((texts.offsets[1:] + len(self._content)).data.cast("B"))
        self._content.extend(texts.content.data)

    def text(self, row: int) -> bytes:
        return self.whole().text(row)

    def as_list(self) -> bytes:
        return self.whole().as_list()

    def whole(self) -> Texts:
        parts = self._content, self._offsets
        content, offsets = (p.mapped() if isinstance(p, SpilledBytes) else p for p in parts)
        return Texts(np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64))
