"""A job's annotation files as columns, since there may be millions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import Columns, GrowingTable, recurring, take
from workflow.annotations.table import Origin
from workflow.formats.contexts import Context
from workflow.formats.registry import FORMATS
from workflow.formats.texts import Texts
from workflow.io.files import InputFile

_UP_TO_A_PATTERN = re.compile(r"[^*?[]*")


@dataclass(frozen=True)
class FileList(Sequence[InputFile]):
    """F files. roots: the files, folders and globs that led to them. root: (F,), each one's.

    paths: empty for the root itself. Otherwise "+" and what follows the start of the root's
        path, or "=" and all of the path; and then any image's name, after a zero.
    contexts: one for each root.
    """

    roots: list[InputFile]
    contexts: list[Context]
    root: NDArray[np.int32]
    paths: Texts
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, file: InputFile) -> Self:
        return cls(
            [file], [Context()], np.zeros(1, np.int32), Texts.join([b""]), np.array([file.size])
        )

    @classmethod
    def found(cls, root: InputFile, listing: Iterable[tuple[Any, ...]]) -> Self:
        """The files with these paths, sizes and perhaps images' names, ordered by their paths."""
        start = _start(root)
        entries = sorted(
            _encode(f"+{path[len(start) :]}" if path.startswith(start) else f"={path}", *rest)
            for path, *rest in listing
        )
        sizes = np.fromiter((each[-8:] for each in entries), "V8", len(entries)).view("<i8")
        for row, entry in enumerate(entries):
            entries[row] = entry[:-9]
        return cls(
            [root], [Context()], np.zeros(len(entries), np.int32), Texts.join(entries), sizes
        )

    @classmethod
    def joined(cls, lists: Sequence[Self]) -> Self:
        """End to end, with each file only where it comes first."""
        if len(lists) == 1:
            return lists[0]
        table, roots = GrowingTable(), list[InputFile]()
        contexts = [context for each in lists for context in each.contexts]
        for each in lists:
            table.append(each._columns() | {"root": each.root + len(roots)})
            roots += each.roots
        files, seen = cls(roots, contexts, **table.columns()), set()
        is_kept = np.ones(len(files), np.bool_)
        may_recur = recurring(map(files._place, range(len(files))), len(files))
        for row in np.flatnonzero(may_recur).tolist():
            is_kept[row] = (place := files._place(row)) not in seen
            seen.add(place)
        return files if is_kept.all() else files.take(np.flatnonzero(is_kept))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: Any) -> Any:
        root = self.roots[self.root[row]]
        is_root = not self.paths.text(row := row % len(self))
        return root if is_root else root.sibling(self.path(row), self.sizes.item(row))

    def path(self, row: int) -> str:
        root, text = self.roots[self.root[row]], self._texts(row)[0]
        return _start(root) * text.startswith("+") + text[1:] if text else root.path

    def image_name(self, row: int) -> str:
        return self._texts(row)[2]

    def context(self, row: int) -> Context:
        return self.contexts[self.root[row]]

    def with_context(self, **changes: Any) -> Self:
        return replace(self, contexts=[replace(each, **changes) for each in self.contexts])

    def are_paired(self) -> NDArray[np.bool_]:
        """Which files a `FolderFormat` has listed: (F,)."""
        return np.array([each.is_paired for each in self.contexts])[self.root]

    def each_path(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def arguments(self) -> NDArray[np.int32]:
        """Which of the user's arguments led to each file: (F,)."""
        return np.array([root.argument for root in self.roots], np.int32)[self.root]

    def take(self, rows: NDArray[np.int64]) -> Self:
        """These files, with only their own roots."""
        taken = take(self._columns(), rows)
        used, root = np.unique(taken.pop("root"), return_inverse=True)
        roots, contexts = [self.roots[k] for k in used], [self.contexts[k] for k in used]
        return type(self)(roots, contexts, root.astype(np.int32), **taken)

    def _texts(self, row: int) -> tuple[str, str, str]:
        return self.paths.text(row).decode(errors="surrogatepass").partition("\0")

    def _columns(self) -> Columns:
        return {"root": self.root, "paths": self.paths, "sizes": self.sizes}

    def _place(self, row: int) -> tuple[str, str, str]:
        return self.roots[self.root[row]].system.server, self.path(row), self.image_name(row)


@dataclass(frozen=True)
class FileTable:
    """F files, and what indexing found. columns: those of `empty_columns`, each (F,)."""

    files: FileList
    columns: Columns

    @staticmethod
    def empty_columns(count: int) -> Columns:
        """format: its row in FORMATS. The others are `Origin`'s."""
        flags = ("is_per_image", "has_masks", "is_replaced")
        return {"format": np.zeros(count, np.int8)} | {n: np.zeros(count, np.bool_) for n in flags}

    def take(self, rows: NDArray[np.int64]) -> Self:
        return type(self)(self.files.take(rows), take(self.columns, rows))

    def are_named_by_image(self) -> NDArray[np.bool_]:
        return np.array([each.is_named_by_image for each in FORMATS])[self.columns["format"]]

    def origins(self) -> list[Origin]:
        columns = {name: column.tolist() for name, column in self.columns.items()}
        columns["format"] = [FORMATS[row] for row in columns["format"]]
        return list(map(Origin, self.files, *(columns[name] for name in Origin._fields[1:])))


def _start(root: InputFile) -> str:
    return _UP_TO_A_PATTERN.findall(root.path)[0]


def _encode(path: str, size: int, image: str = "") -> bytes:
    """Bytes that sort as the paths do. Tuples would take three times the memory."""
    text = (f"{path}\0{image}" if image else path).encode(errors="surrogatepass")
    return b"%s\0%s" % (text, size.to_bytes(8, "little", signed=True))
