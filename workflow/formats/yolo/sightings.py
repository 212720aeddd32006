"""Notice YOLO's labels in a folder that also has annotation files of another format."""

import heapq
from collections.abc import Iterator
from itertools import compress

from workflow.errors import InputError
from workflow.formats.listings import is_hidden, rank_of
from workflow.formats.source import Source
from workflow.formats.yolo.layouts import YAML
from workflow.formats.yolo.lines import BOX, read_rows
from workflow.io.files import InputFile
from workflow.io.threads import mapping

_SAMPLED = 16  # text files
_LARGEST = 1 << 20  # bytes


class TextFiles:
    """Counts and samples a folder's text files while it is listed."""

    def __init__(self, folder: InputFile) -> None:
        self._folder, self._count, self._has_yaml = folder, 0, False
        self._sample: list[tuple[int, str]] = []

    def listing(self) -> Iterator[tuple[str, int]]:
        """As `InputFile.find`."""
        top, suffixes = f"{self._folder.path}/", (".txt", *YAML)
        for path, size in self._folder.find():
            if path.lower().endswith(suffixes) and 0 < size < _LARGEST and not is_hidden(path, top):
                self._add(path)
            yield path, size

    def refuse_labels(self, other: InputFile, others: int) -> None:
        """Raise if there are labels, and they have a YAML file or outnumber the `others`."""
        if not self._has_yaml and self._count <= others:
            return
        files = [self._folder.sibling(path) for _, path in sorted(self._sample)]
        with mapping(is_remote=not self._folder.is_local) as each:
            labels = list(compress(files, each(_is_label_file, files)))
        if labels and (self._has_yaml or self._count * len(labels) > others * len(files)):
            raise InputError(
                f"{self._folder.name}: it has YOLO labels, such as {labels[0].name}, and other "
                f"annotation files, such as {other.name}. Choose with --format yolo, or with "
                "--format and the name of the others' format."
            )

    def _add(self, path: str) -> None:
        if path.lower().endswith(YAML):
            self._has_yaml = True
            return
        self._count += 1
        push = heapq.heappush if len(self._sample) < _SAMPLED else heapq.heappushpop
        push(self._sample, (rank_of(path[len(self._folder.path) :]), path))


def _is_label_file(file: InputFile) -> bool:
    """Whether each line starts with a class and four fractions."""
    try:
        rows = list(filter(None, read_rows(Source(file).content())))
    except InputError:
        return False
    return bool(rows) and all(
        isinstance(row, list)
        and len(row) > BOX
        and row[0] == abs(int(row[0]))
        and all(-0.01 <= each <= 1.01 for each in row[1 : BOX + 1])
        for row in rows
    )
