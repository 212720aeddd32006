"""Share a job's files out: small ones in groups, and large ones as blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import GrowingTable
from workflow.annotations.file_lists import FileList
from workflow.annotations.index.finding_files import Tar, find_files, find_members
from workflow.annotations.index.indexing import hash_files
from workflow.annotations.index.large_files import Cutting, LargeFile, scan_blocks
from workflow.annotations.index.workers import Workers
from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.io.files import InputFile
from workflow.io.threads import mapping
from workflow.io.unpacking import unpack_file

# Files that have been listed, or a tar or a user's argument whose files have not.
Found = FileList | Tar | InputFile
_FEWEST_TASKS, _FEWEST_FILES = 32, 8


@dataclass(frozen=True)
class SharedInput:
    """large: by row, each with its blocks' scans. groups: the rows of each task's files.

    A large file is a group by itself.
    """

    files: FileList
    cutting: Cutting
    large: dict[int, tuple[LargeFile, NDArray[np.int64]]]
    groups: list[range]

    @classmethod
    def of(cls, files: FileList, cutting: Cutting, workers: Workers) -> Self:
        """Hash the large files. Those that can only be read in order are copied first."""
        maybe = np.flatnonzero((files.sizes > cutting.smallest_large) & ~files.are_paired())
        large = {
            row: file for row in maybe.tolist() if cutting.is_large(file := files[row], file.size)
        }
        with mapping(is_remote=not all(file.is_local for file in large.values())) as each:
            are_plain = list(each(InputFile.serves_ranges, large.values()))
        packed = {row: large[row] for row, plain in zip(large, are_plain, strict=True) if not plain}
        copies = workers.map(
            unpack_file,
            ((workers.scratch(), file) for file in packed.values()),
            [file.size for file in packed.values()],
            "Unpacking",
        )
        texts = large | dict(zip(packed, copies, strict=True))

        block, count = cutting.block, -(-4 * cutting.task // cutting.block)  # It is quick work.
        firsts = {row: range(0, text.size, count * block) for row, text in texts.items()}
        scanned = workers.map(
            scan_blocks,
            ((texts[row], at // block, count, block) for row in texts for at in firsts[row]),
            [min(count * block, texts[row].size - at) for row in texts for at in firsts[row]],
            "Hashing",
        )
        found = {}
        for row, text in texts.items():
            if not text.size:
                raise InputError(f"{text.name}: the file is empty. Export or download it again.")
            table = GrowingTable()
            for part in islice(scanned, len(firsts[row])):
                table.append(part)
            blocks = table.columns()
            found[row] = LargeFile.of(large[row], text, block, blocks), blocks["scans"]
        next(scanned, None)  # which ends its progress
        grouping = cutting
        if files.are_paired().any():  # A mask's file is small, however many pixels it has.
            few = max(len(files) // _FEWEST_TASKS, _FEWEST_FILES)
            grouping = replace(cutting, files_a_task=min(few, cutting.files_a_task))
        return cls(files, cutting, found, list(_groups(files.sizes, list(large), grouping)))

    def files_of(self, group: range) -> FileList:
        return self.files.take(np.arange(group.start, group.stop))

    def size_of(self, group: range) -> int:
        return int(self.files.sizes[group.start : group.stop].sum())

    def digests(self, workers: Workers) -> Iterator[str]:
        """What identifies each file, without indexing any."""
        small = [group for group in self.groups if group.start not in self.large]
        arguments = ((self.cutting, self.files_of(group)) for group in small)
        hashed = workers.map(hash_files, arguments, list(map(self.size_of, small)), "Hashing")
        for group in self.groups:
            large = self.large.get(group.start)
            yield from [large[0].digest] if large else next(hashed)


def list_files(found: Sequence[Found], choices: list[Choices], workers: Workers) -> FileList:
    """Each file once, in the order given. Workers list what has not been listed.

    choices: for each of the user's arguments.
    """
    named = [(each, choices[each.argument]) for each in found if isinstance(each, InputFile)]
    listed = iter(list(workers.map(find_files, named, [0] * len(named))))
    items = [x for each in found for x in (next(listed) if isinstance(each, InputFile) else [each])]
    tars = [each for each in items if isinstance(each, Tar)]
    arguments = ((workers.scratch(), tar, choices[tar.file.argument]) for tar in tars)
    sizes = [tar.file.size for tar in tars]
    members = iter(list(workers.map(find_members, arguments, sizes, "Unpacking")))
    lists = [x for each in items for x in (next(members) if isinstance(each, Tar) else [each])]
    if not lists:
        raise InputError("No annotation file was given. Give at least one.")
    return FileList.joined(lists)


def _groups(sizes: NDArray[np.int64], large: list[int], cutting: Cutting) -> Iterator[range]:
    start, most = 0, cutting.range_bytes(int(sizes.sum()))
    for end in [*large, len(sizes)]:
        while start < end:
            totals = np.cumsum(sizes[start : min(start + cutting.files_a_task, end)])
            stop = start + max(int(np.searchsorted(totals, most, "right")), 1)
            yield range(start, stop)
            start = stop
        if end < len(sizes):
            yield range(end, start := end + 1)
